"""Layers declare here what they need, so that a model can be checked and sized before anything is loaded."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from greenroom.config import EngineConfig
from greenroom.kernels.interface import Activation, Heads, Kernels, Matrix, Norm
from greenroom.kernels.quantized import Quantized
from greenroom.messages import Pooling
from greenroom.models.adapters import Adapters
from greenroom.models.checkpoint import Expected, Source
from greenroom.models.parts import Part, Stored
from greenroom.models.quantization.planner import Planner
from greenroom.models.team import Team


class Weight(NamedTuple):
    load: Callable[[Source], Tensor]
    assign: Callable[[Tensor], None]


class Builder:
    def __init__(
        self,
        config: EngineConfig,
        kernels: Kernels,
        team: Team,
        planner: Planner,
        dtype: str,
        max_len: int,
        pooling: Pooling | None,
    ) -> None:
        self.kernels, self.team, self.dtype, self.max_len = kernels, team, getattr(torch, dtype), max_len
        self.cache_dtype = self.dtype if config.kv_cache_dtype == "auto" else torch.float8_e4m3fn
        self._config, self.planner, self.pooling = config, planner, pooling
        self.expected: dict[str, Expected] = {}  # of the checkpoint's tensors
        self.ignored: tuple[str, ...] = ()
        self.windows: list[int] = []  # by cache group
        self.weight_bytes, self.has_experts = 0, False
        self.adapters = Adapters(config, kernels, self.dtype)
        self._weights: list[Weight] = []
        self._caches: list[Heads] = []
        self._passing: list[Heads] = []  # their sequences are whole in one step, so the layers share a cache

    def matrix(self, *parts: Part, activation: Activation | None = None, gated: bool = False) -> Matrix:
        """The parts' rows, one under the other."""
        return self._matrix([parts], activation, gated, lambda tensors: tensors[0])

    def layer(
        self, *parts: Part, activation: Activation | None = None, gated: bool = False
    ) -> Callable[[Tensor], Tensor]:
        """The product with such a matrix, a row for each token, to which adapters may add."""
        matrix, change = self.matrix(*parts, activation=activation, gated=gated), self.adapters.change_to(parts)
        self.weight_bytes += change.bytes if change else 0
        return lambda x: self.kernels.linear(x, matrix, change(x) if change else None)

    def matrices(
        self, experts: Sequence[Sequence[Part]], activation: Activation | None = None, gated: bool = False
    ) -> Matrix:
        """One for each expert, for `Kernels.grouped_linear`."""
        return self._matrix(experts, activation, gated, torch.stack)

    def floats(self, pieces: Sequence[Stored], assign: Callable[[Tensor], None], offset: float = 0.0) -> None:
        """Small weights, which are kept as float32, end to end, with `offset` added."""
        self._expect(pieces)
        self._weights.append(Weight(lambda source: self._join(source, pieces, torch.float32) + offset, assign))

    def norm(self, name: str, size: int, epsilon: float, centered: bool = False, offset: float = 0.0) -> Norm:
        norm = Norm(torch.empty(0), epsilon, centered=centered)
        self.floats([Stored(f"{name}.weight", (size,))], partial(setattr, norm, "weight"), offset)
        if centered:
            self.floats([Stored(f"{name}.bias", (size,))], partial(setattr, norm, "bias"))
        return norm

    def ignore(self, *prefixes: str) -> None:
        """The checkpoint may have such weights, for a use other than this one."""
        self.ignored += prefixes

    def cache(self, heads: Heads) -> int:
        """Returns the layer's cache group."""
        if self.pooling and not self.pooling.cached:
            self._passing.append(heads)
            return 0
        if heads.window not in self.windows:
            self.windows.append(heads.window)
        self._caches.append(heads)
        return self.windows.index(heads.window)

    def block_bytes(self) -> list[int]:
        """The size of one block in each cache group."""
        sizes = [0] * len(self.windows)
        for heads in self._caches:
            sizes[self.windows.index(heads.window)] += self._new_cache(1, heads).nbytes
        return sizes

    def pack_weights(self, source: Source) -> Iterator[tuple[str, Tensor]]:
        for key, weight in enumerate(self._weights):
            yield str(key), weight.load(source)

    def assign_weights(self, packed: Mapping[str, Tensor]) -> None:
        for key, weight in enumerate(self._weights):
            weight.assign(packed[str(key)])
        for change in self.adapters.changes:
            change.allocate()

    def allocate_caches(self, blocks: list[int]) -> list[list[Tensor]]:
        """Returns each group's layers."""
        for heads in self._caches:
            heads.cache = self._new_cache(blocks[self.windows.index(heads.window)], heads)
        if self._passing:
            most = 1 + self._config.max_num_batched_tokens // self._config.block_size + self._config.max_num_seqs
            shared = self._new_cache(most, self._passing[0])
            for heads in self._passing:
                heads.cache = shared
        return [[heads.cache for heads in self._caches if heads.window == window] for window in self.windows]

    def _matrix(
        self,
        experts: Sequence[Sequence[Part]],
        activation: Activation | None,
        gated: bool,
        collect: Callable[[list[Tensor]], Tensor],
    ) -> Matrix:
        def pack(weight: Tensor | Quantized) -> Tensor:
            return kernels.pack(weight, gated) if isinstance(weight, Tensor) else kernels.pack_quantized(weight, gated)

        def load(source: Source) -> Tensor:
            weights = (plan.load(source, expert, kernels.device, self.dtype) for expert in range(len(experts)))
            return collect(list(map(pack, weights)))

        def load_permutation(_: Source) -> Tensor:
            return collect(plan.permutations).to(kernels.device)

        def load_bias(source: Source) -> Tensor:
            return collect([self._join(source, pieces, torch.float32) for pieces in biases])

        kernels, plan = self.kernels, self.planner.plan(experts)
        matrix = Matrix(torch.empty(0), plan.outputs, plan.inputs, None, activation, gated, coding=plan.coding)
        expert_bytes = kernels.packed_bytes(plan.outputs, plan.inputs, plan.coding or self.dtype, gated)
        self.weight_bytes += len(experts) * expert_bytes + sum(order.nbytes for order in plan.permutations)
        self.expected |= plan.expected()
        self._weights.append(Weight(load, partial(setattr, matrix, "packed")))
        if plan.permutations:
            self._weights.append(Weight(load_permutation, partial(setattr, matrix, "permutation")))
        if any(biases := [[part.bias for part in parts if part.bias] for parts in experts]):
            self._expect([piece for pieces in biases for piece in pieces])
            self._weights.append(Weight(load_bias, partial(setattr, matrix, "bias")))
        return matrix

    def _join(self, source: Source, pieces: Sequence[Stored], dtype: torch.dtype) -> Tensor:
        tensors = [source.read(piece).to(self.kernels.device).to(dtype) for piece in pieces]
        return torch.cat(tensors) if len(tensors) > 1 else tensors[0]

    def _expect(self, pieces: Sequence[Stored]) -> None:
        self.expected.update((piece.name, Expected(piece.shape)) for piece in pieces)

    def _new_cache(self, blocks: int, heads: Heads) -> Tensor:
        return self.kernels.new_cache(blocks, self._config.block_size, heads, self.cache_dtype)
