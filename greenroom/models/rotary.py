"""Rotary position embeddings, as a table."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from greenroom.errors import ConfigError
from greenroom.models.builder import Builder

# The others change their frequencies with the sequence's length, which cached keys cannot follow.
FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def rotations_of(build: Builder, config: PreTrainedConfig, head_size: int, layer_type: str | None = None) -> Tensor:
    """[positions, elements that turn]: each position's cosines, then its sines."""
    rope: dict[str, Any] = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    if rope["rope_type"] not in FIXED_ROPE_TYPES:
        raise ConfigError(
            f"The rope type {rope['rope_type']} is not supported; these are: {', '.join(FIXED_ROPE_TYPES)}"
        )
    if rope.get("partial_rotary_factor", 1) != 1:
        raise ConfigError("partial_rotary_factor in config.json is not supported")
    if rope["rope_type"] == "default":
        frequencies, scale = 1 / rope["rope_theta"] ** (torch.arange(0, head_size, 2) / head_size), 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=layer_type)
    angles = torch.outer(torch.arange(build.max_len), frequencies)
    return (torch.cat([angles.cos(), angles.sin()], dim=1) * scale).to(build.kernels.device)
