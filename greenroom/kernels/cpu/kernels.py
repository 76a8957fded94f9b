"""The `Kernels` interface: allocates results, and turns tensors into the addresses and sizes that kernels take."""

import torch
from torch import Tensor, float32, int32

from greenroom.kernels.cpu import attention, matmul, norm, sampler
from greenroom.kernels.cpu import cache as paging
from greenroom.kernels.cpu.pool import Pool
from greenroom.kernels.cpu.target import LANES
from greenroom.kernels.cpu.tile import CHUNK
from greenroom.kernels.interface import Activation, Batch, Kernels, Matrix, Scores, Sequences

_ACTIVATIONS = {"silu": matmul.SILU, "gelu_pytorch_tanh": matmul.GELU_TANH}
# Jobs smaller than these, which take some microseconds, are over before a helper could join in.
_SHARED_ELEMENTS = 1 << 15
_SHARED_PRODUCTS = 1 << 18


def _address(tensor: Tensor, dtype: torch.dtype = float32) -> int:
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        raise TypeError(f"Expected a contiguous {dtype} tensor, not {tensor.dtype} with strides {tensor.stride()}.")
    return tensor.data_ptr()


def _paging(cache: Tensor, batch: Batch, heads: int) -> tuple[int, ...]:
    """The arguments that the two kernels on the cache have in common."""
    _, kv_heads, block_pages, _, head_size = cache.shape
    indices = _address(batch.positions, int32), _address(batch.slots, int32), _address(batch.block_table, int32)
    return cache.data_ptr(), *indices, batch.block_table.shape[1], heads, kv_heads, block_pages, head_size


class CpuKernels(Kernels):
    """Activations are float32. One thread at a time may call an instance, and indices are not checked for range."""

    def __init__(self, threads: int) -> None:
        self._start_pool(threads)
        self._operands = torch.empty(0, dtype=float32)

    def set_threads(self, threads: int) -> None:
        if threads != self._pool.threads:
            self._start_pool(threads)

    def _start_pool(self, threads: int) -> None:
        if threads < 1:
            raise ValueError(f"At least one thread is needed, not {threads}.")
        self._pool = Pool(threads)
        self._pool.reserve(matmul.SCRATCH)

    def pack(self, weight: Tensor, gated: bool = False) -> Tensor:
        return matmul.pack(weight, gated)

    def embed(self, ids: Tensor, matrix: Matrix) -> Tensor:
        tokens, width, weights = ids.shape[0], matrix.inputs, matrix.packed
        out = torch.empty(tokens, width, dtype=float32)
        self._pool.reserve(width + LANES)
        self._pool.run(
            matmul.embed, weights.dtype, tokens, tokens * width > _SHARED_ELEMENTS // 4,
            out.data_ptr(), _address(ids, int32), weights.data_ptr(), width,
        )  # fmt: skip
        return out

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._multiply(x, matrix, matrix.outputs, matmul.UNGATED)

    def gated_linear(self, x: Tensor, matrix: Matrix, activation: Activation) -> Tensor:
        return self._multiply(x, matrix, matrix.outputs // 2, _ACTIVATIONS[activation])

    def _multiply(self, x: Tensor, matrix: Matrix, width: int, activation: int) -> Tensor:
        (rows, inputs), weights = x.shape, matrix.packed
        if inputs != matrix.inputs:
            raise ValueError(f"The matrix takes {matrix.inputs} inputs, not {inputs}.")
        panels, steps, _, _ = weights.shape
        if self._operands.numel() < rows * (steps + CHUNK):
            self._operands = torch.empty(rows * (steps + CHUNK), dtype=float32)
        out, operands, dtype = torch.empty(rows, width, dtype=float32), self._operands.data_ptr(), weights.dtype
        self._pool.run(matmul.stage, dtype, rows, rows * inputs > _SHARED_ELEMENTS, operands, _address(x), rows, inputs)
        self._pool.run(
            matmul.multiply, dtype, -(-rows // matmul.BLOCK_ROWS) * panels, rows * inputs * width > _SHARED_PRODUCTS,
            out.data_ptr(), operands, weights.data_ptr(), 0 if matrix.bias is None else _address(matrix.bias),
            rows, width, panels, steps, activation,
        )  # fmt: skip
        return out

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
        tokens, width = residual.shape
        out = torch.empty_like(residual)
        self._pool.run(
            norm.add_norm, float32, tokens, tokens * width > _SHARED_ELEMENTS,
            out.data_ptr(), _address(residual), 0 if update is None else _address(update), _address(weight),
            width, epsilon,
        )  # fmt: skip
        return out

    def new_cache(self, blocks: int, block_size: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> Tensor:
        return paging.allocate(blocks, block_size, kv_heads, head_size, dtype)

    def rotate_and_store(self, qkv: Tensor, rotations: Tensor, cache: Tensor, batch: Batch, heads: int) -> Tensor:
        (tokens, width), layout = qkv.shape, _paging(cache, batch, heads)
        head_size = layout[-1]
        queries = torch.empty(tokens, heads * head_size, dtype=float32)
        self._pool.reserve(paging.scratch_size(head_size))
        self._pool.run(
            paging.rotate_and_store, cache.dtype, tokens, tokens * width > _SHARED_ELEMENTS // 4,
            queries.data_ptr(), _address(qkv), _address(rotations), *layout,
        )  # fmt: skip
        return queries

    def attend(self, queries: Tensor, cache: Tensor, batch: Batch, heads: int, scale: float, window: int) -> Tensor:
        tokens, sequences, layout = queries.shape[0], batch.starts.shape[0] - 1, _paging(cache, batch, heads)
        kv_heads, _, head_size = layout[-3:]
        group = heads // kv_heads
        piece_tokens = -(-attention.PIECE_ROWS // group)
        out = torch.empty_like(queries)
        self._pool.reserve(attention.scratch_size(piece_tokens * group, head_size))
        self._pool.run(
            attention.attend, cache.dtype, (sequences + (tokens - 1) // piece_tokens) * kv_heads, True,
            out.data_ptr(), _address(queries), *layout,
            _address(batch.starts, int32), sequences, piece_tokens, window, scale,
        )  # fmt: skip
        return out

    def penalize(self, logits: Tensor, slots: Tensor, sequences: Sequences) -> None:
        rows, size = logits.shape
        self._pool.reserve(size)
        self._pool.run(
            sampler.penalize, float32, rows, rows * size > _SHARED_ELEMENTS,
            _address(logits), size, _address(slots, int32),
            _address(sequences.tokens, int32), sequences.tokens.shape[1],
            _address(sequences.length, int32), _address(sequences.prompt_length, int32),
            _address(sequences.repetition_penalty), _address(sequences.frequency_penalty),
            _address(sequences.presence_penalty),
        )  # fmt: skip

    def sample(self, logits: Tensor, slots: Tensor, sequences: Sequences) -> Tensor:
        rows, size = logits.shape
        out = torch.empty(rows, dtype=int32)
        self._pool.reserve(sampler.scratch_size(size))
        self._pool.run(
            sampler.sample, float32, rows, rows * size > _SHARED_ELEMENTS,
            out.data_ptr(), _address(logits), size, _address(slots, int32), _address(sequences.length, int32),
            _address(sequences.seed, torch.int64), _address(sequences.top_k, int32), _address(sequences.temperature),
            _address(sequences.top_p), _address(sequences.min_p),
        )  # fmt: skip
        return out

    def score(self, logits: Tensor, tokens: Tensor, count: int) -> Scores:
        rows, size = logits.shape
        count = min(count, size)
        normalizers = torch.empty(rows, 2, dtype=float32)
        ranks, top_ids = torch.empty(rows, dtype=int32), torch.empty(rows, count, dtype=int32)
        self._pool.reserve(sampler.scratch_size(size))
        self._pool.run(
            sampler.score, float32, rows, rows * size > _SHARED_ELEMENTS,
            normalizers.data_ptr(), ranks.data_ptr(), top_ids.data_ptr(), _address(logits), size,
            _address(tokens, int32), count,
        )  # fmt: skip
        peak, log_total = normalizers.chunk(2, dim=1)
        top, order = logits.gather(1, top_ids.long()).sort(dim=1, descending=True, stable=True)
        logprob = logits.gather(1, tokens.long()[:, None]) - peak - log_total
        return Scores(logprob[:, 0], ranks, top_ids.gather(1, order), top - peak - log_total)
