"""Draws tokens, without a sort.

The first kernel finds each span's winner as if nothing were filtered, which settles greedy and unfiltered rows. A
filter is a floor on the logits, and a winner that reaches it is also the winner among those that do. min_p gives its
floor outright, and top_k by bisection over about k spans. top_p's is never sought: a winner stands unless the tokens
above it already weigh enough, and if they do the draw is repeated among them, which on average halves their weight.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from greenroom.kernels.gpu.launch import kernel
from greenroom.kernels.gpu.spans import (
    LARGEST,
    NO_ENTRY,
    SPAN,
    SPANS_PER_PROGRAM,
    count_spans,
    finite,
    from_entry,
    load_spans,
    to_entry,
    to_key,
)
from greenroom.kernels.interface import Draws, Sequences

_LISTED = tl.constexpr(64)  # spans that the second kernel reads at a time


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    word = (word ^ word >> 16) * 0x85EBCA6B
    word = (word ^ word >> 13) * 0xC2B2AE35
    return word ^ word >> 16


@triton.jit
def gumbel_noise(seed: tl.tensor, position: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """`reference.gumbel_noise`, in float32."""
    low, high, position = seed.to(tl.uint32), (seed >> 32).to(tl.uint32), position.to(tl.uint32)
    inner = _mix(_mix(low ^ 0x9E3779B9) ^ position)
    outer = _mix(_mix(high ^ 0x7F4A7C15) ^ _mix(position) ^ low)
    word = _mix(_mix(ids.to(tl.uint32) ^ inner) ^ outer)
    uniform, rest = (word.to(tl.float32) + 0.5) * 2.0**-32, ((word ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    # -log(1 - uniform). The winners are small, and 1 - uniform would lose their digits.
    series = uniform * (1.0 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4 + uniform * (1 / 5)))))
    return -tl.log(tl.where(uniform < 1 / 16, series, -tl.log(rest)))


@triton.jit
def _scale_of(temperature: tl.tensor) -> tl.tensor:
    """Bounded, so that it turns neither zero into NaN nor a forbidden token into a possible one."""
    return tl.minimum(tl.maximum(1.0 / temperature, 1e-30), LARGEST)


@kernel("logits", "winners", "peaks", "weights")
def _summarize(
    logits: tl.tensor, winners: tl.tensor, peaks: tl.tensor, weights: tl.tensor, slots: tl.tensor, lengths: tl.tensor,
    seeds: tl.tensor, temperatures: tl.tensor, SIZE: tl.constexpr, ROOM: tl.constexpr,
) -> None:  # fmt: skip
    """Unless the row is greedy, a span's winning score and its weight are relative to its own peak."""
    row, spans = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPANS_PER_PROGRAM + tl.arange(0, SPANS_PER_PROGRAM)
    slot, places = tl.load(slots + row), row * ROOM + spans
    ids, x = load_spans(logits + row * SIZE, spans, SIZE)
    temperature = tl.load(temperatures + slot)
    if temperature > 0:
        peak = tl.max(x, 1)
        x = (x - peak[:, None]) * _scale_of(temperature)
        tl.store(peaks + places, peak)
        tl.store(weights + places, tl.sum(tl.exp(x), 1))
        x += gumbel_noise(tl.load(seeds + slot), tl.load(lengths + row), ids)
    tl.store(winners + places, tl.max(to_entry(x, ids), 1))


@triton.jit
def _list_spans(listed: tl.tensor, peak_keys: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """List the spans that reach `floor`, and count them."""
    reaching = (peak_keys >= floor).to(tl.int32)
    tl.debug_barrier()
    tl.store(listed + tl.cumsum(reaching, 0) - 1, tl.arange(0, peak_keys.shape[0]), reaching != 0)
    tl.debug_barrier()
    return tl.sum(reaching)


@triton.jit
def _load_listed(logits: tl.tensor, listed: tl.tensor, at: tl.tensor, spans: tl.tensor, floor: tl.tensor,
                 SIZE: tl.constexpr) -> tuple:  # fmt: skip
    each = at + tl.arange(0, _LISTED)
    ids, x = load_spans(logits, tl.load(listed + each, each < spans, SIZE // SPAN + 1), SIZE)
    return ids, x, (to_key(x) >= floor) & (ids < SIZE)


@triton.jit
def _count(logits: tl.tensor, listed: tl.tensor, spans: tl.tensor, floor: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    counts = tl.zeros((_LISTED, SPAN), tl.int32)
    for at in range(0, spans, _LISTED):
        counts += _load_listed(logits, listed, at, spans, floor, SIZE)[2].to(tl.int32)
    return tl.sum(tl.sum(counts, 0))


@triton.jit
def _weigh(logits: tl.tensor, listed: tl.tensor, peak_keys: tl.tensor, floor: tl.tensor, peak: tl.tensor,
           scale: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:  # fmt: skip
    spans, weights = _list_spans(listed, peak_keys, floor), tl.zeros((_LISTED, SPAN), tl.float32)
    for at in range(0, spans, _LISTED):
        _, x, kept = _load_listed(logits, listed, at, spans, floor, SIZE)
        weights += tl.where(kept, tl.exp((x - peak) * scale), 0.0)
    return tl.sum(tl.sum(weights, 0))


@triton.jit
def _draw(logits: tl.tensor, listed: tl.tensor, peak_keys: tl.tensor, floor: tl.tensor, peak: tl.tensor,
          scale: tl.tensor, seed: tl.tensor, position: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:  # fmt: skip
    spans, best = _list_spans(listed, peak_keys, floor), tl.full((_LISTED,), NO_ENTRY, tl.int64)
    for at in range(0, spans, _LISTED):
        ids, x, kept = _load_listed(logits, listed, at, spans, floor, SIZE)
        entries = to_entry((x - peak) * scale + gumbel_noise(seed, position, ids), ids)
        best = tl.maximum(best, tl.max(tl.where(kept, entries, NO_ENTRY), 1))
    return from_entry(tl.max(best))[1]


@triton.jit
def _halfway(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Rounded up, and without overflow."""
    return (low | high) - ((low ^ high) >> 1)


@triton.jit
def _top_k_floor(logits: tl.tensor, listed: tl.tensor, peak_keys: tl.tensor, floor: tl.tensor, top: tl.tensor,
                 k: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:  # fmt: skip
    """Raise `floor` until just k logits reach it, or those and their ties. `top` is the highest key."""
    # A floor that k spans reach is not too high, and finding one takes no memory.
    high, reaching = top, tl.sum((peak_keys >= floor).to(tl.int32))
    while (reaching > k) & (floor < high):
        middle = _halfway(floor, high)
        count = tl.sum((peak_keys >= middle).to(tl.int32))
        if count >= k:
            floor, reaching = middle, count
        else:
            high = middle - 1
    spans = _list_spans(listed, peak_keys, floor)
    high, reaching = top, _count(logits, listed, spans, floor, SIZE)
    while (reaching > k) & (floor < high):
        middle = _halfway(floor, high)
        count = _count(logits, listed, spans, middle, SIZE)
        if count >= k:
            floor, reaching = middle, count
        else:
            high = middle - 1
    return floor


@kernel("logits", "winners", "peaks", "weights", "listed")
def _choose(
    out: tl.tensor, listed: tl.tensor, top_ks: tl.tensor, top_ps: tl.tensor, min_ps: tl.tensor,
    logits: tl.tensor, winners: tl.tensor, peaks: tl.tensor, weights: tl.tensor, slots: tl.tensor, lengths: tl.tensor,
    seeds: tl.tensor, temperatures: tl.tensor, SIZE: tl.constexpr, ROOM: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    slot, logits, listed = tl.load(slots + row), logits + row * SIZE, listed + row * ROOM
    places, live = row * ROOM + tl.arange(0, ROOM), tl.arange(0, ROOM) * SPAN < SIZE
    entries, temperature = tl.load(winners + places, live, NO_ENTRY), tl.load(temperatures + slot)
    if temperature > 0:
        span_peaks, scale = tl.load(peaks + places, live, -LARGEST), _scale_of(temperature)
        peak = tl.max(span_peaks)
        scores, ids = from_entry(entries)
        shifts = (span_peaks - peak) * scale
        winner = from_entry(tl.max(tl.where(live, to_entry(scores + shifts, ids), NO_ENTRY)))[1]
        winner = tl.minimum(winner, SIZE - 1)  # what is past the end can win if no token is possible

        top_k, top_p, min_p = tl.load(top_ks + slot), tl.load(top_ps + slot), tl.load(min_ps + slot)
        counted = (top_k > 0) & (top_k < SIZE)
        if (counted | (top_p < 1) | (min_p > 0)) & (peak > -LARGEST):
            peak_keys, top = to_key(span_peaks), to_key(peak)
            floor = to_key(finite(peak + temperature * tl.log(min_p)))
            floor = tl.minimum(tl.maximum(floor, -0x7F7FFFFE), top)  # above forbidden tokens, which need no search
            if counted:
                floor = _top_k_floor(logits, listed, peak_keys, floor, top, top_k, SIZE)
            total = tl.sum(tl.load(weights + places, live, 0.0) * tl.exp(shifts))
            if (top_p < 1) & (counted | (min_p > 0)):
                total = _weigh(logits, listed, peak_keys, floor, peak, scale, SIZE)
            key, settled = to_key(finite(tl.load(logits + winner))), False
            while not settled:
                if key < floor:
                    seed, position = tl.load(seeds + slot), tl.load(lengths + row)
                    winner = _draw(logits, listed, peak_keys, floor, peak, scale, seed, position, SIZE)
                    key = to_key(finite(tl.load(logits + winner)))
                floor, settled = key + 1, (top_p >= 1) | (key == top)
                if not settled:
                    settled = _weigh(logits, listed, peak_keys, floor, peak, scale, SIZE) < top_p * total
    else:
        winner = from_entry(tl.max(entries))[1]
    tl.store(out + row, winner)


def sample(logits: Tensor, draws: Draws, sequences: Sequences) -> Tensor:
    rows, size = logits.shape
    programs, room = count_spans(size)
    kinds = torch.int32, torch.int64, torch.float32, torch.float32
    listed, *summaries = (logits.new_empty((rows, room), dtype=kind) for kind in kinds)
    out = logits.new_empty(rows, dtype=torch.int32)
    shared = logits, *summaries, *draws, sequences.seed, sequences.temperature, size, room
    _summarize((rows, programs), *shared, num_warps=8)
    _choose((rows,), out, listed, sequences.top_k, sequences.top_p, sequences.min_p, *shared, num_warps=16)
    return out
