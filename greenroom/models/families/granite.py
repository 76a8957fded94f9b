"""Granite: Llama with four multipliers, and its mixture of experts."""

from dataclasses import replace

from torch import Tensor
from transformers import PreTrainedConfig

from greenroom.kernels.interface import Heads
from greenroom.models.builder import Builder
from greenroom.models.experts import Experts, experts_per_token, top_softmax
from greenroom.models.families.llama import Llama
from greenroom.models.layers import Norm
from greenroom.models.parts import linear, stacked


class Granite(Llama):
    """The residual stream is kept divided by the residual multiplier, which only the norms' epsilon can tell."""

    def __init__(self, build: Builder, config: PreTrainedConfig) -> None:
        super().__init__(build, config)
        self._embedding_scale = config.embedding_multiplier / config.residual_multiplier
        self._logits_scaling = config.logits_scaling

    def heads(self, layer: int) -> Heads:
        return replace(super().heads(layer), scale=self.config.attention_multiplier)

    def norm(self, name: str) -> Norm:
        return Norm(self.build, name, self.width, self.config.rms_norm_eps / self.config.residual_multiplier**2)

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        return super().embed(ids, positions).mul_(self._embedding_scale)

    def logits(self, hidden: Tensor) -> Tensor:
        return super().logits(hidden).div_(self._logits_scaling)


class GraniteMoe(Granite):
    def mlp(self, block: str, layer: int) -> Experts:
        name, count, units = f"{block}.block_sparse_moe", self.config.num_local_experts, self.config.intermediate_size
        ups = stacked(linear(f"{name}.input_linear", 2 * units, self.width), count)
        downs = stacked(linear(f"{name}.output_linear", self.width, units), count)
        experts = [[*up.split(units, units), down] for up, down in zip(ups, downs, strict=True)]
        route = top_softmax(experts_per_token(self.config, count))
        return Experts(self.build, self.activation, linear(f"{name}.router.layer", count, self.width), route, experts)
