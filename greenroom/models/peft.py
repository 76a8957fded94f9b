"""Reads a PEFT LoRA adapter, and checks it against the model."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from greenroom.errors import ConfigError, RequestError, checked
from greenroom.models.checkpoint import plain_name
from greenroom.models.hub import fetch, read_json

SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# They name the adapter, or steer its training, or choose the modules, which the weights' names tell anyway.
INERT = {
    "auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type", "inference_mode", "r",
    "rank_pattern", "lora_dropout", "fan_in_fan_out", "target_modules", "exclude_modules", "layers_to_transform",
    "layers_pattern", "megatron_core", "qalora_group_size", "eva_config", "runtime_config", "ensure_weight_tying",
}  # fmt: skip
# Other ways to start the weights also change the base model's.
PLAIN: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal"],
}
MOST_ALPHA = 1e30  # which rules out NaN and infinity
# Of a model that is served without them. A target such as q_proj matches their layers too.
VISION_PARTS = {"vision_tower", "vision_model", "multi_modal_projector"}


class Scaling(msgspec.Struct):
    lora_alpha: Annotated[float, msgspec.Meta(gt=0, le=MOST_ALPHA)] = 8
    use_rslora: bool = False
    alpha_pattern: dict[str, Annotated[float, msgspec.Meta(ge=-MOST_ALPHA, le=MOST_ALPHA)]] | None = None

    def of(self, module: str, rank: int) -> float:
        alphas = (
            alpha for key, alpha in (self.alpha_pattern or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module)
        )
        return next(alphas, self.lora_alpha) / (rank**0.5 if self.use_rslora else rank)


def read_adapter(name: str, shapes: Mapping[str, tuple[int, int]], most_rank: int) -> dict[str, Tensor]:
    """For each module, `down` and `up`, whose product is its change. `shapes` has those that may be changed."""
    folder = fetch(name, None, [SETTINGS, WEIGHTS])
    scaling, changes = _read_scaling(folder), dict[str, Tensor]()
    if not (folder / WEIGHTS).exists():
        raise ConfigError(f"{folder} has no {WEIGHTS}, which is the only format of adapters that Greenroom reads")
    try:
        stored = load_file(folder / WEIGHTS)
    except (SafetensorError, OSError) as error:
        raise ConfigError(f"Cannot read {folder / WEIGHTS}: {error}") from None
    for key in sorted(key for key in stored if not _is_for_vision(key)):
        match = re.fullmatch(r"(?:base_model\.model\.)?(.+)\.lora_[AB]\.weight", key)
        if not match or (module := plain_name(match[1])) not in shapes:
            raise ConfigError(
                f"The adapter's weight {key} is not supported: adapters may change only this model's attention and "
                "dense MLP projections, and of those only --lora-target-modules"
            )
        down, up = (stored.get(re.sub(r"lora_[AB]\.weight$", f"lora_{side}.weight", key)) for side in "AB")
        if down is None or up is None:
            raise ConfigError(f"The adapter has only one of lora_A and lora_B for {match[1]}")
        (outputs, inputs), rank = shapes[module], down.numel() // shapes[module][1]
        if not rank or (down.shape, up.shape) != ((rank, inputs), (outputs, rank)):
            raise ConfigError(f"The adapter's weights for {match[1]} do not fit this model's {outputs} x {inputs}")
        if rank > most_rank:
            raise ConfigError(f"The adapter has rank {rank}, and --max-lora-rank is {most_rank}")
        if not stored[key].float().isfinite().all():
            raise ConfigError(f"The adapter's weight {key} is not finite")
        if stored[key] is up:
            changes[f"{module}.down"], changes[f"{module}.up"] = down, up.float() * scaling.of(match[1], rank)
    if not changes:
        raise ConfigError(f"{folder / WEIGHTS} has no weights for the language model")
    return changes


def _is_for_vision(name: str) -> bool:
    return not VISION_PARTS.isdisjoint(name.split("."))


def _read_scaling(folder: Path) -> Scaling:
    settings = read_json(folder / SETTINGS, dict[str, Any])
    if settings is None:
        raise ConfigError(f"{folder} has no {SETTINGS}")
    if isinstance(saved := settings.get("modules_to_save"), list):
        settings["modules_to_save"] = [module for module in saved if not _is_for_vision(str(module))]
    for key, value in settings.items():
        known = key in INERT or key in Scaling.__struct_fields__
        if value not in PLAIN[key] if key in PLAIN else value and not known:
            raise ConfigError(f"{key} {value!r} in {folder / SETTINGS} is not supported")
    try:
        scaling = checked(settings, Scaling)
        scaling.of("", 1)
    except (RequestError, re.error) as error:
        raise ConfigError(f"{folder / SETTINGS} is not valid: {error}") from None
    return scaling
