"""The reference kernels, on the Triton kernels' own memory layouts.

In float32 they are what the self-check compares with. In the model's type they stand in for a kernel that fails it.
"""

from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from greenroom.kernels.gpu.weights import unpack_rows
from greenroom.kernels.interface import Batch, Groups, Heads, Matrix, Norm
from greenroom.kernels.reference import ReferenceKernels, activate

_WEIGHTS_AT_ONCE = 1 << 26
_QUERIES_AT_ONCE = 256


class TorchKernels(ReferenceKernels):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self._dtype = dtype

    def embed(self, ids: Tensor, matrix: Matrix) -> Tensor:
        return unpack_rows(matrix, ids).float()

    def linear(self, x: Tensor, matrix: Matrix, addend: Tensor | None = None) -> Tensor:
        dtype = self._result_type(matrix)
        x = matrix.arranged(x).to(dtype)
        count = max(1, _WEIGHTS_AT_ONCE // matrix.inputs)
        pieces = (unpack_rows(matrix, slice(first, first + count)) for first in range(0, matrix.outputs, count))
        product = torch.cat([x @ weights.to(dtype).T for weights in pieces], dim=1).float()
        for term in (matrix.bias, addend):
            if term is not None:
                product += term
        return activate(product, matrix).to(dtype)

    def grouped_linear(self, x: Tensor, matrix: Matrix, groups: Groups) -> Tensor:
        return super().grouped_linear(x.to(self._result_type(matrix)), matrix, groups)

    def mix(self, pairs: Tensor, weights: Tensor) -> Tensor:
        return super().mix(pairs.float(), weights).to(self._dtype)

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        wide = residual.float()
        result = super().add_norm(wide, update, norm)
        residual.copy_(wide)
        return result.to(self._dtype)

    def rotate_and_store(self, qkv: Tensor, heads: Heads, batch: Batch) -> Tensor:
        return super().rotate_and_store(qkv.float(), _in_reference_layout(heads), batch).to(self._dtype)

    def attend(self, queries: Tensor, heads: Heads, batch: Batch) -> Tensor:
        if heads.causal:  # a long prompt goes in pieces, so that its scores fit in memory
            ends = batch.starts.tolist()
            starts = [first for start, end in pairwise(ends) for first in range(start, end, _QUERIES_AT_ONCE)]
            batch = replace(batch, starts=torch.tensor([*starts, ends[-1]]))
        return super().attend(queries.float(), _in_reference_layout(heads), batch).to(self._dtype)

    def _result_type(self, matrix: Matrix) -> torch.dtype:
        return torch.float32 if matrix.float32 else self._dtype


def _in_reference_layout(heads: Heads) -> Heads:
    """Its cache is a view: [blocks, block size, keys and values, KV heads, head size]."""
    return replace(heads, cache=heads.cache.unflatten(1, (-1, heads.kv_heads)).permute(0, 3, 1, 2, 4))
