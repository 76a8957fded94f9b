"""Layers declare here what they need, so that a model can be checked and sized before anything is loaded."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from greenroom.config import EngineConfig
from greenroom.kernels.interface import Activation, Heads, Kernels, Matrix, Norm
from greenroom.models.checkpoint import Shape, Source


@dataclass(slots=True)
class Weight:
    parts: dict[str, Shape]  # checkpoint tensors, joined along their first dimension
    dtype: torch.dtype
    assign: Callable[[Tensor], None]
    pack: Callable[[Tensor], Tensor] = Tensor.contiguous


class Builder:
    def __init__(self, config: EngineConfig, kernels: Kernels, dtype: str, max_len: int) -> None:
        self.kernels, self.dtype, self.max_len = kernels, getattr(torch, dtype), max_len
        self._cache_dtype = self.dtype if config.kv_cache_dtype == "auto" else torch.float8_e4m3fn
        self._block_size = config.block_size
        self.windows: list[int] = []  # by cache group
        self._weights: dict[str, Weight] = {}
        self._caches: list[Heads] = []

    def matrix(
        self, outputs: dict[str, int], inputs: int, bias: bool = False, activation: Activation | None = None
    ) -> Matrix:
        """One matrix made of the named modules' weights."""
        matrix = Matrix(torch.empty(0), sum(outputs.values()), inputs, None, activation, bool(activation))
        self._declare(
            Weight(
                {f"{name}.weight": (size, inputs) for name, size in outputs.items()},
                self.dtype,
                lambda tensor: setattr(matrix, "packed", tensor),
                lambda tensor: self.kernels.pack(tensor, matrix.gated),
            )
        )
        if bias:
            parts: dict[str, Shape] = {f"{name}.bias": (size,) for name, size in outputs.items()}
            self._declare(Weight(parts, torch.float32, lambda tensor: setattr(matrix, "bias", tensor)))
        return matrix

    def norm(self, name: str, size: int, epsilon: float) -> Norm:
        norm = Norm(torch.empty(0), epsilon)
        self._declare(
            Weight({f"{name}.weight": (size,)}, torch.float32, lambda tensor: setattr(norm, "weight", tensor))
        )
        return norm

    def cache(self, heads: Heads) -> int:
        """Returns the layer's cache group."""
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

    def _new_cache(self, blocks: int, heads: Heads) -> Tensor:
        return self.kernels.new_cache(blocks, self._block_size, heads, self._cache_dtype)

    def _declare(self, weight: Weight) -> None:
        self._weights[next(iter(weight.parts))] = weight
