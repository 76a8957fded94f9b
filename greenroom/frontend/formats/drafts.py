"""Calls that a model writes before it has closed its reasoning.

Some are only thought about. Those that end the reasoning are meant, unless the reply goes on to make calls of its own.
That is known only at its end, so until then they are held.
"""

from collections.abc import Callable, Container

from greenroom.frontend.formats.pieces import Parser, Piece, Prose


class Draft:
    def __init__(self, reasoning: Prose, tool_names: Container[str], new_parser: Callable[[], Parser]) -> None:
        self._reasoning = reasoning
        self._tool_names = tool_names
        self._new_parser = new_parser
        self._parser: Parser | None = None
        self._written: list[str] = []
        self._pieces: list[Piece] = []
        self.broken_off = False

    def open(self, opener: str) -> None:
        self._parser = self._parser or self._new_parser()
        self.say(opener)

    def say(self, text: str) -> None:
        """Take the next text of the reasoning."""
        if self._parser is None:
            self._reasoning.say(text)
            return
        self._written.append(text)
        self._keep(self._parser.push(text))

    def drop(self) -> None:
        """What was held is reasoning after all."""
        self._reasoning.say("".join(self._written))
        self._parser = None
        self._written = []
        self._pieces = []

    def finish(self, may_be_cut: bool) -> list[Piece]:
        """The calls that were meant. An unfinished one counts only if the output ended within it."""
        if parser := self._parser:
            self._keep(parser.finish())
            if not self._pieces or (parser.broken_off and not may_be_cut):
                self.drop()
            else:
                self.broken_off = parser.broken_off
        return self._pieces

    def _keep(self, pieces: list[Piece]) -> None:
        self._pieces += pieces
        if any(kind == "text" or (kind == "call" and text not in self._tool_names) for kind, text in pieces):
            self.drop()
