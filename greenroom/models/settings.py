"""Refuses a config.json that asks for something that is not implemented, whether transformers declares it or not."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from greenroom.errors import ConfigError
from greenroom.models.families import FAMILIES, MULTIMODAL
from greenroom.models.hub import read_json

ATTENTION_KINDS = {"full_attention", "sliding_attention", "chunked_attention"}
NO_EFFECT = re.compile(
    # training
    r".*(dropout|pdrop|_loss_coef|jitter_noise)(_prob)?|initializer_range|pretraining_tp|output_.*|summary_.*"
    # how transformers computes, rather than what
    r"|use_cache|cache_implementation|return_dict|chunk_size_feed_forward|transformers_version"
    # read outside the model
    r"|architectures|dtype|.*_token_id|id2label|label2id|problem_type|max_position_embeddings|tie_word_embeddings"
)
# Keys that transformers does not declare.
KNOWN_EXTRAS = re.compile(
    # notes of the tools that saved or trained the model
    r"_.*|model_type|auto_map|unsloth_.*|transformers\.js_config|is_llama_config|gradient_checkpointing"
    r"|task_specific_params|n_ctx"
    # read outside the model
    r"|quantization_config|transformers_weights|sentence_transformers|sbert_ce_default_activation_function"
)
ANY_ROPE_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"}
ROPE_KEYS = {
    "linear": {"factor"},
    "dynamic": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"},
    "longrope": {"factor", "attention_factor", "short_factor", "long_factor"},
}
# Keys that some families, or other programs, act on, each with the value at which it does nothing. A key that needs
# weights of its own, such as qkv_bias, is left to the check of the checkpoint.
FOREIGN_KEYS: dict[str, Any] = {
    **dict.fromkeys(("use_bidirectional_attention", "alibi", "use_alibi"), False),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"), 0),
    **dict.fromkeys(("logit_scale", "logits_scaling", "embedding_multiplier", "residual_multiplier"), 1),
}
# What transformers' code for these types does, whatever the key says. Other programs read the key.
FIXED_KEYS: dict[str, dict[str, Any]] = {
    "llama": {"rope_interleaved": False, "rope_traditional": False},
    "minimax_m2": {"scoring_func": "sigmoid"},
    "mimo_v2_flash": {"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
}
# Publishers' names for settings that transformers reads under another.
SYNONYMS = {
    "experts_per_token": "num_experts_per_tok",
    "layernorm_epsilon": "rms_norm_eps",
    "nope_layer_interval": "no_rope_layer_interval",
    "sliding_window_size": "sliding_window",
}


def ropes_of(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """There is one set of parameters, or one for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [one for one in rope.values() if isinstance(one, dict)] or [rope]


def length_limits(config: PreTrainedConfig) -> dict[str, int]:
    """By key, the lengths beyond which attention would have to be of a kind that the family does not implement."""
    limits = {}
    if dual := getattr(config, "dual_chunk_attention_config", None):
        sizes = [dual.get(key) for key in ("chunk_size", "original_max_position_embeddings") if key in dual]
        if not sizes or not all(isinstance(size, int) and size > 1 for size in sizes):
            raise _refusal(config, f"dual_chunk_attention_config to {dual}")
        limits["dual_chunk_attention_config"] = min(sizes)
    # Where a family has no window, transformers' cache still keeps to one, though its masks do not.
    family, declared = FAMILIES.get(config.model_type), {field.name for field in fields(config)}
    if family and family.causal and getattr(config, "use_sliding_window", True) and not hasattr(config, "layer_types"):
        for key in {"sliding_window", "attention_chunk_size"} - declared:
            if isinstance(size := getattr(config, key, None), int) and size > 1:
                limits[key] = size
    return limits


def check_nothing_lost(folder: Path, config: PreTrainedConfig) -> None:
    """Refuse a value in the file that transformers has silently replaced by another."""
    given = _given_settings(folder)
    for key, name in SYNONYMS.items():
        if given.get(key) and name not in given and getattr(config, name, given[key]) != given[key]:
            raise ConfigError(f"config.json sets {key} to {given[key]}, which transformers ignores; call it {name}")
    thetas = [rope["rope_theta"] for rope in ropes_of(config) if "rope_theta" in rope]
    given_thetas = {key: given.get(key) for key in ("rope_theta", "swa_rope_theta")}
    # A rope_scaling that is added by hand replaces the whole of rope_parameters.
    given_thetas["rope_theta in rope_parameters"] = (given.get("rope_parameters") or {}).get("rope_theta")
    for key, theta in given_thetas.items():
        if theta and thetas and theta not in thetas:
            raise ConfigError(
                f"config.json sets {key} to {theta}, but transformers takes {thetas[0]}. Put all the rope's settings "
                "in rope_parameters, and remove any rope_scaling and rope_theta beside it"
            )


def unknown_keys(folder: Path, config: PreTrainedConfig, read: set[str]) -> list[str]:
    """Those that neither transformers nor Greenroom acts on, and that are not known to leave the result as it is."""
    known = read | {field.name for field in fields(config)} | {*FOREIGN_KEYS, *FIXED_KEYS.get(config.model_type, ())}
    known |= {*SYNONYMS, *length_limits(config), *vars(GenerationConfig())}
    # transformers keeps each key that it has no use for as an attribute.
    unused = _given_settings(folder).keys() & vars(config).keys() - known
    return sorted(
        key
        for key in unused
        if getattr(config, key) is not None and not NO_EFFECT.fullmatch(key) and not KNOWN_EXTRAS.fullmatch(key)
    )


def _given_settings(folder: Path) -> dict[str, Any]:
    """The language model's, as the file has them."""
    given = read_json(folder / "config.json", dict[str, Any]) or {}
    if given.get("model_type") in MULTIMODAL:
        return given.get("text_config") or {}
    return given


@contextmanager
def every_setting_read(config: PreTrainedConfig) -> Iterator[set[str]]:
    """Declare the whole model within this. A setting that changes the result must be read meanwhile.

    It gives the set that collects the names of those that are read.
    """

    def noting(self: PreTrainedConfig, name: str) -> Any:
        read.add(kind.attribute_map.get(name, name))
        return get_attribute(self, name)

    built_in = config.model_type in FAMILIES
    if built_in and getattr(config, "is_heterogeneous", False):
        raise _refusal(config, "per_layer_config")
    kind: Any = type(config)
    read: set[str] = set()
    get_attribute = kind.__getattribute__
    kind.__getattribute__ = noting  # on the class, since transformers' models copy their config
    try:
        yield read
    finally:
        kind.__getattribute__ = get_attribute
    if ignored := [*_ignored_undeclared(config, read), *(_ignored(config, read) if built_in else ())]:
        raise _refusal(config, ignored[0])


def _refusal(config: PreTrainedConfig, setting: str) -> ConfigError:
    return ConfigError(f"config.json sets {setting}, which is not implemented for {config.model_type} models")


def _ignored_undeclared(config: PreTrainedConfig, read: set[str]) -> Iterator[str]:
    known = read | {field.name for field in fields(config)}
    for key, neutral in (FOREIGN_KEYS | FIXED_KEYS.get(config.model_type, {})).items():
        if key not in known and getattr(config, key, None) not in (None, neutral):
            yield f"{key} to {getattr(config, key)}"


def _ignored(config: PreTrainedConfig, read: set[str]) -> Iterator[str]:
    if FAMILIES[config.model_type].causal and not getattr(config, "is_causal", True):  # transformers honours it
        yield "is_causal to False"
    # A family that does not look at the layers' types gives them all full attention.
    known = ATTENTION_KINDS if "layer_types" in read else {"full_attention"}
    for kind in sorted(set(getattr(config, "layer_types", None) or ()) - known):
        yield f"{kind} in layer_types"
    for rope in ropes_of(config):
        for key in sorted(rope.keys() - ANY_ROPE_KEYS - ROPE_KEYS.get(rope.get("rope_type", ""), set())):
            yield f"{key} in rope_parameters"
    usual = type(config)()
    for name in (field.name for field in fields(config)):
        if config.attribute_map.get(name, name) in read or name == "layer_types" or NO_EFFECT.fullmatch(name):
            continue
        if (value := getattr(config, name)) != getattr(usual, name):
            yield f"{name} to {value}"
