"""Reading from text that is still being written.

A `Reading` is a generator that yields whenever it needs more text. None decides anything before the text settles
it, so results do not depend on how the text was cut. None goes back further than a few tags, so the
time is linear.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

WHITESPACE = " \t\r\n"
SPACES = re.compile(f"[{WHITESPACE}]*")


class EndedError(Exception):
    """The output ended while more was expected."""


class MismatchError(Exception):
    """The output does not follow the format."""


def discard(text: str) -> None:
    pass


class Reader:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False
        self.recorded: list[str] | None = None
        self._recorded_to = 0

    def feed(self, text: str) -> None:
        if self.recorded is not None:
            self.recorded.append(self.text[self._recorded_to : self.at])
            self._recorded_to = 0
        self.text, self.at = self.text[self.at :] + text, 0

    def record(self, start: str = "") -> None:
        """Keep what is read from here on, in case it turns out to be plain text."""
        self.recorded, self._recorded_to = [start], self.at

    def stop_recording(self) -> str:
        recorded, self.recorded = self.recorded, None
        return "" if recorded is None else "".join(recorded) + self.text[self._recorded_to : self.at]

    def rest(self) -> str:
        text, self.at = self.text[self.at :], len(self.text)
        return text

    def unread(self, text: str) -> None:
        """Step back over the text that has just been read."""
        self.at -= len(text)

    def more(self) -> Reading[None]:
        if self.ended:
            raise EndedError
        yield

    def ahead(self, length: int) -> Reading[str]:
        while len(self.text) < self.at + length:
            yield from self.more()
        return self.text[self.at : self.at + length]

    def run(self, characters: re.Pattern[str], sink: Sink) -> Reading[str]:
        """Pass on a run of characters, and look at the one after it."""
        while True:
            if (match := characters.match(self.text, self.at)) and match[0]:
                self.at = match.end()
                sink(match[0])
            if self.at < len(self.text):
                return self.text[self.at]
            yield from self.more()

    def word(self, characters: re.Pattern[str]) -> Reading[str]:
        parts: list[str] = []
        yield from self.run(characters, parts.append)
        return "".join(parts)

    def skip_space(self) -> Reading[str]:
        return self.run(SPACES, discard)

    def take(self, *options: str) -> Reading[str]:
        """Read the first of the options that comes next, if any does."""
        for option in options:
            while not self.text.startswith(option, self.at):
                if not option.startswith(self.text[self.at : self.at + len(option)]):
                    break
                yield from self.more()
            else:
                self.at += len(option)
                return option
        return ""

    def peek(self, *options: str) -> Reading[str]:
        found = yield from self.take(*options)
        self.unread(found)
        return found

    def look_ahead(self, test: Reading[bool]) -> Reading[bool]:
        """Run a test on what comes next, and leave that unread. No recording may be under way."""
        self.record()
        try:
            passed = yield from test
        except MismatchError:
            passed = False
        except EndedError:
            self.stop_recording()
            raise
        self.text, self.at = self.stop_recording() + self.text[self.at :], 0
        return passed

    def expect_all(self, words: tuple[str, ...]) -> Reading[None]:
        for word in words:
            yield from self.expect(word)

    def expect(self, *options: str) -> Reading[str]:
        yield from self.skip_space()
        if found := (yield from self.take(*options)):
            return found
        raise MismatchError

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Pass on the text up to the first of the markers, and read that marker."""
        search = _markers_or_their_starts(markers).search
        while True:
            text = self.text
            start = self.at
            match = search(text, start)
            self.at = end = match.start() if match else len(text)
            if end > start:
                sink(text[start:end])
            if match and match[0] in markers:
                self.at = match.end()
                return match[0]
            if self.ended:
                raise EndedError
            yield


@functools.cache
def _markers_or_their_starts(markers: tuple[str, ...]) -> re.Pattern[str]:
    starts = {re.escape(marker[:length]) + r"\Z" for marker in markers for length in range(1, len(marker))}
    return re.compile("|".join([*map(re.escape, markers), *starts]) or "(?!)")
