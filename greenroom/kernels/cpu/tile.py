"""The one inner loop of every matrix product: linear layers, queries by keys, and probabilities by values.

A tile is up to `TILE_ROWS` rows by `PANEL` columns of sums, held in registers. One step multiplies a word from each
row of operands by two vectors of weights. Each sum takes its terms in order and no lane meets another, so a result
does not depend on the tile's height or on its place in the tile.
"""

from collections.abc import Callable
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
    add_integer_pairs,
    load_codes,
    load_scales,
    load_zeros,
    strip_of,
)
from greenroom.kernels.cpu.target import LANES, PANEL, TILE_ROWS, Precision
from greenroom.kernels.cpu.vector import FLOATS, WORDS, BFloatType, load, load_up_to, multiply_add, store
from greenroom.kernels.quantized import Coding

# Operands are laid out as [chunk, row, CHUNK words]. A word is a float32 or a pair of bfloat16. Rows are then a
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


def _load_pairs(builder: ir.IRBuilder, places: list[Pointer]) -> list[ir.Value]:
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
        return _load_pairs, _dot_pairs, columns
    if precision == torch.bfloat16:
        return _load_even_and_odd, multiply_add, columns[::2] + columns[1::2]
    return _load_widened, multiply_add, columns


def _step_size(precision: Precision) -> int:
    return strip_of(precision).size if isinstance(precision, Coding) else PANEL * target.pairing(precision)


def step_words(precision: Precision) -> int:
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


def _add_strip(builder: ir.IRBuilder, registers: Registers, operands: _Cursor, strip: Pointer, ahead: Pointer) -> None:
    """Sum a strip's codes in registers of their own, and add those sums, scaled, to the tile's."""
    coding, layout = strip.precision, strip_of(strip.precision)
    whole, turns = coding.kind != "fp8", layout.inputs // 8

    def start(row: int, half: int) -> ir.Value:
        if not whole:
            return FLOATS(0.0)
        offset = builder.bitcast(_row_word(builder, operands, row, OFFSET), WORDS)
        return builder.mul(offset, load_zeros(builder, strip, half)) if coding.zeros else offset

    parts = [
        [cgutils.alloca_once_value(builder, start(row, half)) for half in range(2)] for row in range(len(registers))
    ]
    column = _Cursor(builder, operands.at(I64(HEADER * whole)), I64(1))
    codes = _Cursor(builder, strip.offset(builder, I64(layout.codes_at)), I64(PANEL * coding.bits))
    upcoming = _Cursor(builder, ahead, I64(layout.size // turns))
    with cgutils.for_range(builder, I64(turns)):
        for at in range(0, layout.size // turns, CACHE_LINE):
            prefetch(builder, upcoming.at(I64(at)))
        for step in range(4 if whole else 8):
            vectors = load_codes(builder, codes.at(), step)
            _add_products(builder, parts, column, vectors, add_integer_pairs if whole else multiply_add)
            column.advance()
        codes.advance()
        upcoming.advance()
    for half in range(2):
        scales = load_scales(builder, strip, half) if coding.group else FLOATS(1.0)
        for row, (pair, own) in enumerate(zip(registers, parts, strict=True)):
            part, scale = builder.load(own[half]), scales
            if whole:
                part, scale = (
                    builder.sitofp(part, FLOATS),
                    builder.fmul(scales, _row_word(builder, operands, row, SCALE)),
                )
            builder.store(multiply_add(builder, part, scale, builder.load(pair[half])), pair[half])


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
    words = Pointer(operands.to(builder, F32), torch.float32)

    def emit_steps(registers: Registers, cursors: list[_Cursor], count: int) -> None:
        column, below, current, upcoming = cursors
        for at in (
            range(0, count * step_words(precision) * len(registers), CACHE_LINE // 4) if len(registers) > 2 else ()
        ):
            prefetch(builder, below.at(I64(at)), level=1)
        for step in range(count):
            if isinstance(precision, Coding):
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
        column, below = (
            _Cursor(builder, words, I64(step_words(precision))),
            _Cursor(builder, words.offset(builder, I64(height * CHUNK)), I64(height * step_words(precision))),
        )
        with cgutils.for_range(builder, runs) as run:
            cursors = [column, below]
            for walk in (weights, ahead):
                start = walk.base.offset(builder, builder.load(walk.runs.offset(builder, run.index).address))
                cursors.append(_Cursor(builder, start, walk.stride))
            unrolled = not isinstance(precision, Coding)
            with cgutils.for_range(builder, builder.lshr(steps, I64(int(unrolled)))):
                emit_steps(registers, cursors, 1 + unrolled)
            if unrolled:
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

    for height in range(1, TILE_ROWS + 1):
        with builder.if_then(builder.icmp_signed("==", rows, I64(height))):
            emit_tile(height)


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
