"""The one inner loop of every matrix product: linear layers, queries by keys, and probabilities by values.

A tile is up to `TILE_ROWS` rows by `PANEL` columns of sums, held in registers. One step multiplies a word from each
row of operands by two vectors of weights. Each sum takes its terms in order and no lane meets another, so a result
does not depend on the tile's height or on its place in the tile. Quantized weights come a strip at a time.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from greenroom.kernels.cpu import target
from greenroom.kernels.cpu.compiler import inlined
from greenroom.kernels.cpu.instructions import (
    F32,
    I1,
    I16,
    I64,
    Floats,
    Longs,
    Operands,
    Pointer,
    PointerType,
    Stored,
    broadcast,
    call,
    instruction,
    lanes_of,
    pairing,
    prefetch,
    shuffle,
)
from greenroom.kernels.cpu.strip import (
    HEADER,
    OFFSET,
    SCALE,
    TURN,
    add_pairs,
    is_integer,
    load_pairs,
    load_scales,
    load_values,
    load_zeros,
    strip_of,
    widen_strip,
)
from greenroom.kernels.cpu.target import LANES, PANEL, TILE_ROWS, Precision
from greenroom.kernels.cpu.vector import FLOATS, WORDS, BFloatType, load, load_up_to, multiply_add, store
from greenroom.kernels.quantized import Coding

# Operands are laid out as [chunk, row, CHUNK words]. A word is a float32 or a pair of 16-bit numbers. Rows are then a
# constant distance apart, which saves a register each, and a chunk's weights fit in the first-level cache.
CHUNK = 256
CACHE_LINE = 64

_PAIRS = ir.VectorType(BFloatType(), 2 * LANES)
_ZERO = I64(0)
Registers = list[list[ir.Value]]  # a pair for each row


class Walk(NamedTuple):
    """A way through memory in runs of steps, two vectors a step. Distances are in elements."""

    base: Stored
    runs: Longs  # from the base to each run
    stride: int  # from one step to the next
    second: int  # from a step's first vector to its second


class _Cursor:
    """A pointer that a loop moves by additions. Given an index, LLVM would multiply, and run out of registers."""

    def __init__(self, builder: ir.IRBuilder, start: Pointer, stride: ir.Value) -> None:
        self._builder, self._precision, self._stride = builder, start.precision, stride
        self._variable = cgutils.alloca_once_value(builder, start.address)

    def at(self, offset: ir.Value = _ZERO) -> Pointer:
        return Pointer(self._builder.load(self._variable), self._precision).offset(self._builder, offset)

    def advance(self) -> None:
        self._builder.store(self.at(self._stride).address, self._variable)


def _load_widened(builder: ir.IRBuilder, places: list[Pointer]) -> list[ir.Value]:
    return [load(builder, place) for place in places]


def _load_bfloat16_pairs(builder: ir.IRBuilder, places: list[Pointer]) -> list[ir.Value]:
    return [builder.load(place.to(builder, _PAIRS), align=2) for place in places]


def _load_even_and_odd(builder: ir.IRBuilder, places: list[Pointer]) -> list[ir.Value]:
    """Widens bfloat16 with a shift and a mask: half the instructions that keeping the columns in order would take."""
    halves = [builder.load(place.to(builder, lanes_of(I16)), align=2) for place in places]
    both = builder.bitcast(shuffle(builder, halves, range(PANEL)), WORDS)
    return [builder.bitcast(one, FLOATS) for one in (builder.shl(both, WORDS(16)), builder.and_(both, WORDS(-1 << 16)))]


def _dot_pairs(builder: ir.IRBuilder, operand: ir.Value, weights: ir.Value, sums: ir.Value) -> ir.Value:
    pairs = builder.bitcast(operand, _PAIRS)
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, weights, pairs)


def _arithmetic(precision: Precision) -> tuple[Callable[..., list[ir.Value]], Callable[..., ir.Value], list[int]]:
    """How a format's weights are loaded, how their products join the sums, and which column each lane then holds."""
    columns = list(range(PANEL))
    if target.pairing(precision) == 2:
        return _load_bfloat16_pairs, _dot_pairs, columns
    if precision == torch.bfloat16:
        return _load_even_and_odd, multiply_add, columns[::2] + columns[1::2]
    return _load_widened, multiply_add, columns


def _step_size(precision: Precision) -> int:
    return strip_of(precision).size if isinstance(precision, Coding) else PANEL * target.pairing(precision)


def step_words(precision: Precision) -> int:
    """Of one row's operands."""
    return strip_of(precision).words if isinstance(precision, Coding) else 1


@instruction(types.int64, PointerType)
def step_size(builder: ir.IRBuilder, weights: Pointer) -> ir.Value:
    """In elements. A step of quantized weights is a whole strip."""
    return I64(_step_size(weights.precision))


@instruction(types.int64, PointerType)
def steps_in_chunk(builder: ir.IRBuilder, weights: Pointer) -> ir.Value:
    return I64(CHUNK // step_words(weights.precision))


@instruction(types.boolean, PointerType)
def is_quantized(builder: ir.IRBuilder, weights: Pointer) -> ir.Value:
    return I1(isinstance(weights.precision, Coding))


def _align_stack(builder: ir.IRBuilder) -> None:
    """LLVM aligns spilled vectors only if some variable needs it. One that spans two pages slows a tile by a third."""
    prefetch(builder, Pointer(cgutils.alloca_once(builder, FLOATS), torch.float32))


def _row_word(builder: ir.IRBuilder, column: _Cursor, row: int, at: int = 0) -> ir.Value:
    return broadcast(builder, builder.load(column.at(I64(row * CHUNK + at)).address))


def _add_products(
    builder: ir.IRBuilder,
    registers: Registers,
    column: _Cursor,
    vectors: list[ir.Value],
    accumulate: Callable[..., ir.Value],
) -> None:
    for row, pair in enumerate(registers):
        operand = _row_word(builder, column, row)
        for register, vector in zip(pair, vectors, strict=True):
            builder.store(accumulate(builder, operand, vector, builder.load(register)), register)


def _add_codes(builder: ir.IRBuilder, registers: Registers, operands: Pointer, strip: Pointer, ahead: Pointer) -> None:
    layout = strip_of(strip.precision)
    turns, integers = layout.inputs // TURN, is_integer(strip.precision)
    column, upcoming = _Cursor(builder, operands, I64(1)), _Cursor(builder, ahead, I64(layout.size // turns))
    load_step, accumulate = (load_pairs, add_pairs) if integers else (load_values, multiply_add)
    with cgutils.for_range(builder, I64(turns)) as turn:
        for at in range(0, layout.size // turns, CACHE_LINE):
            prefetch(builder, upcoming.at(I64(at)))
        for step in range(TURN // 2 if integers else TURN):
            _add_products(builder, registers, column, load_step(builder, strip, turn.index, step), accumulate)
            column.advance()
        upcoming.advance()


def _add_strip(builder: ir.IRBuilder, registers: Registers, operands: _Cursor, strip: Pointer, ahead: Pointer) -> None:
    """Integers are summed in registers of their own, and join the tile's sums once they are scaled."""
    coding, rows = strip.precision, range(len(registers))
    if not is_integer(coding):
        _add_codes(builder, registers, operands.at(), strip, ahead)
        return

    def start(row: int, half: int) -> ir.Value:
        offset = builder.bitcast(_row_word(builder, operands, row, OFFSET), WORDS)
        return builder.mul(offset, load_zeros(builder, strip, half)) if coding.zeros else offset

    exact = [[cgutils.alloca_once_value(builder, start(row, half)) for half in range(2)] for row in rows]
    _add_codes(builder, exact, operands.at(I64(HEADER)), strip, ahead)
    for half, row in product(range(2), rows):
        scale = builder.fmul(load_scales(builder, strip, half), _row_word(builder, operands, row, SCALE))
        part, register = builder.sitofp(builder.load(exact[row][half]), FLOATS), registers[row][half]
        builder.store(multiply_add(builder, part, scale, builder.load(register)), register)


@instruction(
    types.none, PointerType, types.int64, types.boolean, PointerType, types.int64, types.int64, types.int64, Walk, Walk
)
def multiply_tile(
    builder: ir.IRBuilder,
    sums: Pointer,
    sums_stride: ir.Value,
    resume: ir.Value,
    operands: Pointer,
    rows: ir.Value,
    runs: ir.Value,
    steps: ir.Value,
    weights: Walk,
    ahead: Walk,
) -> None:
    """Multiply rows of one chunk of operands by `runs` x `steps` of weights, into `sums`, or onto them if `resume`.

    It prefetches along `ahead`, and the next tile's operands, as it goes: prefetches issued in a burst gain nothing.
    """
    precision = weights.base.precision
    load_weights, accumulate, columns = _arithmetic(precision)
    words, stride = Pointer(operands.to(builder, F32), torch.float32), step_words(precision)
    quantized = isinstance(precision, Coding)

    def emit_steps(registers: Registers, cursors: list[_Cursor], count: int) -> None:
        column, below, current, upcoming = cursors
        for at in range(0, count * stride * len(registers), CACHE_LINE // 4) if len(registers) > 2 else ():
            prefetch(builder, below.at(I64(at)), level=1)
        for step in range(count):
            if quantized:
                _add_strip(builder, registers, column, current.at(), upcoming.at())
            else:
                step_bytes = _step_size(precision) * precision.itemsize
                for offset in (_ZERO, ahead.second)[: -(-step_bytes // CACHE_LINE)]:
                    if step * step_bytes % CACHE_LINE == 0:
                        prefetch(builder, upcoming.at(offset))
                vectors = load_weights(builder, [current.at(), current.at(weights.second)])
                _add_products(builder, registers, column, vectors, accumulate)
            for cursor in cursors:
                cursor.advance()

    def emit_runs(registers: Registers) -> None:
        height = len(registers)
        column = _Cursor(builder, words, I64(stride))
        below = _Cursor(builder, words.offset(builder, I64(height * CHUNK)), I64(height * stride))
        with cgutils.for_range(builder, runs) as run:
            cursors = [column, below]
            for walk in (weights, ahead):
                start = walk.base.offset(builder, builder.load(walk.runs.offset(builder, run.index).address))
                cursors.append(_Cursor(builder, start, walk.stride))
            if quantized:
                with cgutils.for_range(builder, steps):
                    emit_steps(registers, cursors, 1)
            else:
                with cgutils.for_range(builder, builder.lshr(steps, I64(1))):
                    emit_steps(registers, cursors, 2)
                with builder.if_then(builder.trunc(steps, I1)):
                    emit_steps(registers, cursors, 1)

    def emit_tile(height: int) -> None:
        registers = [[cgutils.alloca_once_value(builder, FLOATS(0.0)) for _ in range(2)] for _ in range(height)]
        starts = [sums.offset(builder, builder.mul(sums_stride, I64(row))) for row in range(height)]
        homes = [[start, start.offset(builder, I64(LANES))] for start in starts]
        with builder.if_then(resume):
            for pair, home in zip(registers, homes, strict=True):
                for half, register in enumerate(pair):
                    lanes = columns[half * LANES :][:LANES]
                    builder.store(shuffle(builder, _load_widened(builder, home), lanes), register)
        emit_runs(registers)
        for pair, home in zip(registers, homes, strict=True):
            for half, place in enumerate(home):
                lanes = [columns.index(half * LANES + at) for at in range(LANES)]
                store(builder, place, shuffle(builder, [builder.load(register) for register in pair], lanes))

    if quantized:
        _align_stack(builder)
    for height in range(1, TILE_ROWS + 1):
        with builder.if_then(builder.icmp_signed("==", rows, I64(height))):
            emit_tile(height)


@instruction(
    types.none,
    types.int64,
    types.int64,
    PointerType,
    PointerType,
    types.boolean,
    PointerType,
    types.int64,
    types.int64,
    Walk,
    Walk,
)
def multiply_in_turn(
    builder: ir.IRBuilder,
    tile: ir.Value,
    tiles: ir.Value,
    scratch: Pointer,
    sums: Pointer,
    resume: ir.Value,
    operands: Pointer,
    rows: ir.Value,
    steps: ir.Value,
    weights: Walk,
    ahead: Walk,
) -> None:
    """`multiply_tile`, for each of the tiles that take the same run of weights, in order.

    fp8 is slow to read, so for many rows the first tile widens it into `scratch`. The bits are the same either way.
    """
    coding = weights.base.precision
    multiply = partial(multiply_tile, builder, sums, I64(PANEL), resume, operands, rows, I64(1))
    if not isinstance(coding, Coding) or is_integer(coding):
        multiply(steps, weights, ahead)
        return
    inputs = I64(strip_of(coding).inputs)
    is_low = builder.and_(builder.icmp_signed("==", tiles, I64(1)), builder.icmp_signed("<", rows, I64(TILE_ROWS)))
    with builder.if_else(is_low) as (few_rows, many_rows):
        with few_rows:
            multiply(steps, weights, ahead)
        with many_rows:
            with builder.if_then(builder.icmp_signed("==", tile, _ZERO)), cgutils.for_range(builder, steps) as step:
                place = scratch.offset(builder, builder.mul(step.index, builder.mul(inputs, I64(PANEL))))
                widen_strip(builder, place, weights.base.offset(builder, builder.mul(step.index, weights.stride)))
            pace = builder.add(builder.udiv(ahead.stride, inputs), I64(1))
            widened = Walk(scratch, weights.runs, I64(PANEL), I64(LANES))
            multiply(builder.mul(steps, inputs), widened, ahead._replace(stride=pace))


@instruction(PointerType(torch.int64))
def one_run(builder: ir.IRBuilder) -> ir.Value:
    """The `runs` of a walk that is all in one piece."""
    return cgutils.alloca_once_value(builder, I64(0))


@inlined
def share(total: int, parts: int, part: int) -> tuple[int, int]:
    """The start and size of one of several nearly equal parts. A low tile is slow, so 16 rows are 8 and 8."""
    start = total * part // parts
    return start, total * (part + 1) // parts - start


@inlined
def stage_row(source: Floats, width: int, operands: Operands, row: int, rows: int) -> None:
    """Lay out one of `rows` rows as operands, with zeros to fill its last vector."""
    span = CHUNK * pairing(operands)
    for start in range(0, width, span):
        destination = operands + (start * rows + row * span)
        for at in range(0, min(span, width - start), LANES):
            store(destination + at, load_up_to(source + start + at, width - start - at, 0.0))
