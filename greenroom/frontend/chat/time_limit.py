"""Stops a template that takes too long, or whose client has left.

Some take time in the square of a history's length: Gemma 4's needs seconds for 2,000 messages. A limit on messages that
made it safe would refuse long agent sessions on all the others.
"""

import itertools
import sys
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any

from greenroom.errors import RequestError
from greenroom.frontend.abandonment import stop_if_abandoned
from greenroom.frontend.chat.history import Message

MOST_SECONDS = 20.0  # of the thread's CPU time
LONG_HISTORY = 256  # messages and calls; no published template takes long for fewer, so those go unwatched
CALLS_BETWEEN_CHECKS = 4096


class _Stopped(BaseException):
    """Not an `Exception`, so that it is not taken for the template's own refusal."""


@contextmanager
def time_limit(history: list[Message]) -> Iterator[None]:
    """Jinja has no hook for this, so Python's own is used: it runs at each call of a function in this thread."""
    size = len(history) + sum(len(message.calls) for message in history)
    if size < LONG_HISTORY:
        yield
        return
    deadline = time.thread_time() + MOST_SECONDS
    calls = itertools.count()

    def watch(*_: Any) -> None:
        if next(calls) % CALLS_BETWEEN_CHECKS == 0:
            try:
                stop_if_abandoned()
            except CancelledError:
                raise _Stopped from None
            if time.thread_time() > deadline:
                raise _Stopped

    earlier = sys.gettrace()
    sys.settrace(watch)
    try:
        yield
    except _Stopped:
        stop_if_abandoned()
        problem = f"The chat template takes more than {MOST_SECONDS:g} s for {size} messages and calls; send fewer"
        raise RequestError(problem, "messages") from None
    finally:
        sys.settrace(earlier)
