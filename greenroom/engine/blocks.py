"""One cache group's KV blocks: who holds them, and what the free ones still contain."""

from collections import OrderedDict
from collections.abc import Container

from greenroom.engine.hashing import landmark_at_or_before, landmark_key
from greenroom.messages import CacheGroup

NULL_BLOCK = 0  # never handed out: it stands for blocks behind a window, and takes the writes of padding


class BlockPool:
    def __init__(self, group: CacheGroup, block_size: int) -> None:
        self.window, self.capacity, self._block_size = group.window, group.blocks - 1, block_size
        self.holders = [0] * group.blocks
        self.by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._blank = list(range(self.capacity, NULL_BLOCK, -1))  # a stack, so that few pages are ever touched
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.landmarks: set[int] = set()
        self.landmark_changes: dict[int, bool] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def first_visible(self, position: int) -> int:
        """The index of the first block that the token at `position` attends to."""
        return max(0, position - self.window + 1) // self._block_size if self.window else 0

    def longest_hit(self, hashes: list[bytes], limit: int, stored: Container[bytes] = ()) -> int:
        """The most blocks, up to `limit`, that can be skipped: all that the next token sees must be cached."""
        longest = run_start = 0
        for index in range(limit):
            if hashes[index] in self.by_hash or hashes[index] in stored:
                if run_start <= self.first_visible((index + 1) * self._block_size):
                    longest = index + 1
            elif self.window:
                run_start = index + 1
            else:
                break
        return longest

    def cached_table(self, hashes: list[bytes], hit: int) -> list[int]:
        first = self.first_visible(hit * self._block_size)
        return [NULL_BLOCK] * first + [self.by_hash[block_hash] for block_hash in hashes[first:hit]]

    def hold(self, blocks: list[int]) -> None:
        for block in filter(None, blocks):
            self._evictable.pop(block, None)
            self.holders[block] += 1

    def allocate(self) -> int:
        block = self._blank.pop() if self._blank else self._evict()
        self.holders[block] = 1
        return block

    def release(self, blocks: list[int]) -> None:
        for block in filter(None, reversed(blocks)):  # a prefix's end is of less use than its start
            self.holders[block] -= 1
            if self.holders[block] == 0:
                if block in self._hash_of:
                    self._evictable[block] = None
                else:
                    self._blank.append(block)

    def publish(self, block: int, block_hash: bytes, depth: int) -> None:
        """Offer a block to other sequences. The plan that fills it must be certain to run."""
        if block != NULL_BLOCK and block_hash not in self.by_hash:
            self.by_hash[block_hash], self._hash_of[block] = block, block_hash
            if depth == landmark_at_or_before(depth):
                self.landmarks.add(key := landmark_key(block_hash))
                self.landmark_changes[key] = True

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        block_hash = self._hash_of.pop(block)
        del self.by_hash[block_hash]
        if (key := landmark_key(block_hash)) in self.landmarks:
            self.landmarks.remove(key)
            self.landmark_changes[key] = False
        return block
