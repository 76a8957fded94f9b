"""Finds that a `oneOf` is as good as an `anyOf`. llguidance tries too, but does not look through references."""

import json
from typing import Any

from greenroom.frontend.formats.schemas import Schema, listed_values
from greenroom.frontend.json_schema.keywords import FORMS, TYPES, type_names
from greenroom.frontend.json_schema.places import References

MOST_LEAVES = 2000


def leaves(schema: Any, references: References) -> list[Schema] | None:
    """The alternatives of a union, through references and unions within it. None if they cannot be told."""
    found = []
    nodes = [schema]
    for node in nodes:  # grows on the way
        if not isinstance(node, dict) or len(nodes) > MOST_LEAVES:
            return None
        match [(key, value) for key, value in node.items() if key in FORMS]:
            case [("$ref", _)]:
                nodes.append(references.target(node))
            case [("oneOf" | "anyOf", list(alternatives))]:
                nodes += alternatives
            case _:
                found.append(node)
    return found


def differ_in_type(groups: list[list[Schema]]) -> bool:
    """Each group has the leaves of one alternative."""

    def types(group: list[Schema]) -> set[str]:
        names = (name for leaf in group for name in type_names(leaf) if name in TYPES)
        return {"number" if name == "integer" else name for name in names}

    return _are_disjoint(list(map(types, groups)))


def discriminator(groups: list[list[Schema]], references: References) -> str | None:
    """A property whose value tells which of the objects it is."""
    objects = [leaf for group in groups for leaf in group]
    if not objects or not all(leaf.get("type") == "object" for leaf in objects):
        return None
    if not all(isinstance(leaf.get("properties"), dict) for leaf in objects):
        return None

    def tags(leaf: Schema, name: str) -> set[str]:
        part = references.resolved(leaf["properties"].get(name))
        return set(map(json.dumps, listed_values(part) or ())) if isinstance(part, dict) else set()

    # One that all of them require comes first, since it rules no valid value out.
    for name in sorted(objects[0]["properties"], key=lambda name: not is_required(name, objects)):
        if all(tags(leaf, name) for leaf in objects) and _are_disjoint(
            [{tag for leaf in group for tag in tags(leaf, name)} for group in groups]
        ):
            return name
    return None


def is_required(name: str, objects: list[Schema]) -> bool:
    return all(isinstance(leaf.get("required"), list) and name in leaf["required"] for leaf in objects)


def _are_disjoint(sets: list[set[str]]) -> bool:
    return len(set().union(*sets)) == sum(map(len, sets))
