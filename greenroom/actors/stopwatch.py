"""--profile-steps. Methods are wrapped from outside, so that the code has no timing in it, and pays for none."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from greenroom.logs import log

REPORT_SECONDS = 5.0


class Stopwatch:
    """A phase's time does not include that of the phases within it."""

    def __init__(self) -> None:
        self.settle: Callable[[], None] = lambda: None  # waits for work that a call has only queued
        self._seconds = defaultdict[str, float](float)
        self._accounted, self._steps, self._since = 0.0, 0, 0.0

    def watch(self, target: object, **phases: str) -> None:
        """Each keyword names a method of `target`, and its value the phase that the method counts towards."""
        for method, phase in phases.items():
            setattr(target, method, self._timed(getattr(target, method), phase))

    def count_steps(self, target: object, method: str) -> None:
        """That method is called once a step."""

        def counted(*arguments: Any) -> Any:
            self._steps, self._since = self._steps + 1, self._since or time.monotonic()
            return call(*arguments)

        call = getattr(target, method)
        setattr(target, method, counted)

    def _timed(self, call: Callable[..., Any], phase: str) -> Callable[..., Any]:
        def timed(*arguments: Any, **keywords: Any) -> Any:
            started, accounted = time.perf_counter(), self._accounted
            result = call(*arguments, **keywords)
            self.settle()
            elapsed = time.perf_counter() - started
            self._seconds[phase] += elapsed - (self._accounted - accounted)
            self._accounted = accounted + elapsed
            return result

        return timed

    def report_if_due(self) -> None:
        if not self._steps or time.monotonic() - self._since < REPORT_SECONDS:
            return
        totals, steps = self._seconds.copy(), self._steps  # another thread may be adding to them
        means = {phase: 1000 * seconds / steps for phase, seconds in totals.items()}
        parts = ", ".join(f"{phase} {mean:.3f}" for phase, mean in sorted(means.items(), key=lambda item: -item[1]))
        log.info("%d steps of %.3f ms: %s", steps, sum(means.values()), parts)
        self._seconds.clear()
        self._steps, self._since = 0, 0.0
