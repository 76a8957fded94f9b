"""LoRA adapters on a worker. Each slot is an expert, and each token picks its sequence's."""

from collections.abc import Sequence
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from greenroom.config import EngineConfig
from greenroom.kernels.interface import Groups, Kernels, Matrix
from greenroom.models.checkpoint import plain_name
from greenroom.models.parts import Part


class Adapters:
    def __init__(self, config: EngineConfig, kernels: Kernels, dtype: torch.dtype) -> None:
        self.kernels, self.dtype, self.rank = kernels, dtype, config.max_lora_rank
        self._targets = config.lora_target_modules
        self.files = [""] * config.adapter_slots
        self.changes: list[Change] = []
        self.groups: Groups | None = None  # of the step that is running, if it has any adapter

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        return {plain_name(part.module): part.shape for change in self.changes for _, part in change.parts}

    def change_to(self, parts: Sequence[Part]) -> "Change | None":
        """For a matrix that is made of these parts."""
        targets = self._targets and tuple(f".{target}" for target in self._targets)
        starts = [sum(len(part.rows) for part in parts[:index]) for index in range(len(parts))]
        own = [(start, part) for start, part in zip(starts, parts, strict=True) if part.module.endswith(targets or "")]
        if not (own and self.files):
            return None
        self.changes.append(Change(self, own, starts[-1] + len(parts[-1].rows)))
        return self.changes[-1]

    def choose(self, slots: Tensor | None) -> None:
        """Each token's slot, or -1."""
        self.groups = None if slots is None else self.kernels.group(slots[:, None], len(self.files))

    def load(self, slot: int, path: str) -> None:
        if self.files[slot] != path:
            with safe_open(path, "pt") as file:
                names = set(file.keys())
                for change in self.changes:
                    change.load(slot, file, names)
            self.files[slot] = path


class Change:
    """What adapters add to one matrix's product. Each of its parts has its own run of the ranks in between."""

    def __init__(self, adapters: Adapters, parts: list[tuple[int, Part]], outputs: int) -> None:
        self._adapters, self.parts = adapters, parts
        ranks, inputs = len(parts) * adapters.rank, len(parts[0][1].columns)
        self._down, self._up = Matrix(torch.empty(0), ranks, inputs), Matrix(torch.empty(0), outputs, ranks)
        self.bytes = len(adapters.files) * ranks * (inputs + outputs) * adapters.dtype.itemsize

    def allocate(self) -> None:
        for matrix in (self._down, self._up):
            one = self._adapters.kernels.pack(self._zeros(matrix))
            matrix.packed = one.new_zeros(len(self._adapters.files), *one.shape)

    def load(self, slot: int, file: Any, names: set[str]) -> None:
        down, up = self._zeros(self._down), self._zeros(self._up)
        for index, (start, part) in enumerate(self.parts):
            if f"{plain_name(part.module)}.down" in names:
                own_down, own_up = (file.get_tensor(f"{plain_name(part.module)}.{way}") for way in ("down", "up"))
                ranks = slice(index * self._adapters.rank, index * self._adapters.rank + len(own_down))
                down[ranks], up[start : start + len(part.rows), ranks] = (
                    own_down[:, _index(part.columns)],
                    own_up[_index(part.rows)],
                )
        for matrix, weight in ((self._down, down), (self._up, up)):
            matrix.packed[slot] = self._adapters.kernels.pack(weight)

    def __call__(self, x: Tensor) -> Tensor | None:
        kernels, groups = self._adapters.kernels, self._adapters.groups
        return groups and kernels.grouped_linear(kernels.grouped_linear(x, self._down, groups), self._up, groups)

    def _zeros(self, matrix: Matrix) -> Tensor:
        return torch.zeros(matrix.outputs, matrix.inputs, dtype=self._adapters.dtype)


def _index(places: Sequence[int]) -> slice | Sequence[int]:
    return slice(places.start, places.stop, places.step) if isinstance(places, range) else places
