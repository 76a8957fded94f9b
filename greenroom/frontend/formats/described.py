"""Reads replies with transformers' response parser, by the `response_template` that a model gives for it.

That parser gives a call only once it is whole, and no grammar follows from such a description.
transformers is imported only at need, since the process that vets grammars loads this package and must start quickly.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from greenroom.frontend.formats.descriptions import Tool
from greenroom.frontend.formats.pieces import Piece, Prose

CALLS = "tool_calls"
REASONING = "reasoning", "reasoning_content", "thinking"
# What a malformed call raises, in transformers' content parsers and transforms or in `_give_calls`.
MALFORMED = ValueError, LookupError, AttributeError, TypeError, RecursionError


class Description:
    def __init__(self, response_template: dict[str, Any], added_tokens: Mapping[str, int], call_reply: str) -> None:
        """Raises ValueError if this transformers cannot use it. `call_reply` is a turn that ends in a call."""
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self.template = load_response_template(response_template)
        self.has_calls = CALLS in self.template.fields
        tokens = [token for token in added_tokens if token.strip()]
        markup = json.dumps(response_template["fields"], ensure_ascii=False).replace("\\", "")
        self.marker_ids = {token: added_tokens[token] for token in tokens if token in markup}
        # A description may close a call with the token that ends the turn, which a reply's text never has.
        self.turn_end = ""
        if self.has_calls and self.template.fields[CALLS].close_re:
            self.turn_end = max(filter(call_reply.rstrip().endswith, tokens), key=len, default="")


class DescribedParser:
    """The `Parser` for a `Description`."""

    def __init__(self, description: Description, prompt_end: str, tools: Sequence[Tool]) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        functions: list[Any] = [{"name": tool.name, "parameters": tool.parameters} for tool in tools]
        self._parser = ResponseParser(description.template, prefix=prompt_end, tools=functions)
        self._turn_end = description.turn_end
        self._has_tools = bool(tools)
        self._pieces: list[Piece] = []
        self._text, self._reasoning = Prose("text", self._pieces), Prose("reasoning", self._pieces)
        self._call: list[str] | None = None  # the text so far of the call that is open
        self._past_end = False
        self.broken_off = False

    def push(self, text: str) -> list[Piece]:
        if self.broken_off:  # transformers' parser cannot go on after an error
            self._text.say(text)
            return self._taken()
        try:
            self._follow(self._parser.feed(text))
        except MALFORMED:
            self._break_off()
        return self._taken()

    def finish(self) -> list[Piece]:
        if self.broken_off:
            return []
        try:
            if self._call is not None and self._turn_end:
                self._past_end = True
                self._follow(self._parser.feed(self._turn_end))
            self._follow(self._parser.finalize()[1])
        except MALFORMED:
            self._break_off()
        self._text.finish()
        return self._taken()

    def _taken(self) -> list[Piece]:
        pieces = self._pieces.copy()
        self._pieces.clear()
        return pieces

    def _follow(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            if event["field"] == CALLS and self._has_tools:
                self._follow_call(event)
                continue
            prose = self._reasoning if event["field"] in REASONING else self._text
            if event["type"] == "region_chunk":
                prose.say(self._as_written(event["text"]))
            elif prose is self._reasoning:
                self._reasoning.interrupt()
                self._text.interrupt()

    def _follow_call(self, event: dict[str, Any]) -> None:
        if event["type"] != "region_close":
            self._call = self._call or []
            self._call.append(event.get("text", ""))
            return
        written = "".join(self._call or ())
        if self._as_written(written) != written:
            raise ValueError("The turn ended within the call")
        self._give_calls(event["value"])
        self._call = None

    def _give_calls(self, value: Any) -> None:
        self._text.interrupt()
        for call in value if isinstance(value, list) else [value]:
            function = call.get("function", call)
            name = function["name"]
            arguments = function.get("arguments") or {}
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            if not name or not isinstance(name, str):
                raise ValueError("The call has no name")
            (name + arguments).encode()  # raises for half a surrogate pair, which could not be sent
            self._pieces += [Piece("call", name), Piece("arguments", arguments)]

    def _break_off(self) -> None:
        self._text.say(self._as_written("".join(self._call or ())))
        self.broken_off = True

    def _as_written(self, text: str) -> str:
        return text.removesuffix(self._turn_end) if self._past_end else text
