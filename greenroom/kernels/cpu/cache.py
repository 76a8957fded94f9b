"""The layout of keys and values, and the kernel that writes them.

A block is [KV head, page], and a page is 16 positions of one head: their values, then their keys. Each is laid out
as the weights of the product that reads it: values as [position, element] and keys as [element, position], with
consecutive steps side by side where the processor multiplies pairs. Values come first because a head that does not
fill its last panel is read past its end. Latent attention has its one vector in both layouts.
"""

import contextlib
import math
import mmap

import torch
from torch import Tensor

from greenroom.kernels.cpu.compiler import Kernel, inlined
from greenroom.kernels.cpu.instructions import Floats, Ints, Stored, cast_like, pairing
from greenroom.kernels.cpu.norm import normalize
from greenroom.kernels.cpu.target import LANES
from greenroom.kernels.cpu.vector import load_up_to, store, store_up_to

PAGE = 16


def allocate(blocks: int, block_size: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> Tensor:
    """Memory is taken from the system only as it is written."""
    if block_size % PAGE or head_size % 2:
        raise ValueError(f"The block size must be a multiple of {PAGE} and the head size must be even.")
    shape = (blocks, kv_heads, block_size // PAGE, 2 * PAGE, head_size)
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize + mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # not every Linux has huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype, count=math.prod(shape)).view(shape)


@inlined
def page_offset(blocks: Ints, page: int, kv_head: int, kv_heads: int, block_pages: int, head_size: int) -> int:
    """Where a sequence's page starts in the cache, given its row of the block table."""
    block, within = divmod(page, block_pages)
    return ((blocks[block] * kv_heads + kv_head) * block_pages + within) * 2 * PAGE * head_size


@inlined
def value_offset(position: int, head_size: int, pair: int) -> int:
    """Where a position's value starts in its page. Its elements are `pair` apart."""
    return position // pair * pair * head_size + position % pair


@inlined
def _prepare(
    out: Floats, head: Floats, head_size: int, norm: Floats, epsilon: float, rotation: Floats, half: int
) -> None:
    """Norm, unless `epsilon` is negative, and rotate."""
    if epsilon >= 0:
        normalize(out, head, norm, head_size, epsilon, 0.0)
        head = out
    for at in range(2 * half, head_size, LANES):
        store_up_to(out + at, head_size - at, load_up_to(head + at, head_size - at, 0.0))
    for at in range(0, half, LANES):
        count = half - at
        cos, sin = load_up_to(rotation + at, count, 0.0), load_up_to(rotation + half + at, count, 0.0)
        low, high = load_up_to(head + at, count, 0.0), load_up_to(head + half + at, count, 0.0)
        store_up_to(out + at, count, low * cos - high * sin)
        store_up_to(out + half + at, count, high * cos + low * sin)


@inlined
def _round(out: Stored, head: Floats, head_size: int) -> None:
    for at in range(0, head_size, LANES):
        store(out + at, load_up_to(head + at, head_size - at, 0.0))


def scratch_size(head_size: int) -> int:
    return 2 * head_size + LANES


@Kernel
def rotate_and_store(
    token: int,
    scratch: Floats,
    queries: Floats,
    qkv: Floats,
    cache: Stored,
    positions: Ints,
    slots: Ints,
    block_table: Ints,
    table_stride: int,
    heads: int,
    kv_heads: int,
    block_pages: int,
    head_size: int,
    rotations: Floats,
    half: int,
    norms: Floats,
    epsilon: float,
    latent: int,
) -> None:
    row = qkv + token * (heads + (2 - latent) * kv_heads) * head_size
    rotation = rotations + positions[token] * 2 * half
    for head in range(heads):
        query = queries + (token * heads + head) * head_size
        _prepare(query, row + head * head_size, head_size, norms, epsilon, rotation, half)
    blocks, pair = block_table + slots[token] * table_stride, pairing(cache)
    page_number, position = divmod(positions[token], PAGE)
    rounded = cast_like(scratch + head_size, cache)
    for head in range(kv_heads):
        page = cache + page_offset(blocks, page_number, head, kv_heads, block_pages, head_size)
        key, value = page + PAGE * head_size + position * pair, page + value_offset(position, head_size, pair)
        _prepare(scratch, row + (heads + head) * head_size, head_size, norms + head_size, epsilon, rotation, half)
        _round(rounded, scratch, head_size)
        for step in range(head_size // pair):
            for at in range(pair):
                key[step * PAGE * pair + at] = rounded[step * pair + at]
        if not latent:
            _round(rounded, row + (heads + kv_heads + head) * head_size, head_size)
        for at in range(head_size):
            value[at * pair] = rounded[at]
