"""How many blocks each cache group gets."""

from bisect import bisect_right

from greenroom.config import EngineConfig
from greenroom.messages import CacheGroup


def size_groups(
    config: EngineConfig, windows: list[int], block_bytes: list[int], memory: int, most_tokens: int
) -> tuple[list[CacheGroup], int]:
    """The groups that hold the most tokens within `memory`, and that number of tokens."""

    def groups_for(blocks: int) -> list[CacheGroup]:
        def useful(window: int) -> int:
            held = config.max_num_seqs * (window + 2 * config.block_size) + config.max_num_batched_tokens
            return min(blocks, 2 * held // config.block_size) if window else blocks  # twice: half is for prefixes

        return [CacheGroup(window, 1 + useful(window)) for window in windows]

    def size_of(blocks: int) -> int:
        return sum(group.blocks * size for group, size in zip(groups_for(blocks), block_bytes, strict=True))

    blocks = bisect_right(range(1, -(-most_tokens // config.block_size) + 1), memory, key=size_of)
    return groups_for(blocks), blocks * config.block_size
