"""Paged attention, the same for prefill and decode.

A task is one KV head for a piece of one sequence; its rows are the piece's tokens times the query heads that share
the KV head. It goes through the context in segments that start at multiples of `SEGMENT`, with a running softmax.
A position that a row may not see adds exactly zero, so a row's result does not depend on the rows beside it.
"""

from typing import NamedTuple

import numpy as np

from greenroom.kernels.cpu.cache import PAGE, page_offset, value_offset
from greenroom.kernels.cpu.compiler import Kernel, inlined
from greenroom.kernels.cpu.instructions import (
    Floats,
    Ints,
    Longs,
    Operands,
    Stored,
    cast_like,
    cast_to_operands,
    distance,
    pairing,
)
from greenroom.kernels.cpu.target import LANES, TILE_ROWS
from greenroom.kernels.cpu.tile import CHUNK, PANEL, multiply_tile, one_run, share, stage_row
from greenroom.kernels.cpu.vector import (
    LOG2_E,
    LOWEST,
    exp2,
    first_lanes,
    load,
    max_lane,
    maximum,
    multiply_add,
    splat,
    store,
    store_up_to,
    sum_lanes,
    where,
)

SEGMENT = CHUNK
SEGMENT_PAGES = SEGMENT // PAGE
# The rows that a task should have, so that keys and values are read from memory once for many of them.
PIECE_ROWS = 96
# A row's running state is a vector of its highest score, a vector of partial sums of weights, and its weighted values.
PEAK, TOTAL, MIXED = 0, LANES, 2 * LANES


class Workspace(NamedTuple):
    pages: Longs  # offsets in the cache of a segment's pages
    value_pages: Longs  # the same, but those at the ends of the context lead to `edges`
    scores: Floats  # [tile row, SEGMENT]
    weights: Operands  # the scores' exponentials
    queries: Operands
    states: Floats  # [row, `state_size`]
    edges: Stored  # two pages of values


def scratch_size(rows: int, head_size: int) -> int:
    """At least what `_workspace` takes."""
    return (1 + 2 * TILE_ROWS) * CHUNK + rows * (CHUNK + 2 * PANEL + 2 * head_size) + 2 * PAGE * head_size + PANEL


@inlined
def _workspace(scratch: Floats, cache: Stored, rows: int, head_size: int, state_size: int) -> Workspace:
    pages, scores = cast_like(scratch, one_run()), scratch + CHUNK
    weights = scores + TILE_ROWS * SEGMENT
    queries = weights + TILE_ROWS * CHUNK
    states = queries + rows * -(-head_size // CHUNK) * CHUNK
    return Workspace(
        pages,
        pages + 2 * SEGMENT_PAGES,
        scores,
        cast_to_operands(weights, cache),
        cast_to_operands(queries, cache),
        states,
        cast_like(states + rows * state_size, cache),
    )


@inlined
def _find_piece(piece: int, starts: Ints, sequences: int, piece_tokens: int) -> tuple[int, int]:
    """A piece's first token and token count, which may be 0. The batch is cut at sequences and every `piece_tokens`."""
    low, high = 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if middle + starts[middle] // piece_tokens <= piece else (low, middle)
    first = max(starts[low], (piece - low) * piece_tokens)
    return first, min(starts[low + 1], (piece - low + 1) * piece_tokens) - first


@inlined
def _first_visible(position: int, window: int) -> int:
    return max(0, position - window + 1) if window else 0


@inlined
def _copy_values(out: Stored, page: Stored, start: int, end: int, head_size: int) -> None:
    """Copy a page's values with zeros outside positions `start` to `end`: a weight of zero would not cancel a NaN."""
    pair = pairing(page)
    for at in range(PAGE * head_size):
        out[at] = page[at]
    for position in range(PAGE):
        if not start <= position < end:
            value = out + value_offset(position, head_size, pair)
            for at in range(head_size):
                value[at * pair] = 0


@inlined
def _weigh(
    weights: Operands, scores: Floats, count: int, start: int, end: int, state: Floats, size: int, scale: float
) -> None:
    """Turn a row's `count` scores, of which it sees `start` to `end`, into weights, and rescale its state to match."""
    hidden = splat(-np.inf)
    for at in range(0, min(start, count), LANES):
        store(scores + at, where(first_lanes(start - at), hidden, load(scores + at)))
    for at in range(max(end, 0) // LANES * LANES, count, LANES):
        store(scores + at, where(first_lanes(end - at), load(scores + at), hidden))
    previous = peak = load(state + PEAK)
    for at in range(0, count, LANES):
        peak = maximum(peak, load(scores + at))
    peak = splat(max_lane(peak))
    total = splat(0.0)
    for at in range(0, count, LANES):
        weight = exp2((load(scores + at) - peak) * scale)
        store(weights + at, weight)
        total += weight
    decay = exp2((previous - peak) * scale)
    store(state + PEAK, peak)
    store(state + TOTAL, multiply_add(load(state + TOTAL), decay, total))
    for at in range(MIXED, size, LANES):
        store(state + at, load(state + at) * decay)


@Kernel
def attend(
    task: int,
    scratch: Floats,
    out: Floats,
    queries: Floats,
    cache: Stored,
    positions: Ints,
    slots: Ints,
    block_table: Ints,
    table_stride: int,
    heads: int,
    kv_heads: int,
    block_pages: int,
    head_size: int,
    starts: Ints,
    sequences: int,
    piece_tokens: int,
    window: int,
    scale: float,
) -> None:
    piece, kv_head = divmod(task, kv_heads)
    first_token, tokens = _find_piece(piece, starts, sequences, piece_tokens)
    if tokens <= 0:
        return
    group, pair = heads // kv_heads, pairing(cache)
    rows, state_size = tokens * group, MIXED + -(-head_size // PANEL) * PANEL
    space, tiles = _workspace(scratch, cache, rows, head_size, state_size), -(-rows // TILE_ROWS)
    for row in range(rows):
        head = (first_token + row // group) * heads + kv_head * group + row % group
        stage_row(queries + head * head_size, head_size, space.queries, row, rows)
        for at in range(0, state_size, LANES):
            store(space.states + row * state_size + at, LOWEST if at == PEAK else 0.0)

    blocks, position = block_table + slots[first_token] * table_stride, positions[first_token]
    start, end = _first_visible(position, window), position + tokens
    keys = cache + PAGE * head_size
    for segment in range(start // SEGMENT * SEGMENT, end, SEGMENT):
        for index in range(max(start - segment, 0) // PAGE, -(-min(end - segment, SEGMENT) // PAGE)):
            at = segment + index * PAGE
            offset = page_offset(blocks, at // PAGE, kv_head, kv_heads, block_pages, head_size)
            space.pages[index] = space.pages[index + 1] = space.value_pages[index] = offset
            if at < start or at + PAGE > end:
                edge = space.edges + (at < start) * PAGE * head_size
                _copy_values(edge, cache + offset, start - at, end - at, head_size)
                space.value_pages[index] = distance(cache, edge)
        for tile in range(tiles):
            top, height = share(rows, tiles, tile)
            first_page = max(_first_visible(position + top // group, window) - segment, 0) // PAGE
            page_count = -(-min(position + (top + height - 1) // group + 1 - segment, SEGMENT) // PAGE) - first_page
            if page_count <= 0:
                continue
            for at in range(0, page_count * PAGE, PANEL):
                page = space.pages + first_page + at // PAGE
                second_vector = page[1] - page[0] if LANES == PAGE else LANES * pair
                for step in range(0, head_size // pair, CHUNK):
                    multiply_tile(
                        height, space.scores + at, SEGMENT, step > 0,
                        space.queries + (step * rows + top * CHUNK) * pair, keys + step * PAGE * pair, PAGE * pair, second_vector,
                        page, 1, min(CHUNK, head_size // pair - step),
                        cache + page[0], PAGE * pair,
                    )  # fmt: skip
            origin, states = segment + first_page * PAGE, space.states + top * state_size
            for row in range(height):
                own = position + (top + row) // group
                _weigh(
                    space.weights + row * CHUNK * pair, space.scores + row * SEGMENT, page_count * PAGE,
                    _first_visible(own, window) - origin, own + 1 - origin,
                    states + row * state_size, state_size, np.float32(scale * LOG2_E),
                )  # fmt: skip
            for at in range(0, head_size, PANEL):
                multiply_tile(
                    height, states + MIXED + at, state_size, True,
                    space.weights, cache + at * pair, head_size * pair, LANES * pair,
                    space.value_pages + first_page, page_count, PAGE // pair,
                    cache, 0,
                )  # fmt: skip

    for row in range(rows):
        head = (first_token + row // group) * heads + kv_head * group + row % group
        state = space.states + row * state_size
        share_of_total = splat(1.0) / sum_lanes(load(state + TOTAL))
        for at in range(0, head_size, LANES):
            store_up_to(out + head * head_size + at, head_size - at, load(state + MIXED + at) * share_of_total)
