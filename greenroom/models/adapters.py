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
        self._slots: Tensor | None = None
        self.groups: dict[int, Groups] = {}  # of the step that is running, by `Change.pieces`

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        return {plain_name(part.module): part.shape for change in self.changes for _, part in change.parts}

    @property
    def bytes(self) -> int:
        """Each worker has slots of its own, since it decides what is in them."""
        return sum(change.bytes for change in self.changes)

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
        """Each token's slot, or -1. None is for a step with no adapter."""
        self._slots, self.groups = slots, {}
        for pieces in {1} | {change.pieces for change in self.changes} if slots is not None else ():
            assert slots is not None
            choices = slots[:, None] * pieces + torch.arange(pieces, dtype=slots.dtype, device=slots.device)
            self.groups[pieces] = self.kernels.group(choices, len(self.files) * pieces)

    def keep_rows(self, rows: Tensor) -> None:
        if self._slots is not None:
            self.choose(self._slots.index_select(0, rows))

    def load(self, slot: int, path: str) -> None:
        if self.files[slot] != path:
            with safe_open(path, "pt") as file:
                names = set(file.keys())
                for change in self.changes:
                    change.load(slot, file, names)
            self.files[slot] = path


class Change:
    """What adapters add to one matrix's product. Each of its parts has its own run of the ranks in between.

    The way up is then mostly zeros. Where the parts are of one size, each is an expert of its own, without them.
    """

    def __init__(self, adapters: Adapters, parts: list[tuple[int, Part]], outputs: int) -> None:
        self._adapters, self.parts = adapters, parts
        self.pieces = len(parts) if all(len(part.rows) * len(parts) == outputs for _, part in parts) else 1
        ranks, inputs = len(parts) * adapters.rank, len(parts[0][1].columns)
        self._down = Matrix(torch.empty(0), ranks, inputs)
        self._up = Matrix(torch.empty(0), outputs // self.pieces, ranks // self.pieces)
        down_bytes = adapters.kernels.packed_bytes(ranks, inputs, adapters.dtype)
        up_bytes = adapters.kernels.packed_bytes(self._up.outputs, self._up.inputs, adapters.dtype)
        self.bytes = len(adapters.files) * (down_bytes + self.pieces * up_bytes)

    def allocate(self) -> None:
        for matrix, pieces in ((self._down, 1), (self._up, self.pieces)):
            one = self._adapters.kernels.pack(self._zeros(matrix.outputs, matrix.inputs))
            matrix.packed = one.new_zeros(len(self._adapters.files) * pieces, *one.shape)

    def load(self, slot: int, file: Any, names: set[str]) -> None:
        kernels, most = self._adapters.kernels, self._adapters.rank
        down = self._zeros(self._down.outputs, self._down.inputs)
        up = self._zeros(self.pieces * self._up.outputs, self._up.inputs)
        for index, (start, part) in enumerate(self.parts):
            if f"{plain_name(part.module)}.down" in names:
                own_down, own_up = (file.get_tensor(f"{plain_name(part.module)}.{way}") for way in ("down", "up"))
                down[index * most :][: len(own_down)] = own_down[:, _index(part.columns)]
                up[start:, index * most % up.shape[1] :][: len(part.rows), : len(own_down)] = own_up[_index(part.rows)]
        self._down.packed[slot] = kernels.pack(down)
        self._up.packed[slot * self.pieces :][: self.pieces] = kernels.pack(up.unflatten(0, (self.pieces, -1)))

    def __call__(self, x: Tensor) -> Tensor | None:
        kernels, groups = self._adapters.kernels, self._adapters.groups
        if not groups:
            return None
        between = kernels.grouped_linear(x, self._down, groups[1]).view(-1, self._up.inputs)
        return kernels.grouped_linear(between, self._up, groups[self.pieces]).view(len(x), -1)

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self._adapters.dtype)


def _index(places: Sequence[int]) -> slice | Sequence[int]:
    return slice(places.start, places.stop, places.step) if isinstance(places, range) else places
