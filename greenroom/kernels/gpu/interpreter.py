"""Runs a kernel on CPU tensors, in Triton's interpreter.

TRITON_INTERPRET=1 does that only if it is set before Triton is imported, which torch and transformers may do
unasked, and child processes inherit it. It also patches the whole language again at each call of a helper, which
takes most of a kernel's time.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.jit import JITFunction

_FLOAT8_TYPES = {"fp8e4nv": torch.float8_e4m3fn, "fp8e4b8": torch.float8_e4m3fnuz}


@cache
def _interpreted(function: Callable[..., Any]) -> Any:
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function)


def _call_helper(helper: Any, *arguments: Any, **named: Any) -> Any:
    return _interpreted(helper.fn).rewrite()(*arguments, **named)


def _as_float32(operand: Any) -> np.ndarray:
    if kind := _FLOAT8_TYPES.get(operand.dtype.scalar.name):
        return torch.tensor(np.ascontiguousarray(operand.data)).view(kind).float().numpy()
    return np.ascontiguousarray(operand.data, np.float32)


def _dot(left: Any, right: Any, total: Any, *_: Any) -> Any:
    """In numpy's BLAS, a row's order of summing depends on its place in the tile. Here, as on a GPU, it does not."""
    return type(total)(np.einsum("ik,kj->ij", _as_float32(left), _as_float32(right)) + total.data, total.dtype.scalar)


def interpret(function: Callable[..., None], grid: tuple[int, ...], *arguments: Any, **named: Any) -> None:
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    patches = interpreter._patch_lang(tl.sum.fn)  # the part of the language that Triton's own helpers are written in
    try:
        for kind in (JITFunction, interpreter.InterpretedFunction):
            patches.set_attr(kind, "__call__", _call_helper)
        patches.set_attr(builder, "create_dot", _dot)
        # Its checks for overflow are made at every integer operation, and then reported only in debug mode.
        patches.set_attr(builder, "options", replace(builder.options, sanitize_overflow=False))
        # Triton 3.6 gets a loop's bound in a way that numpy 2.4 refuses, and would put that way back.
        patches.set_attr(tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))
        patches.set_attr(interpreter, "_patch_lang_tensor", lambda *_: None)
        with np.errstate(all="ignore"):  # a GPU overflows in silence, and the kernels count on it
            _interpreted(function)[grid](*arguments, **named)
    finally:
        patches.restore()
