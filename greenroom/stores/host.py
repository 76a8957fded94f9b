"""A store in memory that a machine's ranks share, and that the supervisor keeps through their deaths.

It is a set-associative cache, so there is no structure for a death to corrupt. A slot's hash is wiped before its
bytes are written, and set after. Each set has a file lock: the kernel frees that with its holder, and taking it
orders the memory accesses, for which Python has no fence.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from greenroom.shm.segment import Descriptor, map_segment
from greenroom.stores.interface import Store

WAYS = 64  # slots in a set: enough that its least recently used is among the oldest of all
HASH_BYTES, STAMP_BYTES = 32, 8


def slots_in(memory: int, places: int, block_bytes: list[int]) -> int:
    """For each group. A rank's workers have equal parts of the memory."""
    return memory // places // max(1, sum(size + HASH_BYTES + STAMP_BYTES for size in block_bytes))


class HostStore(Store):
    name = "The host's KV store"

    def __init__(self, segment: Descriptor, place: int, places: int, block_bytes: list[int]) -> None:
        self._segment, self._memory, self._block_bytes = segment, map_segment(segment), block_bytes
        slots, start = slots_in(len(self._memory), places, block_bytes), len(self._memory) // places * place
        self._sets = max(1, slots // WAYS)
        self._ways = slots // self._sets
        self._stamps = np.frombuffer(self._memory, np.int64, len(block_bytes) * slots, start).reshape(-1, slots)
        sizes = [slots * size for size in (*[HASH_BYTES] * len(block_bytes), *block_bytes)]
        starts = np.cumsum([start + self._stamps.nbytes, *sizes]).tolist()
        self._hashes_at, self._blocks_at = starts[: len(block_bytes)], starts[len(block_bytes) :]

    def find(self, group: int, hashes: list[bytes]) -> list[bool]:
        """Without locks, since `load` looks again."""
        found, now = [], time.monotonic_ns()
        for age, block_hash in enumerate(hashes):  # a prefix's end is of less use than its start
            if (slot := self._slot_of(group, block_hash)) is not None:
                self._stamps[group, slot] = now - age
            found.append(slot is not None)
        return found

    def load(self, group: int, hashes: list[bytes], rows: np.ndarray) -> list[bool]:
        loaded = []
        for block_hash, row in zip(hashes, rows, strict=True):
            with self._locked(group, block_hash, fcntl.LOCK_SH):
                slot, file = self._slot_of(group, block_hash), self._segment.fileno()
                loaded.append(slot is not None and os.preadv(file, [row.data], self._block_at(group, slot)) == len(row))
        return loaded

    def save(self, group: int, hashes: list[bytes], rows: np.ndarray) -> list[bool]:
        for block_hash, row in zip(hashes, rows, strict=True):
            with self._locked(group, block_hash, fcntl.LOCK_EX):
                if self._slot_of(group, block_hash) is None:
                    first = self._first_slot(block_hash)
                    slot = first + int(self._stamps[group, first : first + self._ways].argmin())
                    self._label(group, slot, bytes(HASH_BYTES))
                    # Through the file, so that a shortage of memory is an error, and not SIGBUS.
                    if os.pwrite(self._segment.fileno(), row.data, self._block_at(group, slot)) == len(row):
                        self._label(group, slot, block_hash)
                        self._stamps[group, slot] = time.monotonic_ns()
        return self.find(group, hashes)

    def _first_slot(self, block_hash: bytes) -> int:
        return int.from_bytes(block_hash[-8:]) % self._sets * self._ways

    def _slot_of(self, group: int, block_hash: bytes) -> int | None:
        start = self._hash_at(group, self._first_slot(block_hash))
        at = self._memory.find(block_hash, start, start + self._ways * HASH_BYTES)
        slot, astride = divmod(at - self._hashes_at[group], HASH_BYTES)
        return None if at < 0 or astride else slot

    def _label(self, group: int, slot: int, block_hash: bytes) -> None:
        self._memory[self._hash_at(group, slot) : self._hash_at(group, slot + 1)] = block_hash

    def _hash_at(self, group: int, slot: int) -> int:
        return self._hashes_at[group] + slot * HASH_BYTES

    def _block_at(self, group: int, slot: int) -> int:
        return self._blocks_at[group] + slot * self._block_bytes[group]

    @contextmanager
    def _locked(self, group: int, block_hash: bytes, kind: int) -> Iterator[None]:
        byte = self._hash_at(group, self._first_slot(block_hash))
        fcntl.lockf(self._segment, kind, 1, byte)
        try:
            yield
        finally:
            fcntl.lockf(self._segment, fcntl.LOCK_UN, 1, byte)
