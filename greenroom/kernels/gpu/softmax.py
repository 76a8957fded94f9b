"""Attention over some of the keys, and how such parts become the whole.

A part is, for each row: its highest score, in powers of two; its weights' total, relative to that; and the weighted
sum of its values. In memory it is the sum, then the other two.
"""

import triton
import triton.language as tl

from greenroom.kernels.gpu.launch import kernel

LOG2_E = tl.constexpr(1.4426950408889634)
NO_PEAK = tl.constexpr(-1e30)  # of a part without keys; finite, so that two such can be subtracted
PART_EXTRA = tl.constexpr(8)  # floats after the sum: more than it takes, to keep the next sum aligned
_UNROLLED = tl.constexpr(8)  # parts whose loads are in flight together


@triton.jit
def part_of(parts: tl.tensor, place: tl.tensor, lanes: tl.tensor, lane: tl.tensor, heads: tl.tensor,
            HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr) -> tl.tensor:  # fmt: skip
    return parts + ((place * lanes + lane) * HEADS + heads) * (HEAD_SIZE + PART_EXTRA)


@triton.jit
def join(
    peak: tl.tensor, total: tl.tensor, values: tl.tensor,
    next_peak: tl.tensor, next_total: tl.tensor, next_values: tl.tensor,
) -> tuple:  # fmt: skip
    """Joining a part without keys changes no bit."""
    highest = tl.maximum(peak, next_peak)
    share, next_share = tl.exp2(peak - highest), tl.exp2(next_peak - highest)
    values = tl.fma(values, share[:, None], next_values * next_share[:, None])
    return highest, total * share + next_total * next_share, values


@triton.jit
def normalize(peak: tl.tensor, total: tl.tensor, values: tl.tensor, sinks: tl.tensor, heads: tl.tensor) -> tl.tensor:
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + heads) * LOG2_E - peak)
    return values * (1.0 / total)[:, None]


@kernel("out", "parts")
def join_lanes(
    out: tl.tensor, parts: tl.tensor, sinks: tl.tensor, positions: tl.tensor, starts: tl.tensor,
    lanes: tl.tensor, few: tl.tensor,
    HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """Finish the sequences that have at most `few` tokens, from their [sequences, few, lanes, heads] parts."""
    place = tl.program_id(0)
    start, end = tl.load(starts + place // few), tl.load(starts + place // few + 1)
    token = start + place % few
    if (end - start > few) | (token >= end):
        return
    heads = tl.minimum(tl.program_id(1) * ROWS + tl.arange(0, ROWS), HEADS - 1)
    columns = tl.arange(0, PADDED)[None, :]
    written = tl.minimum(lanes, tl.load(positions + token) // KEYS + 1)
    peak, total = tl.full((ROWS,), NO_PEAK, tl.float32), tl.zeros((ROWS,), tl.float32)
    values = tl.zeros((ROWS, PADDED), tl.float32)
    for first in range(0, written, _UNROLLED):
        for offset in tl.static_range(_UNROLLED):
            lane = tl.full((ROWS,), offset, tl.int32) + first
            part, live = part_of(parts, place, lanes, lane, heads, HEADS, HEAD_SIZE), lane < written
            peak, total, values = join(
                peak, total, values,
                tl.load(part + HEAD_SIZE, live, NO_PEAK), tl.load(part + HEAD_SIZE + 1, live, 0.0),
                tl.load(part[:, None] + columns, live[:, None] & (columns < HEAD_SIZE), 0.0),
            )  # fmt: skip
    places = (token.to(tl.int64) * HEADS + heads[:, None]) * HEAD_SIZE + columns
    tl.store(out + places, normalize(peak, total, values, sinks, heads), columns < HEAD_SIZE)
