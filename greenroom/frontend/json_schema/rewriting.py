"""Rewrites a schema with only what llguidance can enforce, and with each reference pointing into one `$defs`."""

import itertools
from enum import IntEnum
from typing import Any

from greenroom.frontend.formats.schemas import COMBINATIONS, Schema, type_name
from greenroom.frontend.json_schema import numbers, patterns, unions
from greenroom.frontend.json_schema.equivalents import restate
from greenroom.frontend.json_schema.keywords import (
    DEPENDENCIES,
    FORMS,
    SIZES,
    UNSUPPORTED,
    is_schema,
    type_names,
    without,
)
from greenroom.frontend.json_schema.places import Place, References, SchemaError

Node = Schema | bool

DEFINITIONS = "#/$defs/"
NO_EQUIVALENT = "if", "not", "propertyNames", "uniqueItems", "unevaluatedItems", "unevaluatedProperties"
VALUE_RULES = "format", "multipleOf", "pattern", "patternProperties", *SIZES, *numbers.BOUNDS
# The parser tracks all that may come next, in a time that grows with the square of their number.
MOST_CHOICES = 2000
MOST_IN_OUTLINE = 200


class Detail(IntEnum):
    """How much of a lenient schema is kept. Each is tried when the one before has been too much to compile."""

    ALL = 0
    STRUCTURE = 1  # no rules for single values, such as patterns and bounds
    OUTLINE = 2  # the top level, and the types of its parts


class Rewriter:
    def __init__(self, schema: Schema, lenient: bool, detail: Detail) -> None:
        self._lenient = lenient
        self._detail = detail if lenient else Detail.ALL
        self._references = References(schema)
        self._places: dict[int, tuple[Place, Schema]] = {}  # by `id()`; holding the node keeps that unique
        self._names: dict[tuple[int, str | None], str] = {}
        self._waiting: list[tuple[str, Any, Place]] = []
        self.definitions: dict[str, Node] = {}
        self._check_top(schema)
        self.top = self._node(schema, Place(), depth=0)
        if self.top is False:
            self.give_up("not" if "not" in schema else "allOf", Place().of(schema), "leaves no value that fits")
            self.top = True
        while self._waiting:
            reference, source, place = self._waiting.pop()
            self.definitions[reference] = self._node(source, place, depth=0)

    def place(self, node: Node) -> Place:
        """Where the user wrote what became this node."""
        return self._places[id(node)][0] if id(node) in self._places else Place()

    def give_up(self, keyword: str, place: Place, reason: str = "is not supported") -> None:
        """If this returns, the caller leaves the keyword out."""
        if not self._lenient:
            raise SchemaError(keyword, place, reason)

    def _check_top(self, schema: Schema) -> None:
        """A schema that is wrong from the top says nothing, so no part of it could be kept."""
        place = Place().of(schema)
        is_type, types = FORMS["type"]
        if schema.get("type") is not None and not is_type(schema["type"]):
            raise SchemaError("type", place, f"must be {types}")
        if str(schema.get("$ref")).startswith("#") and "properties" not in schema:
            if self._references.target(schema) is None:
                raise SchemaError("$ref", place, "points to nothing in the schema")
            if self._references.is_loop(schema):
                raise SchemaError("$ref", place, "only leads back to itself, so the schema describes no value")

    def _node(self, source: Any, place: Place, depth: int) -> Node:
        if isinstance(source, bool):
            return source
        if not isinstance(source, dict):
            self.give_up(place.pointer.rpartition("/")[2], place, "must be a schema")
            return True
        place = place.of(source)
        rules = self._well_formed(source, place)
        restate(rules, self._references)
        rules = self._affordable(rules, place, depth)
        for keyword in (*NO_EQUIVALENT, *DEPENDENCIES, *UNSUPPORTED):
            if keyword in rules:
                self.give_up(keyword, place)
        own = self._values(rules, place) | self._array(rules, place, depth) | self._object(rules, place, depth)
        joined = self._combinations(rules, source, place, depth)
        if False in joined.get("allOf", ()):
            return False
        if own.keys() == {"type"} and len(joined) == 1 and self._is_implied(own["type"], joined, source):
            own = {}
        if extra_patterns := own.pop("allOf", None):
            joined["allOf"] = [*joined.get("allOf", ()), *extra_patterns]
        # Properties are written in the order in which llguidance meets them.
        first = next((key for key in source if key == "properties" or key in COMBINATIONS), None)
        node = joined | own if first in COMBINATIONS else own | joined
        self._places[id(node)] = place, node
        return node

    def _is_implied(self, declared: Any, joined: Schema, source: Schema) -> bool:
        """llguidance would merge the type into each alternative, which fails for many, and for a recursive one."""
        if "enum" in joined:
            return all(type_name(value) == declared for value in joined["enum"])
        unions_given = {key: source[key] for key in ("anyOf", "oneOf") if key in source}
        if self._detail == Detail.OUTLINE or not ("$ref" in joined or joined.keys() & {"anyOf", "oneOf"}):
            return False
        leaves = unions.leaves(self._references.target(source) if "$ref" in joined else unions_given, self._references)
        return all(leaf.get("type") == declared for leaf in leaves or [{}])

    def _well_formed(self, source: Schema, place: Place) -> Schema:
        rules = {}
        for keyword, value in source.items():
            if keyword in FORMS and (value is not None or keyword == "const"):
                is_right, wanted = FORMS[keyword]
                if is_right(value):
                    rules[keyword] = value
                else:
                    self.give_up(keyword, place, f"must be {wanted}")
        return rules

    def _affordable(self, rules: Schema, place: Place, depth: int) -> Schema:
        if self._detail >= Detail.STRUCTURE:
            rules = without(rules, *VALUE_RULES)
        if self._detail == Detail.OUTLINE:
            kept = ("type", "const") if depth else rules.keys()
            long = [key for key, part in rules.items() if isinstance(part, dict | list) and len(part) > MOST_IN_OUTLINE]
            return without(rules, *long, *(rules.keys() - kept))
        required = set(rules.get("required", ()))
        runs = itertools.groupby(rules.get("properties", ()), required.__contains__)
        if any(not is_required and len(list(run)) > MOST_CHOICES for is_required, run in runs):
            self.give_up("properties", place, f"has more than {MOST_CHOICES:,} optional properties in a row")
            kept_properties = {name: part for name, part in rules["properties"].items() if name in required}
            rules = without(rules, "properties") | {"properties": kept_properties}
        for keyword in ("anyOf", "oneOf"):
            if len(rules.get(keyword, ())) > MOST_CHOICES and self._choices(rules[keyword]) > MOST_CHOICES:
                self.give_up(keyword, place, f"has more than {MOST_CHOICES:,} objects to choose from")
                rules = without(rules, keyword)
        return rules

    def _choices(self, alternatives: list[Node]) -> int:
        """Alternatives that are single values cost the parser nothing: the lexer tells them apart."""
        resolved = map(self._references.resolved, alternatives)
        return sum(isinstance(node, dict) and "properties" in node for node in resolved)

    def _values(self, rules: Schema, place: Place) -> Schema:
        """The type, and the rules for strings, numbers and sizes."""
        own: Schema = {key: rules[key] for key in ("type", "format", "multipleOf") if key in rules}
        own |= {key: int(rules[key]) for key in SIZES if key in rules}
        types = type_names(rules)
        if rules.keys() & numbers.BOUNDS:
            own |= numbers.bounds_of(rules, integer="number" not in types, lenient=self._lenient)
        if "pattern" in rules and "string" in types:
            translation = patterns.translate(rules["pattern"])
            if not translation.exact:
                self.give_up("pattern", place, "has a lookaround, a word boundary or a backreference")
            own["pattern"], *more = translation.patterns
            if more:
                own["allOf"] = [self._node({"pattern": pattern}, place, 0) for pattern in more]
        return own

    def _array(self, rules: Schema, place: Place, depth: int) -> Schema:
        own: Schema = {}
        if "prefixItems" in rules:
            own["prefixItems"] = self._nodes(rules["prefixItems"], place.below("prefixItems"), depth + 1)
        if "items" in rules:
            own["items"] = self._node(rules["items"], place.below("items"), depth + 1)
        return own

    def _object(self, rules: Schema, place: Place, depth: int) -> Schema:
        own: Schema = {}
        translations = {key: patterns.translate(key) for key in rules.get("patternProperties", ())}
        if not all(exact and len(parts) == 1 for parts, exact in translations.values()):
            self.give_up("patternProperties", place, "has a lookaround, a word boundary or a backreference")
            rules = without(rules, "patternProperties")
        if "properties" in rules:
            own["properties"] = {
                name: self._node(part, place.below("properties", name), depth + 1)
                for name, part in rules["properties"].items()
            }
        if "patternProperties" in rules:
            own["patternProperties"] = {
                translations[key].patterns[0]: self._node(part, place.below("patternProperties", key), depth + 1)
                for key, part in rules["patternProperties"].items()
            }
        if "additionalProperties" in rules:
            others = rules["additionalProperties"]
            own["additionalProperties"] = self._node(others, place.below("additionalProperties"), depth + 1)
        if "required" in rules:
            own["required"] = rules["required"]
        return own

    def _combinations(self, rules: Schema, source: Schema, place: Place, depth: int) -> Schema:
        joined: Schema = {}
        for keyword in ("allOf", "anyOf"):
            if keyword in rules:
                joined[keyword] = self._nodes(rules[keyword], place.below(keyword), depth)
        if "oneOf" in rules:
            union = self._one_of(rules["oneOf"], place, depth)
            joined |= {"allOf": [*joined.get("allOf", ()), union]} if "anyOf" in joined else union
        for keyword in ("const", "enum"):
            if keyword in rules and numbers.is_exact(rules[keyword]):
                joined[keyword] = rules[keyword]
            elif keyword in rules:
                self.give_up(keyword, place, "has an integer that is too large to be written exactly")
        if "$ref" in rules:
            target = self._references.target(source)
            if target is False:
                return {"allOf": [False]}
            if is_schema(target):
                joined["$ref"] = self._reference(target, place)
            else:
                self.give_up("$ref", place, "points to nothing in the schema; other documents are not fetched")
        return joined

    def _one_of(self, alternatives: list[Node], place: Place, depth: int) -> Schema:
        """It is an `anyOf` where no value can fit two alternatives. Else llguidance must see that, or fail."""
        groups = [unions.leaves(alternative, self._references) or [{}] for alternative in alternatives]
        objects = [leaf for group in groups for leaf in group]
        tag = unions.discriminator(groups, self._references)
        if tag is not None and not unions.is_required(tag, objects):
            # pydantic does not require a tag that has a default, yet cannot read the object without it.
            return {"anyOf": [{"$ref": self._reference(leaf, place, required=tag)} for leaf in objects]}
        is_any = self._lenient or tag is not None or unions.differ_in_type(groups)
        return {"anyOf" if is_any else "oneOf": self._nodes(alternatives, place.below("oneOf"), depth)}

    def _nodes(self, sources: list[Any], place: Place, depth: int) -> list[Node]:
        return [self._node(source, place.below(index), depth) for index, source in enumerate(sources)]

    def _reference(self, target: Any, place: Place, required: str | None = None) -> str:
        key = id(target), required
        if key not in self._names:
            self._names[key] = f"{DEFINITIONS}{len(self._names)}"
            place = self._references.place(target, place)
            if required is not None:
                target = target | {"required": [*self._well_formed(target, place).get("required", ()), required]}
            self._waiting.append((self._names[key], target, place))
        return self._names[key]
