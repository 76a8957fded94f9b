"""Starts actors as processes, and learns how they ended.

They fork from a server that has imported everything but started nothing, so that a start takes milliseconds and
the modules' memory is shared. That server, not the supervisor, is their parent. So each has a lifeline to the
supervisor: a socket whose end tells the supervisor of the child's death, and kills the child on the supervisor's.
"""

import asyncio
import contextlib
import ctypes
import faulthandler
import fcntl
import gc
import importlib
import multiprocessing
import multiprocessing.forkserver
import os
import pkgutil
import select
import signal
import socket
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import msgspec
import psutil
import uvloop
from setproctitle import setproctitle

from greenroom.actors.base import Context
from greenroom.actors.machine import count_oom_kills
from greenroom.errors import GreenroomError
from greenroom.logs import log, start_logging
from greenroom.messages import LastWords
from greenroom.shm.segment import Descriptor

PR_SET_PDEATHSIG = 1
DYING_SECONDS = 10.0
STATUS_LOST = 255  # what multiprocessing reports once the fork server itself is gone
CHILD_ENVIRONMENT = {
    "PYTHONSAFEPATH": "1",  # a file in the working directory must not stand in for a library
    "OPENBLAS_NUM_THREADS": "1",  # threads do not survive a fork
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # nor does CUDA, which a library starts by asking whether there is a GPU
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
}


class Death(NamedTuple):
    reason: str
    kind: Literal["config", "peer", "crash", "killed", "done"]
    from_outside: bool = False  # it was killed, and neither by its supervisor nor for lack of memory


class Launcher:
    def __init__(self, preload: str) -> None:
        os.environ.update(CHILD_ENVIRONMENT)
        multiprocessing.set_forkserver_preload([preload])
        multiprocessing.forkserver.ensure_running()
        # One thread makes every call, since they block, and any of them may collect another child's exit status.
        self._thread = ThreadPoolExecutor(1)

    async def launch(self, entry: str, context: Context, **arguments: Any) -> "Child":
        ours, theirs = socket.socketpair()
        with theirs:
            process = multiprocessing.get_context("forkserver").Process(
                target=_live, args=(Descriptor(theirs.fileno()), entry, context, arguments)
            )
            try:
                await asyncio.get_running_loop().run_in_executor(self._thread, process.start)
            except BaseException:
                ours.close()
                raise
        return Child(process, ours, self._thread)

    def close(self) -> None:
        """End the fork server, and multiprocessing's own helper."""
        children = psutil.Process().children()
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.kill()
        psutil.wait_procs(children, timeout=2)


class Child:
    def __init__(self, process: Any, lifeline: socket.socket, thread: ThreadPoolExecutor) -> None:
        self.pid: int = process.pid
        self._process, self._lifeline, self._thread = process, lifeline, thread
        self._verdict: Death | None = None
        self._oom_kills = count_oom_kills()
        self.death = asyncio.ensure_future(self._watch())

    def kill(self, verdict: Death | None = None) -> None:
        if self._lifeline.fileno() >= 0:  # after that, the pid may be another process's
            self._verdict = self._verdict or verdict
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            asyncio.get_running_loop().call_later(DYING_SECONDS, self._stop_waiting)

    def _stop_waiting(self) -> None:
        """A thread that is stuck in a device's driver outlasts SIGKILL, but it will run none of our code again."""
        if self._lifeline.fileno() >= 0:
            log.warning("Process %d is stuck in the kernel; going on without waiting for its end", self.pid)
            self._lifeline.shutdown(socket.SHUT_RDWR)

    def cpu_seconds(self) -> float:
        with contextlib.suppress(psutil.Error):
            return sum(psutil.Process(self.pid).cpu_times()[:2])
        return 0.0

    def is_stopped(self) -> bool:
        """Whether a signal such as SIGSTOP has stopped the process."""
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        return False

    async def _watch(self) -> Death:
        loop, said = asyncio.get_running_loop(), b""
        self._lifeline.setblocking(False)
        with self._lifeline:
            while more := await loop.sock_recv(self._lifeline, 1 << 16):
                said += more
        code = await loop.run_in_executor(self._thread, self._collect)
        with contextlib.suppress(msgspec.DecodeError):
            words = msgspec.msgpack.decode(said, type=LastWords)
            return Death(words.reason, words.kind)
        if self._verdict:
            return self._verdict
        if code in (None, STATUS_LOST, -signal.SIGKILL):
            reason = "killed by SIGKILL" if code == -signal.SIGKILL else "killed"
            if count_oom_kills() > self._oom_kills:  # the kernel's count does not say whom it killed
                return Death(f"{reason}, perhaps for lack of memory", "killed")
            return Death(reason, "killed", from_outside=True)
        if code < 0:
            return Death(f"killed by {signal.Signals(-code).name}", "crash")
        return Death(f"exited with status {code}", "crash" if code else "done")

    def _collect(self) -> Any:
        self._process.join(5)
        code = self._process.exitcode
        if code is not None:
            self._process.close()
        return code


@contextlib.contextmanager
def preparing_to_fork(entries: Iterable[str]) -> Iterator[None]:
    # A signal to the whole process group is the supervisor's to act on. The children inherit this.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    setproctitle("greenroom: fork server")
    gc.disable()
    for entry in entries:
        importlib.import_module(entry.partition(":")[0])
    yield
    gc.freeze()  # a collection would write to every shared page
    gc.enable()


def _live(lifeline: Descriptor, entry: str, context: Context, arguments: dict[str, Any]) -> None:
    async def act() -> None:
        try:
            await pkgutil.resolve_name(entry)(context, **arguments).run()
        except BaseException as error:
            os.write(lifeline.fileno(), msgspec.msgpack.encode(_last_words(error)))
            os._exit(1)
        os._exit(0)  # without waiting for threads

    _die_with_peer(lifeline)
    faulthandler.enable(all_threads=False)
    title = context.name.partition(".")[0]
    setproctitle(f"greenroom: {title}")
    start_logging(title, context.config.log_level)
    uvloop.run(act())


def _die_with_peer(lifeline: Descriptor) -> None:
    """The kernel sends SIGKILL when the other end closes, so this holds in native code and under SIGSTOP too."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    poller = select.poll()
    poller.register(lifeline, select.POLLIN)
    if poller.poll(0):
        os._exit(1)


def _last_words(error: BaseException) -> LastWords:
    if not isinstance(error, GreenroomError):
        log.error("Unexpected error", exc_info=error)
        error = GreenroomError(f"{type(error).__name__}: {error}")
    words = LastWords.of(error)
    words.reason = " ".join(words.reason.split())[:2000].encode(errors="replace").decode()
    return words
