"""Grammars for a tool's arguments. Formats that are not JSON need a rule for each parameter."""

import json
from collections.abc import Callable
from typing import Any

from greenroom.errors import RequestError
from greenroom.frontend.formats.descriptions import NAME, PARAMETER, PARAMETER_END, XML_NAME, Tool
from greenroom.frontend.formats.lark import Lark, either, literal
from greenroom.frontend.formats.schemas import (
    COMBINATIONS,
    Schema,
    arguments_object,
    listed_values,
    moved,
    shape_of,
)

ANY_TEXT = "/(?s:.*)/"
ANY_KEY = "/[A-Za-z_][A-Za-z0-9_]{0,63}/"
# Rules for an object as a whole, which a rule for each parameter cannot enforce.
JOINT_RULES = {*COMBINATIONS, "const", "enum", "not", "if", "patternProperties", "propertyNames"}
JOINT_RULES |= {"minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"}


class Arguments:
    def __init__(self, lark: Lark, tool: Tool, forced: bool) -> None:
        self._lark, self._name, self._lenient = lark, tool.name, not tool.strict
        schema = (tool.parameters or {"properties": {}}) if forced or tool.strict else {}
        schema = {key: value for key, value in schema.items() if value is not None}
        self._properties, self._required = (
            arguments_object(schema).get(key, empty) for key, empty in (("properties", {}), ("required", []))
        )
        if schema.get("type", "object") != "object" or not isinstance(self._properties, dict):
            raise self._refusal("its `parameters` must be the schema of an object")
        if not isinstance(self._required, list) or not all(isinstance(key, str) for key in self._required):
            raise self._refusal("`required` must be a list of names")
        # A model that is free to add parameters of its own invention often does.
        closed = "properties" in schema and not schema.keys() & JOINT_RULES and {*self._required} <= {*self._properties}
        self._schema = ({"additionalProperties": False} if closed else {}) | schema | {"type": "object"}

    def as_json(self) -> str:
        return self._lark.json(self._schema, self._lenient)

    def as_json_call(self, key: str) -> str:
        properties = {"name": {"const": self._name}, key: moved(self._schema, f"#/properties/{key}")}
        call = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        return self._lark.json(call, self._lenient)

    def as_xml(self) -> str:
        def parameter(key: str | None, schema: Any) -> str:
            name = ANY_KEY if key is None else literal(self.unquoted(key, XML_NAME.fullmatch))
            return f'{literal(PARAMETER)} {name} ">\\n" {self._xml_value(schema)} "\\n"'

        return self._parameters(parameter, separator="")

    def as_python(self) -> str:
        def parameter(key: str | None, schema: Any) -> str:
            name = ANY_KEY if key is None else literal(self.unquoted(key, NAME.fullmatch))
            return f'{name} "=" {self._value(schema)}'

        return self._parameters(parameter, separator='", "')

    def unquoted(self, name: str, is_allowed: Callable[[str], object]) -> str:
        if not name or not is_allowed(name):
            raise self._refusal(f"the model's format has no way to write the name {name[:80]!r}")
        return name

    def _parameters(self, parameter: Callable[[str | None, Any], str], separator: str) -> str:
        """The listed parameters in their order, each at most once. If none are listed, any."""
        lark, listing = self._lark, arguments_object(self._schema)
        if (joint := listing.keys() & JOINT_RULES) and not self._lenient:
            raise self._refusal(f"the model's format cannot enforce `{min(joint)}` at the top of `parameters`")
        others, required = listing.get("additionalProperties", True), set(self._required)
        properties = self._properties | {key: others for key in self._required if key not in self._properties}
        if not properties and others is not False:
            one = lark.rule(parameter(None, others))
            return f"({one} ({separator} {one})*)?"
        first = later = '""'  # what may follow if nothing, or something, has been written
        for key, schema in reversed(properties.items()):
            if schema is not False or key in required:
                one, optional = lark.rule(parameter(key, schema)), key not in required
                first = lark.rule(f"{one} {later}" + f" | {first}" * optional)
                later = lark.rule(f"({separator} {one}){'?' * optional} {later}")
        return first

    def _value(self, schema: Any) -> str:
        """JSON, and Python's words where the model is used to those."""
        whole: Schema = {"allOf": [schema]}
        if '"$ref"' in json.dumps(schema):
            whole = moved(whole, "#/$defs/tool") | {"$defs": {"tool": moved(self._schema, "#/$defs/tool")}}
        value = self._lark.json(whole, self._lenient)
        if isinstance(schema, dict) and schema.get("type") == "boolean" and not schema.keys() & JOINT_RULES:
            return either([value, '"True"', '"False"'])
        return value

    def _xml_value(self, schema: Any) -> str:
        """With the closing tag, since that is what ends a string."""
        shape, end = shape_of(schema, self._schema), literal("\n" + PARAMETER_END)
        if schema is True or schema == {}:
            return self._lark.rule(f"{ANY_TEXT} {literal(PARAMETER_END)}", lazy=True)
        if not shape.bare_texts:
            return f"{self._value(schema)} {end}"
        texts = [*map(self._bare_text, shape.bare_texts), *['"null"'] * ("null" in shape.types)]
        if ANY_TEXT in texts:
            return self._xml_value(True)
        without_tag = f"~({ANY_TEXT} {literal(PARAMETER_END)} {ANY_TEXT})"
        return self._lark.rule(f"{self._lark.terminal(f'{either(texts)} & {without_tag}')} {end}", lazy=True)

    def _bare_text(self, schema: Schema) -> str:
        least, most = schema.get("minLength", 0), schema.get("maxLength")
        if type(least) is not int or not (most is None or type(most) is int):
            raise self._refusal("`minLength` and `maxLength` must be integers")
        text = ANY_TEXT if (least, most) == (0, None) else f"/(?s:.{{{least},{'' if most is None else most}}})/"
        if (values := listed_values(schema)) is None:
            return text
        return f"({either(literal(value) for value in values if isinstance(value, str))} & {text})"

    def _refusal(self, reason: str) -> RequestError:
        return RequestError(f"Cannot enforce the tool {self._name[:80]!r}: {reason}", "tools")
