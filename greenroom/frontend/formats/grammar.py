"""The grammar of a whole reply: free reasoning, then calls, a structured answer or text."""

import re

from greenroom.errors import RequestError
from greenroom.frontend.formats.arguments import Arguments
from greenroom.frontend.formats.descriptions import BareKeys, CallFormat, Channels, Structure, Tags, Turn
from greenroom.frontend.formats.lark import JSON_SPACE, Lark, either, literal
from greenroom.frontend.formats.markup import ANY_TEXT, LAYOUT, Markup

GAP = f"/{JSON_SPACE}/?"


class TurnGrammar:
    def __init__(self, turn: Turn, parallel: bool, answer: Structure | None) -> None:
        self._turn = turn
        self._parallel = parallel
        self._lark = Lark()
        self._markup = Markup(self._lark, turn.added_tokens)
        self._answer = self._lark.structure(answer) if answer and not turn.forced else None
        self._tools = [Arguments(self._lark, self._markup, tool, turn.forced) for tool in turn.tools]

    def text(self) -> str:
        turn = self._turn
        if isinstance(turn.call_format, Channels):
            return self._lark.text(self._messages(turn.call_format))
        reply = self._reply(turn.call_format) if turn.call_format else self._answer
        if tags := turn.think_tags:
            thought = f"{self._markup.text_up_to(tags.closer)} {LAYOUT}"
            opener = f'"\\n"? {self._markup.marker(tags.opener)}'  # GLM-4.5 starts with a line break
            reply = f"{thought} {reply}" if turn.begun else f"({opener} {thought})? {reply}"
        return self._lark.text(reply or ANY_TEXT)

    def _reply(self, form: CallFormat) -> str:
        markup = self._markup
        after = {opener: self._after_opener(form, opener, self._tools) for opener in form.openers}
        marked = [f"{markup.marker(opener)} {after[opener]}" for opener in after if not form.starts_call(opener)]
        later = f"({GAP} {either(marked)})*" if self._parallel and form.separator is None else ""
        options = [self._block(form, "", self._tools)] if form.bare_start else []
        if self._turn.forced or self._answer:
            lead = LAYOUT if self._turn.forced else ""
            options += [f"{lead} {block} {later}" for block in marked]
            return either([*options, self._answer] if self._answer else options)
        # Text may not start as a call without an opener does, or that call would be free.
        text = rf"/[ \t\r\n]*([^ \t\r\n{re.escape(form.bare_start)}](?s:.*))?/" if form.bare_start else ANY_TEXT
        options += [f"{markup.text_up_to(opener, text)} {rest} {later}" for opener, rest in after.items()]
        return either([*options, text])

    def _after_opener(self, form: CallFormat, opener: str, tools: list[Arguments]) -> str:
        gap = "" if opener.endswith(("=", '"')) else GAP  # not within a tag
        return self._lark.rule(f"{gap} {self._block(form, opener, tools)}")

    def _block(self, form: CallFormat, opener: str, tools: list[Arguments]) -> str:
        """The calls and their closer."""
        if form.body == "named":
            calls = self._named_calls(form, opener, tools)
        elif form.body == "python":
            calls = self._python_calls(form, tools)
        else:
            calls = self._json_calls(form, tools)
        if form.closer and not form.bare_start:
            return f"{calls} {GAP} {self._markup.marker(form.closer)}"
        if form.wrapping()[1] or form.closer in self._turn.added_tokens:
            return f"{calls} {self._markup.marker(form.closer)}?"
        return calls

    def _json_calls(self, form: CallFormat, tools: list[Arguments]) -> str:
        calls = call = self._lark.rule(either(tool.as_json_call(form.arguments_key) for tool in tools))
        if form.separator and self._parallel:
            calls += f" ({literal(form.separator.strip())} {GAP} {call})*"
        return self._lark.rule(f'"[" {GAP} {calls} {GAP} "]"') if form.listed else calls

    def _python_calls(self, form: CallFormat, tools: list[Arguments]) -> str:
        def call_after(prefix: str) -> str:
            # The bracket is one lexeme with the name, or it could not be told from that of a JSON answer.
            return either(
                f"{literal(prefix + tool.unquoted_name())} {rest}" for tool, rest in zip(tools, rests, strict=True)
            )

        rests = [self._lark.rule(f'"(" {tool.as_python()} ")"') for tool in tools]
        calls = call_after("[" if form.listed else "")
        if form.separator and self._parallel:
            calls += f" {call_after(form.separator)}*"
        return self._lark.rule(f'{calls} "]"' if form.listed else calls)

    def _named_calls(self, form: CallFormat, opener: str, tools: list[Arguments]) -> str:
        loose = self._markup.loose
        middle = loose(form.middle)
        if form.id_marker in self._turn.added_tokens:
            middle = f"({loose(form.id_marker)} /[A-Za-z0-9]{{9}}/)? {middle}"
        if form.id_prefix:
            middle = f"/:[0-9]{{1,6}}/ {middle}"
        each = (f"{literal(form.id_prefix + tool.unquoted_name())} {middle} {_arguments(form, tool)}" for tool in tools)
        call = self._lark.rule(f"{either(each)} {loose(form.tail)}")
        calls = f"{loose(form.head_after(opener))} {call}"
        if self._parallel and form.separator is not None:
            calls += f" ({GAP} {loose(form.head)} {call})*"
        return calls

    def _messages(self, form: Channels) -> str:
        turn = self._turn
        markup = self._markup
        next_message = f"{markup.exact(form.start)} {markup.exact(form.role)}"
        aside_rest = self._lark.rule(f"{markup.text_up_to(form.message_ends[0])} {next_message}")
        # An aside is shown to the user, so it would spoil an answer.
        asides = [form.reasoning] if turn.forced or self._answer else [form.reasoning, form.aside]
        last_end = markup.exact(form.message_ends[0]) if form.ends_last_message else ""
        endings = []
        if not turn.forced:
            text = markup.text_up_to(form.message_ends[0]) if last_end else ANY_TEXT
            answer = f"{self._answer} {last_end}" if self._answer else text
            endings.append(f"{self._header(form, form.answer)} {answer}")
        if self._tools:
            calls = call = self._lark.rule(either(self._call_message(form, tool) for tool in self._tools))
            if self._parallel and not form.ends_at_call:
                calls += f" ({markup.exact(form.message_ends[0])} {next_message} {call})*"
            endings.append(f"{calls} {last_end}")
        messages = f"({either(map(markup.exact, asides))} {aside_rest})* {either(endings)}"
        if turn.begun is None:
            return messages
        if form.reasoning_sign in turn.begun:
            return f"{aside_rest} {messages}"
        if turn.forced:
            raise RequestError("A call cannot be forced in a message that has already begun", "tool_choice")
        return self._answer or ANY_TEXT

    def _call_message(self, form: Channels, tool: Arguments) -> str:
        header = either(self._header(form, header, tool.unquoted_name()) for header in form.call_headers)
        if form.call is None:
            return f"{header} {tool.as_json()}"
        one_call = form.call._replace(separator=None)
        opener = next(iter(one_call.openers), "")
        return f"{header} {self._markup.exact(opener)} {self._after_opener(one_call, opener, [tool])}"

    def _header(self, form: Channels, header: str, name: str = "") -> str:
        exact = self._markup.exact
        end = next(end for end in form.header_ends if header.endswith(end))
        content_type = f"{either(map(exact, form.content_types))}?" if form.content_types else ""
        return f"{exact(header.removesuffix(end).format(name=name))} {content_type} {exact(end)}"


def _arguments(form: CallFormat, tool: Arguments) -> str:
    if isinstance(form.arguments, Tags):
        return tool.as_tags(form.arguments)
    if isinstance(form.arguments, BareKeys):
        return tool.with_bare_keys(form.arguments.quote)
    return tool.as_json()
