"""Reads tool calls, from just after the marker that opens them."""

from json.encoder import encode_basestring as quoted

from greenroom.frontend.formats.descriptions import (
    ARGS,
    CALL_ID,
    FUNCTION,
    FUNCTION_END,
    NAME,
    PARAMETER,
    XML_NAME,
    CallFormat,
    Turn,
)
from greenroom.frontend.formats.pieces import Piece, Prose
from greenroom.frontend.formats.reader import WHITESPACE, EndedError, MismatchError, Reader, Reading, Sink, discard
from greenroom.frontend.formats.schemas import parameter_schema, shape_of
from greenroom.frontend.formats.values import json_text, json_value, python_value, unquoted, xml_value


class CallReader:
    def __init__(self, turn: Turn, reader: Reader, pieces: list[Piece], prose: Prose) -> None:
        self._turn, self._reader, self._pieces, self._prose = turn, reader, pieces, prose
        self.schemas = {tool.name: tool.parameters or {} for tool in turn.tools}
        self.opened = self.completed = 0
        self.cut_before_name = False
        self._certain = False  # that a call is meant; until then, an unknown name makes it text

    def block(self, form: CallFormat, opener: str) -> Reading[None]:
        """The calls after one opener. What proves to be no call comes out as text."""
        reader, earlier = self._reader, self.opened
        self._certain = bool(opener) or self._turn.forced
        reader.record(opener)
        try:
            if form.body == "xml":
                yield from self._xml_call(opener)
            elif form.body == "python":
                yield from self._python_calls()
            elif ARGS in form.inner_markers and (yield from reader.skip_space()) not in "[{":
                yield from self._named_call()
            else:
                yield from self._json_calls()
        except MismatchError:
            pass
        except EndedError:
            in_head = reader.recorded is not None
            head = reader.stop_recording() + reader.rest()
            begun = bool(head.removeprefix(opener).strip(WHITESPACE + ",;"))
            if self.opened > earlier:
                self.cut_before_name = in_head and begun
            elif self._turn.forced or (opener and begun) or opener in self._turn.added_tokens:
                self.cut_before_name = True
            else:
                self._prose.say(head)
            raise
        self._prose.say(reader.stop_recording())

    def call_with_json(self, name: str) -> Reading[None]:
        self._open(name)
        yield from self._json_arguments(self._write)
        self.completed += 1

    def _check(self, name: str | None) -> str:
        if not name or not (self._certain or name in self.schemas):
            raise MismatchError
        return name

    def _open(self, name: str) -> None:
        self._reader.stop_recording()
        self._prose.interrupt()
        self._pieces.append(Piece("call", name))
        self.opened += 1
        self._certain = True

    def _write(self, text: str) -> None:
        self._pieces.append(Piece("arguments", text))

    def _close(self, last_arguments: str) -> None:
        self._write(last_arguments)
        self.completed += 1

    def _json_calls(self) -> Reading[None]:
        reader = self._reader
        yield from reader.skip_space()
        in_list = yield from reader.take("[")
        while True:
            yield from self._json_call()
            if (yield from self._list_ends(bool(in_list))):
                return

    def _list_ends(self, in_list: bool) -> Reading[bool]:
        """Read what stands after a call. It is text, unless it ends the list or another call follows."""
        reader = self._reader
        reader.record()
        yield from reader.skip_space()
        yield from reader.take(",", ";")
        if (yield from reader.skip_space()) != "]" or not in_list:
            return False
        reader.at += 1
        reader.stop_recording()
        return True

    def _json_call(self) -> Reading[None]:
        """The keys may come in any order. Arguments that come before the name wait for it."""
        reader, earlier = self._reader, self.opened
        name, has_arguments = "", False
        early: list[str] = []
        yield from reader.expect("{")
        while (first := (yield from reader.skip_space())) == '"':
            key = unquoted((yield from json_text(reader)))
            yield from reader.expect(":")
            if key == "name" and not name:
                name = self._check(unquoted((yield from json_text(reader))))
                if self._certain or has_arguments:
                    self._open(name)
                if has_arguments:
                    self._close("".join(early))
            elif key in ("arguments", "parameters") and not has_arguments:
                has_arguments = True
                if name and self.opened == earlier:
                    self._open(name)
                yield from self._json_arguments(self._write if name else early.append)
                self.completed += bool(name)
            elif self._certain or key in ("type", "id"):
                yield from json_value(reader, discard)
            else:
                raise MismatchError
            yield from reader.skip_space()
            yield from reader.take(",")
        if first != "}" or not name:
            raise MismatchError
        reader.at += 1
        if self.opened == earlier:
            self._open(name)
        if not has_arguments:
            self._close("{}")

    def _json_arguments(self, write: Sink) -> Reading[None]:
        if (yield from self._reader.skip_space()) == "{":
            yield from json_value(self._reader, write)
            return
        written = yield from json_text(self._reader)
        content = unquoted(written)
        arguments = (written if content is None else content).strip()
        write("{}" if arguments in ("", "null", "[]") else arguments)

    def _named_call(self) -> Reading[None]:
        reader = self._reader
        name = self._check((yield from reader.word(NAME)))
        if (yield from reader.take(CALL_ID)):
            yield from reader.word(NAME)
        if not (yield from reader.take(ARGS)) and (yield from reader.skip_space()) != "{":
            raise MismatchError
        yield from self.call_with_json(name)

    def _xml_call(self, opener: str) -> Reading[None]:
        reader = self._reader
        if opener != FUNCTION:
            yield from reader.expect(FUNCTION)
        self._certain = self._turn.forced or opener != FUNCTION
        name = self._check((yield from self._xml_name()))
        self._open(name)
        schema, gap = self.schemas.get(name, {}), "{"
        while (yield from reader.expect(PARAMETER, FUNCTION_END)) == PARAMETER:
            key = yield from self._xml_name()
            self._write(f"{gap}{quoted(key)}: ")
            yield from xml_value(reader, self._write, shape_of(parameter_schema(key, schema), schema))
            gap = ", "
        self._close("{}" if gap == "{" else "}")

    def _xml_name(self) -> Reading[str]:
        name = yield from self._reader.word(XML_NAME)
        yield from self._reader.expect(">")
        return name

    def _python_calls(self) -> Reading[None]:
        reader = self._reader
        yield from reader.expect("[")
        while True:
            yield from reader.skip_space()
            name = self._check((yield from reader.word(NAME)))
            yield from reader.expect("(")
            key, gap = (yield from self._python_key()), "{"
            self._open(name)
            while key:
                self._write(f"{gap}{quoted(key)}: ")
                yield from python_value(reader, self._write)
                gap = ", "
                key = (yield from self._python_key()) if (yield from reader.expect(",", ")")) == "," else ""
            self._close("{}" if gap == "{" else "}")
            if (yield from self._list_ends(in_list=True)):
                return

    def _python_key(self) -> Reading[str]:
        """Empty at the end of the call."""
        yield from self._reader.skip_space()
        key = yield from self._reader.word(NAME)
        yield from self._reader.expect("=" if key else ")")
        return key
