"""Names for prefixes. A block's hash covers the salt and every token up to the block's end."""

from array import array
from hashlib import sha256

LANDMARK_BITS = 5


def extend_hashes(hashes: list[bytes], salt: bytes, tokens: "array[int]", block_size: int) -> None:
    """Append the hashes of the full blocks of `tokens` that `hashes` does not cover yet."""
    parent = hashes[-1] if hashes else sha256(salt).digest()
    for end in range((len(hashes) + 1) * block_size, len(tokens) + 1, block_size):
        parent = sha256(parent + tokens[end - block_size : end].tobytes()).digest()
        hashes.append(parent)


def landmark_at_or_before(depth: int) -> int:
    """Routers track prefixes only at these depths, in blocks: each up to 32, and then 16 per doubling."""
    spare_bits = max(0, depth.bit_length() - LANDMARK_BITS)
    return depth >> spare_bits << spare_bits


def landmark_key(block_hash: bytes) -> int:
    return int.from_bytes(block_hash[:8])
