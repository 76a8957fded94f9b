"""Layers declare here what they need, so that a model can be checked and sized before anything is loaded."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from greenroom.config import EngineConfig
from greenroom.kernels.interface import Activation, Heads, Kernels, Matrix, Norm
from greenroom.messages import Pooling
from greenroom.models.checkpoint import Shape, Source


@dataclass(slots=True)
class Weight:
    parts: dict[str, Shape]  # checkpoint tensors, joined along their first dimension
    dtype: torch.dtype
    assign: Callable[[Tensor], None]
    pack: Callable[[Tensor], Tensor] = Tensor.contiguous


class Builder:
    def __init__(
        self, config: EngineConfig, kernels: Kernels, dtype: str, max_len: int, pooling: Pooling | None
    ) -> None:
        self.kernels, self.dtype, self.max_len = kernels, getattr(torch, dtype), max_len
        self._cache_dtype = self.dtype if config.kv_cache_dtype == "auto" else torch.float8_e4m3fn
        self._config, self.pooling = config, pooling
        self.ignored: tuple[str, ...] = ()
        self.windows: list[int] = []  # by cache group
        self._weights: dict[str, Weight] = {}
        self._caches: list[Heads] = []
        self._passing: list[Heads] = []  # their sequences are whole in one step, so the layers share a cache

    def matrix(
        self,
        outputs: dict[str, int],
        inputs: int,
        bias: bool = False,
        activation: Activation | None = None,
        gated: bool = True,
        experts: int = 0,
    ) -> Matrix:
        """One matrix made of the named modules' weights, or one for each expert. Only an activation can be gated."""
        matrix = Matrix(torch.empty(0), sum(outputs.values()), inputs, None, activation, gated and bool(activation))
        self._declare(
            Weight(
                {
                    f"{name}.weight": (experts, size, inputs) if experts else (size, inputs)
                    for name, size in outputs.items()
                },
                self.dtype,
                partial(setattr, matrix, "packed"),
                lambda tensor: self.kernels.pack(tensor, matrix.gated),
            )
        )
        if bias:
            parts: dict[str, Shape] = {f"{name}.bias": (size,) for name, size in outputs.items()}
            self._declare(Weight(parts, torch.float32, partial(setattr, matrix, "bias")))
        return matrix

    def norm(self, name: str, size: int, epsilon: float, centered: bool) -> Norm:
        norm = Norm(torch.empty(0), epsilon, centered=centered)
        for part in ("weight", "bias")[: 1 + centered]:
            self._declare(Weight({f"{name}.{part}": (size,)}, torch.float32, partial(setattr, norm, part)))
        return norm

    def ignore(self, *prefixes: str) -> None:
        """The checkpoint may have such weights, for a use other than this one."""
        self.ignored += prefixes

    def cache(self, heads: Heads) -> int:
        """Returns the layer's cache group."""
        if self.pooling and self.pooling.kind != "last":
            self._passing.append(heads)
            return 0
        if heads.window not in self.windows:
            self.windows.append(heads.window)
        self._caches.append(heads)
        return self.windows.index(heads.window)

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: shape for weight in self._weights.values() for name, shape in weight.parts.items()}

    @property
    def weight_bytes(self) -> int:
        return sum(torch.Size(shape).numel() for shape in self.shapes.values()) * self.dtype.itemsize

    def block_bytes(self) -> list[int]:
        """The size of one block in each cache group."""
        sizes = [0] * len(self.windows)
        for heads in self._caches:
            sizes[self.windows.index(heads.window)] += self._new_cache(1, heads).nbytes
        return sizes

    def pack_weights(self, source: Source) -> Iterator[tuple[str, Tensor]]:
        for key, weight in self._weights.items():
            parts = [source.read(*part).to(self.kernels.device).to(weight.dtype) for part in weight.parts.items()]
            yield key, weight.pack(torch.cat(parts) if len(parts) > 1 else parts[0])

    def assign_weights(self, packed: Mapping[str, Tensor]) -> None:
        for key, weight in self._weights.items():
            weight.assign(packed[key])

    def allocate_caches(self, blocks: list[int]) -> None:
        for heads in self._caches:
            heads.cache = self._new_cache(blocks[self.windows.index(heads.window)], heads)
        if self._passing:
            most = 1 + self._config.max_num_batched_tokens // self._config.block_size + self._config.max_num_seqs
            shared = self._new_cache(most, self._passing[0])
            for heads in self._passing:
                heads.cache = shared

    def _new_cache(self, blocks: int, heads: Heads) -> Tensor:
        return self.kernels.new_cache(blocks, self._config.block_size, heads, self._cache_dtype)

    def _declare(self, weight: Weight) -> None:
        self._weights[next(iter(weight.parts))] = weight
