"""Splits a reply into text, reasoning and tool calls while it is being written."""

import re
from contextlib import suppress

from greenroom.frontend.formats.calls import CallReader
from greenroom.frontend.formats.descriptions import NAME, CallFormat, Channels, ThinkTags, Turn
from greenroom.frontend.formats.drafts import Draft
from greenroom.frontend.formats.pieces import Piece, Prose
from greenroom.frontend.formats.reader import EndedError, MismatchError, Reader, Reading, discard

LINE_BREAKS = re.compile("\n*")


class FormatParser:
    """The `Parser` for the formats of the catalog."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._reader = Reader()
        self._pieces: list[Piece] = []
        self._text, self._reasoning = Prose("text", self._pieces), Prose("reasoning", self._pieces)
        self._current = self._text
        names = {tool.name for tool in turn.tools}
        self._draft = Draft(self._reasoning, names, lambda: FormatParser(turn._replace(think_tags=None)))
        self._calls = CallReader(turn, self._reader, self._pieces, self._text, before_call=self._draft.drop)
        self._reading = self._reply()
        self.broken_off = False

    def push(self, text: str) -> list[Piece]:
        self._reader.feed(text)
        next(self._reading, None)
        pieces = self._pieces.copy()
        self._pieces.clear()
        return pieces

    def finish(self) -> list[Piece]:
        self._reader.ended = True
        return self.push("")

    def _reply(self) -> Reading[None]:
        turn = self._turn
        reader = self._reader
        calls = self._calls
        with suppress(EndedError):
            if isinstance(turn.call_format, Channels):
                yield from self._messages(turn.call_format)
            if turn.think_tags:
                yield from self._thought(turn.think_tags)
            if isinstance(turn.call_format, CallFormat):
                yield from calls.blocks(turn.call_format)
            yield from reader.until((), self._text.say)
        held = reader.stop_recording() + reader.rest()
        if self._current is self._reasoning:
            self._draft.say(held)
        elif turn.forced and held.strip():
            calls.cut_before_name = True  # half an opener, since the grammar allows no text
        else:
            self._text.say(held)
        drafted = self._draft.finish(may_be_cut=self._current is self._reasoning)
        if drafted:
            self._current.interrupt()
        self._current.finish()
        self._pieces += drafted
        self.broken_off = calls.broken_off or self._draft.broken_off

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
        markers = tags.closer, *self._openers_in_thought()
        while (marker := (yield from reader.until(markers, self._draft.say))) != tags.closer:
            self._draft.open(marker)
        self._current = self._text
        yield from reader.run(LINE_BREAKS, discard)  # not spaces, which may indent the answer

    def _openers_in_thought(self) -> tuple[str, ...]:
        """A grammar leaves the reasoning free, so a call in there would escape it."""
        turn = self._turn
        if not isinstance(turn.call_format, CallFormat) or turn.forced or any(tool.strict for tool in turn.tools):
            return ()
        return turn.call_format.openers

    def _messages(self, form: Channels) -> Reading[None]:
        header = self._turn.begun
        ends = (*form.message_ends, form.start)
        while True:
            if header is None:
                header = yield from self._header(form)
            recipient = form.recipient.search(header)
            if recipient and self._turn.tools and (recipient["certain"] or recipient["name"] in self._calls.schemas):
                yield from self._call_message(form, recipient["name"], ends)
            else:
                self._current = self._reasoning if form.reasoning_sign in header else self._text
                yield from self._reader.until(ends, self._current.say)
                self._current.interrupt()
            header = None
            self._current = self._text

    def _call_message(self, form: Channels, name: str, ends: tuple[str, ...]) -> Reading[None]:
        earlier = self._calls.opened
        try:
            if form.call:
                yield from self._calls.blocks(form.call, ends)
                return
            with suppress(MismatchError):
                yield from self._calls.call_with_json(name)
                yield from self._reader.until(ends, self._text.say)
        except EndedError:
            self._reader.rest()
            self._calls.cut_before_name |= self._calls.opened == earlier
            raise

    def _header(self, form: Channels) -> Reading[str]:
        """Empty if the model goes straight to its text."""
        reader = self._reader
        reader.record()
        yield from reader.skip_space()
        if not form.header_starts:
            yield from reader.word(NAME)
        has_header = yield from reader.peek(form.start, *form.header_starts, *form.header_ends)
        parts = [reader.stop_recording()]
        if not has_header:
            self._text.say(parts[0])
            return ""
        try:
            end = yield from reader.until(form.header_ends, parts.append)
        except EndedError:
            reader.rest()
            self._calls.cut_before_name |= self._is_for_tool(form, "".join(parts))
            raise
        return "".join(parts) + end

    def _is_for_tool(self, form: Channels, half_header: str) -> bool:
        half_header = half_header.lstrip().removeprefix(form.start).removeprefix(form.role)
        headers = form.reasoning, form.answer, form.aside
        return bool(self._turn.tools) and not any(header.strip().startswith(half_header.strip()) for header in headers)
