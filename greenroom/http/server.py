"""An API server: a front end behind HTTP. All of them accept from one socket, which the supervisor holds."""

import asyncio
import contextlib
import itertools
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from greenroom.actors.base import Context
from greenroom.actors.board import Board
from greenroom.actors.units import Door
from greenroom.config import LISTEN_BACKLOG, ServerConfig
from greenroom.errors import RequestError, UnavailableError
from greenroom.frontend.frontend import KEEP_ALIVE_SECONDS, Frontend
from greenroom.frontend.generation import Generation
from greenroom.http.app import make_app, make_probe_app
from greenroom.http.connections import SignalFreeServer, protocol_with_deadline
from greenroom.http.exchange import HEAVY_BYTES
from greenroom.http.response_store import ResponseStore
from greenroom.messages import Command, Message, ModelInfo, Reply, Roster

ACCEPTS_PER_TURN = 8  # the loop takes one connection from each descriptor in a turn, and a busy turn is long
MOST_BUFFERED_BYTES = 512 << 20
IDLE_CONNECTION_SECONDS = 75  # longer than clients and proxies keep theirs, so that they are the ones to close


class ApiServer(Frontend):
    def __init__(self, context: Context, model: ModelInfo, board: Board, door: Door) -> None:
        super().__init__(context, model, board, door.ranks)
        assert isinstance(self.config, ServerConfig)
        self.settings, self.created = self.config, int(time.time())
        self._listener = socket.socket(fileno=door.listener.fileno())
        # `dup` sets this mode on the socket that all share. If that blocked for a moment, another would hang in accept.
        self._listener.setblocking(False)
        self._commands: dict[int, asyncio.Future[str | None]] = {}
        self._command_ids = itertools.count()
        self._knows_pool = asyncio.Event()
        self.heavy_lane, self._buffered_bytes = ThreadPoolExecutor(1), 0
        self._readers: dict[Generation, asyncio.Task] = {}
        self.store = ResponseStore(context.directory, self.settings.response_store_bytes, board.front_ends)
        app = make_probe_app() if door.probes_only else make_app(self.settings)
        app.state.server = self
        self._uvicorn = SignalFreeServer(
            uvicorn.Config(
                app, http=protocol_with_deadline(self.settings.stalled_client_timeout),
                ws="none", lifespan="off", log_config=None, access_log=False,
                proxy_headers=False, server_header=False, backlog=LISTEN_BACKLOG,
                timeout_keep_alive=IDLE_CONNECTION_SECONDS, **self.settings.tls,
            )
        )  # fmt: skip

    async def start(self) -> None:
        await self._knows_pool.wait()
        self.spawn(self._serve())

    @contextlib.contextmanager
    def admitted(self) -> Iterator[Callable[[], None]]:
        """Count a request against the whole pool's limit. Counting before checking errs only towards refusing.

        Call the result before the reply's last bytes, since the client may then ask another API server at once.
        """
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
            self._exit_if_drained()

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
    def heeding(self, generation: Generation) -> Iterator[None]:
        """Give up a stream that its client has stopped reading. Over TCP the kernel does that."""
        if self.settings.uds and generation.streamed and (task := asyncio.current_task()):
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
        if self.store.claim_sweep():
            self.spawn(asyncio.to_thread(self.store.sweep))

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
        self._knows_pool.set()
        self._exit_if_drained()

    def _exit_if_drained(self) -> None:
        if self.roster.phase in ("draining", "stopping") and not self.board.admitted[self.context.index]:
            self._uvicorn.should_exit = True

    async def _serve(self) -> None:
        await self._uvicorn.serve([self._listener, *(self._listener.dup() for _ in range(ACCEPTS_PER_TURN - 1))])
        self.end()
