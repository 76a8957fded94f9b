"""Where weights come from: safetensors files, or a random generator."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from greenroom.errors import ConfigError

Shape = tuple[int, ...]
STORED_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


class ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


class Source(Protocol):
    def read(self, name: str, shape: Shape) -> Tensor: ...


def weight_files(folder: Path) -> list[str]:
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return ["model.safetensors"]
    try:
        return sorted(set(msgspec.json.decode(index.read_bytes(), type=ShardIndex).weight_map.values()))
    except msgspec.DecodeError as error:
        raise ConfigError(f"{index} is not a valid index: {error}") from None


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Path] = {}
        self._shapes: dict[str, Shape] = {}
        self._types: dict[str, str] = {}
        for path in (folder / name for name in weight_files(folder)):
            if not path.exists():
                raise ConfigError(f"{path} is missing. Weights must be safetensors; --load-format dummy needs none")
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (not a dict)
                        header = file.get_slice(name)
                        self._files[name], self._shapes[name] = path, tuple(header.get_shape())
                        self._types[name] = header.get_dtype()
            except (SafetensorError, OSError) as error:
                raise ConfigError(f"{path} is damaged or cut short: {error}") from None

    def __contains__(self, name: str) -> bool:
        return name in self._files

    @property
    def dtype(self) -> str | None:
        """That of the largest tensor."""
        largest = max(self._shapes, key=lambda name: torch.Size(self._shapes[name]).numel(), default="")
        return STORED_TYPES.get(self._types.get(largest, ""))

    def check(self, expected: Mapping[str, Shape]) -> None:
        for name, shape in expected.items():
            if name not in self._files:
                raise ConfigError(f"The weight {name} is missing from {self._folder}")
            if self._shapes[name] != shape:
                raise ConfigError(f"The weight {name} has shape {self._shapes[name]}, but config.json implies {shape}")
            if self._types[name] not in STORED_TYPES:
                raise ConfigError(f"The weight {name} has the type {self._types[name]}, which is not supported")
        for name in self._files.keys() - expected.keys():
            if not name.endswith("rotary_emb.inv_freq"):  # older checkpoints store it; it follows from the config
                raise ConfigError(f"{self._folder} has a weight that config.json does not account for: {name}")

    def read(self, name: str, shape: Shape) -> Tensor:
        with safe_open(self._files[name], "pt") as file:
            return file.get_tensor(name)


class RandomWeights:
    """The same on every rank, so that requests can move between them."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed, self._device = seed, device

    def read(self, name: str, shape: Shape) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))
        middle = 1.0 if name.endswith("norm.weight") else 0.0
        return torch.empty(shape, device=self._device).uniform_(middle - 0.03, middle + 0.03, generator=generator)
