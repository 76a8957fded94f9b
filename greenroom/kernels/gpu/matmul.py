"""The matrix product, by one weight or by each row's expert.

A result is one running sum over the inputs, first to last, which no tile shape splits or reorders. So its bits do
not depend on the other rows.

Quantized weights are widened to the activations' type. For the FP8 units, the activations are narrowed instead.
"""

from math import gcd

import torch
import triton.language as tl
from torch import Tensor

from greenroom.kernels.gpu import float8, stream
from greenroom.kernels.gpu.choices import Choices
from greenroom.kernels.gpu.epilogue import activate, store_activated
from greenroom.kernels.gpu.launch import ceil_div, kernel, power_of_two
from greenroom.kernels.gpu.matmul_ways import CUBLAS, FLOAT8_TILES, product_ways
from greenroom.kernels.gpu.pieces import locate_piece
from greenroom.kernels.gpu.target import Target
from greenroom.kernels.gpu.weights import (
    Layout,
    layout_of,
    load_columns,
    load_row_scales,
    load_scales,
    load_stored,
    load_weights,
)
from greenroom.kernels.interface import Groups, Matrix

_BAND = tl.constexpr(8)  # tiles of rows that go through the weight together, and so share its trip to the L2 cache


def _float8_depth(target: Target, layout: Layout, dtype: torch.dtype) -> int:
    """The inputs that the FP8 units sum at a time, or 0 if they are not used. They take no fewer than 32."""
    depth = gcd(layout.group, FLOAT8_TILES[0].depth)
    return depth if layout.kind == "fp8" and target.float8_units and dtype.itemsize == 2 and depth >= 32 else 0


@kernel("out", "x", "weights", "bias", "addend")
def _multiply(
    out: tl.tensor, x: tl.tensor, x_scales: tl.tensor, weights: tl.tensor, bias: tl.tensor, addend: tl.tensor,
    order: tl.tensor, starts: tl.tensor, row_count: tl.tensor, pieces: tl.tensor,
    EXPERTS: tl.constexpr, FAN_OUT: tl.constexpr, LAYOUT: tl.constexpr, WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, FNUZ: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """With `x_scales`, `x` is in float8, as the weights are."""
    halves: tl.constexpr = 2 if GATED else 1
    span: tl.constexpr = COLUMNS // halves
    band_programs: tl.constexpr = _BAND * ((WIDTH + span - 1) // span)
    band, within = tl.program_id(0) // band_programs * _BAND, tl.program_id(0) % band_programs
    height = tl.minimum(pieces - band, _BAND)
    piece, first_column = band + within % height, within // height * span
    columns = first_column + tl.arange(0, span)[None, :]

    # A gate and its partner are neighbours in the tile, so that one thread gets both.
    each = tl.arange(0, COLUMNS)[:, None]
    live_outputs = first_column + each // halves < WIDTH
    outputs = first_column + each // halves + each % halves * WIDTH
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
        weights += expert.to(tl.int64) * (LAYOUT.size * 8 // weights.dtype.element_ty.primitive_bitwidth)
        if bias is not None:
            bias += expert * (halves * WIDTH)

    if x_scales is not None:
        x = x.to(tl.pointer_type(tl.float8e4b8 if FNUZ else tl.float8e4nv))
    x_rows = x + (rows // FAN_OUT).to(tl.int64) * LAYOUT.inputs
    row_scales = load_row_scales(weights, outputs, live_outputs, LAYOUT) if LAYOUT.row_scales else 1.0
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    # With the stages named here, Triton also fetches ahead what does not go into the `dot`.
    for step in tl.range((LAYOUT.inputs + DEPTH - 1) // DEPTH, num_stages=STAGES):
        left = load_columns(x_rows, live_rows, step * DEPTH, LAYOUT.inputs, DEPTH)
        if x_scales is None:
            # A group's weights get their row's scale too before they are rounded, or float16 might not hold them.
            right = load_weights(weights, outputs, live_outputs, step, row_scales, LAYOUT, DEPTH)
            total = tl.dot(left, tl.trans(right.to(left.dtype)), total, input_precision="ieee")
        else:
            right = load_stored(weights, outputs, live_outputs, step, LAYOUT, DEPTH, left.dtype)
            scales = 1.0
            if LAYOUT.group:
                places = step * DEPTH // LAYOUT.group * LAYOUT.outputs + outputs
                scales = tl.trans(load_scales(weights, places, live_outputs, LAYOUT))
            # An H100's FP8 units keep too few bits for a long sum. Triton would hand them back a plain addition.
            total = tl.fma(tl.dot(left, tl.trans(right)), scales, total)
    if x_scales is not None:  # e4m3fnuz read each operand as half of itself
        total *= tl.load(x_scales + rows // FAN_OUT, live_rows, 0.0) * tl.trans(row_scales * (4.0 if FNUZ else 1.0))
    elif LAYOUT.row_scales and not LAYOUT.group:
        total *= tl.trans(row_scales)
    if GATED:
        gate, up = tl.split(tl.reshape(total, (ROWS, span, 2)))
    else:
        gate, up = total, total
    store_activated(out, gate, up, bias, addend, rows.to(tl.int64), live_rows, columns, WIDTH, ACTIVATION, GATED)


def multiply(
    target: Target,
    choices: Choices,
    x: Tensor,
    matrix: Matrix,
    addend: Tensor | None,
    groups: Groups | None,
    dtype: torch.dtype,
    invariant: bool,
) -> Tensor:
    """`dtype` is the result's. The way changes only where the rows for each expert pass a power of two."""
    order, starts = groups or (None, None)
    rows, experts = (x.shape[0], 1) if order is None else (order.shape[0], matrix.packed.shape[0])
    share = max(16, power_of_two(ceil_div(rows, experts)))
    layout = layout_of(matrix.coding or matrix.packed.dtype, matrix.outputs, matrix.inputs)
    depth = _float8_depth(target, layout, x.dtype)
    # Only on NVIDIA's cards does torch promise a float32 product of 16-bit operands.
    cublas = not (groups or depth) and (dtype is x.dtype or target.backend == "cuda")
    itemsize = 1 if depth else x.itemsize
    tile = choices.pick(product_ways(target, layout, itemsize, share, experts if groups else 0, cublas, invariant))
    if tile == CUBLAS:
        return _multiply_with_cublas(x, matrix, addend, dtype)
    x, x_scales = float8.quantize_rows(x) if depth else (x, None)
    pieces = ceil_div(rows, tile.rows) if order is None else min(rows, rows // tile.rows + experts + 1)
    out = x.new_empty((rows, matrix.width), dtype=dtype)
    _multiply(
        (pieces * ceil_div(matrix.outputs, tile.columns),),
        out, x, x_scales, matrix.packed, matrix.bias, addend, order, starts, rows, pieces,
        experts, rows // x.shape[0], layout, matrix.width, matrix.activation, matrix.gated,
        target.float8_units == "e4m3fnuz", tile.rows, tile.columns, depth or tile.depth, tile.stages,
        **tile.options(target),
    )  # fmt: skip
    return out


def _multiply_with_cublas(x: Tensor, matrix: Matrix, addend: Tensor | None, dtype: torch.dtype) -> Tensor:
    weights = matrix.packed
    if matrix.coding:
        weights = stream.embed(torch.arange(matrix.outputs, dtype=torch.int32, device=x.device), matrix, x.dtype)
    product = torch.mm(x, weights.T) if dtype is x.dtype else torch.mm(x, weights.T, out_dtype=dtype)
    return activate(product, matrix, addend, dtype)
