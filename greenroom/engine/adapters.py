"""Which adapter each of a rank's slots holds."""

from collections import Counter


class AdapterSlots:
    def __init__(self, count: int) -> None:
        self._count, self._users = count, Counter[str]()
        self._slots: dict[str, int] = {}  # the least recently taken first

    def has_room_for(self, adapter: str) -> bool:
        return not adapter or adapter in self._slots or len(self._users) < self._count

    def has_room_for_all(self, adapters: set[str]) -> bool:
        """Beside those that are in use."""
        return len((self._users.keys() | adapters) - {""}) <= self._count

    def take(self, adapter: str) -> int:
        if not adapter:
            return -1
        if adapter not in self._slots and len(self._slots) == self._count:
            self._slots[adapter] = self._slots.pop(next(old for old in self._slots if old not in self._users))
        self._slots[adapter] = self._slots.pop(adapter, len(self._slots))
        self._users[adapter] += 1
        return self._slots[adapter]

    def release(self, adapter: str) -> None:
        if adapter:
            self._users -= Counter([adapter])
