"""Tries each new grammar in a process of its own, so that none can harm a worker or hold up another client's."""

import asyncio
import contextlib
import hashlib
import socket
import sys
import time
from asyncio.subprocess import DEVNULL
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from greenroom.errors import RequestError, UnavailableError
from greenroom.frontend import vetting_process
from greenroom.frontend.json_schema.rewriting import Detail
from greenroom.frontend.vetting_process import Question, Verdict
from greenroom.frontend.vetting_seats import Seats
from greenroom.runner.grammars import Setup

CPU_SECONDS = 2.0
QUICK_SECONDS = 0.1  # nearly all grammars need less; the others start again, in seats of their own
QUICK_SEATS, SLOW_SEATS = 2, 1
TRIES = 2  # for a process that dies through no fault of the grammar
REMEMBERED, REMEMBERED_BYTES = 256, 64 << 20
CHUNK_BYTES = 1 << 16


@dataclass(slots=True)
class Trial:
    task: asyncio.Task[Verdict]
    waiters: int = 0


class Vetter:
    def __init__(self, setup: Callable[[], Setup], cpu_seconds: float = CPU_SECONDS) -> None:
        self._cpu_seconds = cpu_seconds
        self._forker = Forker(setup)
        self._verdicts = OrderedDict[bytes, Verdict]()
        self._trials: dict[bytes, Trial] = {}
        self._quick_seats, self._slow_seats = Seats(QUICK_SEATS), Seats(SLOW_SEATS)

    async def check(self, grammar: str, field: str) -> str:
        """Returns it as a worker takes it. Cancelling this stops the work, unless another request shares it."""
        key = hashlib.sha256(grammar.encode()).digest()
        verdict = self._verdicts.get(key) or await self._join_trial(key, grammar)
        self._remember(key, verdict)
        if verdict.fault:
            field = "tools" if verdict.in_tool else field
            raise RequestError(f"`{field}` cannot be enforced: {verdict.fault}", field)
        return verdict.grammar

    def close(self) -> None:
        self._forker.close()

    def _remember(self, key: bytes, verdict: Verdict) -> None:
        verdicts = self._verdicts
        if key in verdicts:
            verdicts.move_to_end(key)
            return
        verdicts[key] = verdict
        while len(verdicts) > REMEMBERED or sum(len(one.grammar) for one in verdicts.values()) > REMEMBERED_BYTES:
            verdicts.popitem(last=False)

    async def _join_trial(self, key: bytes, grammar: str) -> Verdict:
        if key not in self._trials:
            self._trials[key] = Trial(asyncio.create_task(self._judge(grammar)))
        trial = self._trials[key]
        trial.waiters += 1
        try:
            return await asyncio.shield(trial.task)
        finally:
            trial.waiters -= 1
            if not trial.waiters:
                del self._trials[key]
                trial.task.cancel()

    async def _judge(self, grammar: str) -> Verdict:
        has_lenient_schema = '"lenient": true}' in grammar
        for detail in Detail if has_lenient_schema else [Detail.ALL]:
            verdict = await self._try(grammar, detail)
            if verdict.final or not verdict.fault:
                break
        return verdict

    async def _try(self, grammar: str, detail: Detail) -> Verdict:
        async with self._quick_seats.taken(len(grammar)):
            if verdict := await self._forker.ask(Question(grammar, detail, min(QUICK_SECONDS, self._cpu_seconds))):
                return verdict
        async with self._slow_seats.taken(len(grammar)):
            for _ in range(TRIES):
                started = time.monotonic()
                if verdict := await self._forker.ask(Question(grammar, detail, self._cpu_seconds)):
                    return verdict
                if time.monotonic() - started >= self._cpu_seconds / 2:
                    break  # its time or its memory has run out
        return Verdict(fault=f"it is too complex to compile in {self._cpu_seconds:g} s")


class Forker:
    """The API server's end of `vetting_process`, which it starts when needed."""

    def __init__(self, setup: Callable[[], Setup]) -> None:
        self._setup = setup
        self._starting: asyncio.Task[Verdict | None] | None = None
        self._control: socket.socket | None = None
        self.process: asyncio.subprocess.Process | None = None

    async def ask(self, question: Question) -> Verdict | None:
        """None if the child died before it answered."""
        for _ in range(TRIES):
            starting = self._starting = self._starting or asyncio.create_task(self._start())
            with contextlib.suppress(OSError):
                # Others need the process even if this caller leaves.
                if started := await asyncio.shield(starting):
                    return started if started.fault else await self._exchange(question)
            if self._starting is starting:
                self.close()
        raise UnavailableError("The process that checks grammars does not start")

    def close(self) -> None:
        if self._starting:
            self._starting.cancel()
        if self._control:
            self._control.close()
        if self.process:
            with contextlib.suppress(ProcessLookupError):
                self.process.kill()
        self._starting = self._control = self.process = None

    async def _start(self) -> Verdict | None:
        self._control, theirs = socket.socketpair()
        with theirs:
            command = sys.executable, "-P", "-m", vetting_process.__name__
            self.process = await asyncio.create_subprocess_exec(
                *command, stdin=theirs.fileno(), stdout=DEVNULL, stderr=DEVNULL, start_new_session=True
            )
        self._control.setblocking(False)
        return await self._exchange(await asyncio.to_thread(self._setup))

    async def _exchange(self, question: object) -> Verdict | None:
        """Raises `OSError` if the process has gone."""
        if self._control is None:
            raise BrokenPipeError
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                socket.send_fds(self._control, [b"?"], [theirs.fileno()])
            ours.setblocking(False)
            loop, answer = asyncio.get_running_loop(), bytearray()
            with contextlib.suppress(ConnectionError):
                await loop.sock_sendall(ours, msgspec.json.encode(question) + b"\n")
                while not answer.endswith(b"\n") and (chunk := await loop.sock_recv(ours, CHUNK_BYTES)):
                    answer += chunk
        return msgspec.json.decode(answer, type=Verdict) if answer.endswith(b"\n") else None
