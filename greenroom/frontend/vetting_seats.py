"""Decides whose grammar is tried next, when more are waiting than may be tried at once."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Seats:
    """A free seat goes in turn to the newest, the smallest and the oldest of those who wait.

    Nothing tells clients apart, nor a slow grammar from a quick one before it is tried. This way a burst of grammars
    does not hold up one that comes after it, a stream of large ones does not hold up a small one, and none starves.
    """

    def __init__(self, count: int) -> None:
        self._free = count
        self._waiting: dict[asyncio.Future[None], int] = {}  # their sizes, from the oldest on
        self._rules = itertools.cycle(["newest", "smallest", "oldest"])

    @asynccontextmanager
    async def taken(self, size: int) -> AsyncIterator[None]:
        turn = asyncio.get_running_loop().create_future()
        self._waiting[turn] = size
        self._hand_out()
        try:
            await turn
            yield
        finally:
            self._waiting.pop(turn, None)
            if turn.done() and not turn.cancelled():
                self._free += 1
                self._hand_out()

    def _hand_out(self) -> None:
        while self._free and self._waiting:
            turn = self._next()
            del self._waiting[turn]
            if not turn.cancelled():
                self._free -= 1
                turn.set_result(None)

    def _next(self) -> asyncio.Future[None]:
        match next(self._rules):
            case "newest":
                return next(reversed(self._waiting))
            case "smallest":
                return min(self._waiting, key=self._waiting.__getitem__)
            case _:
                return next(iter(self._waiting))
