"""What the parser gives out."""

from typing import Literal, NamedTuple, Protocol

from greenroom.frontend.formats.reader import WHITESPACE


class Piece(NamedTuple):
    """A "call" opens the next call and holds its whole name. The "arguments" after it join to a JSON object."""

    kind: Literal["text", "reasoning", "call", "arguments"]
    text: str


class Parser(Protocol):
    """One per choice. However the output is cut into pushes, the pieces join to the same."""

    broken_off: bool  # after `finish`: a call was left unfinished

    def push(self, text: str) -> list[Piece]: ...

    def finish(self) -> list[Piece]:
        """The output has ended, wherever that was. Releases what was held."""


class Prose:
    """Text or reasoning. Whitespace is held until words follow, because next to a marker it is only layout."""

    def __init__(self, kind: Literal["text", "reasoning"], pieces: list[Piece]) -> None:
        self._kind = kind
        self._pieces = pieces
        self._space: list[str] = []
        self._has_words = self._after_marker = False

    def say(self, text: str) -> None:
        words = text.rstrip(WHITESPACE)
        trailing = text[len(words) :]
        if words:
            if self._space:
                words = "".join(self._space) + words
                self._space.clear()
            if not self._has_words:
                self._has_words, words = True, words.lstrip(WHITESPACE) if self._after_marker else words
            self._after_marker = False
            self._pieces.append(Piece(self._kind, words))
        if trailing:
            self._space.append(trailing)

    def interrupt(self) -> None:
        """A marker stands here. The words on its two sides stay apart, and whitespace between markers goes."""
        self._space = [self._space[0] if self._after_marker else "".join(self._space) or "\n"]
        self._after_marker = True

    def finish(self) -> None:
        if self._space and not self._after_marker:
            self._pieces.append(Piece(self._kind, "".join(self._space)))
