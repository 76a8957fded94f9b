"""How weights are stored, and how a tile of them is loaded.

A quantized weight is bytes: each row's codes, the rows' scales, the groups' scales, and their zeros. The last two
are [groups, outputs], so that a tile's are neighbours. Of two 4-bit codes in a byte, the earlier is the lower.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from greenroom.kernels.gpu import float8
from greenroom.kernels.gpu.launch import ceil_div
from greenroom.kernels.interface import Matrix
from greenroom.kernels.quantized import Coding, Quantized

_ALIGNMENT = 16  # of each row of codes, and of each part: the widest load


class Layout(NamedTuple):
    """Of one expert, in bytes. A part that is not there starts at 0."""

    kind: str  # a coding's, or "plain"
    bits: int
    outputs: int
    inputs: int
    row_bytes: int
    size: int
    group: int = 0
    scale_type: str = ""
    row_scales: int = 0
    scales: int = 0
    zeros: int = 0


def _aligned(size: int) -> int:
    return ceil_div(size, _ALIGNMENT) * _ALIGNMENT


@cache
def layout_of(coding: Coding | torch.dtype, outputs: int, inputs: int) -> Layout:
    if isinstance(coding, torch.dtype):
        row_bytes = inputs * coding.itemsize
        return Layout("plain", 8 * coding.itemsize, outputs, inputs, row_bytes, outputs * row_bytes)
    row_bytes = _aligned(ceil_div(inputs * coding.bits, 8))
    groups = outputs * inputs // coding.group if coding.group else 0
    scales = outputs * row_bytes + _aligned(4 * outputs)
    zeros = scales + _aligned(groups * coding.scale_type.itemsize)
    return Layout(
        coding.kind, coding.bits, outputs, inputs, row_bytes, zeros + _aligned(groups * coding.zeros), coding.group,
        str(coding.scale_type), outputs * row_bytes, scales * (groups > 0), zeros * coding.zeros,
    )  # fmt: skip


class Parts(NamedTuple):
    """Views of a packed quantized weight, each with a row for every output, behind any dimension for experts."""

    codes: Tensor
    row_scales: Tensor
    scales: Tensor | None
    zeros: Tensor | None


def parts_of(packed: Tensor, coding: Coding, outputs: int, inputs: int) -> Parts:
    def part(start: int, dtype: torch.dtype, *shape: int) -> Tensor:
        end = start + math.prod(shape) * dtype.itemsize
        return packed[..., start:end].view(dtype).unflatten(-1, shape)

    layout = layout_of(coding, outputs, inputs)
    groups = inputs // coding.group if coding.group else 0
    return Parts(
        codes=part(0, torch.uint8, outputs, layout.row_bytes),
        row_scales=part(layout.row_scales, torch.float32, outputs),
        scales=part(layout.scales, coding.scale_type, groups, outputs).mT if groups else None,
        zeros=part(layout.zeros, torch.uint8, groups, outputs).mT if coding.zeros else None,
    )


def pack_quantized(weight: Quantized, device: torch.device) -> Tensor:
    coding, codes = weight.coding, weight.codes.to(device)
    layout = layout_of(coding, *codes.shape)
    codes = functional.pad(codes, (0, layout.row_bytes * 8 // coding.bits - layout.inputs))
    if coding.bits == 4:
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    elif coding.kind == "fp8":
        codes = codes.masked_fill(codes == float8.MINUS_ZERO.value, 0)
    packed = codes.new_zeros(layout.size)
    parts = parts_of(packed, coding, layout.outputs, layout.inputs)
    for part, given in zip(parts, (codes, weight.row_scales, weight.scales, weight.zeros), strict=True):
        if part is not None and given is not None:
            part.copy_(given.to(device))
    return packed


def unpack_rows(matrix: Matrix, rows: Tensor | slice) -> Tensor:
    """Some rows of a weight, in plain torch. Quantized ones come in float32."""
    if not matrix.coding:
        return matrix.packed[rows]
    parts = parts_of(matrix.packed, matrix.coding, matrix.outputs, matrix.inputs)
    codes = parts.codes[rows]
    if matrix.coding.bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)
    scales, zeros = (None if part is None else part[rows] for part in (parts.scales, parts.zeros))
    return Quantized(matrix.coding, codes[:, : matrix.inputs], parts.row_scales[rows], scales, zeros).values()


@triton.jit
def load_columns(rows: tl.tensor, live: tl.tensor, at: tl.tensor, SIZE: tl.constexpr,
                 COUNT: tl.constexpr) -> tl.tensor:  # fmt: skip
    columns = at + tl.arange(0, COUNT)[None, :]
    if SIZE % COUNT != 0:
        live &= columns < SIZE
    return tl.load(rows + columns, live, 0.0)


@triton.jit
def load_stored(weights: tl.tensor, outputs: tl.tensor, live: tl.tensor, step: tl.tensor, LAYOUT: tl.constexpr,
                DEPTH: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:  # fmt: skip
    """The `step`th `DEPTH` inputs of a column of outputs, in as many elements of `TYPE` as they fill."""
    count: tl.constexpr = DEPTH * LAYOUT.bits // TYPE.primitive_bitwidth
    size: tl.constexpr = LAYOUT.row_bytes * 8 // TYPE.primitive_bitwidth
    return load_columns(
        weights.to(tl.pointer_type(TYPE)) + outputs.to(tl.int64) * size, live, step * count, size, count
    )


@triton.jit
def load_row_scales(weights: tl.tensor, outputs: tl.tensor, live: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    return tl.load((weights + LAYOUT.row_scales).to(tl.pointer_type(tl.float32)) + outputs, live, 0.0)


@triton.jit
def _load_bits(part: tl.tensor, places: tl.tensor, live: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Each value comes at the low end of a word, since Triton fetches nothing smaller ahead of its turn."""
    each: tl.constexpr = 32 // BITS
    return tl.load(part.to(tl.pointer_type(tl.int32)) + places // each, live, 0) >> places % each * BITS


@triton.jit
def load_scales(weights: tl.tensor, places: tl.tensor, live: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """In float32. A place is group * outputs + output."""
    bits = _load_bits(weights + LAYOUT.scales, places, live, 32 if LAYOUT.scale_type == "torch.float32" else 16)
    if LAYOUT.scale_type == "torch.float16":
        scales = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif LAYOUT.scale_type == "torch.bfloat16":
        scales = (bits << 16).to(tl.float32, bitcast=True)
    else:
        scales = bits.to(tl.float32, bitcast=True)
    return scales


@triton.jit
def _spread(runs: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """From a column for each run of inputs to one for each input."""
    rows: tl.constexpr = runs.shape[0]
    return tl.reshape(tl.broadcast_to(runs[:, :, None], (rows, runs.shape[1], DEPTH // runs.shape[1])), (rows, DEPTH))


@triton.jit
def _repeat_words(words: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Once for each code. Unlike `_spread`, joining keeps the copies in one thread, whose shifts are then constants."""
    for _ in tl.static_range(3 if BITS == 4 else 2):
        words = tl.interleave(words, words)
    return words


@triton.jit
def _decode_floats(words: tl.tensor, shifts: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """The sign goes to a float32's, and the exponent to the foot of its exponent. That leaves the bias to mend."""
    exponent: tl.constexpr = BITS // 2
    kept: tl.constexpr = (((1 << (BITS - 1)) - 1) << (24 - exponent)) - (1 << 31)
    moved = (words << (32 - BITS - shifts)) >> (8 - exponent)
    return (moved & kept).to(tl.float32, bitcast=True) * 2.0 ** (128 - (1 << (exponent - 1)))


@triton.jit
def _decode_integers(words: tl.tensor, shifts: tl.tensor, zeros: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Converting is slow. A code that is left at bit n of the float32 2^(23 - n) adds its value to that."""
    words, shifts = words >> (shifts & 16), shifts & 15
    powers = (127 + 23 - shifts) << 23
    codes = words & (tl.full((1, 1), (1 << BITS) - 1, tl.int32) << shifts)
    return (codes | powers).to(tl.float32, bitcast=True) - ((zeros << shifts) | powers).to(tl.float32, bitcast=True)


@triton.jit
def load_weights(weights: tl.tensor, outputs: tl.tensor, live: tl.tensor, step: tl.tensor, factors: tl.tensor,
                 LAYOUT: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:  # fmt: skip
    """[outputs, DEPTH] weights, but for their rows' scales. Groups' scales are first multiplied by `factors`."""
    if LAYOUT.kind == "plain":
        values = load_stored(weights, outputs, live, step, LAYOUT, DEPTH, weights.dtype.element_ty)
    else:
        words = _repeat_words(load_stored(weights, outputs, live, step, LAYOUT, DEPTH, tl.int32), LAYOUT.bits)
        shifts, zeros = (
            tl.arange(0, DEPTH)[None, :] * LAYOUT.bits % 32,
            tl.full((1, 1), 1 << (LAYOUT.bits - 1), tl.int32),
        )
        if LAYOUT.group:
            run: tl.constexpr = min(LAYOUT.group & -LAYOUT.group, DEPTH)  # the most inputs that always share a group
            firsts = step * DEPTH + tl.arange(0, DEPTH // run)[None, :] * run
            places, live = firsts // LAYOUT.group * LAYOUT.outputs + outputs, live & (firsts < LAYOUT.inputs)
        if LAYOUT.zeros:
            zeros = _spread(_load_bits(weights + LAYOUT.zeros, places, live, 8) & 255, DEPTH)
        if LAYOUT.kind == "fp4" or LAYOUT.kind == "fp8":
            values = _decode_floats(words, shifts, LAYOUT.bits)
        else:
            values = _decode_integers(words, shifts, zeros, LAYOUT.bits)
        if LAYOUT.group:
            values *= _spread(load_scales(weights, places, live, LAYOUT) * factors, DEPTH)
    return values
