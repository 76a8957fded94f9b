"""The grammar of a whole reply: free reasoning, then calls, a structured answer or text."""

import re

from greenroom.errors import RequestError
from greenroom.frontend.formats import descriptions as known
from greenroom.frontend.formats.arguments import ANY_TEXT, Arguments
from greenroom.frontend.formats.descriptions import CallFormat, Structure, Turn
from greenroom.frontend.formats.lark import JSON_SPACE, Lark, either, literal

GAP = f"/{JSON_SPACE}/?"


class TurnGrammar:
    def __init__(self, turn: Turn, parallel: bool, answer: Structure | None) -> None:
        self._turn, self._parallel, self._lark = turn, parallel, Lark()
        self._answer = self._lark.structure(answer) if answer and not turn.forced else None
        self._tools = [(tool.name, Arguments(self._lark, tool, turn.forced)) for tool in turn.tools]

    def text(self) -> str:
        turn = self._turn
        if turn.call_format is known.HARMONY:
            return self._lark.text(self._messages())
        reply = self._reply(turn.call_format) if turn.call_format else self._answer
        if tags := turn.think_tags:
            thought = f"{self._text_up_to(tags.closer)} /\\n{{1,2}}/?"
            reply = f"{thought} {reply}" if turn.begun else f"({self._marker(tags.opener)} {thought})? {reply}"
        return self._lark.text(reply or ANY_TEXT)

    def _marker(self, marker: str) -> str:
        token = self._turn.added_tokens.get(marker)
        return self._lark.rule(literal(marker), lazy=True) if token is None else f"<[{token}]>"

    def _text_up_to(self, marker: str, text: str = ANY_TEXT) -> str:
        """The parser cannot tell a marker's token from its spelling, so here too the spelling counts."""
        spelled = self._lark.rule(f"{text} {literal(marker)}", lazy=True)
        return either([spelled, f"{text} {self._marker(marker)}"]) if marker in self._turn.added_tokens else spelled

    def _reply(self, form: CallFormat) -> str:
        tokens = self._turn.added_tokens
        calls, later = self._calls(form), ""
        if form.closer and not form.bare_start:
            calls += f" {GAP} {self._marker(form.closer)}"
        elif form.closer in tokens:
            calls += f" {self._marker(form.closer)}?"
        after = {opener: self._lark.rule(f"{GAP} {calls}") for opener in form.openers}
        if form.body == "xml":  # its first opener is an outer tag, and its second the start of the call itself
            after = {form.openers[0]: f"{GAP} {literal(known.FUNCTION)} {calls}", known.FUNCTION: calls}
        marked = [f"{self._marker(opener)} {rest}" for opener, rest in after.items() if opener != known.FUNCTION]
        if self._parallel and not form.bare_start and form.body != "json_list":
            later = f"({GAP} {either(marked)})*"
        options = [calls] if form.bare_start else []
        if self._turn.forced or self._answer:
            options += [*marked, self._answer] if self._answer else marked
            return either(f"{option} {later}" if option != self._answer else option for option in options)
        # Text may not start as a call without an opener does, or that call would be free.
        text = rf"/[ \t\r\n]*([^ \t\r\n{re.escape(form.bare_start)}](?s:.*))?/" if form.bare_start else ANY_TEXT
        options += [f"{self._text_up_to(opener, text)} {rest} {later}" for opener, rest in after.items()]
        return either([*options, text])

    def _calls(self, form: CallFormat) -> str:
        """What stands between an opener and its closer."""
        lark = self._lark
        if form.body == "xml":
            end = literal(known.FUNCTION_END)
            return lark.rule(either(f'{self._name(*tool)} ">\\n" {tool[1].as_xml()} {end}' for tool in self._tools))
        if form.body == "named":
            has_id = known.CALL_ID in self._turn.added_tokens
            middle = f"({self._marker(known.CALL_ID)} /[A-Za-z0-9]{{9}}/)? " * has_id + self._marker(known.ARGS)
            return lark.rule(either(f"{self._name(*tool)} {middle} {tool[1].as_json()}" for tool in self._tools))
        if form.body == "python":
            # The bracket is one lexeme with the name, or it could not be told from that of a JSON answer.
            tails = [(tool, lark.rule(f'"(" {tool[1].as_python()} ")"')) for tool in self._tools]
            first, later = (either(f"{self._name(*tool, gap)} {tail}" for tool, tail in tails) for gap in ("[", ", "))
            return lark.rule(f'{first} {later + "*" if self._parallel else ""} "]"')
        call = lark.rule(either(arguments.as_json_call(form.arguments_key) for _, arguments in self._tools))
        separator = "," if form.body == "json_list" else form.separator
        calls = f"{call} ({literal(separator)} {GAP} {call})*" if separator and self._parallel else call
        return lark.rule(f'"[" {GAP} {calls} {GAP} "]"') if form.body == "json_list" else calls

    def _name(self, name: str, arguments: Arguments, prefix: str = "") -> str:
        return literal(prefix + arguments.unquoted(name, known.NAME.fullmatch))

    def _messages(self) -> str:
        """gpt-oss ends its turn at the first call."""
        turn, lark = self._turn, self._lark
        channel, message = self._marker(known.CHANNEL), self._marker(known.MESSAGE)
        aside_rest = lark.rule(f'{self._text_up_to(known.END)} {self._marker(known.START)} "assistant"')
        # Commentary without a recipient is shown to the user, so it would spoil an answer.
        asides = '"analysis"' if turn.forced or self._answer else '("analysis" | "commentary")'
        content_type = f'(" json" | " "? {self._marker(known.CONSTRAIN)} "json")?'
        endings = [] if turn.forced else [f'{channel} "final" {content_type} {message} {self._answer or ANY_TEXT}']
        for name, arguments in self._tools:
            recipient, commentary = self._name(name, arguments, " to=functions."), f'{channel} "commentary"'
            header = either([f"{recipient} {commentary}", f"{commentary} {recipient}"])
            endings.append(f"{header} {content_type} {message} {arguments.as_json()}")
        messages = f"({channel} {asides} {message} {aside_rest})* {either(endings)}"
        if turn.begun is None:
            return messages
        if f"{known.CHANNEL}analysis" in turn.begun:
            return f"{aside_rest} {messages}"
        if turn.forced:
            raise RequestError("A call cannot be forced in a message that has already begun", "tool_choice")
        return self._answer or ANY_TEXT
