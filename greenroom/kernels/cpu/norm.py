"""The residual stream's addition and RMS norm."""

import math

from greenroom.kernels.cpu.compiler import Kernel
from greenroom.kernels.cpu.instructions import Floats, is_given
from greenroom.kernels.cpu.target import LANES
from greenroom.kernels.cpu.vector import load_up_to, multiply_add, splat, store_up_to, sum_lanes


@Kernel
def add_norm(
    token: int, _: Floats, out: Floats, residual: Floats, update: Floats, weight: Floats, width: int, epsilon: float
) -> None:
    row, squares = token * width, splat(0.0)
    for at in range(0, width, LANES):
        x = load_up_to(residual + row + at, width - at, 0.0)
        if is_given(update):
            x += load_up_to(update + row + at, width - at, 0.0)
            store_up_to(residual + row + at, width - at, x)
        squares = multiply_add(x, x, squares)
    scale = 1 / math.sqrt(sum_lanes(squares) / width + epsilon)
    for at in range(0, width, LANES):
        x = load_up_to(residual + row + at, width - at, 0.0)
        store_up_to(out + row + at, width - at, x * scale * load_up_to(weight + at, width - at, 0.0))
