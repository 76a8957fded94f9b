"""Which model made a batch's results, so that one file never holds the answers of two."""

import hashlib
import os
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec

from greenroom.config import ServerConfig
from greenroom.errors import ConfigError

# Stored results hold digests that were made in this way, so it must not change.
SAMPLES_PER_FILE, SAMPLE_BYTES = 256, 4096


class ModelMark(msgspec.Struct, frozen=True, omit_defaults=True):
    """What each result says of its model."""

    name: str
    revision: str | None = None  # of a model from the hub
    weights: str | None = None  # a digest, of a model in a folder

    def __str__(self) -> str:
        if self.weights:
            return f"{self.name} (weights {self.weights})"
        return f"{self.name} (revision {self.revision})" if self.revision else self.name

    def matches(self, other: "ModelMark") -> bool:
        """A folder may have moved, or been trained further in place, so its weights count and its name does not."""
        if self.weights and other.weights:
            return self.weights == other.weights
        if self.revision and other.revision and self.revision != other.revision:
            return False
        return _same_name(self.name, other.name)


class BatchModel(NamedTuple):
    """The model of this run."""

    mark: ModelMark | None  # None if a server does not say
    names: list[str]  # that replies may have as their `model`
    adapter_flags: list[str]

    @classmethod
    def of_config(cls, config: ServerConfig) -> Self:
        folder = Path(config.model).expanduser()
        if folder.is_dir():
            mark = ModelMark(config.model, weights=_sample_weights(folder))
        else:
            mark = ModelMark(config.model, revision=config.revision or "main")
        return cls(mark, [*config.model_names, config.model], config.lora_modules or [])

    @classmethod
    def of_listing(cls, models: list[dict[str, Any]]) -> Self:
        """From a server's /v1/models, where `root` is the model behind a served name."""
        roots = list({str(one["root"]) for one in models if one.get("root") and not one.get("parent")})
        mark = ModelMark(roots[0]) if len(roots) == 1 else None
        return cls(mark, [*(str(one.get("id")) for one in models), *roots], [])

    def made(self, mark: ModelMark | None, reply_name: str | None) -> bool:
        """Whether a result is this model's. One without a mark has only the name in its reply to go by."""
        if mark and self.mark:
            return mark.matches(self.mark)
        if reply_name is None or not self.names:
            return True
        is_adapter = any(text.startswith(f"{reply_name}=") or f'"{reply_name}"' in text for text in self.adapter_flags)
        return is_adapter or any(_same_name(reply_name, name) for name in self.names)

    def __str__(self) -> str:
        return str(self.mark or ", ".join(self.names))


def _same_name(first: str, second: str) -> bool:
    """`./model` and `model/` are one folder."""
    return os.path.realpath(os.path.expanduser(first)) == os.path.realpath(os.path.expanduser(second))


def _sample_weights(folder: Path) -> str | None:
    """A digest of pieces from all over the weight files. Reading them whole would take minutes for a large model."""
    digest = hashlib.sha256()
    try:
        files = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
        for path in files:
            size = path.stat().st_size
            with path.open("rb") as file:
                for start in range(0, size, max(SAMPLE_BYTES, size // SAMPLES_PER_FILE)):
                    digest.update(os.pread(file.fileno(), SAMPLE_BYTES, start))
    except OSError as error:
        raise ConfigError(f"Cannot read {error.filename}: {error.strerror}") from None
    return digest.hexdigest()[:16] if files else None
