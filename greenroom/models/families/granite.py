"""Granite: Llama with four multipliers, and its mixture of experts."""

from dataclasses import replace

from torch import Tensor

from greenroom.kernels.interface import Heads
from greenroom.models.experts import Experts, top_softmax
from greenroom.models.families.llama import Llama
from greenroom.models.layers import Norm
from greenroom.models.parts import linear, stacked


class Granite(Llama):
    """The residual stream is kept divided by the residual multiplier, which only the norms' epsilon can tell."""

    def heads(self, layer: int) -> Heads:
        return replace(super().heads(layer), scale=self.config.attention_multiplier)

    def norm(self, name: str) -> Norm:
        return Norm(self.build, name, self.width, self.config.rms_norm_eps / self.config.residual_multiplier**2)

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        return super().embed(ids, positions).mul_(self.config.embedding_multiplier / self.config.residual_multiplier)

    def logits(self, hidden: Tensor) -> Tensor:
        return super().logits(hidden).div_(self.config.logits_scaling)


class GraniteMoe(Granite):
    def mlp(self, block: str, layer: int) -> Experts:
        name, count, units = f"{block}.block_sparse_moe", self.config.num_local_experts, self.config.intermediate_size
        ups = stacked(linear(f"{name}.input_linear", 2 * units, self.width), count)
        downs = stacked(linear(f"{name}.output_linear", self.width, units), count)
        experts = [[*up.split(units, units), down] for up, down in zip(ups, downs, strict=True)]
        router, route = linear(f"{name}.router.layer", count, self.width), top_softmax(self.config.num_experts_per_tok)
        return Experts(self.build, self.activation, router, route, experts)
