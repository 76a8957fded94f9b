"""Calls a function in a process of its own, under a deadline, and leaves none of its descendants running."""

import contextlib
import ctypes
import faulthandler
import multiprocessing
import multiprocessing.forkserver
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

PR_SET_CHILD_SUBREAPER = 36
DYING_SECONDS = 15  # a process gives its GPU memory back before it ends


class Isolator:
    def __init__(self, preload: list[str]) -> None:
        """Processes fork from a server that has imported these modules. They must not touch a device."""
        self.start_method = "forkserver"
        # A server whose part has died then becomes our child, rather than init's, so it can still be found.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        multiprocessing.set_forkserver_preload(preload)
        multiprocessing.forkserver.ensure_running()
        self._helpers = set(psutil.Process().children())

    def call(self, function: Callable[..., None], arguments: tuple[Any, ...], log: Path, seconds: float) -> int | None:
        """Returns the exit status, or None if the deadline came first."""
        context: Any = multiprocessing.get_context(self.start_method)
        process = context.Process(target=_live, args=(function, arguments, log, seconds))
        process.start()
        try:
            process.join(seconds)
            return process.exitcode
        finally:
            process.kill()
            process.join(DYING_SECONDS)
            _end_descendants(spared=self._helpers)


def _end_descendants(spared: set[psutil.Process]) -> None:
    """In rounds, since one may start another while it is being ended."""
    while descendants := set(psutil.Process().children(recursive=True)) - spared:
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        _, stuck = psutil.wait_procs(descendants, DYING_SECONDS)
        spared.update(stuck)  # in a device's driver, where no signal reaches them


def _live(function: Callable[..., None], arguments: tuple[Any, ...], log: Path, seconds: float) -> None:
    with log.open("ab") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(seconds - 2, seconds / 2))  # so that the log says where a hang was
    threading.Thread(target=_end_with_parent, daemon=True).start()
    function(*arguments)


def _end_with_parent() -> None:
    """With the parent killed, nothing else would keep the deadline."""
    parent: Any = multiprocessing.parent_process()
    parent.join()
    _end_descendants(spared=set())
    os._exit(1)
