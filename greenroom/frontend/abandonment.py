"""Lets long work in a thread stop once nobody waits for it. A thread cannot be cancelled from outside."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor
from typing import TypeVar

T = TypeVar("T")
_abandoned = contextvars.ContextVar[threading.Event | None]("abandoned", default=None)


async def run_in_thread(threads: Executor | None, work: Callable[[], T]) -> T:
    """If the caller is cancelled, `work` never starts, or ends at its next `stop_if_abandoned`."""
    abandoned = threading.Event()
    context = contextvars.copy_context()
    context.run(_abandoned.set, abandoned)
    # A cancelled job stays in the executor's queue until its turn. It must not keep the work's data alive there.
    pending = [work]
    try:
        return await asyncio.get_running_loop().run_in_executor(threads, context.run, lambda: pending.pop()())
    finally:
        abandoned.set()
        pending.clear()


def stop_if_abandoned() -> None:
    if (abandoned := _abandoned.get()) and abandoned.is_set():
        raise CancelledError
