"""A front end inside the user's own process, and the supervisor that it talks to."""

import asyncio
import contextlib
import os
import subprocess
import sys
import threading
from concurrent.futures import Future
from multiprocessing import Pipe

import msgspec
import uvloop

from greenroom.actors.base import Context
from greenroom.actors.board import Board
from greenroom.config import EngineConfig
from greenroom.errors import ConfigError, GreenroomError
from greenroom.frontend.frontend import Frontend
from greenroom.messages import LastWords, Roster, Started


class EmbeddedEngine:
    """The front end's loop has its own thread, since a notebook's main thread is already running one."""

    def __init__(self, config: EngineConfig) -> None:
        self._owner = os.getpid()
        self._pipe, theirs = Pipe()
        with theirs:
            # A fresh interpreter: a fork server's children would import the user's script. Its own session
            # keeps it out of reach of Ctrl-C, which should only interrupt the call in progress.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "greenroom.cli.embedded", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._thread: threading.Thread | None = None
        try:
            self._pipe.send_bytes(msgspec.msgpack.encode(config))
            answer = self._read()
            if isinstance(answer, LastWords):
                raise (ConfigError if answer.kind == "config" else GreenroomError)(answer.reason)
            made: Future[Frontend] = Future()
            self._thread = threading.Thread(target=uvloop.run, args=[self._serve(config, answer, made)], daemon=True)
            self._thread.start()
            self.frontend = made.result()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if os.getpid() != self._owner:  # a forked copy of the user's process
            return
        with contextlib.suppress(OSError):
            self._pipe.send_bytes(b"")
        self._process.wait()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()
        self._pipe.close()

    def _read(self) -> Started | LastWords:
        try:
            return msgspec.msgpack.decode(self._pipe.recv_bytes(), type=Started | LastWords)
        except (EOFError, OSError):
            return LastWords("The engine has shut down", "crash")

    async def _serve(self, config: EngineConfig, started: Started, made: Future[Frontend]) -> None:
        board, gone = Board.create(1), asyncio.Event()
        board.segment.close()
        try:
            frontend = Frontend(Context("llm", 0, started.directory, config), started.model, board)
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
        words = LastWords(repr(running.exception()), "crash") if running.done() else self._read()
        frontend.receive(Roster("stopping", [], words.reason if isinstance(words, LastWords) else ""), "")
        while frontend.generations:
            await asyncio.sleep(0.01)
        frontend.vetter.close()
        frontend.supervisor.close()
