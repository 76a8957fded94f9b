"""A front end inside the user's own process, and the supervisor that it talks to."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import uvloop

from greenroom.actors.base import Context
from greenroom.actors.board import Board
from greenroom.actors.embedded_pool import EmbeddedPool
from greenroom.actors.network import Network
from greenroom.config import EngineConfig
from greenroom.errors import UnavailableError
from greenroom.frontend.frontend import Frontend
from greenroom.messages import LastWords, Roster, Started

T = TypeVar("T")


class EmbeddedEngine:
    """The front end's loop has its own thread, since a notebook's main thread is already running one."""

    def __init__(self, config: EngineConfig) -> None:
        self._owner = os.getpid()
        self._pool = EmbeddedPool(config)
        self._pipe = self._pool.pipe
        self._thread: threading.Thread | None = None
        # Held to hand the loop a call, and to stop taking them: a loop that has ended would never answer one.
        self._gate, self._open = threading.Lock(), True
        self._calls: set[Future[Any]] = set()
        try:
            answer = self._pool.started()
            made: Future[Frontend] = Future()
            self._thread = threading.Thread(target=uvloop.run, args=[self._serve(config, answer, made)], daemon=True)
            self._thread.start()
            self.frontend = made.result()
        except BaseException:
            self.close()
            raise

    def call(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run it on the front end's loop, from any other thread."""
        with self._gate:
            if not self._open:
                raise UnavailableError(self.frontend.roster.stop_reason)
            self._calls.add(future := asyncio.run_coroutine_threadsafe(work(), self.frontend.loop))
        try:
            return future.result()
        finally:
            future.cancel()  # on Ctrl-C
            with self._gate:
                self._calls.remove(future)

    def close(self) -> None:
        if os.getpid() != self._owner:  # a forked copy of the user's process
            return
        self._pool.stop()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()
        self._pipe.close()

    async def _serve(self, config: EngineConfig, started: Started, made: Future[Frontend]) -> None:
        board, gone = Board.create(1), asyncio.Event()
        board.segment.close()
        try:
            key = config.data_parallel_key
            network = Network.toward(config.data_parallel_address, key) if key else None
            frontend = Frontend(Context("llm", 0, started.directory, config, network), started.model, board)
        except Exception as error:
            made.set_exception(error)
            return
        frontend.loop.add_reader(self._pipe.fileno(), gone.set)
        running = asyncio.create_task(frontend.run())
        running.add_done_callback(lambda _: gone.set())
        gone_or_started = [asyncio.create_task(event.wait()) for event in (gone, frontend.started)]
        await asyncio.wait(gone_or_started, return_when=asyncio.FIRST_COMPLETED)
        made.set_result(frontend)
        await gone.wait()
        frontend.loop.remove_reader(self._pipe.fileno())
        words = LastWords(repr(running.exception()), "crash") if running.done() else self._pool.read()
        frontend.receive(Roster("stopping", [], words.reason if isinstance(words, LastWords) else ""), "")
        with self._gate:
            self._open, calls = False, list(self._calls)
        await asyncio.gather(*map(asyncio.wrap_future, calls), return_exceptions=True)
        running.cancel()
        await asyncio.wait([running])  # its heartbeats need the mailbox
        frontend.vetter.close()
        frontend.supervisor.close()
