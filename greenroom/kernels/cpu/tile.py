"""The one inner loop of every matrix product: linear layers, queries by keys, and probabilities by values.

A tile is up to `TILE_ROWS` rows by `PANEL` columns of sums, held in registers. One step multiplies a word from each
row of operands by two vectors of weights. Each sum takes its terms in order and no lane meets another, so a result
does not depend on the tile's height or on its place in the tile.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from greenroom.kernels.cpu import target
from greenroom.kernels.cpu.compiler import inlined
from greenroom.kernels.cpu.instructions import (
    F32,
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
    pairing,
    prefetch,
)
from greenroom.kernels.cpu.target import LANES, TILE_ROWS
from greenroom.kernels.cpu.vector import FLOATS, BFloatType, load, load_up_to, multiply_add, store

PANEL = 2 * LANES
# Operands are laid out as [chunk, row, CHUNK words]. A word is a float32 or a pair of bfloat16. Rows are then a
# constant distance apart, which saves a register each, and a chunk's weights fit in the first-level cache.
CHUNK = 256
CACHE_LINE = 64

_PAIRS = ir.VectorType(BFloatType(), 2 * LANES)


class Walk(NamedTuple):
    """A way through memory in runs of steps, two vectors a step. Distances are in elements."""

    base: Stored
    runs: Longs  # from the base to each run
    stride: int  # from one step to the next
    second: int  # from a step's first vector to its second


def _visit(builder: ir.IRBuilder, walk: Any, run: ir.Value, step: ir.Value) -> tuple[Pointer, Pointer]:
    start = walk.base.offset(builder, builder.load(walk.runs.offset(builder, run).address))
    first = start.offset(builder, builder.mul(step, walk.stride))
    return first, first.offset(builder, walk.second)


def _load_pairs(builder: ir.IRBuilder, weights: Pointer) -> ir.Value:
    return builder.load(weights.to(builder, _PAIRS), align=2)


def _dot_pairs(builder: ir.IRBuilder, operand: ir.Value, weights: ir.Value, sums: ir.Value) -> ir.Value:
    pairs = builder.bitcast(operand, _PAIRS)
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, weights, pairs)


def _arithmetic(precision: torch.dtype) -> tuple[Callable[..., ir.Value], Callable[..., ir.Value]]:
    """How a format's weights are loaded, and how their products join the sums."""
    return (_load_pairs, _dot_pairs) if target.pairing(precision) == 2 else (load, multiply_add)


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

    It prefetches along `ahead` as it goes, since prefetches issued in a burst gain nothing.
    """
    precision = weights.base.precision
    load_weights, accumulate = _arithmetic(precision)
    words = Pointer(operands.to(builder, F32), torch.float32)
    lines = -(-PANEL * target.pairing(precision) * precision.itemsize // CACHE_LINE)

    def emit_step(registers: list[list[ir.Value]], run: ir.Value, step: ir.Value) -> None:
        for upcoming in _visit(builder, ahead, run, step)[:lines]:
            prefetch(builder, upcoming)
        vectors = [load_weights(builder, place) for place in _visit(builder, weights, run, step)]
        column = words.offset(builder, builder.add(builder.mul(run, steps), step))
        for row, pair in enumerate(registers):
            operand = broadcast(builder, builder.load(column.offset(builder, I64(row * CHUNK)).address))
            for register, vector in zip(pair, vectors, strict=True):
                builder.store(accumulate(builder, operand, vector, builder.load(register)), register)

    def emit_tile(height: int) -> None:
        registers = [[cgutils.alloca_once(builder, FLOATS) for _ in range(2)] for _ in range(height)]
        homes = [
            (register, sums.offset(builder, builder.add(builder.mul(sums_stride, I64(row)), I64(half * LANES))))
            for row, pair in enumerate(registers)
            for half, register in enumerate(pair)
        ]
        for register, _ in homes:
            builder.store(FLOATS(0.0), register)
        with builder.if_then(resume):
            for register, home in homes:
                builder.store(load(builder, home), register)
        with cgutils.for_range(builder, runs) as run, cgutils.for_range(builder, steps) as step:
            emit_step(registers, run.index, step.index)
        for register, home in homes:
            store(builder, home, builder.load(register))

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
