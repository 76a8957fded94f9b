"""Picks a model's formats, and makes the parser and the grammar for each reply."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from greenroom.errors import ConfigError
from greenroom.frontend.formats import descriptions as known
from greenroom.frontend.formats.descriptions import Structure, ThinkTags, Tool, Turn
from greenroom.frontend.formats.grammar import TurnGrammar
from greenroom.frontend.formats.lark import refusing_bad_input
from greenroom.frontend.formats.parser import Parser

T = TypeVar("T")


class OutputFormat:
    """One per model. It does not change, so threads may share it."""

    def __init__(
        self,
        chat_template: str,
        added_tokens: Mapping[str, int],
        tool_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        template = chat_template.replace("\\", "")  # quotes are escaped in some of Jinja's strings
        calls = _named(known.TOOL_FORMATS, tool_parser, "--tool-call-parser") or next(
            (form for form in known.DETECTION_ORDER if all(sign in template for sign in form.signs)), None
        )
        reasoning = _named(known.REASONING_FORMATS, reasoning_parser, "--reasoning-parser") or next(
            (tags for tags in (known.THINK, known.MISTRAL_THINK) if any(tag in template for tag in tags)), None
        )
        if calls is known.MISTRAL and known.ARGS not in template and known.ARGS not in added_tokens:
            calls = known.MISTRAL_LIST
        self._calls = known.HARMONY if reasoning is known.HARMONY else calls
        self._think = reasoning if isinstance(reasoning, ThinkTags) and calls is not known.HARMONY else None
        form = self._calls or known.PLAIN_JSON
        markers = *form.openers, form.closer, *form.inner_markers, *(self._think or ())
        self._marker_ids = {marker: added_tokens[marker] for marker in markers if marker in added_tokens}
        self._control_tokens = [token for token in added_tokens if token.startswith(("<", "["))]
        self.markers, self.call_opener = frozenset(self._marker_ids), next(iter(form.openers), "")

    def parser(self, prompt_end: str, tools: Sequence[Tool], forced: bool) -> Parser | None:
        """None if the reply is all text."""
        turn = self._turn(prompt_end, tools, forced)
        return Parser(turn) if turn.call_format or turn.think_tags else None

    def grammar(
        self, prompt_end: str, tools: Sequence[Tool], forced: bool, parallel: bool, answer: Structure | None
    ) -> str | None:
        """A grammar for llguidance, or None if the reply is free."""
        turn = self._turn(prompt_end, tools, forced)
        if not (forced or answer or (turn.tools and (not parallel or any(tool.strict for tool in tools)))):
            return None
        with refusing_bad_input():
            return TurnGrammar(turn, parallel, answer).text()

    def _turn(self, prompt_end: str, tools: Sequence[Tool], forced: bool) -> Turn:
        if self._calls is known.HARMONY:
            header, opened, _ = prompt_end.rpartition(known.START)[2].partition(known.MESSAGE)
            # A message that began too far back for its header to be seen is taken for the answer.
            begun = header if opened else None if known.START in prompt_end or not prompt_end else ""
            return Turn(self._calls, None, begun, tools, forced, self._marker_ids)
        calls = (self._calls or (known.PLAIN_JSON if forced else None)) if tools else None
        think, begun = self._think, None
        if think and self._is_last_marker(think.closer, prompt_end):
            think = None
        elif think and self._is_last_marker(think.opener, prompt_end):
            begun = think.opener
        return Turn(calls, think, begun, tools if calls else (), forced, self._marker_ids)

    def _is_last_marker(self, tag: str, prompt_end: str) -> bool:
        """A tag that has a turn marker after it belongs to an earlier message."""
        _, found, after = prompt_end.rpartition(tag)
        return bool(found) and not any(token in after for token in (*self._control_tokens, *(self._think or ())))


def _named(formats: Mapping[str, T], name: str | None, flag: str) -> T | None:
    if name and name not in formats:
        raise ConfigError(f"Unknown {flag} {name!r}. The known ones are {', '.join(formats)}")
    return formats[name] if name else None
