"""Where weights come from: safetensors files, or a random generator."""

import re
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from greenroom.errors import ConfigError
from greenroom.models.parts import Shape, Stored
from greenroom.models.weight_files import weight_files

STORED_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
CODE_TYPES = {
    "F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu", "I8": "int8", "U8": "uint8", "I32": "int32", "I64": "int64"
}  # fmt: skip
MOST_HEADER_BYTES = 100_000_000  # the format's own limit
# Wrappers for training leave their names in a weight's: torch.compile's, FSDP's and activation checkpointing's.
WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# What a model was saved as a part of. `module` is DistributedDataParallel's, and `pretrained_model` is TRL's.
PREFIXES = re.compile(r"^((module|pretrained_model|base_model|model|language_model|bert|roberta|transformer)\.)+")
UNMERGED = re.compile(r"\.(lora_[AB]|base_layer)\.")


class Extent(msgspec.Struct):
    data_offsets: tuple[int, int]
    shape: Shape
    dtype: str


class Entry(NamedTuple):
    name: str
    path: Path
    shape: Shape
    type: str
    start: int  # in the file
    end: int


class Expected(NamedTuple):
    shape: Shape
    types: tuple[str, ...] = tuple(STORED_TYPES)


class Source(Protocol):
    def read(self, stored: Stored) -> Tensor: ...


def plain_name(name: str) -> str:
    """Without what depends on how a model was saved. Early BERT files name their norms differently."""
    name = PREFIXES.sub("", WRAPPERS.sub("", name))
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


class Checkpoint:
    def __init__(self, folder: Path, paths: Sequence[Path] | None = None) -> None:
        """`paths` lead to the folder's weight files, if these have been found already."""
        self._folder = folder
        self._entries: dict[str, Entry] = {}
        for path in paths or [folder / name for name in weight_files(folder)]:
            try:
                with safe_open(path, "pt"):  # it checks the header
                    for entry in _entries_of(path):
                        self._add(entry)
            except (SafetensorError, OSError) as error:
                raise ConfigError(f"{path} is damaged or cut short: {_cut_weight(path) or error}") from None

    def _add(self, entry: Entry) -> None:
        """Of two shards that have the same name, the later counts, as in transformers."""
        if UNMERGED.search(entry.name):
            raise ConfigError(
                f"{self._folder} holds a PEFT model whose adapter was not merged, as the weight {entry.name} shows. "
                "Save the result of peft's merge_and_unload"
            )
        name = plain_name(entry.name)
        if (twin := self._entries.get(name)) and twin.name != entry.name:
            raise ConfigError(f"{self._folder} has one weight under two names: {twin.name} and {entry.name}")
        self._entries[name] = entry

    def rename(self, name: str, new_name: str) -> None:
        self._entries[plain_name(new_name)] = self._entries.pop(plain_name(name))

    def __contains__(self, name: str) -> bool:
        return plain_name(name) in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def find(self, name: str) -> Entry | None:
        return self._entries.get(plain_name(name))

    def entry(self, name: str) -> Entry:
        if not (entry := self.find(name)):
            raise ConfigError(f"The weight {name} is missing from {self._folder}")
        return entry

    def has_module(self, name: str) -> bool:
        return any(f"{name}.{weight}" in self for weight in ("weight", "qweight", "weight_packed"))

    def dtype(self, declared: str | None) -> str | None:
        """That of the matrices that are not quantized. Where they differ, the `declared` one, or else the largest's."""
        plain = [entry for entry in self._entries.values() if entry.type in STORED_TYPES and "scale" not in entry.name]
        is_mixed = len({entry.type for entry in plain if len(entry.shape) > 1}) > 1
        if is_mixed and declared in STORED_TYPES.values():
            return declared
        largest = max(plain, key=lambda entry: torch.Size(entry.shape).numel(), default=None)
        return largest and STORED_TYPES[largest.type]

    def require(self, expected: Mapping[str, Expected]) -> None:
        for name, (shape, types) in expected.items():
            if (entry := self.entry(name)).type not in types:
                raise ConfigError(f"The weight {name} has the type {entry.type}, not {' or '.join(types)}")
            if entry.shape != shape:
                raise ConfigError(f"The weight {name} has shape {entry.shape}, but config.json implies {shape}")

    def check(self, expected: Mapping[str, Expected], ignored: tuple[str, ...], unused: Collection[str]) -> None:
        """It may have other weights only if they are `unused`, or start with what is `ignored`."""
        self.require(expected)
        for name in self._entries.keys() - map(plain_name, [*expected, *unused]):
            if not (name.startswith(ignored) or name.endswith("rotary_emb.inv_freq")):  # that follows from the config
                stored = self._entries[name].name
                raise ConfigError(f"{self._folder} has a weight that config.json does not account for: {stored}")

    def read(self, stored: Stored) -> Tensor:
        """The file is mapped anew each time, so that the pages which were read do not stay in this process.

        `safe_open` would also parse the header each time, which for quantized experts takes longer than the rest.
        """
        entry = self.entry(stored.name)
        memory = torch.UntypedStorage.from_file(str(entry.path), False, entry.end)[entry.start : entry.end]
        whole = torch.asarray(memory, dtype=torch.uint8).view(getattr(torch, (STORED_TYPES | CODE_TYPES)[entry.type]))
        return _select(whole.view(stored.shape), stored.wanted)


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


def _entries_of(path: Path) -> Iterator[Entry]:
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = msgspec.json.decode(file.read(min(size, MOST_HEADER_BYTES)), type=dict[str, msgspec.Raw])
    header.pop("__metadata__", None)
    for name in header:
        extent = msgspec.json.decode(header[name], type=Extent)
        start, end = (8 + size + offset for offset in extent.data_offsets)
        yield Entry(name, path, extent.shape, extent.dtype, start, end)


def _cut_weight(path: Path) -> str | None:
    """safetensors refuses a short file without saying where it ends."""
    with suppress(OSError, msgspec.DecodeError):
        for entry in sorted(_entries_of(path), key=lambda entry: entry.end):
            if entry.end > path.stat().st_size:
                return f"it ends before the weight {entry.name} does"
    return None


def _select(whole: Tensor, index: tuple[int | Sequence[int], ...]) -> Tensor:
    """Only the box around what is wanted is taken from `whole`."""
    spans = [one for one in index if not isinstance(one, int)]
    ends = [(min(span), max(span) + 1) if isinstance(span, list) else (span[0], span[-1] + 1) for span in spans]
    box = whole[*index[: len(index) - len(spans)], *(slice(*pair) for pair in ends), ...]
    for dimension, (span, (first, end)) in enumerate(zip(spans, ends, strict=True)):
        if span != range(first, end):
            box = box.index_select(dimension, torch.tensor(span, device=box.device) - first)
    return box
