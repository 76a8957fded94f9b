"""Penalties, draws and log-probabilities. A task is one row of logits, which is never sorted. NaN never wins."""

import math

import numpy as np

from greenroom.kernels.cpu.compiler import Kernel, inlined
from greenroom.kernels.cpu.instructions import Floats, Ints, Longs, Vector, cast_like
from greenroom.kernels.cpu.target import LANES
from greenroom.kernels.cpu.vector import (
    LOG2_E,
    LOWEST,
    bits,
    count_lanes,
    exp2,
    first_lanes,
    lane,
    lane_numbers,
    load,
    load_up_to,
    lowest_bit,
    max_lane,
    maximum,
    min_lane,
    minimum,
    splat,
    splat_word,
    store,
    store_up_to,
    sum_lanes,
    to_floats,
    where,
)

# Below any value of `reference.gumbel_noise`.
_LEAST_NOISE = -3.2
_ALL_LANES = 2**LANES - 1


def scratch_size(vocabulary: int) -> int:
    return 2 * (vocabulary + LANES)


@inlined
def _logits_at(logits: Floats, at: int, size: int) -> Vector:
    """NaN fills the lanes past the end, as it fails every comparison."""
    return load_up_to(logits + at, size - at, np.nan)


@inlined
def _highest(logits: Floats, size: int) -> float:
    even = odd = splat(-np.inf)
    for at in range(0, size, 2 * LANES):
        even, odd = maximum(even, _logits_at(logits, at, size)), maximum(odd, _logits_at(logits, at + LANES, size))
    return max_lane(maximum(even, odd))


@inlined
def _first_at_least(logits: Floats, size: int, floor: float) -> int:
    for at in range(0, size, LANES):
        found = bits(_logits_at(logits, at, size) >= floor)
        if found:
            return at + lowest_bit(found)
    return 0


@inlined
def _gather(out: Floats, logits: Floats, size: int, floor: float) -> int:
    """Copy the logits that reach `floor`, then a vector of NaN, and count them. `out` may be `logits`."""
    count = 0
    for at in range(0, size, LANES):
        vector = _logits_at(logits, at, size)
        found = bits(vector >= floor)
        if found == _ALL_LANES:
            store(out + count, vector)
            count += LANES
            continue
        while found:
            out[count] = logits[at + lowest_bit(found)]
            count, found = count + 1, found & found - 1
    store(out + count, np.nan)
    return count


@inlined
def _cut(values: Floats, weights: Floats, count: int, low: float, high: float, goal: float) -> float:
    """Bisect for the highest floor from `low` to `high` that keeps a weight of `goal`. If there is none, `low`."""
    while low < high:
        halfway = np.float32(0.5 * low + 0.5 * high)
        middle = halfway if halfway > low else high
        kept, above, below = splat(0.0), splat(high), splat(low)
        for at in range(0, count, LANES):
            vector = load(values + at)
            kept += where(vector >= middle, load(weights + at), 0.0)
            above = minimum(above, where(vector >= middle, vector, np.inf))
            below = maximum(below, where(vector < middle, vector, -np.inf))
        low, high = (min_lane(above), high) if sum_lanes(kept) >= goal else (low, max_lane(below))
    return low


@inlined
def _top_k_floor(
    values: Floats, weights: Floats, logits: Floats, size: int, k: int, floor: float, peak: float
) -> tuple[float, int]:
    """Raise `floor` to the kth highest logit. Also gathers a few more than reach it into `values`, and counts them."""
    # Of k or more groups, each has a logit as high as the lowest of their maxima. That rules out nearly all others.
    groups = -(-k // LANES) * LANES
    for at in range(0, groups, LANES):
        store(values + at, -np.inf)
    for start in range(0, size - groups + 1, groups):
        for at in range(0, groups, LANES):
            store(values + at, maximum(load(values + at), load(logits + start + at)))
    bound = splat(np.inf)
    for at in range(0, groups, LANES):
        bound = minimum(bound, load(values + at))
    floor = max(floor, min_lane(bound))
    count = _gather(values, logits, size, floor)
    for at in range(0, count, LANES):
        store(weights + at, 1.0)
    return _cut(values, weights, count, floor, peak, np.float32(k)), count


@inlined
def _top_p_floor(
    values: Floats, weights: Floats, count: int, top_p: float, floor: float, peak: float, scale: float
) -> float:
    total = splat(0.0)
    for at in range(0, count, LANES):
        vector = load(values + at)
        weight = where(vector >= floor, exp2((vector - peak) * scale), 0.0)
        store(weights + at, weight)
        total += weight
    return _cut(values, weights, count, floor, peak, top_p * sum_lanes(total))


@inlined
def _mix(word: Vector) -> Vector:
    word = (word ^ word >> 16) * 0x85EBCA6B
    word = (word ^ word >> 13) * 0xC2B2AE35
    return word ^ word >> 16


@inlined
def _draw(
    logits: Floats, size: int, floor: float, peak: float, temperature: float, scale: float, seed: int, position: int
) -> int:
    """The argmax, among logits that reach `floor`, after adding `reference.gumbel_noise`."""
    inner = _mix(_mix(splat_word(seed) ^ 0x9E3779B9) ^ position)
    outer = _mix(_mix(splat_word(seed >> 32) ^ 0x7F4A7C15) ^ _mix(splat_word(position)) ^ seed)
    winner, best = 0, _LEAST_NOISE
    for at in range(0, size, LANES):
        vector = _logits_at(logits, at, size)
        if not bits(vector >= floor):
            continue
        words = _mix(_mix((lane_numbers() + at) ^ inner) ^ outer)
        # Noise is at most -log(uniform), which leaves only a handful of tokens in a row to take logarithms for.
        needed = exp2((vector - peak) * scale + (32.01 - best * LOG2_E))
        hopeful = bits((vector >= floor) & (to_floats(words) <= needed))
        while hopeful:
            index, hopeful = lowest_bit(hopeful), hopeful & hopeful - 1
            noise = -math.log(-math.log1p(-(lane(words, index) + 0.5) / 2.0**32))
            noisy = (np.float64(logits[at + index]) - peak) / temperature + noise
            if noisy > best:
                winner, best = at + index, noisy
    return winner


@Kernel
def sample(
    row: int,
    values: Floats,
    out: Ints,
    logits: Floats,
    size: int,
    slots: Ints,
    lengths: Ints,
    seeds: Longs,
    top_ks: Ints,
    temperatures: Floats,
    top_ps: Floats,
    min_ps: Floats,
) -> None:
    logits, weights, slot = logits + row * size, values + size + LANES, slots[row]
    peak, temperature, top_k, top_p = _highest(logits, size), temperatures[slot], top_ks[slot], top_ps[slot]
    if not (temperature > 0 and math.isfinite(peak)):
        out[row] = _first_at_least(logits, size, peak)
        return
    scale, floor, count = np.float32(min(LOG2_E / temperature, -LOWEST)), LOWEST, 0
    if min_ps[slot] > 0:
        floor = min(peak, max(floor, np.float32(peak + temperature * math.log(np.float64(min_ps[slot])))))
    if 0 < top_k < size:
        floor, count = _top_k_floor(values, weights, logits, size, np.int64(top_k), floor, peak)
    elif top_p < 1:
        count = _gather(values, logits, size, floor)
    if top_p < 1:
        floor = _top_p_floor(values, weights, count, top_p, floor, peak, scale)
    out[row] = _draw(logits, size, floor, peak, temperature, scale, seeds[slot], lengths[row])


@Kernel
def forbid(index: int, _: Floats, logits: Floats, size: int, rows: Ints, masks: Ints, mask_stride: int) -> None:
    logits, masks = logits + rows[index] * size, masks + index * mask_stride
    for at in range(0, size, LANES):
        allowed = to_floats(splat_word(masks[at // 32]) >> lane_numbers() + at % 32 << 31) > 0.0
        store_up_to(logits + at, size - at, where(allowed, _logits_at(logits, at, size), -np.inf))


@Kernel
def penalize(
    row: int,
    scratch: Floats,
    logits: Floats,
    size: int,
    slots: Ints,
    tokens: Ints,
    tokens_stride: int,
    lengths: Ints,
    prompt_lengths: Ints,
    repetition_penalties: Floats,
    frequency_penalties: Floats,
    presence_penalties: Floats,
) -> None:
    slot = slots[row]
    repetition, frequency, presence = repetition_penalties[slot], frequency_penalties[slot], presence_penalties[slot]
    if repetition == 1 and frequency == 0 and presence == 0:
        return
    logits, tokens, counts = logits + row * size, tokens + slot * tokens_stride, cast_like(scratch, tokens)
    for at in range(lengths[row]):
        counts[tokens[at]] = 0
    for at in range(prompt_lengths[slot], lengths[row]):
        counts[tokens[at]] += 1
    for at in range(lengths[row]):
        token = tokens[at]
        count, counts[token] = counts[token], -1  # a token is penalized once
        if count >= 0:
            logit = logits[token] / repetition if logits[token] > 0 else logits[token] * repetition
            logits[token] = logit - (frequency * np.float32(count) + presence) if count else logit


@inlined
def _list_top(out: Ints, scratch: Floats, logits: Floats, size: int, count: int, peak: float) -> None:
    """The ids of the `count` highest logits. Those that tie are in order; NaN ties with minus infinity."""
    floor, _ = _top_k_floor(scratch, scratch + size + LANES, logits, size, count, LOWEST, peak)
    listed = 0
    # Three rounds: above the floor, at it, and, if there are too few finite logits, the rest.
    for turn in range(3):
        for at in range(0, size, LANES):
            vector = _logits_at(logits, at, size)
            above, reaching = bits(vector > floor), bits(vector >= floor)
            found = above if turn == 0 else reaching ^ above if turn == 1 else reaching ^ bits(first_lanes(size - at))
            while found:
                out[listed] = at + lowest_bit(found)
                listed, found = listed + 1, found & found - 1
                if listed == count:
                    return


@Kernel
def score(
    row: int,
    scratch: Floats,
    normalizers: Floats,
    ranks: Ints,
    top_ids: Ints,
    logits: Floats,
    size: int,
    tokens: Ints,
    count: int,
) -> None:
    """`normalizers` are each row's highest logit, and the log of its summed weights relative to that."""
    logits += row * size
    peak, chosen = _highest(logits, size), logits[tokens[row]]
    total, rank = 0.0, 1
    for start in range(0, size, 64 * LANES):  # summed in parts, lest small weights be lost beside a large total
        part = splat(0.0)
        for at in range(start, min(size, start + 64 * LANES), LANES):
            vector = load_up_to(logits + at, size - at, -np.inf)
            part += exp2((vector - peak) * LOG2_E)
            rank += count_lanes(vector > chosen)
        total += sum_lanes(part)
    normalizers[2 * row], normalizers[2 * row + 1], ranks[row] = peak, math.log(total), rank
    if count:
        _list_top(top_ids + row * count, scratch, logits, size, count, peak)
