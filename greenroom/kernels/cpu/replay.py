"""The CPU's counterpart of a CUDA graph: a step's jobs, recorded once and then run with no Python between them."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from greenroom.kernels.cpu.pool import aligned_zeros


class Arena:
    """Memory for recorded steps. A buffer is reused as soon as its tensor is dropped, which keeps it in the cache."""

    def __init__(self) -> None:
        self._free: dict[int, list[np.ndarray]] = defaultdict(list)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        free = self._free[size.bit_length()]
        buffer = free.pop() if free else aligned_zeros((1 << size.bit_length(),), np.uint8)
        array = np.ndarray(shape, str(dtype).removeprefix("torch."), buffer.data)
        weakref.finalize(array, free.append, buffer)  # it lives as long as the tensor, or any view of that
        return torch.from_numpy(array)


class Recording(TorchDispatchMode):
    """Collects kernels' jobs without running them, and the torch operations in between."""

    def __init__(self) -> None:
        super().__init__()
        self._steps: list[bytes | Callable[[], Any]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes a second

    def add_job(self, job: bytes) -> None:
        joined = self._steps.pop() if self._steps and isinstance(self._steps[-1], bytes) else b""
        assert isinstance(joined, bytes)
        self._steps.append(joined + job)

    def add_call(self, call: Callable[[], Any]) -> None:
        self._steps.append(call)

    def replay(self, run: Callable[[bytes], None]) -> None:
        for step in self._steps:
            run(step) if isinstance(step, bytes) else step()

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        def call() -> Any:
            return operation(*arguments, **keywords or {})

        def recompute() -> None:
            again = call()
            for home, value in zip(results, [again] if isinstance(again, Tensor) else again, strict=True):
                home.copy_(value)

        outcome = call()
        given, results = (
            [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)] for tree in (arguments, outcome)
        )
        if operation._schema.is_mutable:
            self._steps.append(call)
        elif not results:
            raise RuntimeError(f"{operation} reads a value on the host, so the step cannot be replayed")
        elif results[0].untyped_storage().data_ptr() not in {one.untyped_storage().data_ptr() for one in given}:
            self._steps.append(recompute)
        return outcome
