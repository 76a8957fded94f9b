"""Picks a model's formats, and makes the parser and the grammar for each reply."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from greenroom.errors import ConfigError, RequestError
from greenroom.frontend.formats import writer
from greenroom.frontend.formats.catalog import OWN_DESCRIPTION, PLAIN_JSON, REASONING_FORMATS, TOOL_FORMATS
from greenroom.frontend.formats.described import DescribedParser, Description
from greenroom.frontend.formats.descriptions import CallFormat, Channels, Format, Structure, ThinkTags, Tool, Turn
from greenroom.frontend.formats.grammar import TurnGrammar
from greenroom.frontend.formats.lark import refusing_bad_input
from greenroom.frontend.formats.parser import FormatParser
from greenroom.frontend.formats.pieces import Parser
from greenroom.frontend.formats.probes import Probes, Render
from greenroom.logs import log

T = TypeVar("T")
CONTROL_STARTS = "<", "[", "\N{FULLWIDTH VERTICAL LINE}"


class OutputFormat:
    """One per model. It does not change, so threads may share it."""

    def __init__(
        self,
        render: Render,
        added_tokens: Mapping[str, int],
        tool_parser: str | None = None,
        reasoning_parser: str | None = None,
        response_template: dict[str, Any] | None = None,
    ) -> None:
        variants = _named(TOOL_FORMATS, tool_parser, "--tool-call-parser")
        reasoning = _named(REASONING_FORMATS, reasoning_parser, "--reasoning-parser")
        probes = Probes(render)
        written = probes.written_format()
        detected = written or probes.likely_format()
        calls = _variant(variants, detected, added_tokens) if variants else detected
        if isinstance(reasoning, Channels):
            calls = reasoning
        reasoning = reasoning or probes.think_tags()

        # Our own formats stream arguments and have grammars, so they come first where they are known to fit.
        self._description = None
        if OWN_DESCRIPTION in (tool_parser, reasoning_parser):
            self._description = _required_description(response_template, added_tokens, probes)
        elif response_template and not (variants or written or isinstance(calls, Channels)):
            description = _usable_description(response_template, added_tokens, probes)
            if description and (description.has_calls or not (calls or reasoning)):
                self._description = description

        self._calls = None if self._description else calls
        self._think = reasoning if isinstance(reasoning, ThinkTags) and not isinstance(calls, Channels) else None
        self._control_tokens = [token for token in added_tokens if token.startswith(CONTROL_STARTS)]
        form = self._calls or PLAIN_JSON
        markup = "\n".join([*form.markup(), *(self._think or ())])
        self._marker_ids = {token: added_tokens[token] for token in self._control_tokens if token in markup}

        # Whether we know how the model writes calls.
        self.readable = self._description.has_calls if self._description else self._calls is not None
        # The added tokens that the parser must see, even if they are special.
        self.markers = frozenset(self._marker_ids).union(self._description.marker_ids if self._description else ())
        # Where a turn's calls begin in a prompt, if anything marks that.
        self.call_opener = form.wrapping()[0] if isinstance(form, CallFormat) else ""
        # The tag that ends the reasoning, if there is one.
        self.think_closer = self._think.closer if self._think else ""
        # The tokens that end a turn of calls, which a model's generation config may not list.
        self.end_ids = frozenset(added_tokens[token] for token in form.turn_ends if token in added_tokens)

    def write_calls(self, calls: Sequence[writer.Call]) -> str:
        return writer.write_calls(self._calls or PLAIN_JSON, calls)

    def call_id(self, name: str, index: int) -> str | None:
        """The id that a past call must have, where the template writes that in place of its name."""
        form = self._calls
        return writer.call_id(form, name, index) if isinstance(form, CallFormat) and form.id_prefix else None

    def parser(self, prompt_end: str, tools: Sequence[Tool], forced: bool, structured: bool = False) -> Parser | None:
        """None if the reply is all text. `structured` says that a grammar is given an answer."""
        if self._description and not (forced or structured):
            return DescribedParser(self._description, prompt_end, tools)
        turn = self._turn(prompt_end, tools, forced)
        return FormatParser(turn) if turn.call_format or turn.think_tags else None

    def grammar(
        self, prompt_end: str, tools: Sequence[Tool], forced: bool, parallel: bool, answer: Structure | None
    ) -> str | None:
        """A grammar for llguidance, or None if the reply is free."""
        is_strict = any(tool.strict for tool in tools)
        if self._description and tools and not forced and (is_strict or answer):
            wish = "a `strict` tool" if is_strict else "tools beside a structured answer"
            raise RequestError(f"This model's format cannot enforce {wish} unless `tool_choice` forces a call", "tools")
        turn = self._turn(prompt_end, tools, forced)
        if not (forced or answer or (turn.tools and (is_strict or not parallel))):
            return None
        with refusing_bad_input():
            return TurnGrammar(turn, parallel, answer).text()

    def _turn(self, prompt_end: str, tools: Sequence[Tool], forced: bool) -> Turn:
        if isinstance(self._calls, Channels):
            return Turn(self._calls, None, _open_header(self._calls, prompt_end), tools, forced, self._marker_ids)
        calls = (self._calls or (PLAIN_JSON if forced else None)) if tools else None
        think = self._think
        begun = None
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


def _variant(variants: tuple[Format, ...], detected: Format | None, added_tokens: Mapping[str, int]) -> Format:
    """Of the formats that share a name: the template's, or one that the model has the tokens for, or the last."""
    if detected and detected in variants:
        return detected
    for form in variants:
        if isinstance(form, CallFormat) and all(
            part in added_tokens for part in (*form.openers, form.middle, form.closer) if part
        ):
            return form
    return variants[-1]


def _open_header(form: Channels, prompt_end: str) -> str | None:
    """The header of the message within which the prompt ends, if it does."""
    _, started, message = prompt_end.rpartition(form.start)
    for end in form.header_ends:
        if end in message:
            return message.partition(end)[0] + end
    # A message that began too far back for its header to be seen is taken for the answer.
    return None if started or not prompt_end else ""


def _required_description(
    response_template: dict[str, Any] | None, added_tokens: Mapping[str, int], probes: Probes
) -> Description:
    if not response_template:
        raise ConfigError(f"The parser {OWN_DESCRIPTION!r} needs a `response_template` in tokenizer_config.json")
    try:
        return Description(response_template, added_tokens, probes.call_reply)
    except ValueError as error:
        raise ConfigError(f"transformers cannot use the model's `response_template`: {error}") from None


def _usable_description(
    response_template: dict[str, Any], added_tokens: Mapping[str, int], probes: Probes
) -> Description | None:
    try:
        return _required_description(response_template, added_tokens, probes)
    except ConfigError as error:
        log.warning("%s", error)
        return None
