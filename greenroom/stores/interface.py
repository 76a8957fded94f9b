"""What a worker asks of a KV store."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from greenroom.shm.ring import Link
from greenroom.shm.segment import Descriptor


class StoreLinks(NamedTuple):
    """What a worker is started with, if there is a store."""

    transfers: Link
    answers: list[Link]
    host_memory: Descriptor | None


class Store(ABC):
    """Keeps one worker's share of blocks, by cache group and block hash. `rows` are bytes, a row for each hash.

    It is called on one thread. Any call may raise, or never return; see `Guard`.
    """

    name: str
    loads = saves = True

    def connect(self) -> None:  # noqa: B027 (optional)
        """Called first, and after any failure, until it returns."""

    @abstractmethod
    def find(self, group: int, hashes: list[bytes]) -> list[bool]:
        """Which are there. They count as used."""

    @abstractmethod
    def load(self, group: int, hashes: list[bytes], rows: np.ndarray) -> list[bool]:
        """Which rows now hold a whole block. The others may hold anything."""

    @abstractmethod
    def save(self, group: int, hashes: list[bytes], rows: np.ndarray) -> list[bool]:
        """Which were kept."""
