"""The one inner loop of every matrix product: linear layers, queries by keys, and probabilities by values.

A tile is up to `TILE_ROWS` rows by `PANEL` columns of sums, held in registers. One step multiplies a word from each
row of operands by two vectors of weights. Each sum takes its terms in order and no lane meets another, so a result
does not depend on the tile's height or on its place in the tile.
"""

from collections.abc import Callable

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
    Operands,
    Pointer,
    PointerType,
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


def _load_pairs(builder: ir.IRBuilder, weights: Pointer) -> ir.Value:
    return builder.load(weights.to(builder, _PAIRS), align=2)


def _dot_pairs(builder: ir.IRBuilder, operand: ir.Value, weights: ir.Value, sums: ir.Value) -> ir.Value:
    pairs = builder.bitcast(operand, _PAIRS)
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, weights, pairs)


def _arithmetic(precision: torch.dtype) -> tuple[Callable[..., ir.Value], Callable[..., ir.Value]]:
    """How a format's weights are loaded, and how their products join the sums."""
    return (_load_pairs, _dot_pairs) if target.pairing(precision) == 2 else (load, multiply_add)


_INDEX = types.int64


@instruction(
    types.none,
    *(_INDEX, PointerType, _INDEX, types.boolean),
    *(PointerType, PointerType, _INDEX, _INDEX),
    *(PointerType, _INDEX, _INDEX),
    *(PointerType, _INDEX),
)
def multiply_tile(
    builder: ir.IRBuilder,
    rows: ir.Value,
    sums: Pointer,
    sums_stride: ir.Value,
    resume: ir.Value,
    operands: Pointer,
    weights: Pointer,
    weights_stride: ir.Value,
    second_vector: ir.Value,
    run_offsets: Pointer,
    runs: ir.Value,
    steps: ir.Value,
    ahead: Pointer,
    ahead_stride: ir.Value,
) -> None:
    """Multiply `rows` rows of one chunk of operands by weights, into `sums`, or on top of them if `resume`.

    The weights come in `runs` runs of `steps` steps, which start at `run_offsets`. A step's second vector lies
    `second_vector` after its first. Each step also prefetches from `ahead`. All distances are in elements.
    """
    load_weights, accumulate = _arithmetic(weights.precision)
    words = Pointer(operands.to(builder, F32), torch.float32)
    lines = -(-PANEL * target.pairing(weights.precision) * weights.precision.itemsize // CACHE_LINE)

    def emit_step(registers: list[list[ir.Value]], start: Pointer, step: ir.Value, overall: ir.Value) -> None:
        upcoming = ahead.offset(builder, builder.mul(overall, ahead_stride))
        for line in range(lines):
            prefetch(builder, upcoming.offset(builder, I64(line * CACHE_LINE // ahead.precision.itemsize)))
        first = start.offset(builder, builder.mul(step, weights_stride))
        vectors = load_weights(builder, first), load_weights(builder, first.offset(builder, second_vector))
        for row, pair in enumerate(registers):
            word = words.offset(builder, overall).offset(builder, I64(row * CHUNK))
            operand = broadcast(builder, builder.load(word.address))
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
        with cgutils.for_range(builder, runs) as run:
            start = weights.offset(builder, builder.load(run_offsets.offset(builder, run.index).address))
            with cgutils.for_range(builder, steps) as step:
                emit_step(registers, start, step.index, builder.add(builder.mul(run.index, steps), step.index))
        for register, home in homes:
            store(builder, home, builder.load(register))

    for height in range(1, TILE_ROWS + 1):
        with builder.if_then(builder.icmp_signed("==", rows, I64(height))):
            emit_tile(height)


@instruction(PointerType(torch.int64))
def one_run(builder: ir.IRBuilder) -> ir.Value:
    """The `run_offsets` of weights that are all in one piece."""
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
