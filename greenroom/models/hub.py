"""Finds a model's files, in a folder or on the Hugging Face hub."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm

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
        patterns: dict[str, Any] = {"allow_patterns": files, "ignore_patterns": "[!0-9]*/*"}  # but 1_Pooling/
        return Path(str(snapshot_download(name, revision=revision, tqdm_class=LateBar, **patterns)))
    except Exception as error:  # the hub client passes on its HTTP library's errors as they are
        raise ConfigError(f"{name} is not a folder, and the hub did not provide it: {error}") from error


def read_json(path: Path, kind: type[T]) -> T | None:
    """None if there is no such file."""
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=kind) if path.exists() else None
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path} is not valid: {error}") from None
