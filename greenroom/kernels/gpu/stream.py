"""The residual stream, which is float32: its start, and the sums and norms along it. A program has one token."""

import torch
import triton.language as tl
from torch import Tensor

from greenroom.kernels.gpu.launch import kernel, power_of_two
from greenroom.kernels.gpu.weights import layout_of, load_row_scales, load_weights
from greenroom.kernels.interface import Matrix, Norm


def _row_options(width: int) -> dict[str, int]:
    padded = max(8, power_of_two(width))  # a word may hold eight weights
    return {"WIDTH": width, "PADDED": padded, "num_warps": min(16, max(1, padded // 512))}


@kernel("out", "weights")
def _embed(out: tl.tensor, ids: tl.tensor, weights: tl.tensor, LAYOUT: tl.constexpr, WIDTH: tl.constexpr,
           PADDED: tl.constexpr) -> None:  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    output, live = tl.full((1, 1), tl.load(ids + token), tl.int32), tl.full((1, 1), True, tl.int1)
    row = load_weights(weights, output, live, 0, 1.0, LAYOUT, PADDED)
    if LAYOUT.row_scales:
        row *= load_row_scales(weights, output, live, LAYOUT)
    tl.store(out + token * WIDTH + columns, row, columns < WIDTH)


def embed(ids: Tensor, matrix: Matrix, dtype: torch.dtype = torch.float32) -> Tensor:
    out = ids.new_empty((ids.shape[0], matrix.inputs), dtype=dtype)
    layout = layout_of(matrix.coding or matrix.packed.dtype, matrix.outputs, matrix.inputs)
    _embed((ids.shape[0],), out, ids, matrix.packed, layout, **_row_options(matrix.inputs))
    return out


@kernel("out", "residual", "update", "weight", "bias")
def _add_norm(
    out: tl.tensor, residual: tl.tensor, update: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    EPSILON: tl.constexpr, CENTERED: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, PADDED)
    places, live = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    x, scales = tl.load(residual + places, live, 0.0).to(tl.float32), tl.load(weight + columns, live)
    if update is not None:
        x += tl.load(update + places, live, 0.0).to(tl.float32)
        tl.store(residual + places, x, live)
    if CENTERED:
        x = tl.where(live, x - tl.div_rn(tl.sum(x), WIDTH * 1.0), 0.0)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + EPSILON) * scales
    if bias is not None:
        x += tl.load(bias + columns, live)
    tl.store(out + places, x, live)


def add_norm(residual: Tensor, update: Tensor | None, norm: Norm, dtype: torch.dtype) -> Tensor:
    (tokens, width), out = residual.shape, torch.empty_like(residual, dtype=dtype)
    _add_norm(
        (tokens,), out, residual, update, norm.weight, norm.bias, norm.epsilon, norm.centered, **_row_options(width)
    )
    return out
