"""Grammars for a tool's arguments. Formats that are not JSON need a rule for each parameter."""

from typing import Any

from greenroom.frontend.formats.bare_keys import BareKeyGrammar
from greenroom.frontend.formats.descriptions import NAME, TAG_NAME, Tags, Tool
from greenroom.frontend.formats.lark import Lark, either, literal
from greenroom.frontend.formats.markup import Markup
from greenroom.frontend.formats.members import JOINT_RULES, Members, refusal
from greenroom.frontend.formats.schemas import Schema, arguments_object, labelled, moved, shape_of


class Arguments:
    def __init__(self, lark: Lark, markup: Markup, tool: Tool, forced: bool) -> None:
        self.name = tool.name
        self._lark = lark
        self._markup = markup
        self._lenient = not tool.strict
        self._schema = _enforced_schema(tool) if forced or tool.strict else {"type": "object"}
        self._members = Members(lark, markup, tool, self._schema)

    def unquoted_name(self) -> str:
        if not self.name or not NAME.fullmatch(self.name):
            raise refusal(self.name, f"the model's format has no way to write the name {self.name[:80]!r}")
        return self.name

    def as_json(self) -> str:
        return self._lark.json(self._schema, self._lenient)

    def as_json_call(self, key: str) -> str:
        properties = {"name": {"const": self.name}, key: moved(self._schema, f"#/properties/{key}")}
        call = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        return self._lark.json(call, self._lenient)

    def as_python(self) -> str:
        def parameter(key: str, schema: Any) -> str:
            return f'{key} "=" {self._value(schema)}'

        return self._members.row(arguments_object(self._schema), parameter, '", "', NAME)

    def as_tags(self, tags: Tags) -> str:
        def parameter(key: str, schema: Any) -> str:
            return f"{self._markup.loose(tags.before_key)} {key} {self._tagged_value(tags, schema)}"

        return self._members.row(arguments_object(self._schema), parameter, "", TAG_NAME)

    def with_bare_keys(self, quote: str) -> str:
        return BareKeyGrammar(self._lark, self._markup, self._members, quote).arguments()

    def _value(self, schema: Any) -> str:
        """JSON, and Python's words where the model is used to those."""
        value = self._members.json(schema)
        if isinstance(schema, dict) and schema.get("type") == "boolean" and not schema.keys() & JOINT_RULES:
            return either([value, '"True"', '"False"'])
        return value

    def _tagged_value(self, tags: Tags, schema: Any) -> str:
        """From the key's end to the closing tag, since that is what ends a string."""
        markup = self._markup
        shape = shape_of(schema, self._schema)
        padding = markup.exact(tags.padding)
        end = markup.exact(tags.padding + tags.end)
        before_text = f"{markup.loose(tags.after_key)} {padding}"
        before_json = f"{markup.loose(tags.after_json_key or tags.after_key)} {padding}"
        if schema is True or schema == {}:
            text = f"{before_text} {markup.text_up_to(tags.end)}"
            return either([text, f"{before_json} {self._members.json({})} {end}"]) if tags.after_json_key else text
        if not shape.bare_texts:
            return f"{before_json} {self._value(schema)} {end}"
        options = [f"{before_text} {self._members.text_up_to(tags.end, shape.bare_texts, tags.padding)}"]
        if "null" in shape.types:
            options.append(f"{before_json} {markup.text_up_to(tags.padding + tags.end, literal('null'))}")
        return either(options)


def _enforced_schema(tool: Tool) -> Schema:
    schema = {key: value for key, value in (tool.parameters or {"properties": {}}).items() if value is not None}
    if schema.get("propertyNames") == {"type": "string"}:  # as zod writes a record; every key is a string
        del schema["propertyNames"]
    listing = arguments_object(schema)
    properties = listing.get("properties", {})
    required = listing.get("required", [])
    if schema.get("type", "object") != "object":
        raise refusal(tool.name, "its `parameters` must be the schema of an object")
    if not isinstance(properties, dict):
        if tool.strict:
            raise refusal(tool.name, "its `parameters` must be the schema of an object")
        properties = {}
        schema.pop("properties", None)
    if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
        if tool.strict:
            raise refusal(tool.name, "`required` must be a list of names")
        required = []
        schema.pop("required", None)
    # A model that is free to add parameters of its own invention often does.
    if "properties" in schema and not schema.keys() & JOINT_RULES and {*required} <= {*properties}:
        schema = {"additionalProperties": False} | schema
    schema |= {"type": "object"}
    return labelled(schema, tool.name) if tool.strict else schema
