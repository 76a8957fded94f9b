"""Operations on vectors of `LANES` numbers. Each rounds as written: LLVM may neither reorder nor fuse them."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types

from greenroom.kernels.cpu.compiler import inlined
from greenroom.kernels.cpu.instructions import (
    F32,
    I1,
    I16,
    I32,
    I64,
    Floats,
    Pointer,
    PointerType,
    Vector,
    broadcast,
    call,
    floats,
    instruction,
    lanes_of,
    mask,
    words,
)
from greenroom.kernels.cpu.target import HAS_BFLOAT16_DOT, HAS_FMA, LANES

LOG2_E = math.log2(math.e)
LOWEST = np.finfo(np.float32).min
FLOATS, WORDS = lanes_of(F32), lanes_of(I32)


class BFloatType(ir.Type):
    """LLVM's `bfloat`, which llvmlite does not offer."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloatType)

    def __hash__(self) -> int:
        return hash(BFloatType)


def _define_operator(name: str, result: types.Type, operand: types.Type, method: str, *options: str) -> None:
    forms = tuple(getattr(operator, form) for form in (f"__{name}__", f"__i{name}__") if hasattr(operator, form))

    @instruction(result, operand, operand, operators=forms)
    def emit(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
        return getattr(builder, method)(*options, left, right)


for _name, _method in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(_name, floats, floats, _method)
for _name, _method in {"add": "add", "mul": "mul", "xor": "xor", "lshift": "shl", "rshift": "lshr"}.items():
    _define_operator(_name, words, words, _method)
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    _define_operator(_name, mask, floats, "fcmp_ordered", _symbol)
_define_operator("and", mask, mask, "and_")


@instruction(floats, floats)
def splat(builder: ir.IRBuilder, number: ir.Value) -> ir.Value:
    return number


@instruction(words, words)
def splat_word(builder: ir.IRBuilder, number: ir.Value) -> ir.Value:
    return number


@instruction(words)
def lane_numbers(builder: ir.IRBuilder) -> ir.Value:
    return WORDS(list(range(LANES)))


@instruction(mask, types.int64)
def first_lanes(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    return builder.icmp_signed("<", lane_numbers(builder), broadcast(builder, builder.trunc(count, I32)))


def _extract(builder: ir.IRBuilder, vector: ir.Value, index: ir.Value) -> ir.Value:
    return builder.extract_element(vector, index)


lane = instruction(types.float32, floats, types.int64)(_extract)
instruction(types.uint32, words, types.int64)(_extract)


@instruction(floats, words)
def to_floats(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return builder.uitofp(vector, FLOATS)


@instruction(floats, mask, floats, floats)
def where(builder: ir.IRBuilder, condition: ir.Value, chosen: ir.Value, otherwise: ir.Value) -> ir.Value:
    return builder.select(condition, chosen, otherwise)


@instruction(floats, floats, floats)
def maximum(builder: ir.IRBuilder, kept: ir.Value, other: ir.Value) -> ir.Value:
    """If either is NaN, `kept`."""
    return builder.select(builder.fcmp_ordered(">", other, kept), other, kept)


@instruction(floats, floats, floats)
def minimum(builder: ir.IRBuilder, kept: ir.Value, other: ir.Value) -> ir.Value:
    """If either is NaN, `kept`."""
    return builder.select(builder.fcmp_ordered("<", other, kept), other, kept)


@instruction(floats, floats, floats, floats)
def multiply_add(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, addend: ir.Value) -> ir.Value:
    if HAS_FMA:
        return call(builder, f"llvm.fma.v{LANES}f32", FLOATS, left, right, addend)
    return builder.fadd(builder.fmul(left, right), addend)


def _reduction(combine: Callable[..., ir.Value]) -> Callable[..., Any]:
    @instruction(types.float32, floats)
    def reduce(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
        for level in reversed(range(LANES.bit_length() - 1)):
            partners = WORDS([index ^ 1 << level for index in range(LANES)])
            vector = combine(builder, vector, builder.shuffle_vector(vector, vector, partners))
        return builder.extract_element(vector, I32(0))

    return reduce


sum_lanes, max_lane, min_lane = _reduction(ir.IRBuilder.fadd), _reduction(maximum), _reduction(minimum)


@instruction(types.int64, mask)
def bits(builder: ir.IRBuilder, condition: ir.Value) -> ir.Value:
    """Bit i is lane i."""
    return builder.zext(builder.bitcast(condition, ir.IntType(LANES)), I64)


@instruction(types.int64, types.int64)
def lowest_bit(builder: ir.IRBuilder, number: ir.Value) -> ir.Value:
    return builder.cttz(number, I1(0))


@instruction(types.int64, mask)
def count_lanes(builder: ir.IRBuilder, condition: ir.Value) -> ir.Value:
    return builder.ctpop(bits(builder, condition))


@instruction(floats, PointerType)
def load(builder: ir.IRBuilder, source: Pointer) -> ir.Value:
    """Read a vector of any float type, widened to float32."""
    if source.precision == torch.float32:
        return builder.load(source.to(builder, FLOATS), align=4)
    narrow = builder.load(source.to(builder, lanes_of(I16)), align=2)
    if source.precision == torch.float16:
        return builder.fpext(builder.bitcast(narrow, lanes_of(ir.HalfType())), FLOATS)
    return builder.bitcast(builder.shl(builder.zext(narrow, WORDS), WORDS(16)), FLOATS)


def _round_to_bfloat16(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    if HAS_BFLOAT16_DOT:
        return call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", lanes_of(BFloatType()), vector)
    whole = builder.bitcast(vector, WORDS)
    odd = builder.and_(builder.lshr(whole, WORDS(16)), WORDS(1))
    rounded = builder.lshr(builder.add(whole, builder.add(odd, WORDS(0x7FFF))), WORDS(16))
    is_nan = builder.fcmp_unordered("uno", vector, vector)
    return builder.trunc(builder.select(is_nan, WORDS(0x7FC0), rounded), lanes_of(I16))


@instruction(types.none, PointerType, floats)
def store(builder: ir.IRBuilder, destination: Pointer, vector: ir.Value) -> None:
    """Write a vector, rounded to the destination's float type."""
    if destination.precision == torch.float16:
        vector = builder.fptrunc(vector, lanes_of(ir.HalfType()))
    elif destination.precision == torch.bfloat16:
        vector = _round_to_bfloat16(builder, vector)
    builder.store(vector, destination.to(builder, vector.type), align=2)


@instruction(floats, PointerType, mask, floats)
def _load_masked(builder: ir.IRBuilder, source: Pointer, wanted: ir.Value, filler: ir.Value) -> ir.Value:
    return call(builder, f"llvm.masked.load.v{LANES}f32.p0", FLOATS, source.address, I32(4), wanted, filler)


@instruction(types.none, PointerType, mask, floats)
def _store_masked(builder: ir.IRBuilder, destination: Pointer, wanted: ir.Value, vector: ir.Value) -> None:
    call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), vector, destination.address, I32(4), wanted)


@inlined
def load_up_to(source: Floats, count: int, filler: float) -> Vector:
    return load(source) if count >= LANES else _load_masked(source, first_lanes(count), filler)


@inlined
def store_up_to(destination: Floats, count: int, vector: Vector) -> None:
    if count >= LANES:
        store(destination, vector)
    else:
        _store_masked(destination, first_lanes(count), vector)


@instruction(floats, floats)
def exp2(builder: ir.IRBuilder, power: ir.Value) -> ir.Value:
    """2 ** power, within 3e-7. It is exactly 1 at 0, exactly 0 from -127 down, and infinite from 127.5 up."""
    power = minimum(builder, maximum(builder, power, FLOATS(-127.0)), FLOATS(128.0))
    # Adding this rounds to a whole number, and leaves that number's exponent field in the low bits.
    shifter = FLOATS(1.5 * 2**23 + 127)
    shifted = builder.fadd(power, shifter)
    fraction = builder.fsub(power, builder.fsub(shifted, shifter))
    series, *terms = (FLOATS(math.log(2) ** degree / math.factorial(degree)) for degree in range(6, -1, -1))
    for term in terms:
        series = multiply_add(builder, series, fraction, term)
    return builder.fmul(series, builder.bitcast(builder.shl(builder.bitcast(shifted, WORDS), WORDS(23)), FLOATS))
