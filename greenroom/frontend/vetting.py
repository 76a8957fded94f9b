"""Tries each new grammar in a process of its own, which the kernel kills if it takes too much time or memory."""

import asyncio
import contextlib
import hashlib
import resource
import signal
import sys
from collections import OrderedDict
from collections.abc import Callable

import msgspec

from greenroom.errors import RequestError
from greenroom.frontend.formats import convert_gbnf
from greenroom.runner.grammars import Grammars

CPU_SECONDS = 2.0
MOST_BYTES = 2 << 30
REMEMBERED = 256

Setup = tuple[str, int, list[int]]  # the arguments of `Grammars`


class Verdict(msgspec.Struct):
    fault: str
    converted: str = ""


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
        try:
            if not self._process or self._process.returncode is not None:
                pipe, command = asyncio.subprocess.PIPE, (sys.executable, "-P", "-m", __name__, str(self._cpu_seconds))
                self._process = await asyncio.create_subprocess_exec(
                    *command,
                    stdin=pipe,
                    stdout=pipe,
                    stderr=asyncio.subprocess.DEVNULL,
                    start_new_session=True,
                    limit=MOST_BYTES,
                )
                if (verdict := await self._ask(await asyncio.to_thread(self._setup))).fault:
                    self.close()
                    return verdict
            return await self._ask(grammar)
        except BaseException as error:  # cancelled too, or the next caller would get this one's answer
            self.close()
            if isinstance(error, EOFError | ConnectionError):
                return Verdict(f"it is too complex to compile in {self._cpu_seconds:g} s")
            raise

    async def _ask(self, question: object) -> Verdict:
        assert self._process and self._process.stdin and self._process.stdout
        self._process.stdin.write(msgspec.json.encode(question) + b"\n")
        return msgspec.json.decode(await self._process.stdout.readuntil(), type=Verdict)


def _serve(cpu_seconds: float) -> None:
    def answer(fault: str, converted: str = "") -> None:
        sys.stdout.buffer.write(msgspec.json.encode(Verdict(fault[:500], converted)) + b"\n")
        sys.stdout.flush()

    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        grammars = Grammars(*msgspec.json.decode(sys.stdin.buffer.readline(), type=Setup))
    except ValueError as error:
        return answer(f"grammars do not work with this model's tokenizer ({error})")
    answer("")
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # nothing handles it, so it ends native code too
        try:
            converted = convert_gbnf(grammar := msgspec.json.decode(line, type=str))
        except RequestError as error:
            answer(str(error))
        else:
            answer(grammars.compile(converted).get_error(), "" if converted is grammar else converted)
    return None


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
