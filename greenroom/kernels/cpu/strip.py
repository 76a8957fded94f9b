"""How quantized weights lie in memory, and how the tile loop reads them.

A panel is a series of strips, and then its rows' scales. A strip is the panel's columns by a few inputs that share a
scale: first its scales and zeros, if there are any, and then its codes. All codes but fp8 are small whole numbers,
so they multiply 16-bit integers, two terms to a lane and with no rounding, until the strip ends.
"""

from functools import cache
from typing import NamedTuple

import torch
from llvmlite import ir

from greenroom.kernels.cpu.instructions import I8, I16, I32, I64, Pointer, call, lanes_of, shuffle
from greenroom.kernels.cpu.target import HAS_FLOAT16, INTEGER_BITS, LANES, PANEL
from greenroom.kernels.cpu.vector import FLOATS, WORDS, load
from greenroom.kernels.quantized import FP4_VALUES, GROUP_UNIT, Coding

# The words that precede a strip's integer operands: their scale, and what each unit of the zero adds to a sum.
SCALE, OFFSET, HEADER = range(3)
# What codes are read as must be multiplied by these, which rows' scales take in.
FACTORS = {"int8": 1.0, "int4": 1.0, "fp8": 256.0, "fp4": 0.5}
# A sum of products of 9 and 16 bits has room for twice as many terms.
_MOST_INPUTS = 128
_SHORTS, _BYTES = ir.VectorType(I16, 2 * LANES), ir.VectorType(I8, 4 * LANES)


class Strip(NamedTuple):
    inputs: int
    words: int  # of one row's operands
    zero: int  # where groups have none of their own
    zeros_at: int  # in bytes, as are the rest
    codes_at: int
    size: int


@cache
def strip_of(coding: Coding) -> Strip:
    """A long group is cut into several strips, each with a copy of its scale."""
    lengths = range(GROUP_UNIT, _MOST_INPUTS + 1, GROUP_UNIT)
    inputs = max(length for length in lengths if (coding.group or 64) % length == 0)
    words = inputs if coding.kind == "fp8" else HEADER + inputs // 2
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
    precision = strip.precision.scale_type
    offset = half * LANES * precision.itemsize
    if precision == torch.float16:
        return _widen_float16(builder, _read(builder, strip, offset, lanes_of(I16)))
    return load(builder, Pointer(strip.offset(builder, I64(offset)).address, precision))


def load_zeros(builder: ir.IRBuilder, strip: Pointer, half: int) -> ir.Value:
    return builder.zext(_read(builder, strip, strip_of(strip.precision).zeros_at + half * LANES, lanes_of(I8)), WORDS)


def load_codes(builder: ir.IRBuilder, codes: Pointer, step: int) -> list[ir.Value]:
    """A step's two vectors: floats for one input, or pairs of 16-bit integers for two."""
    coding = codes.precision
    load_number, field = divmod(step, 16 // coding.bits)
    if coding.kind == "fp8":
        # A float16 with the same exponent and fraction is 256 times smaller, subnormal or not.
        pairs = _read(builder, codes, load_number * 2 * PANEL, _SHORTS)
        top = pairs if field else builder.shl(pairs, _SHORTS(8))
        bits = builder.and_(builder.ashr(top, _SHORTS(1)), _SHORTS(0xBF80))
        return [_widen_float16(builder, shuffle(builder, [bits], range(at, at + LANES))) for at in (0, LANES)]
    packed = [_read(builder, codes, 4 * (load_number * PANEL + at), _SHORTS) for at in (0, LANES)]
    shift, mask = _SHORTS(field % 2 * 8 + field // 2 * 4), _SHORTS(2**coding.bits - 1)
    vectors = [builder.and_(builder.lshr(each, shift), mask) for each in packed]
    return [_look_up_fp4(builder, each) for each in vectors] if coding.kind == "fp4" else vectors


def _look_up_fp4(builder: ir.IRBuilder, codes: ir.Value) -> ir.Value:
    """Twice the value, plus 12. Packing flips all four bits, so that the zero in each high byte looks up a zero."""
    table = [int(2 * value) + 12 for value in reversed(FP4_VALUES)]
    if INTEGER_BITS:
        found = _on_registers(builder, "pshuf.b", I8, _BYTES(table * (LANES // 4)), builder.bitcast(codes, _BYTES))
        return builder.bitcast(found, _SHORTS)
    size = low = builder.and_(builder.not_(codes), _SHORTS(7))
    for knee in (4, 6, 6):  # 0, 1, 2, 3, 4, 6, 8, 12
        size = builder.add(size, call(builder, f"llvm.usub.sat.v{2 * LANES}i16", _SHORTS, low, _SHORTS(knee)))
    positive = builder.icmp_signed(">", codes, _SHORTS(7))
    return builder.add(builder.select(positive, size, builder.neg(size)), _SHORTS(12))


def _on_registers(builder: ir.IRBuilder, name: str, element: ir.IntType, *vectors: ir.Value) -> ir.Value:
    """An x86 integer instruction, whose result has lanes of `element`."""
    name = f"llvm.x86.avx2.{name}" if INTEGER_BITS == 256 else f"llvm.x86.avx512.{name.replace('.wd', 'w.d')}.512"
    return call(builder, name, ir.VectorType(element, INTEGER_BITS // element.width), *vectors)


def split_pairs(builder: ir.IRBuilder, pairs: ir.Value) -> list[ir.Value]:
    return [builder.sext(shuffle(builder, [pairs], range(first, 2 * LANES, 2)), WORDS) for first in range(2)]


def add_integer_pairs(builder: ir.IRBuilder, operand: ir.Value, weights: ir.Value, sums: ir.Value) -> ir.Value:
    pairs = builder.bitcast(operand, _SHORTS)
    if INTEGER_BITS:
        return builder.add(sums, _on_registers(builder, "pmadd.wd", I32, weights, pairs))
    for left, right in zip(split_pairs(builder, weights), split_pairs(builder, pairs), strict=True):
        sums = builder.add(sums, builder.mul(left, right))
    return sums
