"""What the formats that are not JSON share in their grammars: an object's members one by one, and bare strings."""

import re
from collections.abc import Callable
from typing import Any

from greenroom.errors import RequestError
from greenroom.frontend.formats.descriptions import Tool
from greenroom.frontend.formats.lark import Lark, either, literal
from greenroom.frontend.formats.markup import ANY_TEXT, Markup
from greenroom.frontend.formats.schemas import COMBINATIONS, Schema, is_never, listed_values

ANY_KEY = "/[A-Za-z_][A-Za-z0-9_]{0,63}/"
# Rules for an object as a whole, which a rule for each member cannot enforce.
JOINT_RULES = {*COMBINATIONS, "const", "enum", "not", "if", "patternProperties", "propertyNames"}
JOINT_RULES |= {"minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"}
MOST_STRICT_MEMBERS = 2000


class Members:
    """For one tool. `root` is the schema of its arguments."""

    def __init__(self, lark: Lark, markup: Markup, tool: Tool, root: Schema) -> None:
        self.root = root
        self._lark = lark
        self._markup = markup
        self._name = tool.name
        self._strict = bool(tool.strict)

    def json(self, schema: Any) -> str:
        return self._lark.json_part(schema, self.root, not self._strict)

    def row(
        self, listing: Schema, member: Callable[[str, Any], str], separator: str, key_pattern: re.Pattern[str]
    ) -> str:
        """The listed members in their order, each at most once. If none are listed, any.

        `member` makes the rule for one from the rule for its key and from its schema.
        """
        lark = self._lark
        if joint := listing.keys() & JOINT_RULES:
            self._refuse_if_strict(f"the model's format cannot enforce `{min(joint)}` at the top of `parameters`")
        others = listing.get("additionalProperties", True)
        required = required_keys(listing)
        properties = listed_members(listing) | {key: others for key in required if key not in listed_members(listing)}
        if len(properties) > MOST_STRICT_MEMBERS:
            self._refuse_if_strict(f"the model's format can enforce {MOST_STRICT_MEMBERS} `properties` at most")
        if not self._strict and not lark.affords(len(properties)):
            properties = {}
            others = True
        if not properties and others is not False:
            one = lark.rule(member(ANY_KEY, others))
            return f"({one} ({separator} {one})*)?"
        first = later = '""'  # what may follow if nothing, or something, has been written
        for key, schema in reversed(properties.items()):
            if not key or not key_pattern.fullmatch(key):
                self._refuse_if_strict(f"the model's format has no way to write the name {key[:80]!r}")
            elif not is_never(schema) or key in required:
                one = lark.rule(member(literal(key), schema))
                optional = key not in required
                first = lark.rule(f"{one} {later}" + f" | {first}" * optional)
                later = lark.rule(f"({separator} {one}){'?' * optional} {later}")
        return first

    def text_up_to(self, end: str, alternatives: list[Schema], padding: str = "") -> str:
        """A string that has no escapes, and the marker that ends it."""
        texts = [self._text(schema) for schema in alternatives]
        if ANY_TEXT in texts:
            return self._markup.text_up_to(end)
        without_end = f"~({ANY_TEXT} {literal(end)} {ANY_TEXT})"
        return self._markup.text_up_to(padding + end, self._lark.terminal(f"{either(texts)} & {without_end}"))

    def _text(self, schema: Schema) -> str:
        least = self._length(schema, "minLength") or 0
        most = self._length(schema, "maxLength")
        text = ANY_TEXT if (least, most) == (0, None) else f"/(?s:.{{{least},{'' if most is None else most}}})/"
        if (values := listed_values(schema)) is None:
            return text
        return f"({either(literal(value) for value in values if isinstance(value, str))} & {text})"

    def _length(self, schema: Schema, keyword: str) -> int | None:
        length = schema.get(keyword)
        if length is None or (type(length) is int and length >= 0):
            return length
        self._refuse_if_strict("`minLength` and `maxLength` must be integers, 0 or more")
        return None

    def _refuse_if_strict(self, reason: str) -> None:
        """Without `strict`, what cannot be enforced is left out."""
        if self._strict:
            raise refusal(self._name, reason)


def listed_members(listing: Schema) -> dict[str, Any]:
    properties = listing.get("properties")
    return properties if isinstance(properties, dict) else {}


def required_keys(listing: Schema) -> dict[str, None]:
    """As a set that keeps its order."""
    required = listing.get("required")
    return dict.fromkeys(key for key in required if isinstance(key, str)) if isinstance(required, list) else {}


def refusal(tool_name: str, reason: str) -> RequestError:
    return RequestError(f"Cannot enforce the tool {tool_name[:80]!r}: {reason}", "tools")
