"""Lets tests written with CPU tensors call the Triton kernels: on a GPU if there is one, or else in the interpreter."""

import copy
import dataclasses
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RESIDENT = {"cache", "packed"}  # `new_cache` and `pack` put these on the device, and there they stay


def moved(value, device):
    if isinstance(value, torch.Tensor):
        return value.to(device, copy=True)
    if isinstance(value, tuple):
        return type(value)(*(moved(each, device) for each in value))
    if dataclasses.is_dataclass(value):
        value = copy.copy(value)
        for name in {field.name for field in dataclasses.fields(value)} - RESIDENT:
            setattr(value, name, moved(getattr(value, name), device))
    return value


@contextmanager
def strict_memory():
    """In the interpreter, fail an access outside a kernel's arguments, and fill new tensors with NaN or the like."""
    from triton.runtime.interpreter import interpreter_builder as builder

    from greenroom.kernels.gpu import launch

    def interpret(function, grid, *arguments, **named):
        tensors = (each for each in arguments if isinstance(each, torch.Tensor))
        extents[:] = [(each.data_ptr(), each.data_ptr() + each.nbytes) for each in tensors]
        unchecked(function, grid, *arguments, **named)

    def checked(name, mask_index):
        def access(pointers, *rest):
            used = pointers.data[np.broadcast_to(rest[mask_index].data, pointers.data.shape)]
            low, high = (int(used.min()), int(used.max())) if used.size else (None, None)
            assert low is None or any(start <= low and high < end for start, end in extents), "out of bounds"
            return original(pointers, *rest)

        original = getattr(builder, name)
        return mock.patch.object(builder, name, access)

    extents, unchecked = [], launch.interpret
    with checked("create_masked_load", 0), checked("create_masked_store", 1):
        torch.use_deterministic_algorithms(True)
        try:
            with mock.patch.object(launch, "interpret", interpret):
                yield
        finally:
            torch.use_deterministic_algorithms(False)


class OnDevice:
    """Copies arguments to the device, and results and changed arguments back."""

    def __init__(self, dtype, batch_invariant):
        from greenroom.kernels.gpu import TritonKernels

        self.inner = TritonKernels(DEVICE, dtype, batch_invariant)
        # FP8 units round the activations, as the reference does not. Their own tests turn them on.
        self.inner.target = self.inner.target._replace(float8_units=None)
        self.pack, self.pack_quantized = self.inner.pack, self.inner.pack_quantized
        self.new_cache = self.inner.new_cache

    def __getattr__(self, name):
        def call(*arguments):
            copies = [moved(each, DEVICE) for each in arguments]
            with strict_memory() if DEVICE == "cpu" else nullcontext():
                result = method(*copies)
            for given, used in zip(arguments, copies, strict=True):
                if isinstance(given, torch.Tensor):
                    given.copy_(used)
            return moved(result, "cpu")

        method = getattr(self.inner, name)
        return call
