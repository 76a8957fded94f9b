"""The matrix product, by one weight or by each row's expert.

A result is one running sum over the inputs, first to last, which no tile shape splits or reorders. So its bits do
not depend on the other rows.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from greenroom.kernels.gpu.epilogue import store_activated
from greenroom.kernels.gpu.launch import ceil_div, kernel, power_of_two
from greenroom.kernels.gpu.pieces import locate_piece
from greenroom.kernels.gpu.target import Target, Tile
from greenroom.kernels.interface import Groups, Matrix

# For 16-bit weights, best first. Narrow tiles are deep, to keep enough bytes on their way from memory.
_TILES = (
    Tile(128, 256, 64, 8, 4),
    Tile(128, 128, 64, 8, 5),
    Tile(128, 64, 64, 4, 6),
    Tile(64, 64, 128, 4, 3),
    Tile(64, 32, 128, 4, 4),
    Tile(16, 64, 128, 4, 4),
    Tile(16, 32, 256, 4, 5),
    Tile(16, 16, 256, 2, 5),
)
# Without tensor cores, larger tiles run out of registers.
_FLOAT32_TILES = (Tile(64, 64, 16, 4, 3), Tile(16, 32, 32, 4, 4))
# The interpreter's order of summing follows the tile's shape, and its time the number of programs.
_INTERPRETER_TILE = Tile(64, 256, 256, 4, 1)
_BUSY_EXPERTS = 8  # how many to count on, since only the device knows
_BAND = tl.constexpr(8)  # tiles of rows that go through the weight together, and so share its trip to the L2 cache


@cache
def _choose_tile(target: Target, itemsize: int, rows: int, columns: int) -> Tile:
    """The best tile that the rows fill, and of which there are enough to occupy the device."""
    if target.backend == "interpreter":
        return _INTERPRETER_TILE
    for tile in _FLOAT32_TILES if itemsize == 4 else _TILES:
        room = target.shared_bytes // ((tile.rows + tile.columns) * tile.depth * itemsize)
        programs = rows // tile.rows * ceil_div(columns, tile.columns)
        if room >= 2 and programs >= 0.9 * target.processors:
            break
    return tile._replace(stages=2 if target.backend == "hip" else min(tile.stages, room))


@triton.jit
def _load_columns(rows: tl.tensor, live: tl.tensor, at: tl.tensor, INPUTS: tl.constexpr,
                  DEPTH: tl.constexpr) -> tl.tensor:  # fmt: skip
    inputs = at + tl.arange(0, DEPTH)[None, :]
    if INPUTS % DEPTH != 0:
        live &= inputs < INPUTS
    return tl.load(rows + inputs, live, 0.0)


@triton.jit
def _load_weights(weights: tl.tensor, outputs: tl.tensor, live: tl.tensor, at: tl.tensor, INPUTS: tl.constexpr,
                  DEPTH: tl.constexpr) -> tl.tensor:  # fmt: skip
    """[outputs, DEPTH] weights from input `at` on, in the activations' type. Only this knows how they are stored."""
    return _load_columns(weights + outputs[:, None] * INPUTS, live[:, None], at, INPUTS, DEPTH)


@kernel("out", "x", "weights", "bias", "addend")
def _multiply(
    out: tl.tensor, x: tl.tensor, weights: tl.tensor, bias: tl.tensor, addend: tl.tensor,
    order: tl.tensor, starts: tl.tensor, row_count: tl.tensor, pieces: tl.tensor,
    EXPERTS: tl.constexpr, FAN_OUT: tl.constexpr, INPUTS: tl.constexpr, WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    halves: tl.constexpr = 2 if GATED else 1
    span: tl.constexpr = COLUMNS // halves
    band_programs: tl.constexpr = _BAND * ((WIDTH + span - 1) // span)
    band, within = tl.program_id(0) // band_programs * _BAND, tl.program_id(0) % band_programs
    height = tl.minimum(pieces - band, _BAND)
    piece, first_column = band + within % height, within // height * span
    columns = first_column + tl.arange(0, span)[None, :]

    # A gate and its partner are neighbours in the tile, so that one thread gets both.
    each = tl.arange(0, COLUMNS)
    live_outputs = first_column + each // halves < WIDTH
    outputs = (first_column + each // halves + each % halves * WIDTH).to(tl.int64)
    if order is None:
        rows = piece * ROWS + tl.arange(0, ROWS)[:, None]
        live_rows = rows < row_count
    else:
        expert, first_row = locate_piece(starts, EXPERTS + 1, piece, 1, ROWS, 1)
        if expert > EXPERTS:
            return
        places = tl.load(starts + expert) + first_row + tl.arange(0, ROWS)[:, None]
        live_rows = places < tl.load(starts + expert + 1)
        rows = tl.load(order + places, live_rows, 0)
        if expert == EXPERTS:
            tl.store(out + rows.to(tl.int64) * WIDTH + columns, 0.0, live_rows & (columns < WIDTH))
            return
        outputs += expert * (halves * WIDTH)
        if bias is not None:
            bias += expert * (halves * WIDTH)

    x_rows = x + (rows // FAN_OUT).to(tl.int64) * INPUTS
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for at in range(0, INPUTS, DEPTH):
        left = _load_columns(x_rows, live_rows, at, INPUTS, DEPTH)
        right = _load_weights(weights, outputs, live_outputs, at, INPUTS, DEPTH)
        total = tl.dot(left, tl.trans(right), total, input_precision="ieee")
    if GATED:
        gate, up = tl.split(tl.reshape(total, (ROWS, span, 2)))
    else:
        gate, up = total, total
    store_activated(out, gate, up, bias, addend, rows.to(tl.int64), live_rows, columns, WIDTH, ACTIVATION, GATED)


def multiply(
    target: Target, x: Tensor, matrix: Matrix, addend: Tensor | None, groups: Groups | None, dtype: torch.dtype
) -> Tensor:
    """The tile changes only where the rows for each expert pass a power of two."""
    order, starts = groups or (None, None)
    rows, experts = (x.shape[0], 1) if order is None else (order.shape[0], matrix.packed.shape[0])
    share = max(16, power_of_two(ceil_div(rows, experts)))
    tile = _choose_tile(target, x.itemsize, share, matrix.outputs * min(experts, _BUSY_EXPERTS))
    pieces = ceil_div(rows, tile.rows) if order is None else min(rows, rows // tile.rows + experts + 1)
    out = x.new_empty((rows, matrix.width), dtype=dtype)
    _multiply(
        (pieces * ceil_div(matrix.outputs, tile.columns),),
        out, x, matrix.packed, matrix.bias, addend, order, starts, rows, pieces,
        experts, rows // x.shape[0], matrix.inputs, matrix.width, matrix.activation, matrix.gated,
        tile.rows, tile.columns, tile.depth, **tile.options(target),
    )  # fmt: skip
    return out
