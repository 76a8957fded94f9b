"""Threads for work on grammars, in which no request's work can hold up another's for long."""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor

# A worker is not told when a sequence is aborted. It only stops asking for that sequence's mask.
FORGOTTEN_SECONDS = 1.0
STACK_BYTES = 32 << 20  # llguidance recurses once for each property, and the default depends on `ulimit`


class Job:
    def __init__(self, lane: "Lane", group: Hashable, work: Callable[[], object]) -> None:
        self.future = Future[None]()
        self._lane = lane
        self._group = group
        self._work = work
        self._asked_at, self._queued = 0.0, False
        self.ask()

    def ask(self) -> Future[None]:
        """Says that the result is still wanted."""
        self._asked_at = time.monotonic()
        if not self._queued:
            self._queued = True
            self._lane.put(self._group, self)
        return self.future

    def run(self) -> None:
        if time.monotonic() - self._asked_at > FORGOTTEN_SECONDS:
            self._queued = False  # until it is asked for again
        elif self.future.set_running_or_notify_cancel():
            try:
                self._work()
            except BaseException as error:  # Rust's panics too
                self.future.set_exception(error)
            else:
                self.future.set_result(None)
            del self._work  # it points back at this job's owner


class Lane:
    """One thread. Groups of jobs take turns, however many jobs each has."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        usual = threading.stack_size(STACK_BYTES)
        self._thread.submit(int)  # starts it
        threading.stack_size(usual)
        self._groups: dict[Hashable, deque[Job]] = {}
        self._lock = threading.Lock()

    def put(self, group: Hashable, job: Job) -> None:
        with self._lock:
            self._groups.setdefault(group, deque()).append(job)
        self._thread.submit(self._run_next)

    def _run_next(self) -> None:
        with self._lock:
            group = next(iter(self._groups))
            jobs = self._groups.pop(group)
            job = jobs.popleft()
            if jobs:
                self._groups[group] = jobs
        job.run()
