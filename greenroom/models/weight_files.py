"""Which of a folder's files hold the model's weights, and whether they are still those that the server started with."""

import contextlib
from pathlib import Path

import msgspec

from greenroom.errors import ConfigError
from greenroom.messages import WeightFile
from greenroom.models.hub import read_json

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
OTHER_FORMATS = ("pytorch_model*.bin", "*.gguf", "*.distcp", "consolidated*.safetensors")


class ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


class NamedWeights(msgspec.Struct):
    transformers_weights: str | None = None


def weight_files(folder: Path) -> list[str]:
    """As transformers picks them: the file that config.json names, else the single file, else the index's shards."""
    name = (read_json(folder / "config.json", NamedWeights) or NamedWeights()).transformers_weights
    if not name:
        name = INDEX if (folder / INDEX).exists() and not (folder / SINGLE).exists() else SINGLE
    index = read_json(folder / name, ShardIndex) if name.endswith(".json") else None
    return sorted(set(index.weight_map.values())) if index else [name]


def find_weights(folder: Path) -> list[WeightFile]:
    files = []
    for path in (folder / name for name in weight_files(folder)):
        if not path.exists():
            raise ConfigError(f"{path} is missing. {_why_missing(folder, path.name)}")
        stat = path.stat()
        files.append(WeightFile(str(path), stat.st_size, stat.st_mtime_ns))
    return files


def unchanged_paths(files: list[WeightFile]) -> list[Path]:
    """Where each can be read as it was at the start."""
    return [_unchanged_path(file) for file in files]


def _unchanged_path(file: WeightFile) -> Path:
    for path in map(Path, filter(None, (file.held, file.path))):
        with contextlib.suppress(OSError):
            stat = path.stat()
            if (stat.st_size, stat.st_mtime_ns) == (file.size, file.modified):
                return path
    raise ConfigError(f"The weights in {file.path} have changed since the start; start the server again to serve them")


def _why_missing(folder: Path, name: str) -> str:
    if name != SINGLE:
        return f"{INDEX} or config.json names it"
    if any(folder.glob("model-*-of-*.safetensors")):
        return f"There are shards, but no {INDEX} that lists them"
    for pattern in OTHER_FORMATS:
        if other := min(folder.glob(pattern), default=None):
            return f"Greenroom does not read {other.name}; transformers' save_pretrained writes what it does read"
    return "Weights must be safetensors; --load-format dummy needs none"


def check_no_newer_shards(folder: Path) -> None:
    """Saving shards leaves an earlier single file in place, and transformers then loads those old weights."""
    index = read_json(folder / INDEX, ShardIndex)
    if not index or not (folder / SINGLE).exists() or weight_files(folder) != [SINGLE]:
        return
    shards = [folder / name for name in set(index.weight_map.values())]
    saved_at = (folder / SINGLE).stat().st_mtime_ns
    if shards and all(shard.exists() and shard.stat().st_mtime_ns > saved_at for shard in shards):
        raise ConfigError(
            f"{folder} has two sets of weights: {SINGLE}, which transformers would load, and newer shards in {INDEX}. "
            "Delete the one that is stale"
        )
