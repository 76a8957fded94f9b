"""A model's folder as training tools and the hub leave it, and a copy of its small files that cannot change."""

import codecs
import tempfile
from pathlib import Path
from typing import Any

from greenroom.errors import ConfigError
from greenroom.messages import WeightFile
from greenroom.models.hub import SETTINGS_FILES, fetch, read_json
from greenroom.models.sentence_files import transformer_path
from greenroom.models.weight_files import INDEX, SINGLE, check_no_newer_shards, find_weights, weight_files

# What transformers may read for a config or a tokenizer. A folder's other small files can be data sets and logs.
COPIED_FILES = (
    "config*.json", "*_config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab*",
    "merges.txt", "tekken.json", "*.model", "*.tiktoken", "chat_template.*", "additional_chat_templates/*.jinja",
)  # fmt: skip
ADAPTER_WEIGHTS = "adapter_model.*"


class ModelFolder:
    """Making one fetches all but the weights."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self._revision = name, revision
        self._is_local = Path(name).expanduser().is_dir()
        self.root = fetch(name, revision, SETTINGS_FILES)
        self._subfolder = transformer_path(self.root)
        self.path = self.root / self._subfolder  # where transformers' own files are

    def check_is_model(self) -> None:
        if (self.path / "config.json").exists():
            return
        if (self.path / "adapter_config.json").exists():
            raise self._only_an_adapter()
        inner = sorted(self.path.glob("*/config.json"), key=lambda path: path.stat().st_mtime)
        hint = f"; did you mean {inner[-1].parent}?" if inner else ""
        raise ConfigError(f"{self.path} has no config.json{hint}")

    def fetch_weights(self) -> list[WeightFile]:
        if (self.path / INDEX).exists():
            self._fetch([SINGLE])  # which comes first, if there is one
        names = weight_files(self.path)
        self._fetch(names)
        if (self.path / "adapter_config.json").exists():
            self._check_adapter(has_weights=any((self.path / name).exists() for name in names))
        if self._is_local:  # the times of a repository's files say only when they were fetched
            check_no_newer_shards(self.path)
        return find_weights(self.path)

    def _fetch(self, names: list[str]) -> None:
        files = [*SETTINGS_FILES, *(str(Path(self._subfolder, name)) for name in names)]
        if fetch(self._name, self._revision, files) != self.root:
            raise ConfigError(f"{self._name} changed while it was being fetched; start again")

    def _check_adapter(self, has_weights: bool) -> None:
        """transformers applies the adapter, and nothing says whether the weights beside it have it merged already."""
        if not has_weights:
            raise self._only_an_adapter()
        self._fetch([ADAPTER_WEIGHTS])
        if not any(self.path.glob(ADAPTER_WEIGHTS)):
            return
        if self._is_local:
            remedy = "Move the adapter_* files to a folder of their own"
        else:
            remedy = f"Serve the folder from `hf download {self._name} --exclude 'adapter_*' --local-dir FOLDER`"
        raise ConfigError(
            f"{self._name} has both a whole model and a PEFT adapter, which transformers would apply. {remedy}. "
            "Unless the adapter is merged already, give it to --lora-modules"
        )

    def _only_an_adapter(self) -> ConfigError:
        settings = read_json(self.path / "adapter_config.json", dict[str, Any]) or {}
        base = settings.get("base_model_name_or_path") or "its base model"
        return ConfigError(
            f"{self._name} is a PEFT adapter, not a whole model. Serve {base} with --lora-modules NAME={self._name}, "
            "or save the result of peft's merge_and_unload"
        )


def copy_settings(folder: Path, directory: str) -> Path:
    """A copy, within `directory`, of the config and tokenizer files, for actors to read whenever they start."""
    copy = Path(tempfile.mkdtemp(prefix="model-", dir=directory))
    for path in {path for pattern in COPIED_FILES for path in folder.glob(pattern) if path.is_file()}:
        target = copy / path.relative_to(folder)
        target.parent.mkdir(exist_ok=True)
        try:
            # Windows editors add a byte order mark, which transformers refuses in JSON and prints from a template.
            target.write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
        except OSError as error:
            raise ConfigError(f"Cannot copy {path}: {error}") from None
    return copy
