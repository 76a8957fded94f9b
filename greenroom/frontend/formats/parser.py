"""Splits a reply into text, reasoning and tool calls while it is being written."""

import re
from contextlib import suppress

from greenroom.frontend.formats.calls import CallReader
from greenroom.frontend.formats.descriptions import (
    CHANNEL,
    HARMONY,
    MESSAGE,
    MESSAGE_ENDS,
    START,
    CallFormat,
    ThinkTags,
    Turn,
)
from greenroom.frontend.formats.pieces import Piece, Prose
from greenroom.frontend.formats.reader import SPACES, EndedError, MismatchError, Reader, Reading, discard

RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


class Parser:
    """One per choice. However the output is cut into pushes, the pieces join to the same."""

    def __init__(self, turn: Turn) -> None:
        self._turn, self._reader = turn, Reader()
        self._pieces: list[Piece] = []
        self._text, self._reasoning = Prose("text", self._pieces), Prose("reasoning", self._pieces)
        self._current = self._text
        self._calls = CallReader(turn, self._reader, self._pieces, self._text)
        self._reading = self._reply()
        self.broken_off = False  # after `finish`: a call was left unfinished

    @property
    def calls(self) -> int:
        return self._calls.opened

    def push(self, text: str) -> list[Piece]:
        self._reader.feed(text)
        next(self._reading, None)
        pieces = self._pieces.copy()
        self._pieces.clear()
        return pieces

    def finish(self) -> list[Piece]:
        """The output has ended, wherever that was. Releases what was held."""
        self._reader.ended = True
        return self.push("")

    def _reply(self) -> Reading[None]:
        turn, reader, calls = self._turn, self._reader, self._calls
        with suppress(EndedError):
            if turn.call_format is HARMONY:
                yield from self._messages()
            if turn.think_tags:
                yield from self._thought(turn.think_tags)
            if turn.call_format:
                yield from self._text_and_calls(turn.call_format)
            yield from reader.until((), self._text.say)
        held = reader.stop_recording() + reader.rest()
        if turn.forced and self._current is self._text and held.strip():
            calls.cut_before_name = True  # half an opener, since the grammar allows no text
        else:
            self._current.say(held)
        self._current.finish()
        self.broken_off = calls.cut_before_name or calls.opened > calls.completed

    def _thought(self, tags: ThinkTags) -> Reading[None]:
        reader = self._reader
        if self._turn.begun is None:
            reader.record()
            yield from reader.skip_space()
            opener = yield from reader.take(tags.opener)
            space = reader.stop_recording()
            if not opener:
                self._text.say(space)
                return
        self._current = self._reasoning
        self._reasoning.interrupt()
        yield from reader.until((tags.closer,), self._reasoning.say)
        self._current = self._text
        yield from reader.run(re.compile("\n*"), discard)  # not spaces, which may indent the answer

    def _text_and_calls(self, form: CallFormat) -> Reading[None]:
        reader, calls = self._reader, self._calls
        marker = ""
        if (yield from reader.run(SPACES, self._text.say)) != form.bare_start:
            marker = yield from reader.until(form.openers, self._text.say)
        while True:
            earlier = calls.opened
            yield from calls.block(form, marker)
            if form.closer and calls.opened > earlier:
                try:
                    marker = yield from reader.until((*form.openers, form.closer), self._text.say)
                except EndedError:
                    if form.closer.startswith(reader.text[reader.at :]):
                        reader.rest()
                    raise
                if marker != form.closer:
                    continue
                self._text.interrupt()
            marker = yield from reader.until(form.openers, self._text.say)

    def _messages(self) -> Reading[None]:
        """gpt-oss writes messages. The header of each says whom it is for, before or after its channel."""
        reader = self._reader
        header = self._turn.begun
        while True:
            if header is None:
                header = yield from self._header()
            recipient = RECIPIENT.search(header)
            is_reasoning = f"{CHANNEL}analysis" in header
            if recipient and self._turn.tools and ("to=functions." in header or recipient[1] in self._calls.schemas):
                with suppress(MismatchError):
                    yield from self._arguments_message(recipient[1])
            else:
                self._current = self._reasoning if is_reasoning else self._text
                yield from reader.until(MESSAGE_ENDS, self._current.say)
                self._current.interrupt()
            header = None
            self._current = self._text

    def _arguments_message(self, name: str) -> Reading[None]:
        try:
            yield from self._calls.call_with_json(name)
            yield from self._reader.until(MESSAGE_ENDS, self._text.say)
        except EndedError:
            self._reader.rest()
            raise

    def _header(self) -> Reading[str]:
        """Empty if the model goes straight to its text."""
        reader = self._reader
        reader.record()
        yield from reader.skip_space()
        start = yield from reader.take(START, CHANNEL, "to=", "assistant to=", "assistant" + CHANNEL)
        space = reader.stop_recording()
        if not start:
            self._text.say(space)
            return ""
        parts = [start]
        try:
            yield from reader.until((MESSAGE,), parts.append)
        except EndedError:
            reader.rest()
            self._calls.cut_before_name = "to=" in "".join(parts)
            raise
        return "".join(parts)
