"""Seeded random arguments for each kernel that a model calls, at each size of step.

Weights are random too. So a verdict holds for every model of the same shapes, and no outlier causes a false alarm.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from greenroom.kernels.gpu import TritonKernels, fused_attention
from greenroom.kernels.gpu.launch import ceil_div
from greenroom.kernels.gpu.weights import parts_of
from greenroom.kernels.interface import Batch, Draws, Groups, Heads, Matrix, Norm, Prompt, Sequences
from greenroom.kernels.reference import ReferenceKernels
from greenroom.kernels.self_check.calls import Call
from greenroom.kernels.self_check.steps import MOST_CONTEXT, Limits, StepShape

_MOST_CACHED_ELEMENTS = 1 << 27
_LARGEST_CODE = {"int8": 128, "int4": 8, "fp8": 448, "fp4": 6}
# One row of logits for each: temperature, top_k, top_p and min_p.
_SAMPLING_SETTINGS = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 40, 1, 0), (1, 0, 0.8, 0), (1.3, 0, 1, 0.1), (1, 50, 0.9, 0.02)]


class Case(NamedTuple):
    kernel: str
    title: str
    arguments: Callable[[], tuple[Any, ...]]  # the same values each time, in new tensors
    last_token: Callable[[], tuple[Any, ...]] | None = None  # those of the step's last token, alone
    timed: bool = False  # it is a fair case to tune on


def model_cases(kernels: TritonKernels, calls: list[Call], steps: list[StepShape], limits: Limits) -> list[Case]:
    cases: dict[object, Case] = {}
    for step in steps:
        for call in calls:
            heads = next((one for one in call.arguments if isinstance(one, Heads)), None)
            if step.tokens > call.most_tokens:
                continue
            if step.uncached and not (heads and fused_attention.can_serve(heads, step.tokens, kernels.dtype)):
                continue
            if step.graphed and not (heads and heads.causal):
                continue
            arguments = partial(_RandomArguments.of, kernels, limits, call, step)
            separable = step.tokens > 1 and call.kernel != "group" and (not heads or heads.causal)
            case = Case(
                kernel=call.kernel,
                title=f"{call.title} for {step.title}",
                arguments=partial(arguments, last_only=False),
                last_token=partial(arguments, last_only=True) if separable else None,
                timed=not (heads and step.is_mixed),
            )
            cases.setdefault((call.title, step if heads else step.tokens), case)  # only attention knows of sequences
    return list(cases.values())


def sampling_cases(device: torch.device, vocab_size: int) -> list[Case]:
    kernels = "forbid", "penalize", "sample", "score"
    return [Case(one, f"{one} of {vocab_size} logits", partial(_sampling, device, vocab_size, one)) for one in kernels]


def _sampling(device: torch.device, vocab_size: int, kernel: str) -> tuple[Any, ...]:
    def integers(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=random, dtype=torch.int32).to(device)

    random = torch.Generator().manual_seed(0)
    rows = len(_SAMPLING_SETTINGS)
    logits = (3 * torch.randn(rows, vocab_size, generator=random)).to(device)
    slots = torch.arange(rows, dtype=torch.int32).flip(0).to(device)
    if kernel == "forbid":
        return logits, slots[:3], integers(-(2**31), 2**31 - 1, 3, ceil_div(vocab_size, 32))
    if kernel == "score":
        return logits, integers(0, vocab_size, rows), 5
    temperature, top_k, top_p, min_p = torch.tensor(_SAMPLING_SETTINGS).T.contiguous().to(device)
    sequences = Sequences(
        tokens=integers(0, min(vocab_size, 500), rows, 1500),
        prompt_length=integers(1, 700, rows),
        seed=integers(0, 2**31 - 1, rows).long() << 20,
        top_k=top_k.int(),
        temperature=temperature,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=torch.full_like(top_p, 1.5),
        frequency_penalty=torch.full_like(top_p, 0.5),
        presence_penalty=torch.full_like(top_p, 1.0),
    )
    return logits, Draws(slots, integers(700, 1500, rows)), sequences


class _RandomArguments:
    def __init__(self, kernels: TritonKernels, limits: Limits, step: StepShape, last_only: bool) -> None:
        self._kernels = kernels
        self._limits = limits
        self._step = step
        self._last_only = last_only
        self._device = kernels.device
        self._random = torch.Generator(kernels.device).manual_seed(step.tokens)

    @classmethod
    def of(
        cls, kernels: TritonKernels, limits: Limits, call: Call, step: StepShape, last_only: bool
    ) -> tuple[Any, ...]:
        own = cls(kernels, limits, step, last_only)
        first, second = call.arguments[:2]
        match call.kernel:
            case "embed":
                return own._indices_like(first, 0, second.outputs), own._weights_like(second)
            case "group":
                return own._indices_like(first, -1, second + 1), second
            case "rotate_and_store" | "attend":
                return own._activations_like(first), *own._attention_like(second)
            case _:
                return tuple(map(own._like, call.arguments))

    def _like(self, value: Any) -> Any:
        match value:
            case Tensor():
                return self._activations_like(value)
            case Matrix():
                return self._weights_like(value)
            case Norm():
                return replace(value, weight=self._normal_like(value.weight), bias=self._normal_like(value.bias))
            case Groups():
                experts = len(value.starts) - 2
                choices = self._indices_like(value.order[None], -1, experts)  # -1 is an expert that is elsewhere
                return ReferenceKernels(str(self._device)).group(choices, experts)
        return value

    def _indices_like(self, one_token: Tensor, low: int, high: int) -> Tensor:
        shape = (self._step.tokens * len(one_token), *one_token.shape[1:])
        indices = one_token.new_empty(shape).random_(low, high, generator=self._random)
        return indices[-len(one_token) :].clone() if self._last_only else indices

    def _activations_like(self, one_token: Tensor) -> Tensor:
        """Quarters, and in each row 7/4 as the largest. Every type holds them exactly, FP8 with a row's scale too."""
        quarters = self._indices_like(one_token, -7, 8)
        quarters[:, 0] = 7
        return quarters.div_(4)

    def _normal_like(self, tensor: Tensor | None, deviation: float = 1.0) -> Any:
        return None if tensor is None else torch.empty_like(tensor).normal_(0, deviation, generator=self._random)

    def _weights_like(self, matrix: Matrix) -> Matrix:
        """Products with them are near 1."""
        deviation = matrix.inputs**-0.5
        bias = self._normal_like(matrix.bias)
        if not (coding := matrix.coding):
            return replace(matrix, packed=self._normal_like(matrix.packed, deviation), bias=bias)
        packed = torch.empty_like(matrix.packed).random_(256, generator=self._random)
        parts = parts_of(packed, coding, matrix.outputs, matrix.inputs)
        if coding.kind == "fp8":
            parts.codes.bitwise_and_(0xFE).bitwise_or_(2)  # neither NaN nor minus zero
        row_scale = deviation / _LARGEST_CODE[coding.kind]
        parts.row_scales.uniform_(row_scale, 2 * row_scale, generator=self._random)
        if parts.scales is not None:
            parts.scales.uniform_(0.5, 1.5, generator=self._random)
        if parts.zeros is not None:
            parts.zeros.random_(2**coding.bits, generator=self._random)
        return replace(matrix, packed=packed, bias=bias)

    def _attention_like(self, heads: Heads) -> tuple[Heads, Batch]:
        """The cache is full of random keys and values, and each sequence's blocks are scattered."""
        counts, block_size = self._step.counts, self._limits.block_size
        contexts = self._contexts(heads)
        block_counts = [ceil_div(context + count, block_size) for context, count in zip(contexts, counts, strict=True)]
        blocks = torch.randperm(sum(block_counts), generator=torch.Generator().manual_seed(0)).split(block_counts)
        spans = [torch.arange(context, context + count) for context, count in zip(contexts, counts, strict=True)]
        positions = torch.cat(spans)
        slots = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        starts = torch.tensor([0, *counts]).cumsum(0)
        if self._last_only:
            positions = positions[-1:]
            slots = slots[-1:]
            starts = torch.arange(2)
        elif self._step.graphed:
            starts = torch.cat([starts, starts[-1:].expand(self._step.tokens - len(counts))])
        table = torch.nn.utils.rnn.pad_sequence(list(blocks), batch_first=True)
        positions, slots, starts, table = (
            one.to(self._device, torch.int32) for one in (positions, slots, starts, table)
        )
        batch = Batch(positions, slots, starts, table)
        if self._step.uncached and not self._last_only:
            batch.uncached = [Prompt(0, 0, counts[0])]
        if self._step.graphed and not self._last_only:
            batch.most_prompts = len(counts)

        cache = self._kernels.new_cache(sum(block_counts), block_size, heads, self._kernels.dtype)
        cache = cache.normal_(generator=self._random).to(self._limits.cache_dtype)
        norms = None if heads.norms is None else 1 + self._normal_like(heads.norms, 0.2)
        return replace(heads, cache=cache, norms=norms, sinks=self._normal_like(heads.sinks)), batch

    def _contexts(self, heads: Heads) -> list[int]:
        """Each sequence's cached tokens. Among several, the first has few: there, one wrong key shows clearly."""
        counts = self._step.counts
        if self._step.uncached or not heads.causal:
            return [0] * len(counts)
        token_elements = 2 * heads.kv_heads * heads.head_size
        most = min(MOST_CONTEXT, _MOST_CACHED_ELEMENTS // (token_elements * len(counts)))
        contexts = [most - 37 * index % (most // 2 + 1) for index in range(len(counts))]
        if len(counts) > 1:
            contexts[0] = 3
        return [min(context, self._limits.max_len - count) for context, count in zip(contexts, counts, strict=True)]
