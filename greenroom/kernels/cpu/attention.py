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
    is_given,
    pairing,
)
from greenroom.kernels.cpu.target import LANES, PANEL, TILE_ROWS
from greenroom.kernels.cpu.tile import CHUNK, Walk, multiply_tile, one_run, share, stage_row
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
# Pages are scattered, so the processor cannot guess the next. We prefetch this many ahead.
LOOKAHEAD = 8
# The rows that a task should have, so that keys and values are read from memory once for many of them.
PIECE_ROWS = 96
# A row's running state is a vector of its highest score, a vector of partial sums of weights, and its weighted values.
PEAK, TOTAL, MIXED = 0, LANES, 2 * LANES


class Workspace(NamedTuple):
    pages: Longs  # where in the cache a segment's pages are, and the next few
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
        pages + (SEGMENT_PAGES + LOOKAHEAD + 1),
        scores,
        cast_to_operands(weights, cache),
        cast_to_operands(queries, cache),
        states,
        cast_like(states + rows * state_size, cache),
    )


@inlined
def _find_piece(piece: int, starts: Ints, sequences: int, piece_tokens: int) -> tuple[int, int, int]:
    """A piece's first token, its token count, which may be 0, and its sequence's last token.

    The batch is cut at sequences and every `piece_tokens`.
    """
    low, high = 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if middle + starts[middle] // piece_tokens <= piece else (low, middle)
    first = max(starts[low], (piece - low) * piece_tokens)
    return first, min(starts[low + 1], (piece - low + 1) * piece_tokens) - first, starts[low + 1] - 1


@inlined
def _first_visible(position: int, window: int) -> int:
    """A negative window is a chunked one."""
    if window < 0:
        return position - position % -window
    return max(0, position - window + 1) if window else 0


@inlined
def _pages_between(start: int, end: int, segment: int) -> tuple[int, int]:
    """The range of a segment's pages that holds its part of the positions `start` to `end`."""
    return max(start - segment, 0) // PAGE, -(-min(end - segment, SEGMENT) // PAGE)


@inlined
def _copy_values(out: Stored, page: Stored, start: int, end: int, head_size: int) -> None:
    """Copy a page's values with zeros outside positions `start` to `end`: a weight of zero would not cancel a NaN."""
    pair = pairing(page)
    for position in range(0, PAGE, pair):
        row = value_offset(position, head_size, pair)
        first_seen, last_seen = start <= position < end, start <= position + pair - 1 < end
        for at in range(head_size * pair):
            value = page[row + at]
            out[row + at] = value if (last_seen if at & 1 else first_seen) else 0


@inlined
def _hide(scores: Floats, count: int, start: int, end: int) -> None:
    """Set the scores before `start`, and from `end` on, to minus infinity."""
    for at in range(0, min(start, count), LANES):
        store(scores + at, where(first_lanes(start - at), -np.inf, load(scores + at)))
    for at in range(max(end, 0) // LANES * LANES, count, LANES):
        store(scores + at, where(first_lanes(end - at), load(scores + at), -np.inf))


@inlined
def _cap(scores: Floats, count: int, cap: float) -> None:
    slope = 2 * LOG2_E / cap
    for at in range(0, count, LANES):
        store(scores + at, splat(cap) - splat(2 * cap) / (exp2(load(scores + at) * slope) + 1.0))


@inlined
def _weigh(weights: Operands, scores: Floats, count: int, state: Floats, state_size: int, scale: float) -> None:
    """Turn a row's scores into weights, and rescale its state to match."""
    previous = peak = load(state + PEAK)
    for at in range(0, count, LANES):
        peak = maximum(peak, load(scores + at))
    peak, total = splat(max_lane(peak)), splat(0.0)
    for at in range(0, count, LANES):
        weight = exp2((load(scores + at) - peak) * scale)
        store(weights + at, weight)
        total += weight
    decay = exp2((previous - peak) * scale)
    store(state + PEAK, peak)
    store(state + TOTAL, multiply_add(load(state + TOTAL), decay, total))
    for at in range(MIXED, state_size, LANES):
        store(state + at, load(state + at) * decay)


@inlined
def _key_walk(keys: Stored, pages: Longs) -> Walk:
    """A panel of keys is one page, or two where a vector is as wide as a page."""
    pair = pairing(keys)
    return Walk(keys, pages, PAGE * pair, pages[1] - pages[0] if LANES == PAGE else LANES * pair)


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
    causal: int,
    scale: float,
    softcap: float,
    sinks: Floats,
) -> None:
    piece, kv_head = divmod(task, kv_heads)
    first_token, tokens, last_token = _find_piece(piece, starts, sequences, piece_tokens)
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
        if is_given(sinks):
            store(space.states + row * state_size + PEAK, sinks[head % heads] / scale)
            space.states[row * state_size + TOTAL] = 1.0

    position, least_end = positions[first_token], 0 if causal else positions[last_token] + 1
    start, end = _first_visible(position, window), max(position + tokens, least_end)
    for segment in range(start // SEGMENT * SEGMENT, end, SEGMENT):
        first_page, end_page = _pages_between(start, end, segment)
        token, head, page = first_token + tokens - 1 if causal else last_token, kv_head, segment // PAGE + first_page
        for index in range(first_page, end_page + LOOKAHEAD + 1):
            if page * PAGE > positions[token]:  # the lookahead runs on into the next tasks' pages
                head = (head + 1) % kv_heads
                token = min(token + (head == 0), starts[sequences] - 1)
                page = _first_visible(positions[token], window) // PAGE
            blocks = block_table + slots[token] * table_stride
            space.pages[index] = page_offset(blocks, page, head, kv_heads, block_pages, head_size)
            page += 1
        for index in range(first_page, end_page):
            at, values = segment + index * PAGE, cache + space.pages[index]
            if at < start or at + PAGE > end:
                edge = space.edges + (at < start) * PAGE * head_size
                _copy_values(edge, values, start - at, end - at, head_size)
                values = edge
            space.value_pages[index] = distance(cache, values)

        for tile in range(tiles):
            top, height = share(rows, tiles, tile)
            earliest, latest = position + top // group, position + (top + height - 1) // group
            first_page, end_page = _pages_between(_first_visible(earliest, window), max(latest + 1, least_end), segment)
            origin, count = segment + first_page * PAGE, (end_page - first_page) * PAGE
            if count <= 0:
                continue
            pages, states = space.pages + first_page, space.states + top * state_size
            for step in range(0, head_size // pair, CHUNK):
                operands = space.queries + (step * rows + top * CHUNK) * pair
                keys, steps = cache + PAGE * (head_size + step * pair), min(CHUNK, head_size // pair - step)
                for at in range(0, count, PANEL):
                    walk, ahead = _key_walk(keys, pages + at // PAGE), _key_walk(keys, pages + at // PAGE + LOOKAHEAD)
                    multiply_tile(space.scores + at, SEGMENT, step > 0, operands, height, 1, steps, walk, ahead)
            for row in range(height):
                own, scores = position + (top + row) // group, space.scores + row * SEGMENT
                if softcap:
                    _cap(scores, count, softcap / scale)
                _hide(scores, count, _first_visible(own, window) - origin, max(own + 1, least_end) - origin)
                weights = space.weights + row * CHUNK * pair
                _weigh(weights, scores, count, states + row * state_size, state_size, np.float32(scale * LOG2_E))
            for at in range(0, head_size, PANEL):
                walk = Walk(cache + at * pair, space.value_pages + first_page, head_size * pair, LANES * pair)
                ahead = Walk(cache + at * PAGE, pages + LOOKAHEAD, PANEL * pair, LANES * pair)  # a share of each page
                mixed = states + MIXED + at
                multiply_tile(mixed, state_size, True, space.weights, height, count // PAGE, PAGE // pair, walk, ahead)

    for row in range(rows):
        head = (first_token + row // group) * heads + kv_head * group + row % group
        state = space.states + row * state_size
        share_of_total = splat(1.0) / sum_lanes(load(state + TOTAL))
        for at in range(0, head_size, LANES):
            store_up_to(out + head * head_size + at, head_size - at, load(state + MIXED + at) * share_of_total)
