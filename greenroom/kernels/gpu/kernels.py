"""The `Kernels` interface: checks arguments, and calls the module that has each kernel."""

from collections.abc import Callable

import torch
from torch import Tensor, float32

from greenroom.errors import ConfigError
from greenroom.kernels.gpu import adjust, attention, cache, graphs, matmul, sampler, scores, stream
from greenroom.kernels.gpu import experts as routing
from greenroom.kernels.gpu.choices import Choices
from greenroom.kernels.gpu.target import target_of
from greenroom.kernels.gpu.weights import layout_of, pack_quantized
from greenroom.kernels.interface import Batch, Draws, Groups, Heads, Kernels, Matrix, Norm, Scores, Sequences, Step
from greenroom.kernels.quantized import Coding, Quantized


def _dense(*tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None and not tensor.is_contiguous():
            raise TypeError(f"Expected a contiguous tensor, not one with strides {tensor.stride()}.")


class TritonKernels(Kernels):
    """Activations are `dtype`, but for the residual stream, which is float32. Indices are not checked for range.

    A GPU becomes the current device of the thread that makes an instance, and only that thread may call it.
    """

    mixed_graph_tokens = 256  # a larger step keeps the device busy for longer than its launches take

    def __init__(self, device: str | torch.device, dtype: torch.dtype, batch_invariant: bool) -> None:
        self.device, self.dtype, self.batch_invariant = torch.device(device), dtype, batch_invariant
        if self.device.type == "cpu" and dtype is torch.bfloat16:
            raise ConfigError("Triton's interpreter cannot multiply bfloat16; use --dtype float16 or float32")
        if self.device.type == "cuda":
            if self.device.index is None:
                self.device = torch.device("cuda", torch.cuda.current_device())
            torch.cuda.set_device(self.device)
            products = torch.backends.cuda.matmul  # or else cuBLAS may round a sum's parts to 16 bits
            products.allow_bf16_reduced_precision_reduction = products.allow_fp16_reduced_precision_reduction = False
        self.target = target_of(self.device)
        self.graphs = graphs.graphs_on(self.device)
        self.choices = Choices()
        self.needs_self_check = self.device.type != "meta"

    def graph_size(self, tokens: int) -> int:
        return graphs.bucket(tokens)

    def capture(self, step: Step, probe: Callable[[], None] = lambda: None) -> Step:
        return self.graphs.capture(step, probe, self.workers) if self.graphs else step

    def pack(self, weight: Tensor, gated: bool = False) -> Tensor:
        return weight.to(self.device).contiguous()

    def pack_quantized(self, weight: Quantized, gated: bool = False) -> Tensor:
        return pack_quantized(weight, self.device)

    def packed_bytes(self, outputs: int, inputs: int, precision: torch.dtype | Coding, gated: bool = False) -> int:
        return layout_of(precision, outputs, inputs).size

    def embed(self, ids: Tensor, matrix: Matrix) -> Tensor:
        _dense(ids)
        return stream.embed(ids, matrix)

    def linear(self, x: Tensor, matrix: Matrix, addend: Tensor | None = None) -> Tensor:
        _dense(addend)
        x, dtype = self._operand(matrix.arranged(x), matrix)
        return matmul.multiply(self.target, self.choices, x, matrix, addend, None, dtype, self.batch_invariant)

    def group(self, choices: Tensor, experts: int) -> Groups:
        _dense(choices)
        return routing.group(choices, experts)

    def grouped_linear(self, x: Tensor, matrix: Matrix, groups: Groups) -> Tensor:
        x, dtype = self._operand(matrix.arranged(x, groups), matrix)
        return matmul.multiply(self.target, self.choices, x, matrix, None, groups, dtype, self.batch_invariant)

    def _operand(self, x: Tensor, matrix: Matrix) -> tuple[Tensor, torch.dtype]:
        """`x` in the weight's type, or ours if that is quantized, and the type of the result."""
        _dense(x)
        if x.shape[1] != matrix.inputs:
            raise ValueError(f"The matrix takes {matrix.inputs} inputs, not {x.shape[1]}.")
        return x.to(self.dtype if matrix.coding else matrix.packed.dtype), float32 if matrix.float32 else self.dtype

    def mix(self, pairs: Tensor, weights: Tensor) -> Tensor:
        _dense(pairs, weights)
        return routing.mix(pairs, weights, self.dtype)

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        _dense(residual, update)
        return stream.add_norm(residual, update, norm, self.dtype)

    def new_cache(self, blocks: int, block_size: int, heads: Heads, dtype: torch.dtype) -> Tensor:
        return cache.allocate(blocks, block_size, heads, dtype, self.device)

    def rotate_and_store(self, qkv: Tensor, heads: Heads, batch: Batch) -> Tensor:
        _dense(qkv, batch.positions, batch.slots)
        return cache.rotate_and_store(self.target, qkv, heads, batch, self.dtype)

    def attend(self, queries: Tensor, heads: Heads, batch: Batch) -> Tensor:
        _dense(queries, batch.positions, batch.slots, batch.starts)
        return attention.attend(self.target, self.choices, queries.to(self.dtype), heads, batch, self.batch_invariant)

    def forbid(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        _dense(logits, rows, masks)
        adjust.forbid(logits, rows, masks)

    def penalize(self, logits: Tensor, draws: Draws, sequences: Sequences) -> None:
        _dense(logits, *draws)
        adjust.penalize(logits, draws, sequences)

    def sample(self, logits: Tensor, draws: Draws, sequences: Sequences) -> Tensor:
        _dense(logits, *draws)
        return sampler.sample(logits, draws, sequences)

    def score(self, logits: Tensor, tokens: Tensor, count: int) -> Scores:
        _dense(logits, tokens)
        return scores.score(logits, tokens, count)
