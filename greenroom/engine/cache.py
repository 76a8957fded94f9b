"""Sequences' block tables, across all cache groups, and the prefix cache that comes of sharing their blocks."""

from array import array
from collections.abc import Callable

from greenroom.engine.blocks import NULL_BLOCK, BlockPool
from greenroom.engine.hashing import extend_hashes
from greenroom.engine.sequence import Sequence
from greenroom.messages import CacheGroup


class KVCache:
    def __init__(self, groups: list[CacheGroup], block_size: int, largest_step: int) -> None:
        self.block_size, self._largest_step = block_size, largest_step
        self.pools = [BlockPool(group, block_size) for group in groups]
        self._changes = array("i")
        self.on_full_blocks: Callable[[Sequence, int, int], None] | None = None  # told of each new span of a table

    @property
    def usage(self) -> float:
        return max((1 - pool.free / pool.capacity for pool in self.pools), default=0.0)

    @property
    def has_news(self) -> bool:
        return bool(self.pools and self.pools[0].landmark_changes)

    def take_changes(self) -> bytes:
        changes, self._changes = self._changes, array("i")
        return changes.tobytes()

    def take_landmarks(self, complete: bool) -> dict[int, bool]:
        """For routers: the prefixes that came and went since the last call, or all. One group stands for the rest."""
        changes = [dict.fromkeys(pool.landmarks, True) if complete else pool.landmark_changes for pool in self.pools]
        for pool in self.pools:
            pool.landmark_changes = {}
        return changes[0] if changes else {}

    def most_skipped(self, sequence: Sequence) -> int:
        """In blocks. The last token is always computed, for its logits."""
        return (len(sequence.tokens) - 1) // self.block_size if self.pools and sequence.may_skip else 0

    def lookup(self, sequence: Sequence, stored: list[set[bytes]] | None = None) -> int:
        """Blocks that every group can skip, or could if it also had those `stored`."""
        extend_hashes(sequence.hashes, sequence.request.salt, sequence.tokens, self.block_size)
        hit, limit = -1, self.most_skipped(sequence)
        while hit != limit:  # a shorter hit in one group can move another group's window onto a gap
            hit = limit
            for group, pool in enumerate(self.pools):
                limit = pool.longest_hit(sequence.hashes, limit, stored[group] if stored else ())
        return hit

    def fits(self, sequence: Sequence, hit: int) -> bool:
        """Whether there is room to compute all of its known tokens, so that a prefill is not started in vain."""
        missing = self._blocks_for(len(sequence.tokens)) - hit
        for pool in self.pools:
            revived = sum(not pool.holders[block] for block in pool.cached_table(sequence.hashes, hit) if block)
            peak = self._blocks_for(pool.window + self._largest_step) + 1 if pool.window else missing + revived
            if min(missing + revived, peak) > pool.free:
                return False
        return True

    def attach(self, sequence: Sequence, hit: int) -> None:
        sequence.tables = [pool.cached_table(sequence.hashes, hit) for pool in self.pools]
        sequence.computed = sequence.room = hit * self.block_size
        sequence.published = hit
        for group, (pool, table) in enumerate(zip(self.pools, sequence.tables, strict=True)):
            pool.hold(table)
            for index in range(pool.first_visible(sequence.computed), hit):
                self._changes.extend((group, sequence.slot, index, table[index]))
        if hit and self.on_full_blocks:  # a store may have dropped a prefix that was in use only here
            self.on_full_blocks(sequence, 0, hit)

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Cover `length` positions in every group, or in none."""
        self._release_behind_windows(sequence)
        first, end = sequence.room // self.block_size, self._blocks_for(length)
        if any(pool.free < end - first for pool in self.pools):
            return False
        for group, (pool, table) in enumerate(zip(self.pools, sequence.tables, strict=True)):
            for index in range(first, end):
                table.append(pool.allocate())
                self._changes.extend((group, sequence.slot, index, table[index]))
        sequence.room = end * self.block_size
        return True

    def publish(self, sequence: Sequence) -> None:
        """Share the full blocks whose tokens are confirmed and whose plans cannot be withdrawn."""
        end = min(sequence.computed, len(sequence.tokens)) // self.block_size
        if end > sequence.published:
            extend_hashes(sequence.hashes, sequence.request.salt, sequence.tokens, self.block_size)
            for pool, table in zip(self.pools, sequence.tables, strict=True):
                for index in range(sequence.published, end):
                    pool.publish(table[index], sequence.hashes[index], index + 1)
            if self.on_full_blocks:
                self.on_full_blocks(sequence, sequence.published, end)
            sequence.published = end

    def detach(self, sequence: Sequence) -> None:
        """Plans run in order, so a block may be handed on while an earlier plan has yet to use it."""
        self.publish(sequence)
        for pool, table in zip(self.pools, sequence.tables, strict=True):
            pool.release(table)
        sequence.tables = []

    def _release_behind_windows(self, sequence: Sequence) -> None:
        position = min(sequence.computed, len(sequence.tokens) - 1)  # the least that its next token can have
        for pool, table in zip(self.pools, sequence.tables, strict=True):
            start = end = pool.first_visible(position)
            while start and table[start - 1] != NULL_BLOCK:
                start -= 1
            pool.release(table[start:end])
            table[start:end] = [NULL_BLOCK] * (end - start)

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)
