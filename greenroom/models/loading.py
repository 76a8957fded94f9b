"""From a folder to a model."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import transformers
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from greenroom.config import EngineConfig
from greenroom.errors import ConfigError
from greenroom.kernels.interface import Kernels
from greenroom.messages import ModelInfo, WeightFile
from greenroom.models.builder import Builder
from greenroom.models.checkpoint import Checkpoint, RandomWeights
from greenroom.models.families import FAMILIES, text_part
from greenroom.models.hub import read_json
from greenroom.models.model import Model
from greenroom.models.quantization.planner import Planner
from greenroom.models.team import Team
from greenroom.models.weight_files import unchanged_paths
from greenroom.shm.segment import Descriptor
from greenroom.shm.tensors import share_tensors

SIZES = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim", "max_position_embeddings",
)  # fmt: skip


def read_config(folder: Path) -> PreTrainedConfig:
    settings = read_json(folder / "config.json", dict[str, Any]) or {}
    try:
        kind, architectures = settings.get("model_type"), settings.get("architectures") or ()
        if "auto_map" in settings and not (kind in CONFIG_MAPPING and set(architectures) <= set(dir(transformers))):
            raise ValueError(f"this {kind} model needs the remote code in auto_map, which Greenroom does not run")
        if kind not in CONFIG_MAPPING:
            raise ValueError(f"the model type {kind} is not known to transformers {transformers.__version__}")
        for name in SIZES:
            if isinstance(settings.get(name), int) and settings[name] < 1:
                raise ValueError(f"{name} must be positive, not {settings[name]}")
        for name, value in settings.items():
            if isinstance(value, float) and not math.isfinite(value):
                raise ValueError(f"{name} must be finite, not {value}")
        return text_part(AutoConfig.from_pretrained(folder, trust_remote_code=False))
    except Exception as error:  # transformers has no one type for a bad file
        raise ConfigError(f"Cannot use {folder / 'config.json'}: {error}") from error


def architecture_of(config: PreTrainedConfig) -> type[Model]:
    if config.model_type in FAMILIES:
        return FAMILIES[config.model_type]
    from greenroom.models.fallback.model import Fallback  # transformers' models take seconds to import

    Fallback.check(config)
    return Fallback


def open_checkpoint(files: list[WeightFile], config: PreTrainedConfig) -> Checkpoint:
    """Of a tied pair, some tools save only the head, which then is the embedding too."""
    checkpoint = Checkpoint(Path(files[0].path).parent, unchanged_paths(files))
    head = checkpoint.find("lm_head.weight")
    if head and getattr(config, "tie_word_embeddings", False):
        embeddings = (name for name in checkpoint if "embed" in name or "wte" in name)
        embedding = getattr(FAMILIES.get(config.model_type), "embedding_name", "model.embed_tokens")
        is_stored = checkpoint.has_module(embedding) or any(
            checkpoint.entry(name).shape == head.shape for name in embeddings
        )
        if not is_stored:
            checkpoint.rename(head.name, f"{embedding}.weight")
    return checkpoint


def declare_model(build: Builder, config: PreTrainedConfig, checkpoint: Checkpoint | None) -> Model:
    """A model without weights or caches, checked against the checkpoint if there is one."""
    if checkpoint and checkpoint.has_module("lm_head"):
        config.tie_word_embeddings = False  # a stored head wins, as it does in transformers
    model = architecture_of(config)(build, config)
    if checkpoint:
        checkpoint.check(build.expected, build.ignored, build.planner.unused)
    return model


def declare_share(config: EngineConfig, info: ModelInfo, kernels: Kernels, team: Team) -> tuple[Builder, Model]:
    """One worker's part of a model that has been checked whole."""
    folder = Path(info.folder)
    settings = read_config(folder)
    planner = Planner(config, folder, settings)
    if planner.reads_checkpoint:
        planner.open(open_checkpoint(info.weight_files, settings))
    build = Builder(config, kernels, team, planner, info.dtype, info.max_len, info.pooling)
    build.windows = [group.window for group in info.cache_groups]  # a stage may have no layer of some group
    settings.tie_word_embeddings = info.tied_head
    return build, declare_model(build, settings, None)


def load_models(
    config: EngineConfig, info: ModelInfo, kernels: Kernels, team: Team, shared: Descriptor | None
) -> list[tuple[Builder, Model]]:
    """The model, and its draft if it has one.

    With `shared`, the first worker to get here packs the weights of both into it, and the others only map them.
    """

    def packed() -> Iterator[tuple[str, Tensor]]:
        for number, ((own_config, own_info), (build, _)) in enumerate(zip(models, declared, strict=True)):
            for key, tensor in _pack(own_config, own_info, build):
                yield f"{number} {key}", tensor

    models = [(config, info)]
    if info.draft:
        sized = msgspec.structs.replace(info.draft, max_len=info.max_len, cache_groups=info.cache_groups)
        models.append((config.of_draft, sized))
    declared = [declare_share(own_config, own_info, kernels, team) for own_config, own_info in models]
    tensors = share_tensors(shared, packed()) if shared else dict(packed())
    for number, (build, _) in enumerate(declared):
        prefix = f"{number} "
        build.assign_weights({key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)})
    return declared


def _pack(config: EngineConfig, info: ModelInfo, build: Builder) -> Iterator[tuple[str, Tensor]]:
    if config.load_format == "dummy":
        yield from build.pack_weights(RandomWeights(config.seed or 0, build.kernels.device))
        return
    yield from build.pack_weights(open_checkpoint(info.weight_files, read_config(Path(info.folder))))
    unchanged_paths(info.weight_files)  # they may have been written to meanwhile
