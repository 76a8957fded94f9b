"""What follows a matrix product: the bias, the addend, the activation and the gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from greenroom.kernels.gpu.launch import ceil_div, kernel
from greenroom.kernels.interface import Matrix

_COLUMNS = 1024


@triton.jit
def _add_terms(x: tl.tensor, bias: tl.tensor, addend: tl.tensor, rows: tl.tensor, columns: tl.tensor,
               live: tl.tensor, OUTPUTS: tl.constexpr) -> tl.tensor:  # fmt: skip
    if bias is not None:
        x += tl.load(bias + columns, columns < OUTPUTS, 0.0)
    if addend is not None:
        x += tl.load(addend + rows * OUTPUTS + columns, live, 0.0).to(tl.float32)
    return x


@triton.jit
def store_activated(
    out: tl.tensor, x: tl.tensor, up: tl.tensor, bias: tl.tensor, addend: tl.tensor,
    rows: tl.tensor, live_rows: tl.tensor, columns: tl.tensor,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
) -> None:  # fmt: skip
    """`x` and, if gated, `up` are float32 products for the int64 `rows` and the `columns` of `out`."""
    live = live_rows & (columns < WIDTH)
    x = _add_terms(x, bias, addend, rows, columns, live, WIDTH + WIDTH * GATED)
    if GATED:
        up = _add_terms(up, bias, addend, rows, columns + WIDTH, live, 2 * WIDTH)
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh(z)) / 2 is sigmoid(2z)
    elif ACTIVATION == "clamped_silu":
        x = tl.where(x > 7.0, 7.0, x)
        x *= tl.sigmoid(1.702 * x)
        up = tl.where(up > 7.0, 7.0, tl.where(up < -7.0, -7.0, up)) + 1.0
    if GATED:
        x *= up
    tl.store(out + rows * WIDTH + columns, x, live)


@kernel("out", "product", "bias", "addend")
def _activate(
    out: tl.tensor, product: tl.tensor, bias: tl.tensor, addend: tl.tensor,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    parts: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // parts).to(tl.int64)
    columns = tl.program_id(0) % parts * COLUMNS + tl.arange(0, COLUMNS)
    places = product + row * (WIDTH + WIDTH * GATED) + columns
    x = tl.load(places, columns < WIDTH).to(tl.float32)
    up = tl.load(places + WIDTH, columns < WIDTH).to(tl.float32) if GATED else x
    store_activated(out, x, up, bias, addend, row, True, columns, WIDTH, ACTIVATION, GATED)


def activate(product: Tensor, matrix: Matrix, addend: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Finish a product that torch made."""
    if matrix.bias is None and addend is None and not matrix.activation and not matrix.gated:
        return product.to(dtype)
    rows, width = product.shape[0], matrix.width
    out = product.new_empty((rows, width), dtype=dtype)
    grid = (rows * ceil_div(width, _COLUMNS),)
    _activate(grid, out, product, matrix.bias, addend, width, matrix.activation, matrix.gated, _COLUMNS)
    return out
