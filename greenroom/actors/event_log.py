"""What has lately happened to the pool, in shared memory, so that every API server tells the same history."""

import time
from typing import Literal

import msgspec
import numpy as np

from greenroom.messages import Phase, Role, State

KEPT_EVENTS = 100  # for each writer
SLOTS = KEPT_EVENTS + 28  # the spare ones keep a writer away from the slots that are being read
MOST_REASON_CHARACTERS = 300
SLOT_BYTES = 6 * MOST_REASON_CHARACTERS + 512  # JSON spends up to 6 bytes on a character
RING = np.dtype([("written", np.int64), ("slots", f"S{SLOT_BYTES}", SLOTS)])

EventKind = Phase | State | Literal["joined", "left", "restart", "failover"]


class Event(msgspec.Struct, omit_defaults=True):
    kind: EventKind
    role: Role | None = None  # none if it happened to the server as a whole
    rank: int | None = None
    node: str = ""
    reason: str = ""
    sequences: int = 0  # that failed over
    time: float = 0.0  # Unix time, which the log fills in


class EventLog:
    """A ring for each writer, so that none needs a lock."""

    def __init__(self, rings: np.ndarray) -> None:
        self._written, self._slots = rings["written"], rings["slots"]

    def add(self, writer: int, event: Event) -> None:
        stamped = msgspec.structs.replace(event, time=time.time(), reason=event.reason[:MOST_REASON_CHARACTERS])
        self._slots[writer, self._written[writer] % SLOTS] = msgspec.json.encode(stamped)
        self._written[writer] += 1

    def read(self) -> list[Event]:
        """The latest events of all writers, oldest first."""
        events = [
            msgspec.json.decode(slots[number % SLOTS], type=Event)
            for written, slots in zip(self._written.tolist(), self._slots, strict=True)
            for number in range(max(0, written - KEPT_EVENTS), written)
        ]
        return sorted(events, key=lambda event: event.time)[-KEPT_EVENTS:]
