"""What an API server's routes share: its front end, its limits and its stored responses."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from greenroom.actors.base import Context
from greenroom.actors.board import Board
from greenroom.config import ServerConfig
from greenroom.errors import RequestError, UnavailableError
from greenroom.frontend.abandonment import run_in_thread
from greenroom.frontend.frontend import KEEP_ALIVE_SECONDS, Frontend
from greenroom.frontend.generation import Generation
from greenroom.http.response_store import ResponseStore
from greenroom.messages import Command, Message, ModelInfo, Reply, Roster

HEAVY_BYTES = 512 << 10  # larger bodies take turns in one thread, so that they do not hold up the rest
MOST_BUFFERED_BYTES = 512 << 20
INLINE_VALUES = 4096  # tokens and logprobs. More are written out in a thread
HEAVY_VALUES = 1 << 16  # more take turns in one, since each such thread keeps the loop waiting for the GIL
MOST_UNREAD_VALUES = 8_000_000  # of one request
MOST_UNREAD_VALUES_IN_ALL = 64_000_000
MOST_HELD_TOKENS = 64 << 20  # in the prompts of all requests
SHORT_PROMPT_TOKENS = 8192  # such a request is taken even then, since --max-num-queued-reqs bounds their number

T = TypeVar("T")


class ApiServer(Frontend):
    def __init__(self, context: Context, model: ModelInfo, board: Board, own_ranks: range | None) -> None:
        super().__init__(context, model, board, own_ranks)
        assert isinstance(self.config, ServerConfig)
        self.settings, self.created = self.config, int(time.time())
        self._commands: dict[int, asyncio.Future[str | None]] = {}
        self._command_ids = itertools.count()
        self.drained = asyncio.Event()
        self.most_unread_values = MOST_UNREAD_VALUES
        self._body_lane = ThreadPoolExecutor(1)
        self._reply_lane = ThreadPoolExecutor(1)
        self._buffered_bytes = 0
        self._held_tokens = 0
        self._readers: dict[Generation, asyncio.Task] = {}
        self.store = ResponseStore(context.directory, self.settings.response_store_bytes, board.front_ends)

    @contextlib.contextmanager
    def admitted(self) -> Iterator[Callable[[], None]]:
        """Count a request against the whole pool's limit. Counting before checking errs only towards refusing.

        Call the result before the reply's last bytes, since the client may then ask another API server at once.
        """
        self.check_open()
        counts, most, held = self.board.admitted, self.settings.max_num_queued_reqs, 1

        def release() -> None:
            nonlocal held
            counts[self.context.index], held = counts[self.context.index] - held, 0

        counts[self.context.index] += 1
        try:
            if counts.sum() > most:
                raise UnavailableError(f"The server is at its limit of {most} requests (--max-num-queued-reqs)")
            yield release
        finally:
            release()
            self._note_if_drained()

    @contextlib.contextmanager
    def buffering(self) -> Iterator[Callable[[int], None]]:
        """Count a body's bytes for as long as it is held."""

        size = 0

        def note_growth(more: int) -> None:
            nonlocal size
            size, self._buffered_bytes = size + more, self._buffered_bytes + more
            if self._buffered_bytes > MOST_BUFFERED_BYTES and size > HEAVY_BYTES:
                raise UnavailableError("The server is reading too many large requests at once")

        try:
            yield note_growth
        finally:
            self._buffered_bytes -= size

    @contextlib.contextmanager
    def holding(self, tokens: int) -> Iterator[None]:
        """Count a request's prompts, which are kept for a replay until it ends."""
        if self._held_tokens + tokens > MOST_HELD_TOKENS and tokens > SHORT_PROMPT_TOKENS:
            raise UnavailableError("The server holds too many long prompts at once")
        self._held_tokens += tokens
        try:
            yield
        finally:
            self._held_tokens -= tokens

    async def prepare(self, work: Callable[[], T], body_bytes: int) -> T:
        return await run_in_thread(self._body_lane if body_bytes > HEAVY_BYTES else None, work)

    async def write_out(self, work: Callable[[], T], values: int) -> T:
        if values <= INLINE_VALUES:
            return work()
        return await run_in_thread(self._reply_lane if values > HEAVY_VALUES else None, work)

    @contextlib.contextmanager
    def heeding(self, generation: Generation) -> Iterator[None]:
        """Give up a stream that its client has stopped reading. Over TCP the kernel does that."""
        if not (self.settings.uds and generation.streamed and (task := asyncio.current_task())):
            yield
            return
        self._readers[generation] = task
        try:
            yield
        except asyncio.CancelledError:
            if generation in self._readers:
                raise
        finally:
            self._readers.pop(generation, None)

    def tick(self) -> None:
        super().tick()
        since = time.monotonic() - self.settings.stalled_client_timeout - 2 * KEEP_ALIVE_SECONDS
        for generation in [generation for generation in self._readers if generation.heeded_at < since]:
            self._readers.pop(generation).cancel()
        self._shed_unread_output()
        self._note_if_drained()
        if self.store.claim_sweep():
            self.spawn(asyncio.to_thread(self.store.sweep))

    def _shed_unread_output(self) -> None:
        """If replies that wait to be sent take too much memory together, the largest go."""
        total = 0
        for generation in sorted(self.generations, key=lambda one: one.unread_values):
            total += generation.unread_values
            if total > MOST_UNREAD_VALUES_IN_ALL:
                self.fail(generation, UnavailableError("The server holds too much output that is not yet sent"))

    async def command(self, ranks: int | None) -> None:
        """Have the supervisor scale or restart the ranks, and wait until it has."""
        await self.started.wait()
        self.check_open()
        key = next(self._command_ids)
        self._commands[key] = self.loop.create_future()
        self.supervisor.send(Command(key, ranks))
        if error := await self._commands[key]:
            raise RequestError(error, status=409)

    def receive(self, message: Message, sender: str) -> None:
        if isinstance(message, Reply):
            self._commands.pop(message.id).set_result(message.error)
        else:
            super().receive(message, sender)

    def roster_changed(self, previous: Roster) -> None:
        super().roster_changed(previous)
        self._note_if_drained()

    def _note_if_drained(self) -> None:
        """An idle one waits for the others: if it left, it would reset the probes that it had just accepted."""
        phase, admitted = self.roster.phase, self.board.admitted
        if (phase == "draining" and not admitted.any()) or (phase == "stopping" and not admitted[self.context.index]):
            self.drained.set()
