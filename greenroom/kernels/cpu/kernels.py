"""The `Kernels` interface: allocates results, and turns tensors into the addresses and sizes that kernels take."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, float32, int32

from greenroom.kernels.cpu import attention, matmul, quantized, sampler
from greenroom.kernels.cpu import cache as paging
from greenroom.kernels.cpu.compiler import Kernel
from greenroom.kernels.cpu.norm import add_norm
from greenroom.kernels.cpu.pool import Pool, make_job
from greenroom.kernels.cpu.replay import Arena, Recording
from greenroom.kernels.cpu.strip import strip_of
from greenroom.kernels.cpu.target import LANES, PANEL, Precision
from greenroom.kernels.cpu.tile import CHUNK, step_words
from greenroom.kernels.interface import Batch, Draws, Groups, Heads, Kernels, Matrix, Norm, Scores, Sequences, Step
from greenroom.kernels.quantized import Coding, Quantized

_ACTIVATIONS = {
    None: matmul.PLAIN,
    "silu": matmul.SILU,
    "gelu": matmul.GELU,
    "gelu_tanh": matmul.GELU_TANH,
    "clamped_silu": matmul.CLAMPED_SILU,
}
# Jobs smaller than these, which take some microseconds, are over before a helper could join in.
_SHARED_ELEMENTS = 1 << 15
_SHARED_PRODUCTS = 1 << 18


def _address(tensor: Tensor | None, dtype: torch.dtype = float32) -> int:
    if tensor is None:
        return 0
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        raise TypeError(f"Expected a contiguous {dtype} tensor, not {tensor.dtype} with strides {tensor.stride()}.")
    return tensor.data_ptr()


def _paging(heads: Heads, batch: Batch) -> tuple[int, ...]:
    """The arguments that the two kernels on the cache have in common."""
    cache, table = heads.cache, batch.block_table
    indices = _address(batch.positions, int32), _address(batch.slots, int32), _address(table, int32)
    return cache.data_ptr(), *indices, table.shape[1], heads.heads, heads.kv_heads, cache.shape[2], heads.head_size


class CpuKernels(Kernels):
    """Activations are float32. One thread at a time may call an instance, and indices are not checked for range."""

    batch_invariant = True

    def __init__(self, threads: int) -> None:
        self._pool = Pool(threads, matmul.SCRATCH)
        self._arena = Arena()
        self._recording: Recording | None = None

    def set_threads(self, threads: int) -> None:
        if threads != self._pool.threads:
            self._pool = Pool(threads, self._pool.scratch_floats)

    def capture(self, step: Step, probe: Callable[[], None] = lambda: None) -> Step:
        def replay() -> Tensor:
            recording.replay(self._pool.run)
            return result

        self._recording = recording = Recording()
        try:
            with recording:
                result = step()
        finally:
            self._recording = None
        return replay

    def interpose(self, call: Callable[[], None]) -> None:
        self._recording.add_call(call) if self._recording else call()

    def pack(self, weight: Tensor, gated: bool = False) -> Tensor:
        return matmul.pack(weight, gated)

    def pack_quantized(self, weight: Quantized, gated: bool = False) -> Tensor:
        return quantized.pack(weight, gated)

    def packed_bytes(self, outputs: int, inputs: int, precision: Precision, gated: bool = False) -> int:
        panels = -(-outputs // PANEL)  # a gated weight's halves each fill half as many columns of the same panels
        if isinstance(precision, Coding):
            return panels * quantized.panel_bytes(inputs, precision)
        return panels * matmul.panel_bytes(inputs, precision)

    def embed(self, ids: Tensor, matrix: Matrix) -> Tensor:
        tokens, width, weights = ids.shape[0], matrix.inputs, matrix.packed
        out = self._empty(tokens, width)
        shared = tokens * width > _SHARED_ELEMENTS // 4
        arguments = out.data_ptr(), _address(ids, int32), weights.data_ptr(), width
        if coding := matrix.coding:
            scratch = strip_of(coding).inputs * PANEL
            self._run(quantized.embed, coding, tokens, shared, *arguments, weights.shape[1], scratch=scratch)
        else:
            self._run(matmul.embed, weights.dtype, tokens, shared, *arguments, scratch=width + LANES)
        return out

    def linear(self, x: Tensor, matrix: Matrix, addend: Tensor | None = None) -> Tensor:
        return self._multiply(matrix.arranged(x), matrix, addend, x.shape[0], 0, 0, 1)

    def group(self, choices: Tensor, experts: int) -> Groups:
        order, starts = self._empty(choices.numel(), dtype=int32), self._empty(experts + 2, dtype=int32)
        self._run(
            matmul.group, float32, 1, False,
            order.data_ptr(), starts.data_ptr(), _address(choices, int32), choices.numel(), experts,
            scratch=experts + 1,
        )  # fmt: skip
        return Groups(order, starts)

    def grouped_linear(self, x: Tensor, matrix: Matrix, groups: Groups) -> Tensor:
        x, (order, starts) = matrix.arranged(x, groups), (_address(part, int32) for part in groups)
        return self._multiply(x, matrix, None, groups.order.shape[0], order, starts, matrix.packed.shape[0])

    def _multiply(
        self, x: Tensor, matrix: Matrix, addend: Tensor | None, rows: int, order: int, starts: int, experts: int
    ) -> Tensor:
        inputs, width, weights = x.shape[1], matrix.width, matrix.packed
        if inputs != matrix.inputs:
            raise ValueError(f"The matrix takes {matrix.inputs} inputs, not {inputs}.")
        precision = matrix.coding or weights.dtype
        if coding := matrix.coding:
            panels, steps = weights.shape[-2], -(-inputs // strip_of(coding).inputs)
            stage, staged, layout = quantized.stage, float32, [*quantized.staging(coding)]
        else:
            (panels, steps), stage, staged, layout = weights.shape[-4:-2], matmul.stage, weights.dtype, []
        chunks = -(-steps // (CHUNK // step_words(precision)))
        out, operands = self._empty(rows, width), self._empty(rows * chunks * CHUNK)
        self._run(
            stage, staged, rows, rows * inputs > _SHARED_ELEMENTS,
            operands.data_ptr(), _address(x), rows, inputs, order, rows // x.shape[0], *layout,
        )  # fmt: skip
        blocks = min(rows, (experts if order else 0) - (-rows // matmul.BLOCK_ROWS))
        self._run(
            matmul.multiply, precision, blocks * panels, rows * inputs * width > _SHARED_PRODUCTS,
            out.data_ptr(), operands.data_ptr(), weights.data_ptr(), _address(matrix.bias), _address(addend),
            rows, width, panels, steps, _ACTIVATIONS[matrix.activation], matrix.gated, order, starts, experts,
        )  # fmt: skip
        return out

    def mix(self, pairs: Tensor, weights: Tensor) -> Tensor:
        (tokens, choices), width = weights.shape, pairs.shape[1]
        out = self._empty(tokens, width)
        self._run(
            matmul.mix, float32, tokens, pairs.numel() > _SHARED_ELEMENTS,
            out.data_ptr(), _address(pairs), _address(weights), choices, width,
        )  # fmt: skip
        return out

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        tokens, width = residual.shape
        out = self._empty(tokens, width)
        self._run(
            add_norm, float32, tokens, tokens * width > _SHARED_ELEMENTS,
            out.data_ptr(), _address(residual), _address(update), _address(norm.weight), _address(norm.bias),
            width, norm.epsilon, norm.centered,
        )  # fmt: skip
        return out

    def new_cache(self, blocks: int, block_size: int, heads: Heads, dtype: torch.dtype) -> Tensor:
        return paging.allocate(blocks, block_size, heads.kv_heads, heads.head_size, dtype)

    def rotate_and_store(self, qkv: Tensor, heads: Heads, batch: Batch) -> Tensor:
        tokens, width = qkv.shape
        queries = self._empty(tokens, heads.heads * heads.head_size)
        self._run(
            paging.rotate_and_store, heads.cache.dtype, tokens, tokens * width > _SHARED_ELEMENTS // 4,
            queries.data_ptr(), _address(qkv), *_paging(heads, batch),
            _address(heads.rotations), 0 if heads.rotations is None else heads.rotations.shape[1] // 2,
            _address(heads.norms), -1 if heads.norms is None else heads.epsilon, heads.latent,
            scratch=paging.scratch_size(heads.head_size),
        )  # fmt: skip
        return queries

    def attend(self, queries: Tensor, heads: Heads, batch: Batch) -> Tensor:
        tokens, sequences, group = queries.shape[0], batch.starts.shape[0] - 1, heads.heads // heads.kv_heads
        piece_tokens = -(-attention.PIECE_ROWS // group)
        out = self._empty(*queries.shape)
        self._run(
            attention.attend, heads.cache.dtype, (sequences + (tokens - 1) // piece_tokens) * heads.kv_heads, True,
            out.data_ptr(), _address(queries), *_paging(heads, batch),
            _address(batch.starts, int32), sequences, piece_tokens, -heads.window if heads.chunked else heads.window,
            heads.causal, heads.scale, heads.softcap, _address(heads.sinks),
            scratch=attention.scratch_size(piece_tokens * group, heads.head_size),
        )  # fmt: skip
        return out

    def forbid(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        count, size = rows.shape[0], logits.shape[1]
        self._run(
            sampler.forbid, float32, count, count * size > _SHARED_ELEMENTS,
            _address(logits), size, _address(rows, int32), _address(masks, int32), masks.shape[1],
        )  # fmt: skip

    def penalize(self, logits: Tensor, draws: Draws, sequences: Sequences) -> None:
        rows, size = logits.shape
        self._run(
            sampler.penalize, float32, rows, rows * size > _SHARED_ELEMENTS,
            _address(logits), size, _address(draws.slots, int32),
            _address(sequences.tokens, int32), sequences.tokens.shape[1],
            _address(draws.lengths, int32), _address(sequences.prompt_length, int32),
            _address(sequences.repetition_penalty), _address(sequences.frequency_penalty),
            _address(sequences.presence_penalty),
            scratch=size,
        )  # fmt: skip

    def sample(self, logits: Tensor, draws: Draws, sequences: Sequences) -> Tensor:
        rows, size = logits.shape
        out = self._empty(rows, dtype=int32)
        self._run(
            sampler.sample, float32, rows, rows * size > _SHARED_ELEMENTS,
            out.data_ptr(), _address(logits), size, _address(draws.slots, int32), _address(draws.lengths, int32),
            _address(sequences.seed, torch.int64), _address(sequences.top_k, int32), _address(sequences.temperature),
            _address(sequences.top_p), _address(sequences.min_p),
            scratch=sampler.scratch_size(size),
        )  # fmt: skip
        return out

    def score(self, logits: Tensor, tokens: Tensor, count: int) -> Scores:
        rows, size = logits.shape
        count = min(count, size)
        normalizers = self._empty(rows, 2)
        ranks, top_ids = self._empty(rows, dtype=int32), self._empty(rows, count, dtype=int32)
        self._run(
            sampler.score, float32, rows, rows * size > _SHARED_ELEMENTS,
            normalizers.data_ptr(), ranks.data_ptr(), top_ids.data_ptr(), _address(logits), size,
            _address(tokens, int32), count,
            scratch=sampler.scratch_size(size),
        )  # fmt: skip
        peak, log_total = normalizers.chunk(2, dim=1)
        top, order = logits.gather(1, top_ids.long()).sort(dim=1, descending=True, stable=True)
        logprob = logits.gather(1, tokens.long()[:, None]) - peak - log_total
        return Scores(logprob[:, 0], ranks, top_ids.gather(1, order), top - peak - log_total)

    def _empty(self, *shape: int, dtype: torch.dtype = float32) -> Tensor:
        return self._arena.empty(shape, dtype) if self._recording else torch.empty(shape, dtype=dtype)

    def _run(
        self, kernel: Kernel, dtype: Precision, tasks: int, shared: bool, *arguments: Any, scratch: int = 0
    ) -> None:
        self._pool.reserve(scratch)
        job = make_job(kernel, dtype, tasks, shared, *arguments)
        self._recording.add_job(job) if self._recording else self._pool.run(job)
