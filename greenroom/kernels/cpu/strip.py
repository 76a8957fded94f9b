"""How quantized weights lie in memory, and how the tile loop reads them.

A panel is a series of strips, and then its rows' scales. A strip is the panel's columns by a few inputs that share a
scale: first its scales and zeros, if there are any, and then its codes. All codes but fp8 are small whole numbers,
so they multiply 16-bit integers, two terms to a lane and with no rounding, until the strip ends.
"""

from functools import cache
from typing import NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from greenroom.kernels.cpu.instructions import (
    I8,
    I16,
    I32,
    I64,
    Pointer,
    PointerType,
    call,
    instruction,
    lanes_of,
    shuffle,
)
from greenroom.kernels.cpu.target import HAS_FLOAT16, INTEGER_BITS, LANES, PANEL
from greenroom.kernels.cpu.vector import FLOATS, WORDS, load, store
from greenroom.kernels.quantized import FP4_VALUES, GROUP_UNIT, Coding

# The words that precede a strip's integer operands: their scale, and what the weights' zero adds to their sum.
SCALE, OFFSET, HEADER = range(3)
# What codes are read as must be multiplied by these, which rows' scales take in.
FACTORS = {"int8": 1.0, "int4": 1.0, "fp8": 256.0, "fp4": 0.5}
TURN = 8  # inputs that a loop over a strip takes at a time
_MOST_INPUTS = 128  # 32 bits have room for 256 products of a code and an operand
_UNGROUPED_INPUTS = 64  # which divides most widths, so that few are padded
_SHORTS, _BYTES = ir.VectorType(I16, 2 * LANES), ir.VectorType(I8, 4 * LANES)


class Strip(NamedTuple):
    inputs: int
    words: int  # of one row's operands
    zero: int  # where groups have none of their own
    zeros_at: int  # in bytes, as are the rest
    codes_at: int
    size: int


def is_integer(coding: Coding) -> bool:
    return coding.kind != "fp8"


@cache
def strip_of(coding: Coding) -> Strip:
    """A long group is cut into several strips, each with a copy of its scale."""
    if coding.group % GROUP_UNIT:
        raise ValueError(f"A group of quantized weights must be a multiple of {GROUP_UNIT}, not {coding.group}.")
    lengths = range(GROUP_UNIT, _MOST_INPUTS + 1, GROUP_UNIT)
    inputs = max(length for length in lengths if (coding.group or _UNGROUPED_INPUTS) % length == 0)
    words = HEADER + inputs // 2 if is_integer(coding) else inputs
    zero = {"int8": 128, "int4": 8, "fp8": 0, "fp4": 12}[coding.kind]
    zeros_at = PANEL * coding.scale_type.itemsize if coding.group else 0
    codes_at = zeros_at + PANEL * coding.zeros
    return Strip(inputs, words, zero, zeros_at, codes_at, codes_at + PANEL * inputs * coding.bits // 8)


def _widen_float16(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    if HAS_FLOAT16:
        return builder.fpext(builder.bitcast(bits, lanes_of(ir.HalfType())), FLOATS)
    moved = builder.and_(builder.shl(builder.sext(bits, WORDS), WORDS(13)), WORDS(~0x70000000))
    return builder.fmul(builder.bitcast(moved, FLOATS), FLOATS(2.0**112))  # right for all finite numbers


def _read(builder: ir.IRBuilder, start: Pointer, offset: int, kind: ir.Type) -> ir.Value:
    return builder.load(start.offset(builder, I64(offset)).to(builder, kind), align=1)


def load_scales(builder: ir.IRBuilder, strip: Pointer, half: int) -> ir.Value:
    """For the first or second vector of columns."""
    coding = strip.precision
    offset = half * LANES * coding.scale_type.itemsize
    if not coding.group:
        return FLOATS(1.0)
    if coding.scale_type == torch.float16:
        return _widen_float16(builder, _read(builder, strip, offset, lanes_of(I16)))
    return load(builder, Pointer(strip.offset(builder, I64(offset)).address, coding.scale_type))


def load_zeros(builder: ir.IRBuilder, strip: Pointer, half: int) -> ir.Value:
    layout = strip_of(strip.precision)
    if not strip.precision.zeros:
        return WORDS(layout.zero)
    return builder.zext(_read(builder, strip, layout.zeros_at + half * LANES, lanes_of(I8)), WORDS)


def _read_codes(builder: ir.IRBuilder, strip: Pointer, turn: ir.Value, vector: int) -> ir.Value:
    codes = strip.offset(builder, builder.mul(turn, I64(PANEL * TURN * strip.precision.bits // 8)))
    return _read(builder, codes, strip_of(strip.precision).codes_at + vector * 4 * LANES, _SHORTS)


def load_pairs(builder: ir.IRBuilder, strip: Pointer, turn: ir.Value, step: int) -> list[ir.Value]:
    """Two vectors of codes as 16-bit integers. A turn's steps are its inputs 0 and 2, 1 and 3, 4 and 6, 5 and 7."""
    bits = strip.precision.bits
    word, field = divmod(step, 16 // bits)
    packed = [_read_codes(builder, strip, turn, 2 * word + half) for half in range(2)]
    shift, mask = _SHORTS(field % 2 * 8 + field // 2 * 4), _SHORTS(2**bits - 1)
    vectors = [builder.and_(builder.lshr(each, shift), mask) for each in packed]
    return [_look_up_fp4(builder, each) for each in vectors] if strip.precision.kind == "fp4" else vectors


def load_values(builder: ir.IRBuilder, strip: Pointer, turn: ir.Value, at: int) -> list[ir.Value]:
    """The two vectors of weights for one of a turn's inputs, as floats that lack only their rows' scales."""
    if is_integer(strip.precision):
        pairs = load_pairs(builder, strip, turn, at // 4 * 2 + at % 2)
        codes = [_split_pairs(builder, each)[at // 2 % 2] for each in pairs]
        values = [
            builder.sitofp(builder.sub(codes[half], load_zeros(builder, strip, half)), FLOATS) for half in range(2)
        ]
    else:
        # A float16 with the same exponent and fraction is 256 times smaller, subnormal or not.
        both = _read_codes(builder, strip, turn, at // 2)
        top = both if at % 2 else builder.shl(both, _SHORTS(8))
        bits = builder.and_(builder.ashr(top, _SHORTS(1)), _SHORTS(0xBF80))
        values = [
            _widen_float16(builder, shuffle(builder, [bits], range(first, first + LANES))) for first in (0, LANES)
        ]
    return [builder.fmul(values[half], load_scales(builder, strip, half)) for half in range(2)]


@instruction(types.int64, PointerType, PointerType)
def widen_strip(builder: ir.IRBuilder, out: Pointer, strip: Pointer) -> ir.Value:
    """Write its `load_values` as [input, column], and return the number of inputs."""
    inputs = strip_of(strip.precision).inputs
    with cgutils.for_range(builder, I64(inputs // TURN)) as turn:
        places = out.offset(builder, builder.mul(turn.index, I64(TURN * PANEL)))
        vectors = [vector for at in range(TURN) for vector in load_values(builder, strip, turn.index, at)]
        for index, vector in enumerate(vectors):
            store(builder, places.offset(builder, I64(index * LANES)), vector)
    return I64(inputs)


def _look_up_fp4(builder: ir.IRBuilder, codes: ir.Value) -> ir.Value:
    """Twice the value, plus 12. Packing flips all four bits, so that the zero in each high byte looks up a zero."""
    table = [int(2 * value) + 12 for value in reversed(FP4_VALUES)]
    if INTEGER_BITS:
        found = _x86(builder, "pshuf.b", I8, _BYTES(table * (LANES // 4)), builder.bitcast(codes, _BYTES))
        return builder.bitcast(found, _SHORTS)
    size = low = builder.and_(builder.not_(codes), _SHORTS(7))
    for knee in (4, 6, 6):  # 0, 1, 2, 3, 4, 6, 8, 12
        size = builder.add(size, call(builder, f"llvm.usub.sat.v{2 * LANES}i16", _SHORTS, low, _SHORTS(knee)))
    positive = builder.icmp_signed(">", codes, _SHORTS(7))
    return builder.add(builder.select(positive, size, builder.neg(size)), _SHORTS(12))


def _x86(builder: ir.IRBuilder, name: str, element: ir.IntType, *vectors: ir.Value) -> ir.Value:
    """An x86 integer instruction, by its name in AVX2, whose result has lanes of `element`."""
    name = f"llvm.x86.avx2.{name}" if INTEGER_BITS == 256 else f"llvm.x86.avx512.{name.replace('.wd', 'w.d')}.512"
    return call(builder, name, ir.VectorType(element, INTEGER_BITS // element.width), *vectors)


def _split_pairs(builder: ir.IRBuilder, pairs: ir.Value) -> list[ir.Value]:
    return [builder.sext(shuffle(builder, [pairs], range(first, 2 * LANES, 2)), WORDS) for first in range(2)]


def add_pairs(builder: ir.IRBuilder, operand: ir.Value, weights: ir.Value, sums: ir.Value) -> ir.Value:
    """Two products of 16-bit integers onto each 32-bit sum."""
    pairs = builder.bitcast(operand, _SHORTS)
    if INTEGER_BITS:
        sums = builder.add(sums, _x86(builder, "pmadd.wd", I32, weights, pairs))
        # Unless each sum is pinned, LLVM regroups the additions, and runs out of registers.
        return builder.asm(ir.FunctionType(WORDS, [WORDS]), "", "=v,0", [sums], side_effect=True)
    for left, right in zip(_split_pairs(builder, weights), _split_pairs(builder, pairs), strict=True):
        sums = builder.add(sums, builder.mul(left, right))
    return sums
