"""What a worker is computing, in memory that the supervisor can read after its death."""

from collections import deque
from typing import NamedTuple

import numpy as np

from greenroom.messages import Plan
from greenroom.shm.segment import Descriptor, map_segment, new_segment

MOST_QUEUED = 2  # on one device


class FatalStep(NamedTuple):
    sequences: list[int]
    alone: bool  # it was a suspect's retry


class StepRecord:
    """A GPU reports an error some time after its cause, so all the steps that are queued on it are listed."""

    def __init__(self, segment: Descriptor) -> None:
        self.segment = segment
        words = np.frombuffer(map_segment(segment), np.int64)
        self._count, self._alone, self._listed = words[:1], words[1:2], words[2:]
        self._ids, self._suspect = np.zeros(len(self._listed), np.int64), np.zeros(len(self._listed), bool)  # by slot
        self.running = deque[tuple[np.ndarray, bool]]()

    @classmethod
    def create(cls, max_sequences: int) -> "StepRecord":
        return cls(new_segment("step", 8 * (2 + MOST_QUEUED * max_sequences)))

    def describe(self, plan: Plan) -> tuple[np.ndarray, bool]:
        """Its sequences, and whether it is a suspect's retry."""
        for admission in plan.admissions:
            self._ids[admission.slot], self._suspect[admission.slot] = admission.id, admission.alone
        slots = np.frombuffer(plan.entries, np.int32)[::3]
        return self._ids[slots], len(slots) == 1 and self._suspect[slots[0]]

    def begin(self, ids: np.ndarray, alone: bool) -> None:
        self.running.append((ids, alone))
        self._write()

    def finish(self) -> None:
        self.running.popleft()
        self._write()

    def clear(self) -> None:
        self._count[0] = 0

    def read(self) -> FatalStep:
        sequences = list(dict.fromkeys(self._listed[: self._count[0]].tolist()))
        return FatalStep(sequences, len(sequences) == 1 and bool(self._alone[0]))

    def _write(self) -> None:
        count = 0
        for ids, alone in self.running:
            self._alone[0] = alone
            self._listed[count : count + len(ids)] = ids
            count += len(ids)
        self._count[0] = count
