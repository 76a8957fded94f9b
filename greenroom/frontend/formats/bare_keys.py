"""The grammar of arguments as Gemma writes them: `{city:<|"|>Oslo<|"|>,days:[1,2]}`.

The parser reads JSON at any place in there. So a value with rules that this grammar cannot state is written as JSON,
and is enforced all the same.
"""

import re
from typing import Any

from greenroom.frontend.formats.lark import Lark, either
from greenroom.frontend.formats.markup import Markup
from greenroom.frontend.formats.members import ANY_KEY, Members, listed_members, required_keys
from greenroom.frontend.formats.schemas import PLACE_KEYWORD, Schema, is_never, shape_of, target

BARE_KEY = re.compile(r"""[^\s<>()\[\]{}:,"']+""")
NO_RULES = {"title", "description", "default", "examples", "deprecated", "$schema", "$defs", "definitions"}
NO_RULES |= {PLACE_KEYWORD}
OBJECT_RULES = {"type", "properties", "required", "additionalProperties"}
ARRAY_RULES = {"type", "items", "minItems", "maxItems"}
MOST_DEPTH = 8  # of arrays and objects in a value that has no schema
MOST_COUNTED_ITEMS = 100


class BareKeyGrammar:
    def __init__(self, lark: Lark, markup: Markup, members: Members, quote: str) -> None:
        self._lark = lark
        self._markup = markup
        self._members = members
        self._quote = quote
        self._made: dict[int, str | None] = {}  # by the schema's id; None while it is being made

    def arguments(self) -> str:
        return self._value(self._members.root)

    def _value(self, schema: Any) -> str:
        if id(schema) not in self._made:
            self._made[id(schema)] = None
            self._made[id(schema)] = self._own_syntax(schema)
        return self._made[id(schema)] or self._members.json(schema)  # which also ends a schema that refers to itself

    def _own_syntax(self, schema: Any) -> str | None:
        if not isinstance(schema, dict):
            return self._any_value() if schema is True else None
        rules = schema.keys() - NO_RULES
        shape = shape_of(schema, self._members.root)
        if not rules:
            return self._any_value()
        if shape.bare_texts:
            text = self._string(shape.bare_texts)
            return either([text, '"null"']) if "null" in shape.types else text
        if rules == {"$ref"}:
            referred = target(schema["$ref"], self._members.root)
            return None if referred is None else self._value(referred)
        if rules == {"anyOf"} and isinstance(schema["anyOf"], list):
            possible = [self._value(option) for option in schema["anyOf"] if not is_never(option)]
            return self._lark.rule(either(possible)) if possible else None
        if schema.get("type") == "object" and rules <= OBJECT_RULES:
            return self._object(schema)
        if schema.get("type") == "array" and rules <= ARRAY_RULES:
            return self._array(schema)
        return None

    def _string(self, alternatives: list[Schema]) -> str:
        return self._lark.rule(
            f"{self._markup.marker(self._quote)} {self._members.text_up_to(self._quote, alternatives)}"
        )

    def _object(self, schema: Schema) -> str | None:
        properties = listed_members(schema)
        if not all(map(BARE_KEY.fullmatch, [*properties, *required_keys(schema)])):
            return None
        # Gemma's template sorts keys. In another order, the model would pass over those that it expects later.
        listing = schema | {"properties": {key: properties[key] for key in sorted(properties, key=str.lower)}}
        row = self._members.row(listing, lambda key, part: f'{key} ":" {self._value(part)}', '","', BARE_KEY)
        return self._lark.rule(f'"{{" {row} "}}"')

    def _array(self, schema: Schema) -> str | None:
        least = schema.get("minItems", 0)
        most = schema.get("maxItems")
        counts = [least] if most is None else [least, most]
        if not all(type(count) is int and 0 <= count <= MOST_COUNTED_ITEMS for count in counts):
            return None
        items = schema.get("items", True)
        if (most is not None and most < max(least, 2)) or not (items is True or isinstance(items, dict)):
            return None
        item = self._value(items)
        later = f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return self._lark.rule(f'"[" ({item} {later}){"" if least else "?"} "]"')

    def _any_value(self) -> str:
        value = scalar = either([self._string([{}]), self._members.json({"type": ["number", "boolean", "null"]})])
        for _ in range(MOST_DEPTH):
            member = f'{ANY_KEY} ":" {value}'
            array = f'"[" ({value} ("," {value})*)? "]"'
            value = self._lark.rule(f'{scalar} | {array} | "{{" ({member} ("," {member})*)? "}}"')
        return value
