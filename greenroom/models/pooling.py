"""Finds out whether a model is for embeddings or classification, from its own and sentence-transformers' files."""

from pathlib import Path
from typing import Any, Literal

from transformers import PreTrainedConfig

from greenroom.config import EngineConfig
from greenroom.errors import ConfigError
from greenroom.messages import Pooling, PoolingMode
from greenroom.models.hub import read_json
from greenroom.models.sentence_files import Pipeline, has_pooling

POOLING_TYPES: dict[str, PoolingMode] = {
    "cls": "cls", "cls_token": "cls", "mean": "mean", "mean_tokens": "mean", "last": "lasttoken",
    "lasttoken": "lasttoken",
}  # fmt: skip
ARCHITECTURES = ("Model", "ForCausalLM", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification")


def generates_text(config: EngineConfig, root: Path, settings: PreTrainedConfig, causal: bool) -> bool:
    architecture = _architecture(settings)
    if not architecture.endswith(ARCHITECTURES):
        raise ConfigError(f"The architecture {architecture} is not supported")
    can_generate = causal and architecture.endswith(("ForCausalLM", "LMHeadModel"))
    if config.runner == "auto":
        return can_generate and not has_pooling(root)
    if config.runner == "generate" and not can_generate:
        raise ConfigError(f"--runner generate: {architecture} does not generate text")
    return config.runner == "generate"


def pooling_of(config: EngineConfig, pipeline: Pipeline, settings: PreTrainedConfig, causal: bool) -> Pooling:
    classifies = _architecture(settings).endswith("ForSequenceClassification") and not pipeline.modes
    usual: PoolingMode = "lasttoken" if causal else "cls" if classifies else "mean"
    modes = [_mode_named(config.pooler_config)] if config.pooler_config else pipeline.modes or [usual]
    pooling = Pooling(
        modes=modes,
        cached=causal and modes == ["lasttoken"],
        activation="normalize" if pipeline.normalized else "none",
        width=len(modes) * settings.hidden_size,
        kept_width=pipeline.truncate_dim,
        similarity=pipeline.similarity,
        prompt=pipeline.prompt,
        lower_case=pipeline.lower_case,
    )
    if classifies:
        pooling.labels = _labels(settings)
        pooling.width = len(pooling.labels)
        pooling.activation = _label_activation(pipeline, settings)
        pooling.segmented = not causal
        pooling.trailing_pad = getattr(settings, "pad_token_id", None) if pooling.cached else None
    return pooling


def usual_length(pipeline: Pipeline, folder: Path) -> int | None:
    """The length that sentence-transformers cuts texts to."""
    tokenizer = read_json(folder / "tokenizer_config.json", dict[str, Any]) or {}
    length = pipeline.max_length or tokenizer.get("model_max_length")
    return length if isinstance(length, int) and length > 1 else None


def _architecture(settings: PreTrainedConfig) -> str:
    return (settings.architectures or ["ForCausalLM"])[0]


def _mode_named(pooler_config: dict[Any, str]) -> PoolingMode:
    name = pooler_config["pooling_type"].lower()
    if name not in POOLING_TYPES:
        raise ConfigError(f"The pooling mode {name!r} is not supported; the pooling_type can be CLS, MEAN or LAST")
    return POOLING_TYPES[name]


def _labels(settings: PreTrainedConfig) -> list[str]:
    if sorted(settings.id2label) != list(range(settings.num_labels)):
        raise ConfigError(f"id2label in config.json must have the ids from 0 to {settings.num_labels - 1}")
    return [str(settings.id2label[index]) for index in range(settings.num_labels)]


def _label_activation(pipeline: Pipeline, settings: PreTrainedConfig) -> Literal["none", "sigmoid", "softmax"]:
    named = (
        pipeline.activation
        or (getattr(settings, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(settings, "sbert_ce_default_activation_function", None)
        or ""
    ).rpartition(".")[2]
    if named not in ("", "Identity", "Sigmoid"):
        raise ConfigError(f"The cross-encoder's activation {named} is not supported")
    if named:
        return "sigmoid" if named == "Sigmoid" else "none"
    if settings.problem_type == "regression":
        return "none"
    separate = settings.num_labels == 1 or settings.problem_type == "multi_label_classification"
    return "sigmoid" if separate else "softmax"
