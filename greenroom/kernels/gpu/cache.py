"""The KV cache's layout, and the kernel that fills it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from greenroom.errors import ConfigError
from greenroom.kernels.gpu import float8
from greenroom.kernels.gpu.launch import ceil_div, kernel, power_of_two
from greenroom.kernels.gpu.target import Target
from greenroom.kernels.interface import Batch, Heads

_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn)


def allocate(blocks: int, block_size: int, heads: Heads, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A block has each head's keys together, and then each head's values."""
    if dtype not in _TYPES:
        raise ConfigError(f"The Triton kernels cannot keep a KV cache in {dtype}")
    stored_heads = heads.kv_heads * (1 if heads.latent else 2)
    return torch.empty(blocks, stored_heads, block_size, heads.head_size, dtype=dtype, device=device)


def paging(heads: Heads, batch: Batch) -> tuple:
    """The arguments that the kernels on the cache have in common."""
    cache, table = heads.cache, batch.block_table
    stored = cache.view(torch.uint8) if cache.itemsize == 1 else cache
    return stored, batch.positions, batch.slots, table, table.stride(0), heads.heads, heads.kv_heads, *cache.shape[1:]


@triton.jit
def place_of(
    block: tl.tensor, head: tl.tensor, position: tl.tensor,
    STORED_HEADS: tl.constexpr, BLOCK_SIZE: tl.constexpr, HEAD_SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    within = (head * BLOCK_SIZE + position % BLOCK_SIZE) * HEAD_SIZE
    return block.to(tl.int64) * (STORED_HEADS * BLOCK_SIZE * HEAD_SIZE) + within


@kernel("queries", "qkv", "norms", "rotations", "cache")
def _rotate_and_store(
    queries: tl.tensor, qkv: tl.tensor, norms: tl.tensor, rotations: tl.tensor, tokens: tl.tensor,
    cache: tl.tensor, positions: tl.tensor, slots: tl.tensor, table: tl.tensor, table_stride: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    STORED_HEADS: tl.constexpr, BLOCK_SIZE: tl.constexpr, HEAD_SIZE: tl.constexpr,
    EPSILON: tl.constexpr, PAIRS: tl.constexpr, ROWS: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """A row is one head of one token."""
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    token, head = rows // (HEADS + STORED_HEADS), rows % (HEADS + STORED_HEADS)
    live, token = (token < tokens) & (columns < HEAD_SIZE), tl.minimum(token, tokens - 1)
    position = tl.load(positions + token)
    block = tl.load(table + tl.load(slots + token).to(tl.int64) * table_stride + position // BLOCK_SIZE)
    source = qkv + rows.to(tl.int64) * HEAD_SIZE
    given = tl.load(source + columns, live, 0.0).to(tl.float32)

    x = given
    if norms is not None:
        weights = norms + (head >= HEADS).to(tl.int32) * HEAD_SIZE
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_SIZE + EPSILON)
        x *= scale * tl.load(weights + columns, live)
    if rotations is not None:
        turning, partners = columns < 2 * PAIRS, (columns + PAIRS) % (2 * PAIRS)
        partner = tl.load(source + partners, live & turning, 0.0).to(tl.float32)
        if norms is not None:
            partner *= scale * tl.load(weights + partners, live & turning)
        angles = rotations + position.to(tl.int64) * (2 * PAIRS) + columns % PAIRS
        cos, sin = tl.load(angles), tl.load(angles + PAIRS)
        x = tl.where(turning, x * cos + partner * tl.where(columns < PAIRS, -sin, sin), x)
    x = tl.where(head >= HEADS + KV_HEADS, given, x)

    tl.store(queries + (token * HEADS + head).to(tl.int64) * HEAD_SIZE + columns, x, live & (head < HEADS))
    if cache.dtype.element_ty == tl.uint8:
        x = float8.encode(x)
    elif cache.dtype.element_ty == tl.float16:
        x = tl.where(x > 65504.0, 65504.0, tl.where(x < -65504.0, -65504.0, x))
    places = place_of(block, head - HEADS, position, STORED_HEADS, BLOCK_SIZE, HEAD_SIZE)
    tl.store(cache + places + columns, x, live & (head >= HEADS))


def rotate_and_store(target: Target, qkv: Tensor, heads: Heads, batch: Batch, dtype: torch.dtype) -> Tensor:
    tokens, padded = qkv.shape[0], power_of_two(heads.head_size)
    rows, pairs = target.rows_of(padded, 1024), 0 if heads.rotations is None else heads.rotations.shape[1] // 2
    queries = qkv.new_empty((tokens, heads.heads * heads.head_size), dtype=dtype)
    _rotate_and_store(
        (ceil_div(qkv.numel() // heads.head_size, rows),),
        queries, qkv, heads.norms, heads.rotations, tokens, *paging(heads, batch), heads.epsilon, pairs, rows, padded,
    )  # fmt: skip
    return queries
