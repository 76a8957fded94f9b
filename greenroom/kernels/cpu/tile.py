"""The one inner loop of every matrix product: linear layers, queries by keys, and probabilities by values.

A tile is up to `TILE_ROWS` rows by `PANEL` columns of sums, held in registers. One step multiplies a word from each
row of operands by two vectors of weights. Each sum takes its terms in order and no lane meets another, so a result
does not depend on the tile's height or on its place in the tile.
"""

from collections.abc import Callable, Sequence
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
    I32,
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
)
from greenroom.kernels.cpu.target import LANES, TILE_ROWS
from greenroom.kernels.cpu.vector import FLOATS, WORDS, BFloatType, load, load_up_to, multiply_add, store

PANEL = 2 * LANES
# Operands are laid out as [chunk, row, CHUNK words]. A word is a float32 or a pair of bfloat16. Rows are then a
# constant distance apart, which saves a register each, and a chunk's weights fit in the first-level cache.
CHUNK = 256
CACHE_LINE = 64

_PAIRS = ir.VectorType(BFloatType(), 2 * LANES)
_ZERO = I64(0)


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


def _shuffle(builder: ir.IRBuilder, vectors: list[ir.Value], lanes: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(*vectors, ir.VectorType(I32, len(lanes))(list(lanes)))


def _load_widened(builder: ir.IRBuilder, places: list[Pointer]) -> list[ir.Value]:
    return [load(builder, place) for place in places]


def _load_pairs(builder: ir.IRBuilder, places: list[Pointer]) -> list[ir.Value]:
    return [builder.load(place.to(builder, _PAIRS), align=2) for place in places]


def _load_even_and_odd(builder: ir.IRBuilder, places: list[Pointer]) -> list[ir.Value]:
    """Widens bfloat16 with a shift and a mask: half the instructions that keeping the columns in order would take."""
    halves = [builder.load(place.to(builder, lanes_of(I16)), align=2) for place in places]
    both = builder.bitcast(_shuffle(builder, halves, range(PANEL)), WORDS)
    return [builder.bitcast(one, FLOATS) for one in (builder.shl(both, WORDS(16)), builder.and_(both, WORDS(-1 << 16)))]


def _dot_pairs(builder: ir.IRBuilder, operand: ir.Value, weights: ir.Value, sums: ir.Value) -> ir.Value:
    pairs = builder.bitcast(operand, _PAIRS)
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, weights, pairs)


def _arithmetic(precision: torch.dtype) -> tuple[Callable[..., list[ir.Value]], Callable[..., ir.Value], list[int]]:
    """How a format's weights are loaded, how their products join the sums, and which column each lane then holds."""
    columns = list(range(PANEL))
    if target.pairing(precision) == 2:
        return _load_pairs, _dot_pairs, columns
    if precision == torch.bfloat16:
        return _load_even_and_odd, multiply_add, columns[::2] + columns[1::2]
    return _load_widened, multiply_add, columns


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
    step_bytes = PANEL * target.pairing(precision) * precision.itemsize

    def emit_steps(registers: list[list[ir.Value]], cursors: list[_Cursor], count: int) -> None:
        column, below, current, upcoming = cursors
        for at in range(0, count * len(registers), CACHE_LINE // 4) if len(registers) > 2 else ():
            prefetch(builder, below.at(I64(at)), level=1)
        for step in range(count):
            for offset in (_ZERO, ahead.second)[: -(-step_bytes // CACHE_LINE)]:
                if step * step_bytes % CACHE_LINE == 0:
                    prefetch(builder, upcoming.at(offset))
            vectors = load_weights(builder, [current.at(), current.at(weights.second)])
            for row, pair in enumerate(registers):
                operand = broadcast(builder, builder.load(column.at(I64(row * CHUNK)).address))
                for register, vector in zip(pair, vectors, strict=True):
                    builder.store(accumulate(builder, operand, vector, builder.load(register)), register)
            for cursor in cursors:
                cursor.advance()

    def emit_runs(registers: list[list[ir.Value]]) -> None:
        height = len(registers)
        column, below = (
            _Cursor(builder, words, I64(1)),
            _Cursor(builder, words.offset(builder, I64(height * CHUNK)), I64(height)),
        )
        with cgutils.for_range(builder, runs) as run:
            cursors = [column, below]
            for walk in (weights, ahead):
                start = walk.base.offset(builder, builder.load(walk.runs.offset(builder, run.index).address))
                cursors.append(_Cursor(builder, start, walk.stride))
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
                    builder.store(_shuffle(builder, _load_widened(builder, home), lanes), register)
        emit_runs(registers)
        for pair, home in zip(registers, homes, strict=True):
            for half, place in enumerate(home):
                lanes = [columns.index(half * LANES + at) for at in range(LANES)]
                store(builder, place, _shuffle(builder, [builder.load(register) for register in pair], lanes))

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
