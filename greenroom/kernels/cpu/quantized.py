"""What quantized weights need around the matrix product: packing, operands that suit them, and embeddings."""

import math

import torch
from llvmlite import ir
from numba import types
from torch import Tensor
from torch.nn import functional

from greenroom.kernels.cpu.compiler import Kernel, inlined
from greenroom.kernels.cpu.instructions import (
    F32,
    I16,
    I32,
    Floats,
    Ints,
    Pointer,
    PointerType,
    Stored,
    call,
    cast_like,
    floats,
    instruction,
    is_given,
    lanes_of,
    shuffle,
)
from greenroom.kernels.cpu.strip import FACTORS, HEADER, OFFSET, SCALE, is_integer, strip_of, widen_strip
from greenroom.kernels.cpu.target import LANES, PANEL
from greenroom.kernels.cpu.tile import CHUNK, step_size
from greenroom.kernels.cpu.vector import FLOATS, WORDS, load_up_to, splat, store, sum_lanes
from greenroom.kernels.quantized import Coding, Quantized

_LARGEST = 32767.0
_SMALLEST = 1e-34  # that `_LARGEST` can be divided by
_ROUNDER = 1.5 * 2**23  # adding it rounds to a whole number, which is then in the low bits


def pack(weight: Quantized, gated: bool) -> Tensor:
    """Bytes, as [panel, strips and then rows' scales]. A panel's columns are those that `matmul.pack` gives it."""
    coding, strip, parts = weight.coding, strip_of(weight.coding), 2 if gated else 1
    if weight.scales is not None and weight.scales.dtype != coding.scale_type:
        raise TypeError(f"Expected {coding.scale_type} scales, not {weight.scales.dtype}.")
    strips = -(-weight.codes.shape[1] // strip.inputs)

    def by_panel(rows: Tensor) -> Tensor:
        """[outputs, n] becomes, for each panel, the bytes of [n, column]."""
        rows = rows.unflatten(0, (parts, -1))
        if missing := -rows.shape[1] % (PANEL // parts):
            rows = functional.pad(rows, (0, 0, 0, missing))
        panels = rows.unflatten(1, (-1, PANEL // parts)).permute(1, 3, 0, 2)
        return panels.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).view(len(panels), -1)

    missing = -weight.codes.shape[1] % strip.inputs
    codes = functional.pad(weight.codes, (0, missing)) if missing else weight.codes.contiguous()
    words = codes.view(torch.int32 if is_integer(coding) else torch.int16)
    if coding.bits == 4:
        words = words[:, ::2].add(words[:, 1::2], alpha=16)
    if coding.kind == "fp4":
        words = ~words
    copies = coding.group // strip.inputs
    fields = [part.repeat_interleave(copies, 1) for part in (weight.scales, weight.zeros) if part is not None]
    body = torch.cat([by_panel(field).unflatten(1, (strips, -1)) for field in (*fields, words)], dim=2)
    return torch.cat([body.flatten(1), by_panel(weight.row_scales[:, None] * FACTORS[coding.kind])], dim=1)


def panel_bytes(inputs: int, coding: Coding) -> int:
    strip = strip_of(coding)
    strips = -(-inputs // strip.inputs)
    return strips * strip.size + PANEL * torch.float32.itemsize


def staging(coding: Coding) -> tuple[int, int, int]:
    """The last arguments of `stage`. Where groups have zeros of their own, the tile loop multiplies by those."""
    strip = strip_of(coding)
    return strip.inputs, strip.words, 1 if coding.zeros else strip.zero


@instruction(floats, floats, floats)
def _larger_size(builder: ir.IRBuilder, size: ir.Value, other: ir.Value) -> ir.Value:
    """By their bits, so that NaN is the largest."""
    bits = builder.bitcast(size, WORDS), builder.and_(builder.bitcast(other, WORDS), WORDS(0x7FFFFFFF))
    return builder.bitcast(call(builder, f"llvm.smax.v{LANES}i32", WORDS, *bits), FLOATS)


@instruction(types.float32, floats)
def _largest_size(builder: ir.IRBuilder, sizes: ir.Value) -> ir.Value:
    bits = call(builder, f"llvm.vector.reduce.smax.v{LANES}i32", I32, builder.bitcast(sizes, WORDS))
    return builder.bitcast(bits, F32)


@instruction(types.none, PointerType, floats)
def _store_pairs(builder: ir.IRBuilder, destination: Pointer, vector: ir.Value) -> None:
    """The lanes' low halves. Inputs 0 and 2 pair up, and 1 and 3, as a mask on four bytes of codes leaves them."""
    halves = builder.trunc(builder.bitcast(vector, WORDS), lanes_of(I16))
    pairs = shuffle(builder, [halves], [at + lane for at in range(0, LANES, 4) for lane in (0, 2, 1, 3)])
    builder.store(pairs, destination.to(builder, pairs.type), align=4)


@inlined
def _stage_integers(operands: Floats, x: Floats, left: int, inputs: int, zero: int, ints: Ints) -> None:
    """Round a strip's inputs, of the `left` that the row still has, so that the largest fills 16 bits."""
    sizes, total = splat(0.0), splat(0.0)
    for at in range(0, inputs, LANES):
        sizes = _larger_size(sizes, load_up_to(x + at, left - at, 0.0))
    largest = _largest_size(sizes)
    for at in range(0, inputs, LANES):
        rounded = load_up_to(x + at, left - at, 0.0) * (_LARGEST / max(largest, _SMALLEST)) + _ROUNDER
        _store_pairs(operands + HEADER + at // 2, rounded)
        total += rounded - _ROUNDER
    operands[SCALE] = largest * (1 / _LARGEST)
    cast_like(operands, ints)[OFFSET] = -zero * int(sum_lanes(total)) if math.isfinite(largest) else 0


@Kernel
def stage(
    row: int,
    _: Floats,
    operands: Floats,
    x: Floats,
    rows: int,
    width: int,
    order: Ints,
    repeats: int,
    inputs: int,
    words: int,
    zero: int,
) -> None:
    """Lay out a row as `tile.stage_row` does, with whole strips in each chunk. Without a `zero`, it stays floats."""
    x += (order[row] // repeats if is_given(order) else row) * width
    span = CHUNK // words * inputs
    for chunk in range(-(-width // span)):
        destination = operands + (chunk * rows + row) * CHUNK
        for start in range(chunk * span, min(width, (chunk + 1) * span), inputs):
            if zero:
                _stage_integers(destination, x + start, width - start, inputs, zero, order)
            else:
                for at in range(0, inputs, LANES):
                    store(destination + at, load_up_to(x + start + at, width - start - at, 0.0))
            destination += words


@Kernel
def embed(token: int, scratch: Floats, out: Floats, ids: Ints, weights: Stored, width: int, panel_size: int) -> None:
    panel, column = divmod(ids[token], PANEL)
    weights += panel * panel_size
    row_scale, start = cast_like(weights + panel_size, out)[column - PANEL], 0
    while start < width:
        inputs = widen_strip(scratch, weights)
        for at in range(min(inputs, width - start)):
            out[token * width + start + at] = scratch[at * PANEL + column] * row_scale
        start += inputs
        weights += step_size(weights)
