"""Where weights come from: safetensors files, or a random generator."""

import re
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from greenroom.errors import ConfigError
from greenroom.models.hub import read_json
from greenroom.models.parts import Shape, Stored

STORED_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
MOST_HEADER_BYTES = 100_000_000  # the format's own limit


class ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


class Extent(msgspec.Struct):
    data_offsets: tuple[int, int] = (0, 0)


class Entry(NamedTuple):
    name: str
    path: Path
    shape: Shape
    type: str


class Source(Protocol):
    def read(self, stored: Stored) -> Tensor: ...


def weight_files(folder: Path) -> list[str]:
    index = read_json(folder / "model.safetensors.index.json", ShardIndex)
    return sorted(set(index.weight_map.values())) if index else ["model.safetensors"]


def plain_name(name: str) -> str:
    """Prefixes depend on what a model was saved as a part of, and early BERT files name their norms differently."""
    name = re.sub(r"^((model|language_model|bert|roberta|transformer)\.)+", "", name)
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._entries: dict[str, Entry] = {}
        for path in (folder / name for name in weight_files(folder)):
            if not path.exists():
                raise ConfigError(f"{path} is missing. Weights must be safetensors; --load-format dummy needs none")
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (not a dict)
                        header = file.get_slice(name)
                        self._entries[plain_name(name)] = Entry(
                            name, path, tuple(header.get_shape()), header.get_dtype()
                        )
            except (SafetensorError, OSError) as error:
                raise ConfigError(f"{path} is damaged or cut short: {_cut_weight(path) or error}") from None

    def __contains__(self, name: str) -> bool:
        return plain_name(name) in self._entries

    @property
    def dtype(self) -> str | None:
        """That of the largest tensor."""
        largest = max(self._entries.values(), key=lambda entry: torch.Size(entry.shape).numel(), default=None)
        return largest and STORED_TYPES.get(largest.type)

    def check(self, expected: Mapping[str, Shape], ignored: tuple[str, ...]) -> None:
        for name, shape in expected.items():
            if not (entry := self._entries.get(plain_name(name))):
                raise ConfigError(f"The weight {name} is missing from {self._folder}")
            if entry.shape != shape:
                raise ConfigError(f"The weight {name} has shape {entry.shape}, but config.json implies {shape}")
            if entry.type not in STORED_TYPES:
                raise ConfigError(f"The weight {name} has the type {entry.type}, which is not supported")
        for name in self._entries.keys() - map(plain_name, expected):
            if not (name.startswith(ignored) or name.endswith("rotary_emb.inv_freq")):  # that follows from the config
                stored = self._entries[name].name
                raise ConfigError(f"{self._folder} has a weight that config.json does not account for: {stored}")

    def read(self, stored: Stored) -> Tensor:
        """The file is mapped anew each time, so that the pages which were read do not stay in this process."""
        entry = self._entries[plain_name(stored.name)]
        with safe_open(entry.path, "pt") as file:
            return _select(file.get_slice(entry.name), stored.wanted)


class RandomWeights:
    """The same on every rank, so that requests can move between them."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed, self._device = seed, device

    def read(self, stored: Stored) -> Tensor:
        name, shape, index = stored
        if index and isinstance(index[0], int):  # one expert of a stack
            name, shape, index = f"{name} {index[0]}", shape[1:], index[1:]
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))
        middle = 1.0 if name.lower().endswith("norm.weight") else 0.0
        whole = torch.empty(shape, device=self._device).uniform_(middle - 0.03, middle + 0.03, generator=generator)
        return _select(whole, index)


def _cut_weight(path: Path) -> str | None:
    """safetensors refuses a short file without saying where it ends."""
    with suppress(OSError, msgspec.DecodeError), path.open("rb") as file:
        header_bytes, size = int.from_bytes(file.read(8), "little"), path.stat().st_size
        header = msgspec.json.decode(file.read(min(header_bytes, MOST_HEADER_BYTES)), type=dict[str, Extent])
        for name, extent in sorted(header.items(), key=lambda item: item[1].data_offsets):
            if 8 + header_bytes + extent.data_offsets[1] > size:
                return f"it ends before the weight {name} does"
    return None


def _select(whole: Any, index: tuple[int | Sequence[int], ...]) -> Tensor:
    """Only the box around what is wanted is taken from `whole`."""
    spans = [one for one in index if not isinstance(one, int)]
    ends = [(min(span), max(span) + 1) if isinstance(span, list) else (span[0], span[-1] + 1) for span in spans]
    box = whole[*index[: len(index) - len(spans)], *(slice(*pair) for pair in ends), ...]
    for dimension, (span, (first, end)) in enumerate(zip(spans, ends, strict=True)):
        if span != range(first, end):
            box = box.index_select(dimension, torch.tensor(span, device=box.device) - first)
    return box
