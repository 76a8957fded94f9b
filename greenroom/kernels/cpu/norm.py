"""The residual stream's addition, and RMS and layer norms."""

import math

from greenroom.kernels.cpu.compiler import Kernel, inlined
from greenroom.kernels.cpu.instructions import Floats, is_given
from greenroom.kernels.cpu.target import LANES
from greenroom.kernels.cpu.vector import load_up_to, multiply_add, splat, store_up_to, sum_lanes


@inlined
def normalize(out: Floats, x: Floats, weight: Floats, width: int, epsilon: float, mean: float) -> None:
    squares = splat(0.0)
    for at in range(0, width, LANES):
        centered = load_up_to(x + at, width - at, mean) - mean
        squares = multiply_add(centered, centered, squares)
    scale = 1 / math.sqrt(sum_lanes(squares) / width + epsilon)
    for at in range(0, width, LANES):
        centered = load_up_to(x + at, width - at, 0.0) - mean
        store_up_to(out + at, width - at, centered * scale * load_up_to(weight + at, width - at, 0.0))


@inlined
def _add(x: Floats, other: Floats, width: int) -> None:
    for at in range(0, width, LANES):
        store_up_to(x + at, width - at, load_up_to(x + at, width - at, 0.0) + load_up_to(other + at, width - at, 0.0))


@Kernel
def add_norm(
    token: int,
    _: Floats,
    out: Floats,
    residual: Floats,
    update: Floats,
    weight: Floats,
    bias: Floats,
    width: int,
    epsilon: float,
    centered: int,
) -> None:
    row, total = token * width, splat(0.0)
    if is_given(update):
        _add(residual + row, update + row, width)
    for at in range(0, width * centered, LANES):
        total += load_up_to(residual + row + at, width - at, 0.0)
    normalize(out + row, residual + row, weight, width, epsilon, sum_lanes(total) / width)
    if is_given(bias):
        _add(out + row, bias, width)
