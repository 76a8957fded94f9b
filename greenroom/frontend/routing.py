"""Chooses a rank. The loads are in shared memory and the cached prefixes come from the coordinator, so every
front end weighs the same facts."""

from bisect import bisect_left, bisect_right

import numpy as np

from greenroom.actors.board import Board
from greenroom.actors.coordinator import RankView
from greenroom.config import MAX_RANKS
from greenroom.engine.hashing import LANDMARK_BITS, landmark_at_or_before, landmark_key
from greenroom.messages import RankReport

# Costs are in prompt tokens to compute. Within the tolerance the longest cached prefix wins outright.
TOKENS_PER_SEQUENCE = 256
TOLERANCES = np.array([[1.25], [1.15]])  # times the mean: for sequences in flight, and for the share of recent ones
TIE_BREAKER = np.array([1e-6, 5e-7])
DEPTHS = sorted({landmark_at_or_before(top << shift) for shift in range(24) for top in range(1, 1 << LANDMARK_BITS)})
CROWDED_CACHE = 0.9
MEMORY_PER_RANK = 64  # requests, after which a rank's share of the work is mostly forgotten


class Router:
    """Its work for a request is a few array operations, however many ranks there are."""

    def __init__(self, board: Board, row: int, block_size: int) -> None:
        self._board, self._row, self._block_size = board, row, block_size
        self.views: dict[str, RankView] = {}  # by engine
        self._ranks: dict[str, int] = {}
        self._holders: dict[int, int] = {}  # for each landmark, a bit for each rank that has it
        self._pressure = np.zeros(MAX_RANKS)

    def know(self, ranks: dict[str, int]) -> None:
        """The engines that there are now."""
        for engine in self.views.keys() - ranks.keys():
            self.apply(RankReport(engine, 0, 0, 0.0, {}, complete=True))
            del self.views[engine]
        before, self._ranks = self._ranks, ranks
        for engine in ranks.keys() - before.keys():  # its reports may have come before the roster
            self.apply(self.views.get(engine, RankView()).as_report(engine))

    def apply(self, report: RankReport) -> None:
        view = self.views.setdefault(report.engine, RankView())
        if (rank := self._ranks.get(report.engine)) is not None:
            changes = dict.fromkeys(view.landmarks, False) | report.landmarks if report.complete else report.landmarks
            for key, present in changes.items():
                if others := self._holders.pop(key, 0) & ~(1 << rank) | present << rank:
                    self._holders[key] = others
            self._pressure[rank] = report.cache_usage > CROWDED_CACHE and 1 + report.waiting
        view.apply(report)

    def choose(self, ranks: np.ndarray, hashes: list[bytes]) -> int:
        if (count := len(ranks)) == 1:
            return int(ranks[0])
        board = self._board
        loads = board.loads.sum(axis=1).take(ranks, axis=1)
        # Without the recent share, chats that come one at a time would all follow their system prompt to one rank.
        excess = np.maximum(0, loads - (loads.sum(axis=1, keepdims=True) * (TOLERANCES / count) + 1))
        others = np.floor(excess[0] + excess[1]) + self._pressure.take(ranks)
        cost = TOKENS_PER_SEQUENCE * others - self._cached_tokens(hashes).take(ranks)
        rank = int(ranks[(cost + TIE_BREAKER @ loads).argmin()])
        recent = board.recent[self._row]
        recent *= 1 - board.front_ends / (MEMORY_PER_RANK * max(count, board.front_ends))
        recent[rank] += 1
        return rank

    def _cached_tokens(self, hashes: list[bytes]) -> np.ndarray:
        """By rank. A cache drops a prefix from its end, so bisection finds the depths where the holders change."""

        def holders(index: int) -> int:
            return self._holders.get(landmark_key(hashes[DEPTHS[index] - 1]), 0)

        bits, gains, first, end, depth = b"", [], 0, bisect_right(DEPTHS, len(hashes)), 0
        while first < end and (own := holders(first)):
            first = bisect_left(range(end), True, first + 1, key=lambda index: holders(index) != own)
            bits += own.to_bytes(MAX_RANKS // 8, "little")
            gains.append((DEPTHS[first - 1] - depth) * self._block_size)
            depth = DEPTHS[first - 1]
        tiers = np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little").reshape(-1, MAX_RANKS)
        return np.array(gains, np.float64) @ tiers
