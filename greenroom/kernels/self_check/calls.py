"""Finds out which kernels a model calls, and at which shapes, without running any of them."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from greenroom.kernels.gpu import TritonKernels
from greenroom.kernels.interface import Batch, Groups, Heads, Matrix, Norm

MODEL_KERNELS = ("embed", "linear", "group", "grouped_linear", "mix", "add_norm", "rotate_and_store", "attend")


class Call(NamedTuple):
    """A kernel's call in a step of one token. With more tokens, each activation has that many times the rows."""

    kernel: str
    arguments: tuple[Any, ...]
    most_tokens: int

    @property
    def title(self) -> str:
        """It is the same for two calls only if they compile to the same code."""
        return f"{self.kernel}({', '.join(map(_describe, self.arguments))})"


class CallRecorder:
    def __init__(self, kernels: TritonKernels) -> None:
        self._kernels = kernels
        self.calls: dict[str, Call] = {}  # by title, in the model's order

    def record(self, step: Callable[[], Tensor], most_tokens: int) -> Tensor:
        """Run `step`, which has one token. Each kernel only returns zeros of the right shape."""

        def note(kernel: str, *arguments: Any) -> Any:
            call = Call(kernel, arguments, most_tokens)
            self.calls.setdefault(call.title, call)
            return self._zeros_for(kernel, arguments)

        for kernel in MODEL_KERNELS:
            setattr(self._kernels, kernel, partial(note, kernel))
        try:
            return step()
        finally:
            for kernel in MODEL_KERNELS:
                delattr(self._kernels, kernel)

    def _zeros_for(self, kernel: str, arguments: tuple[Any, ...]) -> Tensor | Groups:
        first, dtype = arguments[0], self._kernels.dtype
        match kernel:
            case "embed":
                return first.new_zeros(len(first), arguments[1].inputs, dtype=torch.float32)
            case "group":
                return Groups(first.new_zeros(first.numel()), first.new_zeros(arguments[1] + 2))
            case "linear" | "grouped_linear":
                matrix = arguments[1]
                rows = len(arguments[2].order) if kernel == "grouped_linear" else len(first)
                return first.new_zeros(rows, matrix.width, dtype=torch.float32 if matrix.float32 else dtype)
            case "mix":
                return first.new_zeros(len(arguments[1]), first.shape[1], dtype=dtype)
            case "rotate_and_store":
                heads = arguments[1]
                return first.new_zeros(len(first), heads.heads * heads.head_size, dtype=dtype)
            case _:
                return torch.zeros_like(first, dtype=dtype)


def _describe(value: Any) -> str:
    match value:
        case Tensor():
            return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
        case Groups():
            return f"{len(value.order)} pairs"
        case Batch():
            return "batch"
        case Matrix() | Norm() | Heads():
            fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
            given = [(field.name, own) for field, own in fields if own is not field.default and field.name != "cache"]
            # The table of rotations has a row for each position, and their number changes no code.
            given = [(name, own[0] if name == "rotations" else own) for name, own in given]
            return " ".join(f"{name}={_describe(own)}" for name, own in given)
        case _:
            return str(value)
