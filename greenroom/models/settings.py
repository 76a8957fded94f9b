"""Refuses a config.json that asks for something that its family's file does not implement."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from transformers import PreTrainedConfig

from greenroom.errors import ConfigError
from greenroom.models.families import FAMILIES

ATTENTION_KINDS = {"full_attention", "sliding_attention", "chunked_attention"}
NO_EFFECT = re.compile(
    # training
    r".*(dropout|pdrop|_loss_coef|jitter_noise)(_prob)?|initializer_range|pretraining_tp|output_.*|summary_.*"
    # how transformers computes, rather than what
    r"|use_cache|cache_implementation|return_dict|chunk_size_feed_forward|transformers_version"
    # read outside the model
    r"|architectures|dtype|.*_token_id|id2label|label2id|problem_type|max_position_embeddings|tie_word_embeddings"
)
ANY_ROPE_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"}
ROPE_KEYS = {
    "linear": {"factor"},
    "dynamic": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"},
    "longrope": {"factor", "attention_factor", "short_factor", "long_factor"},
}


def ropes_of(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """There is one set of parameters, or one for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [one for one in rope.values() if isinstance(one, dict)] or [rope]


@contextmanager
def every_setting_read(config: PreTrainedConfig) -> Iterator[None]:
    """Declare the whole model within this. A setting that is not at its default must be read meanwhile."""

    def noting(self: PreTrainedConfig, name: str) -> Any:
        read.add(kind.attribute_map.get(name, name))
        return kind.__getattribute__(self, name)

    if getattr(config, "is_heterogeneous", False):
        raise _refusal(config, "per_layer_config")
    kind: Any = type(config)
    read: set[str] = set()
    config.__class__ = type(kind.__name__, (kind,), {"__getattribute__": noting})
    try:
        yield
    finally:
        config.__class__ = kind
    if ignored := next(_ignored(config, read), None):
        raise _refusal(config, ignored)


def _refusal(config: PreTrainedConfig, setting: str) -> ConfigError:
    return ConfigError(f"config.json sets {setting}, which is not implemented for {config.model_type} models")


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
