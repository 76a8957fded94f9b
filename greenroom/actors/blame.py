"""What a worker is computing, in memory that the supervisor can read after its death."""

from typing import NamedTuple

import numpy as np

from greenroom.shm.segment import Descriptor, map_segment, new_segment


class FatalStep(NamedTuple):
    sequences: list[int]
    alone: bool  # it was a suspect's retry


class StepRecord:
    def __init__(self, segment: Descriptor) -> None:
        self.segment = segment
        words = np.frombuffer(map_segment(segment), np.int64)
        self._count, self._alone, self._ids = words[:1], words[1:2], words[2:]

    @classmethod
    def create(cls, max_sequences: int) -> "StepRecord":
        return cls(new_segment("step", 8 * (2 + max_sequences)))

    def write(self, ids: np.ndarray, alone: bool) -> None:
        self._ids[: len(ids)] = ids
        self._alone[0], self._count[0] = alone, len(ids)

    def clear(self) -> None:
        self._count[0] = 0

    def read(self) -> FatalStep:
        return FatalStep(self._ids[: self._count[0]].tolist(), bool(self._count[0] and self._alone[0]))
