"""Whether, and how soon, a dead actor is started again."""

from typing import NamedTuple

FIRST_DELAY, LONGEST_DELAY = 0.25, 10.0
STABLE_SECONDS = 60.0


class Failure(NamedTuple):
    was_ready: bool
    blamed: frozenset[int]


class RestartPolicy:
    """Counts failures in a row: starts that fail, and crashes within a minute of starting."""

    def __init__(self, max_restarts: int) -> None:
        self._max_restarts = max_restarts
        self._failures: list[Failure] = []

    def delay_after(self, ready_seconds: float | None, failed: bool, blamed: frozenset[int]) -> float | None:
        """Seconds to wait, or None to give up. `ready_seconds` is None if it never became ready.

        A death that was not the actor's own failure, such as a kill from outside, is not counted.
        """
        if ready_seconds is not None:
            stable = ready_seconds > STABLE_SECONDS
            self._failures = [failure for failure in self._failures if failure.was_ready and not stable]
        if failed:
            self._failures.append(Failure(ready_seconds is not None, blamed))
        count = len(self._failures)
        if count > self._max_restarts or self._max_restarts == 0:
            return None
        return 0.0 if count < 2 else min(LONGEST_DELAY, FIRST_DELAY * 2 ** min(count - 2, 16))

    def forgive(self, culprit: int) -> None:
        """That sequence turned out to kill ranks, so the deaths that it was part of were not this one's fault."""
        self._failures = [failure for failure in self._failures if culprit not in failure.blamed]
