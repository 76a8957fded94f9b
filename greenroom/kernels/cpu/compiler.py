"""Turns Python functions into machine code when they are first needed, and keeps that code on disk."""

import hashlib
import re
import struct
from collections.abc import Callable
from functools import cache
from inspect import get_annotations
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from llvmlite import ir
from numba import cfunc, config, njit, types
from numba.extending import intrinsic

from greenroom.kernels.cpu.instructions import Floats, Longs, PointerType
from greenroom.kernels.cpu.target import FEATURES, HAS_FLOAT16, Precision

# Compiled code allocates nothing and raises nothing.
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_VERSION = hashlib.sha256(_SOURCES + f"{config.CPU_NAME} {FEATURES}".encode()).hexdigest()[:12]
_PLAIN_TYPES = {int: types.int64, float: types.float64, None: types.none}


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """A helper that only compiled code may call."""
    return njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


def _type_of(annotation: Any, dtype: Precision) -> types.Type:
    return _PLAIN_TYPES[annotation] if annotation in _PLAIN_TYPES else PointerType(annotation.__metadata__[0](dtype))


def compile_function(function: Callable[..., None], variant: str = "", **names: Any) -> Any:
    """Compile an annotated function to the C calling convention, with `names` added to its globals."""
    # Numba names a cache file after the function, and looks for changes in the function's own file only. With
    # everything else in the name, no file is stale, and processes that compile different variants never share one.
    renamed = FunctionType(function.__code__, function.__globals__ | names)
    renamed.__qualname__ = f"{function.__name__}_{variant}_{_VERSION}"
    *parameters, result = (_type_of(annotation, torch.float32) for annotation in get_annotations(function).values())
    try:
        return cfunc(result(*parameters), cache=True, **_OPTIONS)(renamed)
    except (OSError, RuntimeError):  # the disk is full, or no folder is writable
        return cfunc(result(*parameters), **_OPTIONS)(renamed)


# Stand-ins for what each kernel gives its own copy of `_entry`.
_body: Any = None
_unpack: Any = None


def _entry(task: int, scratch: Floats, arguments: Longs) -> None:
    _body(task, scratch, *_unpack(arguments))


class Kernel:
    """Decorates `body(task, scratch, *arguments)`, which does one of a job's independent tasks.

    `scratch` is the running thread's own memory. The arguments travel as 8 bytes each, a pointer as its address,
    so that one pool can run any kernel and a call is not slowed by Numba's type dispatch.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = body
        self._annotations = list(get_annotations(body).values())[2:-1]
        self.pack = struct.Struct("".join("d" if kind is float else "q" for kind in self._annotations)).pack
        self.address = cache(lambda dtype: self._compiled(dtype).address)
        self._compiled = cache(self._compile)

    def _compile(self, dtype: Precision) -> Any:
        if dtype == torch.float16 and not HAS_FLOAT16:
            raise ValueError("This processor cannot convert float16: use bfloat16 or float32.")
        record = types.Tuple([_type_of(annotation, dtype) for annotation in self._annotations])

        def emit(context: Any, builder: ir.IRBuilder, _: Any, values: list[ir.Value]) -> ir.Value:
            return builder.load(builder.bitcast(values[0], context.get_value_type(record).as_pointer()))

        unpack = intrinsic(lambda _, arguments: (record(arguments), emit))
        variant = re.sub(r"\W+", "_", f"{self._body.__module__.rpartition('.')[2]} {self._body.__name__} {dtype}")
        return compile_function(_entry, variant, _body=inlined(self._body), _unpack=unpack)
