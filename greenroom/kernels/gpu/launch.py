"""Starts a kernel, compiled or interpreted, and keeps what varies between steps from causing a compilation."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from greenroom.kernels.gpu.interpreter import interpret


def kernel(*aligned: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The decorated kernel is called with its grid, then its arguments, of which the first is a tensor.

    Triton compiles a kernel anew for an integer that is 1, and for an integer or address that 16 divides. Here it
    does so only for the addresses named in `aligned`: those of whole allocations, which wide loads need.
    """

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        parameters = inspect.signature(function).parameters.values()
        varying = [each.name for each in parameters if each.annotation is not tl.constexpr and each.name not in aligned]
        jitted = triton.jit(function, do_not_specialize=varying)

        def launch(grid: tuple[int, ...], first: Tensor, *arguments: Any, **named: Any) -> None:
            if first.is_cpu:
                interpret(function, grid, first, *arguments, **named)
            else:
                # Which products the compiler fuses with a sum may differ between two kernels that must agree.
                jitted.run(first, *arguments, grid=grid, warmup=False, enable_fp_fusion=False, **named)

        return launch

    return decorate


def ceil_div(count: int, size: int) -> int:
    """Triton's own two helpers take microseconds a call on the host."""
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
