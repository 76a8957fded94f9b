"""Finds out whether a model is for embeddings or classification, from its own and sentence-transformers' files."""

from pathlib import Path
from typing import Any, Literal

from transformers import PreTrainedConfig

from greenroom.config import EngineConfig
from greenroom.errors import ConfigError
from greenroom.messages import Pooling
from greenroom.models.hub import read_json

Kind = Literal["cls", "mean", "last"]
KINDS: dict[str, Kind] = {
    "cls": "cls", "cls_token": "cls", "mean": "mean", "mean_tokens": "mean", "last": "last", "lasttoken": "last"
}  # fmt: skip


def read_pooling(config: EngineConfig, folder: Path, settings: PreTrainedConfig, causal: bool) -> Pooling | None:
    architecture = (settings.architectures or ["ForCausalLM"])[0]
    classifies = architecture.endswith("ForSequenceClassification")
    if not (classifies or architecture.endswith(("Model", "ForCausalLM", "ForMaskedLM", "ForPreTraining"))):
        raise ConfigError(f"The architecture {architecture} is not supported")
    modules = {
        str(module.get("type")).rpartition(".")[2]: folder / str(module.get("path"))
        for module in read_json(folder / "modules.json", list[dict[str, Any]]) or ()
    }
    generates = causal and architecture.endswith(("ForCausalLM", "LMHeadModel"))
    if config.runner == "generate" and not generates:
        raise ConfigError(f"--runner generate: {architecture} does not generate text")
    if generates and config.runner != "pooling" and not (config.runner == "auto" and "Pooling" in modules):
        return None
    if unknown := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise ConfigError(f"The sentence-transformers module {min(unknown)} in modules.json is not supported")
    kind: Kind = "last" if causal else "cls" if classifies else "mean"
    if config.pooler_config or "Pooling" in modules:
        kind = _kind(config.pooler_config or read_json(modules["Pooling"] / "config.json", dict[str, Any]) or {})
    lower_case = bool(_sentence_settings(folder).get("do_lower_case"))
    if classifies:
        labels = [str(settings.id2label[index]) for index in range(settings.num_labels)]
        return Pooling(kind, labels, _label_activation(folder, settings), len(labels), lower_case, not causal)
    normalized = "Normalize" in modules or not modules
    return Pooling(kind, [], "normalize" if normalized else "none", settings.hidden_size, lower_case, False)


def usual_length(folder: Path) -> int | None:
    """The length that sentence-transformers cuts texts to."""
    length = _sentence_settings(folder).get("max_seq_length")
    length = length or (read_json(folder / "tokenizer_config.json", dict[str, Any]) or {}).get("model_max_length")
    return length if isinstance(length, int) and length > 1 else None


def _sentence_settings(folder: Path) -> dict[str, Any]:
    return read_json(folder / "sentence_bert_config.json", dict[str, Any]) or {}


def _kind(settings: dict[Any, Any]) -> Kind:
    modes = [key.removeprefix("pooling_mode_") for key in settings if key.startswith("pooling_mode_") and settings[key]]
    mode = str(settings.get("pooling_type") or settings.get("pooling_mode") or "+".join(modes)).lower()
    if mode not in KINDS:
        raise ConfigError(f"The pooling mode {mode!r} is not supported; the pooling_type can be CLS, MEAN or LAST")
    return KINDS[mode]


def _label_activation(folder: Path, settings: PreTrainedConfig) -> Literal["none", "sigmoid", "softmax"]:
    named = (
        (read_json(folder / "config_sentence_transformers.json", dict[str, Any]) or {}).get("activation_fn")
        or getattr(settings, "sentence_transformers", {}).get("activation_fn")
        or getattr(settings, "sbert_ce_default_activation_function", "")
    ).rpartition(".")[2]
    if named not in ("", "Identity", "Sigmoid"):
        raise ConfigError(f"The cross-encoder's activation {named} is not supported")
    if named == "Identity" or settings.problem_type == "regression":
        return "none"
    separate = named or settings.num_labels == 1 or settings.problem_type == "multi_label_classification"
    return "sigmoid" if separate else "softmax"
