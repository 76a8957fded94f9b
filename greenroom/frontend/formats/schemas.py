"""What the formats need to know of a tool's JSON schema. The parser sees schemas that nobody has vetted."""

from typing import Any, NamedTuple
from urllib.parse import unquote

Schema = dict[str, Any]

COMBINATIONS = "$ref", "allOf", "anyOf", "oneOf"
BARE_TEXT_RULES = {"type", "enum", "const", "minLength", "maxLength"}
QUOTED_TEXT_RULES = {"pattern", "format", "not", "if"}
DATA_KEYWORDS = {"const", "default", "enum", "examples"}
MAPS_OF_SCHEMAS = {"$defs", "definitions", "dependentSchemas", "patternProperties", "properties"}
TYPE_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
MOST_ALTERNATIVES = 256
LONGEST_POINTER = 200
PLACE_KEYWORD = "x-greenroom-place"  # llguidance passes over keywords that it does not know


class Shape(NamedTuple):
    types: frozenset[str]  # empty if unknown; an integer counts as a number
    bare_texts: list[Schema]  # the alternatives for a string, if the value is one that XML writes without quotes


def type_name(value: Any) -> str:
    return TYPE_NAMES.get(type(value), "null")


def listed_values(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def target(reference: Any, root: Schema) -> Any:
    """What a local `$ref` points to, or None."""
    start, *path = str(reference).split("/")
    node: Any = root if start == "#" else None
    for step in path:
        children = {str(index): item for index, item in enumerate(node)} if isinstance(node, list) else node
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        node = children.get(key) if isinstance(children, dict) else None
    return node


def arguments_object(root: Schema) -> Schema:
    """The part of a tool's schema that lists its parameters."""
    found = target(root["$ref"], root) if "$ref" in root and "properties" not in root else root
    return found if isinstance(found, dict) else root


def parameter_schema(key: str, root: Schema) -> Any:
    listing = arguments_object(root)
    properties = listing.get("properties")
    return (
        properties[key] if isinstance(properties, dict) and key in properties else listing.get("additionalProperties")
    )


def shape_of(schema: Any, root: Schema) -> Shape:
    types: set[str] = set()
    texts = []
    bare = True
    nodes = [schema]
    for node in nodes:  # grows on the way
        if not isinstance(node, dict) or len(nodes) > MOST_ALTERNATIVES:
            return Shape(frozenset(), [])
        combined = [key for key in COMBINATIONS if key in node]
        bare &= not (node.keys() & QUOTED_TEXT_RULES or len(combined) + bool(node.keys() & BARE_TEXT_RULES) > 1)
        if own := _own_types(node):
            types |= own
            texts += [node] if "string" in own else []
        elif combined:
            parts = [target(node["$ref"], root)] if combined[0] == "$ref" else node[combined[0]]
            nodes += parts if isinstance(parts, list) else [None]
            bare &= combined[0] != "allOf" or nodes[-1:] == parts
        else:
            return Shape(frozenset(), [])
    return Shape(frozenset(types), texts if bare and types <= {"string", "null"} else [])


def _own_types(schema: Schema) -> set[str]:
    declared = schema.get("type", [])
    names = declared if isinstance(declared, list) else [declared]
    types = {"number" if name == "integer" else str(name) for name in names}
    if (values := listed_values(schema)) is None:
        return types
    return {name for name in map(type_name, values) if name in types or not types}


def is_never(schema: Any) -> bool:
    """Whether it plainly admits nothing. zod 3 writes an optional value as a union with such a schema."""
    negated = schema.get("not") if isinstance(schema, dict) else None
    is_any_value = isinstance(negated, dict) and str(negated.get("$ref")).endswith("/OpenAiAnyType")
    return schema is False or negated is True or negated == {} or is_any_value


def labelled(schema: Schema, tool: str, pointer: str = "#") -> Schema:
    """A tool's schema, marked so that a refusal can name the tool and the place, however it is wrapped."""
    return schema | {PLACE_KEYWORD: [tool, pointer]}


def pointer_below(pointer: str, step: str | int) -> str:
    """For people to read, so a long one keeps only its end."""
    longer = f"{pointer}/{step}"
    return longer if len(longer) <= LONGEST_POINTER else f"...{longer[3 - LONGEST_POINTER :]}"


def pointers_in(root: Schema) -> dict[int, str]:
    """Where each of its parts is, by that part's `id()`."""
    nodes: list[tuple[Any, str]] = [(root, "#")]
    for node, pointer in nodes:  # grows on the way
        children = node.items() if isinstance(node, dict) else enumerate(node)
        nodes += [(child, pointer_below(pointer, key)) for key, child in children if isinstance(child, dict | list)]
    return {id(node): pointer for node, pointer in nodes}


def moved(schema: Schema, place: str) -> Schema:
    """The schema, with references that still hold once it stands at `place` within another."""

    def visit(node: Any, is_map: bool = False) -> Any:
        if isinstance(node, list):
            return [visit(item) for item in node]
        if not isinstance(node, dict):
            return node
        if is_map:
            return {name: visit(child) for name, child in node.items()}
        copy = {
            key: part if key in DATA_KEYWORDS else visit(part, key in MAPS_OF_SCHEMAS) for key, part in node.items()
        }
        if str(node.get("$ref")).partition("/")[0] == "#":
            copy["$ref"] = place + node["$ref"][1:]
        return copy

    return visit({key: part for key, part in schema.items() if key not in ("$id", "$schema")})
