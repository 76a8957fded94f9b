"""Paged attention. A program has some rows, each a token and a query head, that share a sequence and a KV head.

Keys go in tiles that start at multiples of the tile's size, and tile t belongs to lane t % lanes. Giving each lane
its own program spreads a sequence of any length evenly over a grid that the host picks without knowing the length.

For batch invariance the number of lanes is fixed, and one compiled kernel serves every step. Where it is not worth
splitting them, a program walks the lanes in turn and joins them as `softmax.join_lanes` would.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from greenroom.kernels.gpu import float8, fused_attention
from greenroom.kernels.gpu.attention_ways import (
    AttentionShape,
    decoding_lanes,
    decoding_tiles,
    fixed_lanes,
    head_parts,
    prompt_tiles,
)
from greenroom.kernels.gpu.cache import paging, place_of
from greenroom.kernels.gpu.choices import Choices
from greenroom.kernels.gpu.launch import ceil_div, kernel, power_of_two
from greenroom.kernels.gpu.pieces import locate_piece
from greenroom.kernels.gpu.softmax import LOG2_E, NO_PEAK, PART_EXTRA, join, join_lanes, normalize, part_of
from greenroom.kernels.gpu.target import Target, Tile
from greenroom.kernels.interface import Batch, Heads

_MOST_SPLIT_TOKENS = 8  # new ones, in a sequence whose lanes get their own programs: a token and its draft


@triton.jit
def _first_seen(position: tl.tensor, WINDOW: tl.constexpr, CHUNKED: tl.constexpr) -> tl.tensor:
    if WINDOW == 0:
        first = position * 0
    elif CHUNKED:
        first = position // WINDOW * WINDOW
    else:
        first = tl.maximum(position - (WINDOW - 1), 0)
    return first


@triton.jit
def _load_heads(
    heads: tl.tensor, live: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, HEAD_SIZE: tl.constexpr,
    DTYPE: tl.constexpr, CONVERTS_FLOAT8: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    columns = FIRST + tl.arange(0, COUNT)[None, :]
    x = tl.load(heads[:, None] + columns, live[:, None] & (columns < HEAD_SIZE), 0)
    if x.dtype == tl.uint8:
        x = float8.decode(x, CONVERTS_FLOAT8)
    return x.to(DTYPE)


@triton.jit
def _store_heads(heads: tl.tensor, live: tl.tensor, x: tl.tensor, FIRST: tl.constexpr, HEAD_SIZE: tl.constexpr) -> None:
    columns = FIRST + tl.arange(0, x.shape[1])[None, :]
    tl.store(heads[:, None] + columns, x, live[:, None] & (columns < HEAD_SIZE))


@triton.jit
def _empty_part(ROWS: tl.constexpr, FRONT: tl.constexpr, BACK: tl.constexpr) -> tuple:
    """A head without a back still gets one, which the compiler drops as unused."""
    peak, total = tl.full((ROWS,), NO_PEAK, tl.float32), tl.zeros((ROWS,), tl.float32)
    return peak, total, tl.zeros((ROWS, FRONT), tl.float32), tl.zeros((ROWS, BACK if BACK else 1), tl.float32)


@triton.jit
def _join_parts(one: tl.tuple, other: tl.tuple) -> tuple:
    peak, total, front = join(one[0], one[1], one[2], other[0], other[1], other[2])
    return peak, total, front, join(one[0], one[1], one[3], other[0], other[1], other[3])[2]


@kernel("out", "parts", "queries", "cache")
def _attend(
    out: tl.tensor, parts: tl.tensor, queries: tl.tensor, sinks: tl.tensor,
    starts: tl.tensor, sequences: tl.tensor, decoding: tl.tensor, few: tl.tensor,
    cache: tl.tensor, positions: tl.tensor, slots: tl.tensor, table: tl.tensor, table_stride: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    STORED_HEADS: tl.constexpr, BLOCK_SIZE: tl.constexpr, HEAD_SIZE: tl.constexpr,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, WINDOW: tl.constexpr, CHUNKED: tl.constexpr, CAUSAL: tl.constexpr,
    FIXED_LANES: tl.constexpr, CONVERTS_FLOAT8: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, FRONT: tl.constexpr, BACK: tl.constexpr,
) -> None:  # fmt: skip
    """If `decoding`, for the sequences that have at most `few` tokens, and otherwise for the rest."""
    group: tl.constexpr = HEADS // KV_HEADS
    dtype: tl.constexpr = queries.dtype.element_ty
    # A prompt's later rows see more keys, so they start first.
    piece, kv_head = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS, tl.program_id(0) % KV_HEADS
    if decoding != 0:
        sequence, first_row = piece // tl.cdiv(few * group, ROWS), piece % tl.cdiv(few * group, ROWS) * ROWS
    else:
        sequence, first_row = locate_piece(starts, sequences, piece, group, ROWS, few + 1)
    if sequence >= sequences:
        return
    start = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - start
    if (decoding != 0) & ((count > few) | (first_row >= count * group)):
        return

    origin, blocks = tl.load(positions + start), table + tl.load(slots + start).to(tl.int64) * table_stride
    last_row = tl.minimum(first_row + ROWS, count * group) - 1
    live, rows = first_row + tl.arange(0, ROWS) <= last_row, tl.minimum(first_row + tl.arange(0, ROWS), last_row)
    heads = kv_head * group + rows % group
    places = ((start + rows // group).to(tl.int64) * HEADS + heads) * HEAD_SIZE
    own, lowest, last_key = origin + rows // group, origin + first_row // group, origin + last_row // group
    if not CAUSAL:
        lowest = origin + count - 1
        own, last_key = own * 0 + lowest, lowest
    first_key = _first_seen(lowest, WINDOW, CHUNKED)
    first_tile, last_tile = first_key // KEYS, last_key // KEYS

    lane, split = tl.program_id(1), tl.num_programs(1) > 1
    if lane > last_tile:
        return
    lanes = FIXED_LANES if FIXED_LANES else tl.num_programs(1)
    offset = (lane + lanes - first_tile % lanes) % lanes  # from the first tile to the lane's first
    steps = (last_tile - first_tile - offset + lanes) // lanes
    if FIXED_LANES:
        # Behind a window, only some lanes have keys. The lowest of those comes first.
        used = tl.minimum(last_tile - first_tile + 1, lanes)
        offset = tl.where(split | (offset < used), offset, 0)
        steps = tl.where(split, steps, last_tile - first_tile + 1)
        earlier, finished = _empty_part(ROWS, FRONT, BACK), False

    query_front = _load_heads(queries + places, live, 0, FRONT, HEAD_SIZE, dtype, False)
    if BACK:
        query_back = _load_heads(queries + places, live, FRONT, BACK, HEAD_SIZE, dtype, False)
    peak, total, front, back = _empty_part(ROWS, FRONT, BACK)
    tile = first_tile + offset
    for _ in range(steps):
        at = tile * KEYS + tl.arange(0, KEYS)
        wanted = (at >= first_key) & (at <= last_key)
        block = tl.load(blocks + at // BLOCK_SIZE, wanted, 0)
        stored = cache + place_of(block, kv_head, at, STORED_HEADS, BLOCK_SIZE, HEAD_SIZE)
        stored_front = _load_heads(stored, wanted, 0, FRONT, HEAD_SIZE, dtype, CONVERTS_FLOAT8)
        scores = tl.dot(query_front, tl.trans(stored_front), input_precision="ieee")
        if BACK:
            stored_back = _load_heads(stored, wanted, FRONT, BACK, HEAD_SIZE, dtype, CONVERTS_FLOAT8)
            scores = tl.dot(query_back, tl.trans(stored_back), scores, input_precision="ieee")
        if SOFTCAP > 0:
            scores = (2.0 * tl.sigmoid(scores * (2 * SCALE / SOFTCAP)) - 1.0) * (SOFTCAP * LOG2_E)
        else:
            scores *= SCALE * LOG2_E
        if (tile * KEYS < _first_seen(last_key, WINDOW, CHUNKED)) | (tile * KEYS + KEYS - 1 > lowest):
            seen = at[None, :] <= own[:, None]
            if WINDOW:
                seen &= at[None, :] >= _first_seen(own, WINDOW, CHUNKED)[:, None]
            scores = tl.where(seen, scores, float("-inf"))

        # A lane is joined in the turn after its last. Any sooner, ptxas makes every product wait for the one before.
        if FIXED_LANES:  # noqa: SIM102 (only this one is decided at compile time)
            if finished:
                earlier = _join_parts(earlier, (peak, total, front, back))
                peak, total, front, back = _empty_part(ROWS, FRONT, BACK)
        highest = tl.maximum(peak, tl.max(scores, 1))
        fade, weights = tl.exp2(peak - highest), tl.exp2(scores - highest[:, None])
        peak, total = highest, total * fade + tl.sum(weights, 1)
        if STORED_HEADS > KV_HEADS:
            stored += KV_HEADS * BLOCK_SIZE * HEAD_SIZE
            stored_front = _load_heads(stored, wanted, 0, FRONT, HEAD_SIZE, dtype, CONVERTS_FLOAT8)
            if BACK:
                stored_back = _load_heads(stored, wanted, FRONT, BACK, HEAD_SIZE, dtype, CONVERTS_FLOAT8)
        front = tl.dot(weights.to(dtype), stored_front, front * fade[:, None], input_precision="ieee")
        if BACK:
            back = tl.dot(weights.to(dtype), stored_back, back * fade[:, None], input_precision="ieee")

        tile += lanes
        if FIXED_LANES:
            finished = tile > last_tile
            offset = tl.where(finished, tl.where(offset + 1 < used, offset + 1, 0), offset)
            tile = tl.where(finished, first_tile + offset, tile)
    if FIXED_LANES:
        peak, total, front, back = _join_parts(earlier, (peak, total, front, back))

    if split:
        part = part_of(parts, sequence * few + rows // group, lanes, lane, heads, HEADS, HEAD_SIZE)
        _store_heads(part, live, front, 0, HEAD_SIZE)
        if BACK:
            _store_heads(part, live, back, FRONT, HEAD_SIZE)
        tl.store(part + HEAD_SIZE, peak, live)
        tl.store(part + HEAD_SIZE + 1, total, live)
    else:
        _store_heads(out + places, live, normalize(peak, total, front, sinks, heads), 0, HEAD_SIZE)
        if BACK:
            _store_heads(out + places, live, normalize(peak, total, back, sinks, heads), FRONT, HEAD_SIZE)


def attend(target: Target, choices: Choices, queries: Tensor, heads: Heads, batch: Batch, invariant: bool) -> Tensor:
    """Long uncached prompts may go to torch's fused attention. The sequences between them go to the paged kernel."""

    def attend_paged(end_sequence: int, end_token: int) -> None:
        if end_sequence > next_sequence:
            between = replace(batch, starts=batch.starts[next_sequence : end_sequence + 1])
            _attend_paged(shape, choices, out, queries, heads, between, end_token - next_token)

    shape = AttentionShape(
        target, heads.heads, heads.kv_heads, heads.head_size, heads.window, queries.itemsize, invariant
    )
    out = torch.empty_like(queries)
    next_sequence = next_token = 0
    for prompt in () if invariant else batch.uncached:
        if not fused_attention.can_serve(heads, prompt.length, queries.dtype):
            continue
        if choices.pick(fused_attention.ways_for(shape, prompt.length)) == fused_attention.FUSED:
            attend_paged(prompt.sequence, prompt.first_token)
            fused_attention.attend(out, queries, heads, batch, prompt)
            next_sequence = prompt.sequence + 1
            next_token = prompt.first_token + prompt.length
    attend_paged(len(batch.starts) - 1, len(queries))
    return out


def _attend_paged(
    shape: AttentionShape, choices: Choices, out: Tensor, queries: Tensor, heads: Heads, batch: Batch, tokens: int
) -> None:
    """Fill the rows of `out` that `batch.starts` spans, of which there are `tokens`."""

    def launch(grid: tuple[int, int], decoding: int, tile: Tile) -> None:
        _attend(
            grid, out, parts, queries, heads.sinks, batch.starts, sequences, decoding, few, *paging(heads, batch),
            heads.scale, heads.softcap, heads.window, heads.chunked, heads.causal, fixed_lanes(shape),
            target.converts_float8, tile.rows, tile.columns, *head_parts(heads.head_size), **tile.options(target),
        )  # fmt: skip

    target = shape.target
    sequences = len(batch.starts) - 1
    # The host knows only bounds: on the sequences that have several tokens, their tokens, and the longest's.
    if batch.most_prompts:
        prompts = batch.most_prompts
        prompt_tokens = longest = tokens
    else:
        prompts = min(sequences, tokens - sequences)
        prompt_tokens = tokens - sequences + prompts
        longest = tokens - sequences + 1
    # One prompt alone needs no launch for decoding, so it asks for none of that launch's choices.
    decodes = sequences > 1 or tokens <= _MOST_SPLIT_TOKENS
    narrow = choices.pick(decoding_tiles(shape, power_of_two(sequences))) if decodes else None
    lanes = choices.pick(decoding_lanes(shape, power_of_two(sequences))) if decodes else 1
    few = min(longest, _MOST_SPLIT_TOKENS if lanes > 1 else 1)
    places = sequences * few if lanes > 1 else 1
    parts = queries.new_empty((places, lanes, heads.heads, heads.head_size + PART_EXTRA.value), dtype=torch.float32)

    if longest > few:
        wide = choices.pick(prompt_tiles(shape))
        launch(((prompt_tokens * shape.group // wide.rows + prompts) * heads.kv_heads, 1), 0, wide)
    if narrow and (tokens == few or sequences > 1):
        launch((sequences * heads.kv_heads * ceil_div(few * shape.group, narrow.rows), lanes), 1, narrow)
        if lanes > 1:
            padded = power_of_two(heads.head_size)
            rows = target.rows_of(padded, 128)
            join_lanes(
                (sequences * few, ceil_div(heads.heads, rows)), out, parts, heads.sinks, batch.positions, batch.starts,
                lanes, few, heads.heads, heads.head_size, narrow.columns, rows, padded,
            )  # fmt: skip
