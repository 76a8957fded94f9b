"""Reads tool calls, and the text around them."""

import re
from collections.abc import Callable
from json.encoder import encode_basestring as quoted

from greenroom.frontend.formats.descriptions import NAME, TAG_NAME, BareKeys, CallFormat, Tags, Turn, words
from greenroom.frontend.formats.pieces import Piece, Prose
from greenroom.frontend.formats.reader import (
    SPACES,
    WHITESPACE,
    EndedError,
    MismatchError,
    Reader,
    Reading,
    Sink,
    discard,
)
from greenroom.frontend.formats.tagged import TaggedArguments
from greenroom.frontend.formats.values import json_text, json_value, python_value, unquoted

CALL_NUMBER = re.compile(r":[0-9]+$")


class CallReader:
    def __init__(
        self, turn: Turn, reader: Reader, pieces: list[Piece], prose: Prose, before_call: Callable[[], None]
    ) -> None:
        self._turn = turn
        self._reader = reader
        self._pieces = pieces
        self._prose = prose
        self._before_call = before_call
        self.schemas = {tool.name: tool.parameters or {} for tool in turn.tools}
        self._strict = {tool.name for tool in turn.tools if tool.strict}
        self.opened = self.completed = 0
        self.cut_before_name = False
        self._certain = False  # that a call is meant; until then, an unknown name makes it text

    @property
    def broken_off(self) -> bool:
        return self.cut_before_name or self.opened > self.completed

    def blocks(self, form: CallFormat, ends: tuple[str, ...] = ()) -> Reading[None]:
        """Text and blocks of calls, up to one of the `ends`."""
        reader = self._reader
        say = self._prose.say
        markers = (*form.openers, *ends)
        marker = ""
        if (yield from reader.run(SPACES, say)) != form.bare_start:
            marker = yield from reader.until(markers, say)
        while marker not in ends:
            earlier = self.opened
            yield from self._block(form, marker)
            if form.closer and self.opened > earlier:
                marker = yield from self._until_closer(form.closer, markers)
                if marker != form.closer:
                    continue
                self._prose.interrupt()
            marker = yield from reader.until(markers, say)

    def _until_closer(self, closer: str, others: tuple[str, ...]) -> Reading[str]:
        reader = self._reader
        try:
            return (yield from reader.until((*others, closer), self._prose.say))
        except EndedError:
            if closer.startswith(reader.text[reader.at :]):
                reader.rest()
            raise

    def _block(self, form: CallFormat, opener: str) -> Reading[None]:
        """The calls after one opener. What proves to be no call comes out as text."""
        reader = self._reader
        earlier = self.opened
        self._certain = bool(opener) or self._turn.forced
        reader.record(opener)
        try:
            if form.body == "python":
                yield from self._python_calls(form)
            elif form.body == "json" or (form.id_marker and (yield from reader.skip_space()) in "[{"):
                yield from self._json_calls(form)  # Mistral's newer models may still write the older list
            else:
                yield from self._named_calls(form, opener)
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
        self._before_call()
        self._pieces.append(Piece("call", name))
        self.opened += 1
        self._certain = True

    def _write(self, text: str) -> None:
        self._pieces.append(Piece("arguments", text))

    def _close(self, last_arguments: str) -> None:
        self._write(last_arguments)
        self.completed += 1

    def _json_calls(self, form: CallFormat) -> Reading[None]:
        reader = self._reader
        yield from reader.skip_space()
        in_list = yield from reader.take("[")
        while True:
            yield from self._json_call(form)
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

    def _json_call(self, form: CallFormat) -> Reading[None]:
        """The keys may come in any order. Arguments that come before the name wait for it."""
        reader = self._reader
        earlier = self.opened
        name = ""
        has_arguments = False
        early: list[str] = []
        loose: list[str] = []  # members beside the name, where some models put the arguments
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
            elif key in ("arguments", "parameters", form.arguments_key) and not has_arguments:
                has_arguments = True
                if name and self.opened == earlier:
                    self._open(name)
                yield from self._json_arguments(self._write if name else early.append)
                self.completed += bool(name)
            elif key in ("type", "id"):
                yield from json_value(reader, discard)
            elif self._certain:
                value = yield from json_text(reader)
                loose.append(f"{quoted(key or '')}: {value}")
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
            self._close("{" + ", ".join(loose) + "}")

    def _json_arguments(self, write: Sink) -> Reading[None]:
        if (yield from self._reader.skip_space()) == "{":
            yield from json_value(self._reader, write)
            return
        written = yield from json_text(self._reader)
        content = unquoted(written)
        arguments = (written if content is None else content).strip()
        write("{}" if arguments in ("", "null", "[]") else arguments)

    def _named_calls(self, form: CallFormat, opener: str) -> Reading[None]:
        if form.starts_call(opener):
            self._certain = self._turn.forced or opener in self._turn.added_tokens
        yield from self._named_call(form, form.head_after(opener))
        while form.separator is not None:
            self._reader.record()
            yield from self._named_call(form, form.head)

    def _named_call(self, form: CallFormat, head: str) -> Reading[None]:
        reader = self._reader
        yield from reader.expect_all(words(head))
        name = yield from self._name(form)
        self._open(name)
        if isinstance(form.arguments, Tags):
            enforced = self._turn.forced or name in self._strict
            arguments = TaggedArguments(reader, form, form.arguments, self.schemas.get(name, {}), enforced)
            yield from arguments.read(self._write)
        elif isinstance(form.arguments, BareKeys):
            yield from python_value(reader, self._write, form.arguments.quote)
        else:
            yield from self._json_arguments(self._write)
        self.completed += 1
        yield from self._tail(form)

    def _name(self, form: CallFormat) -> Reading[str]:
        """The name, and what stands between it and the arguments."""
        reader = self._reader
        arguments = form.arguments
        yield from reader.skip_space()
        name = yield from reader.word(TAG_NAME if isinstance(arguments, Tags) and form.middle else NAME)
        if form.id_prefix:
            name = CALL_NUMBER.sub("", name.removeprefix(form.id_prefix))
        self._check(name)
        if form.id_marker and (yield from reader.take(form.id_marker)):
            yield from reader.word(NAME)
        following = yield from reader.skip_space()
        if isinstance(arguments, Tags) and not form.middle:
            # Only what follows tells such a name from a word in a text about the tags.
            tail = words(form.tail)[:1] if name in self.schemas else ()
            if not (yield from reader.peek(words(arguments.before_key)[0], *tail)):
                raise MismatchError
        elif following != "{":
            if not form.middle:
                raise MismatchError
            yield from reader.expect_all(words(form.middle))
        return name

    def _tail(self, form: CallFormat) -> Reading[None]:
        """The call is whole without it, so a part that is missing does no harm."""
        for word in words(form.tail):
            yield from self._reader.skip_space()
            yield from self._reader.take(word)

    def _python_calls(self, form: CallFormat) -> Reading[None]:
        reader = self._reader
        if form.listed:
            yield from reader.expect("[")
        while True:
            yield from reader.skip_space()
            name = self._check((yield from reader.word(NAME)))
            yield from reader.expect("(")
            key = yield from self._python_key()
            gap = "{"
            self._open(name)
            while key:
                self._write(f"{gap}{quoted(key)}: ")
                yield from python_value(reader, self._write)
                gap = ", "
                key = (yield from self._python_key()) if (yield from reader.expect(",", ")")) == "," else ""
            self._close("{}" if gap == "{" else "}")
            if (yield from self._list_ends(form.listed)):
                return

    def _python_key(self) -> Reading[str]:
        """Empty at the end of the call."""
        yield from self._reader.skip_space()
        key = yield from self._reader.word(NAME)
        yield from self._reader.expect("=" if key else ")")
        return key
