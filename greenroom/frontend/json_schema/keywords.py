"""The keywords of JSON Schema that rule values out, and the form that each must have. All others only annotate."""

from collections.abc import Callable
from typing import Any

from greenroom.frontend.formats.schemas import Schema
from greenroom.frontend.json_schema.numbers import BOUNDS, is_number

TYPES = "null", "boolean", "integer", "number", "string", "array", "object"
SIZES = "minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"
DEPENDENCIES = "dependencies", "dependentRequired", "dependentSchemas"
UNSUPPORTED = "$dynamicRef", "$recursiveRef", "contains"
# Without the first, the second would hold for values that it was not meant for.
COMPANIONS = {"properties": "additionalProperties", "patternProperties": "additionalProperties", "prefixItems": "items"}


def is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def type_names(schema: Schema) -> list[str]:
    declared = schema.get("type", list(TYPES))
    return declared if isinstance(declared, list) else [declared]


def without(schema: Schema, *keywords: str) -> Schema:
    """A schema that admits at least as much."""
    dropped = {*keywords, *(COMPANIONS.get(keyword) for keyword in keywords if keyword in schema)}
    return {key: value for key, value in schema.items() if key not in dropped}


def _is_type(value: Any) -> bool:
    return bool(value) and all(name in TYPES for name in type_names({"type": value}))


def _is_size(value: Any) -> bool:
    return is_number(value) and value >= 0 and value == int(value)


def _is_a(kind: Any) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, kind)


def _is_list_of(kind: Any) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _is_map_of(is_right: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(is_right, value.values()))


_ONE_SCHEMA = (
    "additionalItems", "additionalProperties", "else", "if", "not", "propertyNames", "then", "unevaluatedItems",
    "unevaluatedProperties",
)  # fmt: skip
_is_names = _is_list_of(str)

# For each keyword: a test of its value, and the words for what passes.
FORMS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "type": (_is_type, f"one or more of {', '.join(TYPES)}"),
    "enum": (_is_a(list), "a list"),
    "items": (_is_a(dict | bool | list), "a schema"),
    "required": (_is_names, "a list of names"),
    "uniqueItems": (_is_a(bool), "true or false"),
    "multipleOf": (lambda value: is_number(value) and value > 0, "a positive number"),
    **dict.fromkeys(("const", *UNSUPPORTED), (_is_a(object), "anything")),
    **dict.fromkeys(("$ref", "format", "pattern"), (_is_a(str), "a string")),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), (_is_list_of(dict | bool), "a list of schemas")),
    **dict.fromkeys(("properties", "patternProperties"), (_is_a(dict), "an object")),
    **dict.fromkeys(DEPENDENCIES, (_is_map_of(lambda part: is_schema(part) or _is_names(part)), "an object of rules")),
    **dict.fromkeys(_ONE_SCHEMA, (is_schema, "a schema")),
    **dict.fromkeys(SIZES, (_is_size, "a whole number, 0 or more")),
    **dict.fromkeys(BOUNDS, (_is_a(int | float), "a number")),
}
