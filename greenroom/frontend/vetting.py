"""Tries each new grammar in a process of its own, which the kernel kills if it takes too much time or memory."""

import asyncio
import contextlib
import hashlib
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE
from collections import OrderedDict
from collections.abc import Callable

import msgspec

from greenroom.errors import RequestError, UnavailableError
from greenroom.frontend import vetting_process
from greenroom.frontend.vetting_process import MOST_BYTES, Verdict
from greenroom.runner.grammars import Setup

CPU_SECONDS = 2.0
TRIES = 2  # for a process that dies through no fault of the grammar
REMEMBERED = 256


class Vetter:
    def __init__(self, setup: Callable[[], Setup], cpu_seconds: float = CPU_SECONDS) -> None:
        self._setup, self._cpu_seconds = setup, cpu_seconds
        self._process: asyncio.subprocess.Process | None = None
        self._verdicts = OrderedDict[bytes, Verdict]()
        self._turn = asyncio.Lock()

    async def check(self, grammar: str, field: str) -> str:
        """Returns it as a worker takes it."""
        key = hashlib.sha256(grammar.encode()).digest()
        if key not in self._verdicts:
            async with self._turn:
                if key not in self._verdicts:
                    self._verdicts[key] = await self._try(grammar)
                    if len(self._verdicts) > REMEMBERED:
                        self._verdicts.popitem(last=False)
        self._verdicts.move_to_end(key)
        if fault := self._verdicts[key].fault:
            raise RequestError(f"`{field}` cannot be enforced: {fault}", field)
        return self._verdicts[key].converted or grammar

    def close(self) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
        self._process = None

    async def _try(self, grammar: str) -> Verdict:
        for _ in range(TRIES):
            process = None
            try:
                alive = self._process and self._process.returncode is None
                if not alive and (verdict := await self._start()).fault:
                    self.close()
                    return verdict
                process = self._process
                return await self._ask(grammar)
            except (EOFError, ConnectionError):
                self._process = None
                if process and await process.wait() not in (-signal.SIGKILL, -signal.SIGTERM):
                    break
            except BaseException:  # cancelled too, or the next caller would get this one's answer
                self.close()
                raise
        if not process:
            raise UnavailableError("The process that checks grammars does not start")
        return Verdict(f"it is too complex to compile in {self._cpu_seconds:g} s")

    async def _start(self) -> Verdict:
        command = sys.executable, "-P", "-m", vetting_process.__name__, str(self._cpu_seconds)
        self._process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, start_new_session=True, limit=MOST_BYTES
        )
        return await self._ask(await asyncio.to_thread(self._setup))

    async def _ask(self, question: object) -> Verdict:
        assert self._process and self._process.stdin and self._process.stdout
        self._process.stdin.write(msgspec.json.encode(question) + b"\n")
        return msgspec.json.decode(await self._process.stdout.readuntil(), type=Verdict)
