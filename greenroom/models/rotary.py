"""Rotary position embeddings, as a table."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from greenroom.errors import ConfigError
from greenroom.models.builder import Builder

# Cached keys cannot follow frequencies that change with a sequence's length. Those of "dynamic" change only past
# max_position_embeddings, which no request reaches. Those of "longrope" are the ones for the longest request.
ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic", "longrope")


def rotations_of(
    build: Builder, config: PreTrainedConfig, head_size: int, layer_type: str | None = None, partial: bool = False
) -> Tensor:
    """[positions, elements that turn]: each position's cosines, then its sines. If not `partial`, all must turn."""
    rope: dict[str, Any] = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    if rope["rope_type"] not in ROPE_TYPES:
        raise ConfigError(f"The rope type {rope['rope_type']} is not supported; these are: {', '.join(ROPE_TYPES)}")
    share = rope.get("partial_rotary_factor", 1)
    size = int(head_size * share)
    if share != 1 and not (partial and size in range(2, head_size, 2)):
        raise ConfigError(f"partial_rotary_factor {share} in config.json is not supported")
    if rope["rope_type"] == "default":
        frequencies, scale = 1 / rope["rope_theta"] ** (torch.arange(0, size, 2) / size), 1.0
    else:
        length = build.max_len if rope["rope_type"] == "longrope" else None
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, seq_len=length, layer_type=layer_type)
    angles = torch.outer(torch.arange(build.max_len), frequencies)
    return (torch.cat([angles.cos(), angles.sin()], dim=1) * scale).to(build.kernels.device)


def turning_rows(starts: Iterable[int], size: int, interleaved: bool) -> list[int]:
    """The `size` rows from each start, in the kernels' order. Where `interleaved`, neighbours turn together."""
    order = [*range(0, size, 2), *range(1, size, 2)] if interleaved else range(size)
    return [start + row for start in starts for row in order]
