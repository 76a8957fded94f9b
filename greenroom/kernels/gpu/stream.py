"""The residual stream, which is float32: its start, and the sums and norms along it. A program has one token."""

import torch
import triton.language as tl
from torch import Tensor

from greenroom.kernels.gpu.launch import kernel, power_of_two
from greenroom.kernels.interface import Matrix, Norm


def _row_options(width: int) -> dict[str, int]:
    padded = power_of_two(width)
    return {"WIDTH": width, "PADDED": padded, "num_warps": min(16, max(1, padded // 512))}


@kernel("out", "weights")
def _embed(out: tl.tensor, ids: tl.tensor, weights: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    row = tl.load(weights + tl.load(ids + token).to(tl.int64) * WIDTH + columns, columns < WIDTH)
    tl.store(out + token * WIDTH + columns, row, columns < WIDTH)


def embed(ids: Tensor, matrix: Matrix) -> Tensor:
    out = ids.new_empty((ids.shape[0], matrix.inputs), dtype=torch.float32)
    _embed((ids.shape[0],), out, ids, matrix.packed, **_row_options(matrix.inputs))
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
