"""From a folder to a model."""

from collections.abc import Iterator
from pathlib import Path

from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from greenroom.config import EngineConfig
from greenroom.errors import ConfigError
from greenroom.kernels.interface import Kernels
from greenroom.messages import ModelInfo
from greenroom.models.bert import Bert, Roberta
from greenroom.models.builder import Builder
from greenroom.models.checkpoint import Checkpoint, RandomWeights
from greenroom.models.granite import Granite, GraniteMoe
from greenroom.models.llama import Llama, Mistral
from greenroom.models.model import Model
from greenroom.shm.segment import Descriptor
from greenroom.shm.tensors import share_tensors

ARCHITECTURES: dict[str, type[Model]] = {
    "llama": Llama,
    "mistral": Mistral,
    "ministral": Mistral,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "bert": Bert,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
}
SIZES = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim", "max_position_embeddings",
)  # fmt: skip


def read_config(folder: Path) -> PreTrainedConfig:
    if not (folder / "config.json").exists():
        raise ConfigError(f"{folder} has no config.json")
    try:
        settings, _ = PreTrainedConfig.get_config_dict(folder)
        if (kind := settings.get("model_type")) not in ARCHITECTURES:
            raise ValueError(f"the model type {kind} is not supported; these are: {', '.join(ARCHITECTURES)}")
        if quantization := settings.get("quantization_config"):
            raise ValueError(f"quantized weights ({quantization.get('quant_method')}) are not supported")
        for name in SIZES:
            if isinstance(settings.get(name), int) and settings[name] < 1:
                raise ValueError(f"{name} must be positive, not {settings[name]}")
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers has no one type for a bad file
        raise ConfigError(f"Cannot use {folder / 'config.json'}: {error}") from error


def declare_model(build: Builder, config: PreTrainedConfig, checkpoint: Checkpoint | None) -> Model:
    """A model without weights or caches, checked against the checkpoint if there is one."""
    if checkpoint and "lm_head.weight" in checkpoint:
        config.tie_word_embeddings = False  # a stored head wins, as it does in transformers
    model = ARCHITECTURES[config.model_type](build, config)
    if checkpoint:
        checkpoint.check(build.shapes, build.ignored)
    return model


def load_model(config: EngineConfig, info: ModelInfo, kernels: Kernels, shared: Descriptor | None) -> Model:
    """With `shared`, the first worker to get here packs the weights into it, and the others only map them."""

    def packed() -> Iterator[tuple[str, Tensor]]:
        checkpoint = None if config.load_format == "dummy" else Checkpoint(Path(info.folder))
        if checkpoint:
            checkpoint.check(build.shapes, build.ignored)
        yield from build.pack_weights(checkpoint or RandomWeights(config.seed, kernels.device))

    build, settings = Builder(config, kernels, info.dtype, info.max_len, info.pooling), read_config(Path(info.folder))
    settings.tie_word_embeddings = info.tied_head
    model = declare_model(build, settings, None)
    build.assign_weights(share_tensors(shared, packed()) if shared else dict(packed()))
    build.allocate_caches([group.blocks for group in info.cache_groups])
    return model
