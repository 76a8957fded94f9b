"""The pool's LoRA adapters, as files in its run directory: every process sees the same set, restarted ones too.

An adapter is checked once, and copied under a digest of its weights. A name is a link to that copy.
"""

import contextlib
import hashlib
import os
import tempfile
import time
from pathlib import Path
from urllib.parse import quote, unquote

import msgspec
import safetensors.torch

from greenroom.config import EngineConfig, ServerConfig
from greenroom.errors import ConfigError, RequestError
from greenroom.messages import ModelInfo
from greenroom.models.peft import read_adapter

LONGEST_NAME = 200  # bytes, as a file's name
UNUSED_SECONDS = 600  # then a copy with no name is deleted


class Module(msgspec.Struct):
    name: str
    path: str


class AdapterShelf:
    def __init__(self, config: EngineConfig, model: ModelInfo) -> None:
        self._folder, self._config, self._model = Path(model.adapter_folder), config, model
        self._sweep_due = 0.0

    def names(self) -> list[str]:
        return sorted(unquote(link.stem) for link in self._folder.glob("*.name"))

    def find(self, name: str) -> str | None:
        """The digest of its copy, which lasts while `keep` is called for it now and then."""
        with contextlib.suppress(OSError, RequestError):
            self.keep(digest := os.readlink(self._link(name)))
            return digest
        return None

    def keep(self, digest: str) -> None:
        os.utime(self._folder / digest)

    def _copy(self, path: str) -> str:
        if not self._config.adapter_slots:
            raise RequestError("Adapters need --enable-lora", "lora_name")
        try:
            data = safetensors.torch.save(read_adapter(path, self._model.adaptable, self._config.max_lora_rank))
        except ConfigError as error:
            raise RequestError(str(error), "lora_path") from None
        copy = self._folder / f"{hashlib.sha256(data).hexdigest()}.safetensors"
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            Path(scratch, "new").write_bytes(data)
            return Path(scratch, "new").replace(copy).name

    def load(self, name: str, path: str, replace: bool = False) -> None:
        """Requests that are running keep the weights that they began with."""
        self._check_one_node()
        self._sweep()
        self._load(name, path, replace)

    def _load(self, name: str, path: str, replace: bool = False) -> None:
        link = self._link(name)
        if isinstance(self._config, ServerConfig) and name in self._config.model_names:
            raise RequestError(f"`{name}` is the name of the base model", "lora_name")
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            (new := Path(scratch, "new")).symlink_to(self._copy(path))
            try:
                new.replace(link) if replace else os.link(new, link, follow_symlinks=False)
            except FileExistsError:
                raise RequestError(
                    f"The adapter `{name}` is loaded already; load_inplace replaces it", "lora_name"
                ) from None

    def load_modules(self) -> None:
        for given in self._config.lora_modules or ():
            try:
                module = (
                    msgspec.json.decode(given, type=Module) if given[0] == "{" else Module(*given.partition("=")[::2])
                )
                if not module.path:
                    raise ValueError("it must be NAME=PATH")
                self._load(module.name, module.path)
            except ValueError as error:
                raise ConfigError(f"--lora-modules {given}: {error}") from None

    def unload(self, name: str) -> None:
        self._check_one_node()
        if not self.find(name):
            raise RequestError(f"There is no adapter `{name[:256]}`", "lora_name", 404)
        self._link(name).unlink(missing_ok=True)
        self._sweep()

    def _check_one_node(self) -> None:
        if self._config.spans_nodes:
            raise RequestError(
                "With several nodes the adapters are fixed: give each node the same --lora-modules", status=409
            )

    def _link(self, name: str) -> Path:
        if not (name.isprintable() and 0 < len(quoted := quote(name, safe="")) <= LONGEST_NAME):
            raise RequestError(
                f"An adapter's name must be printable, and up to {LONGEST_NAME} bytes in a URL", "lora_name"
            )
        return self._folder / f"{quoted}.name"

    def _sweep(self) -> None:
        if time.monotonic() < self._sweep_due:
            return
        self._sweep_due = time.monotonic() + UNUSED_SECONDS / 10
        for name in self.names():
            self.find(name)
        for copy in self._folder.glob("*.safetensors"):
            with contextlib.suppress(FileNotFoundError):
                if time.time() - copy.stat().st_mtime > UNUSED_SECONDS:
                    copy.unlink()
