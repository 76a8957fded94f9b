"""The `Model` for a decoder that transformers implements, and what rules one out."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING, PreTrainedConfig

from greenroom.errors import ConfigError
from greenroom.kernels.interface import Batch, Heads
from greenroom.models.builder import Builder
from greenroom.models.checkpoint import plain_name
from greenroom.models.fallback.hosted import Hosted, holds_experts
from greenroom.models.fallback.probe import probe
from greenroom.models.fallback.weights import Weights
from greenroom.models.families import FAMILIES
from greenroom.models.model import Model
from greenroom.models.settings import ATTENTION_KINDS, ropes_of


class Fallback(Model):
    replayable = False  # transformers' code may read values on the host

    def __init__(self, build: Builder, config: PreTrainedConfig) -> None:
        self._kernels = build.kernels
        try:
            if build.pooling:
                raise ConfigError("only families that Greenroom has built in can embed or classify")
            self._hosted = Hosted(config)
            if obstacle := next(_obstacles_in_layers(self._hosted), None):
                raise ConfigError(obstacle)
            calls = probe(self._hosted, self.most_positions(config))
            weights = Weights(build, self._hosted)
            self._matrices = weights.declare()
        except Exception as error:  # whatever stops a dry run would stop a real one
            cause = error if isinstance(error, ConfigError) else f"a dry run of it failed with {error!r}"
            raise _refusal(config, cause) from error
        self._hosted.place(build.kernels.device)
        self._layers = [(call.heads, build.cache(call.heads)) for call in calls]
        self._pending: Iterator[tuple[Heads, Batch]] = iter(())
        for module, heads, sinks in calls:
            build.ignore(*(plain_name(f"{module}.{mask}") for mask in ("bias", "masked_bias")))  # in early files
            if sinks:
                build.floats([weights.stored(sinks)], partial(setattr, heads, "sinks"))

    @staticmethod
    def check(config: PreTrainedConfig) -> None:
        """Refuse what the config alone rules out."""
        if obstacle := next(_obstacles_in_config(config), None):
            raise _refusal(config, obstacle)

    @torch.no_grad()
    def hidden_states(self, inputs: Tensor, batches: list[Batch], rows: Tensor | None = None) -> Tensor:
        self._pending = ((heads, batches[group]) for heads, group in self._layers)
        hidden = self._hosted.hidden_states(self, inputs, batches[0].positions)
        return hidden if rows is None else hidden.index_select(0, rows)

    @torch.no_grad()
    def head(self, hidden: Tensor) -> Tensor:
        return _dense(self._hosted.logits(self, hidden))

    def linear(self, x: Tensor, weight: str) -> Tensor:
        return self._kernels.linear(_dense(x), self._matrices[weight])

    def embed(self, ids: Tensor, weight: str) -> Tensor:
        return self._kernels.embed(ids.int().contiguous(), self._matrices[weight]).float()

    def experts(self, module: Any, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        kernels, up, down = self._kernels, module.gate_up_proj, module.down_proj
        groups = kernels.group(choices.int().contiguous(), len(up))
        inner = module._apply_gate(kernels.grouped_linear(_dense(x), self._matrices[up.label], groups))
        outputs = kernels.grouped_linear(_dense(inner), self._matrices[down.label], groups)
        return kernels.mix(outputs, _dense(weights)).float()

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        (heads, batch), value_size = next(self._pending), v.shape[2]
        qkv = torch.cat([q, k, nn.functional.pad(v, (0, heads.head_size - value_size))], dim=1).flatten(1)
        out = self._kernels.attend(self._kernels.rotate_and_store(_dense(qkv), heads, batch), heads, batch)
        return _dense(out.view(q.shape)[..., :value_size])


def _dense(x: Tensor) -> Tensor:
    return x.float().contiguous()


def _refusal(config: PreTrainedConfig, cause: object) -> ConfigError:
    return ConfigError(f"This {config.model_type} model cannot be served: {cause}")


def _obstacles_in_config(config: PreTrainedConfig) -> Iterator[str]:
    if config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        yield "it has an encoder or cross-attention"
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        encoders = ", ".join(name for name, family in FAMILIES.items() if not family.causal)
        yield f"it is an encoder, and the only encoders that are implemented are {encoders}"
    if config.get_text_config() is not config:
        yield "its language model is one of several parts"
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        yield "transformers has no causal language model of that type"
    architecture = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if kinds := set(getattr(config, "layer_types", None) or ()) - ATTENTION_KINDS:
        yield f"it has {min(kinds)} layers"
    if not architecture._can_set_attn_implementation():
        yield "it does not use transformers' attention interface"
    for rope in ropes_of(config):
        if rope.get("rope_type") in ("dynamic", "longrope"):
            yield f"the rope type {rope['rope_type']} changes with the length, which cached keys cannot follow"
    if not getattr(config, "max_position_embeddings", None):
        yield "config.json has no max_position_embeddings"


def _obstacles_in_layers(hosted: Hosted) -> Iterator[str]:
    for name, module in hosted.model.named_modules():
        if isinstance(module, nn.Conv1d):
            yield f"{name} is a convolution"
        if holds_experts(module) and (
            module.has_bias or module.is_transposed or not module.has_gate or getattr(module, "has_post_expert_norm", 0)
        ):
            yield f"the experts in {name} are not plain gated MLPs"
    for name, weight in hosted.weights.items():
        if name not in hosted.matrices and (weight.dim() > 2 or (weight.dim() == 2 and ".experts." in name)):
            yield f"{name} is outside transformers' linear layers and its experts interface"
        if not weight.is_floating_point():
            yield f"{name} is a table of integers"
