"""Granite: Llama with four multipliers, and its mixture of experts."""

from collections.abc import Callable

from torch import Tensor

from greenroom.models.builder import Builder
from greenroom.models.layers import Experts, Norm, activation_of
from greenroom.models.llama import Llama


class Granite(Llama):
    """The residual stream is kept divided by the residual multiplier, which only the norms' epsilon can tell."""

    @property
    def scale(self) -> float:
        return self.config.attention_multiplier

    def norm(self, build: Builder, name: str) -> Norm:
        return Norm(build, name, self.config.hidden_size, self.config.rms_norm_eps / self.config.residual_multiplier**2)

    def embed(self, ids: Tensor) -> Tensor:
        return super().embed(ids).mul_(self.config.embedding_multiplier / self.config.residual_multiplier)

    def head(self, hidden: Tensor) -> Tensor:
        return super().head(hidden).div_(self.config.logits_scaling if self._head else 1)


class GraniteMoe(Granite):
    def mlp(self, build: Builder, layer: str) -> Callable[[Tensor], Tensor]:
        config, name = self.config, f"{layer}.block_sparse_moe"
        experts, hidden, inner = config.num_local_experts, config.hidden_size, config.intermediate_size
        return Experts(
            build.kernels,
            build.matrix({f"{name}.router.layer": experts}, hidden),
            build.matrix({f"{name}.input_linear": 2 * inner}, hidden, False, activation_of(config), experts=experts),
            build.matrix({f"{name}.output_linear": hidden}, inner, experts=experts),
            config.num_experts_per_tok,
        )
