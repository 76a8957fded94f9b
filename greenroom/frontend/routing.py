"""Chooses a rank. The loads are in shared memory and the cached prefixes come from the coordinator, so every
front end weighs the same facts."""

from collections.abc import Mapping

import numpy as np

from greenroom.actors.board import Board
from greenroom.actors.coordinator import RankView
from greenroom.engine.hashing import landmark_at_or_before, landmark_key

# Costs are in prompt tokens to compute. Within the tolerance the longest cached prefix wins outright.
TOKENS_PER_SEQUENCE = 256
LOAD_TOLERANCE, SHARE_TOLERANCE = 1.25, 1.15  # times the mean
CROWDED_CACHE = 0.9
MEMORY_PER_RANK = 64  # requests, after which a rank's share of the work is mostly forgotten


class Router:
    def __init__(self, board: Board, row: int, block_size: int) -> None:
        self._board, self._row, self._block_size = board, row, block_size

    def choose(self, views: Mapping[int, RankView], hashes: list[bytes]) -> int:
        ranks = list(views)
        if len(ranks) == 1:
            return ranks[0]
        in_flight, recent = (cells[:, ranks].sum(axis=0) for cells in (self._board.in_flight, self._board.recent))
        excess = np.maximum(0, in_flight - LOAD_TOLERANCE * in_flight.mean() - 1)
        # Without this, chats that come one at a time would all follow their system prompt to one rank.
        excess += np.maximum(0, recent - SHARE_TOLERANCE * recent.mean() - 1)
        pressure = np.array([view.cache_usage > CROWDED_CACHE and 1 + view.waiting for view in views.values()])
        cached = np.array([_cached_blocks(view.landmarks, hashes) for view in views.values()]) * self._block_size
        cost = TOKENS_PER_SEQUENCE * (np.floor(excess) + pressure) - cached
        rank = ranks[np.lexsort((in_flight + recent / 2, cost))[0]]
        self._board.recent[self._row] *= 1 - self._board.front_ends / (
            MEMORY_PER_RANK * max(len(ranks), self._board.front_ends)
        )
        self._board.recent[self._row, rank] += 1
        return rank


def _cached_blocks(landmarks: set[int], hashes: list[bytes]) -> int:
    """A cache drops a prefix from its end, so the cached depths are found by bisection."""
    low, high = 0, len(hashes)
    while low < high:
        middle = (low + high + 1) // 2
        if landmark_key(hashes[landmark_at_or_before(middle) - 1]) in landmarks:
            low = middle
        else:
            high = middle - 1
    return landmark_at_or_before(low)
