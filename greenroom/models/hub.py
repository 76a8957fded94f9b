"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm
from transformers import AutoTokenizer

from greenroom.errors import ConfigError

SETTINGS_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
T = TypeVar("T")


class LateBar(tqdm):
    """Shows nothing for files that are already here."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 1})


def fetch(name: str, revision: str | None, files: list[str]) -> Path:
    """The folder that holds those of `files` that exist. A download shows its progress."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if folder.exists():
        raise ConfigError(f"{name} is a file; give the folder that holds config.json")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise ConfigError(f"There is no folder {name}")
    try:
        # Subfolders hold other formats and checkpoints, but for 1_Pooling/ and the like, and further chat templates.
        elsewhere = [f"[!0-9]*/{pattern}" for pattern in files if pattern != "*.jinja"]
        patterns: dict[str, Any] = {"allow_patterns": files, "ignore_patterns": elsewhere}
        return Path(str(snapshot_download(name, revision=revision, tqdm_class=LateBar, **patterns)))
    except Exception as error:  # the hub client passes on its HTTP library's errors as they are
        raise ConfigError(f"{name} is not a folder, and the hub did not provide it: {error}") from error


def read_json(path: Path, kind: type[T]) -> T | None:
    """None if there is no such file. Python's own parser takes the Infinity that some published configs have."""
    try:
        return msgspec.convert(json.loads(path.read_text("utf-8-sig")), kind) if path.exists() else None
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path} is not valid: {error}") from None


def load_tokenizer(folder: str) -> Any:
    """Without any truncation or padding that its files ask for."""
    try:
        pretrained = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        pretrained.backend_tokenizer.no_truncation()
        pretrained.backend_tokenizer.no_padding()
    except Exception as error:  # transformers has no one type for a missing or bad file
        raise ConfigError(f"Cannot load a tokenizer from {folder}: {error}") from error
    return pretrained
