"""Mixtures of experts."""

from collections.abc import Callable, Sequence

from torch import Tensor
from transformers import PreTrainedConfig

from greenroom.errors import ConfigError
from greenroom.kernels.interface import Activation
from greenroom.models.builder import Builder
from greenroom.models.layers import GRANULE, Mlp
from greenroom.models.parts import Part

# From a router's float32 logits to each token's weights and experts. A row's result must not depend on its batch.
Route = Callable[[Tensor], tuple[Tensor, Tensor]]


def top_softmax(per_token: int, renormalized: bool = True) -> Route:
    def route(logits: Tensor) -> tuple[Tensor, Tensor]:
        scores, choices = (logits if renormalized else logits.softmax(-1)).topk(per_token)
        return scores.softmax(-1) if renormalized else scores, choices

    return route


def experts_per_token(config: PreTrainedConfig, candidates: int) -> int:
    if not 0 < (config.num_experts_per_tok or 0) <= candidates:
        raise ConfigError(f"num_experts_per_tok in config.json must be from 1 to {candidates}, the experts on offer")
    return config.num_experts_per_tok


class Experts:
    """Each token goes through the gated MLPs that a router picks, and through the `shared` one."""

    def __init__(
        self,
        build: Builder,
        activation: Activation,
        router: Part,
        route: Route,
        experts: Sequence[Sequence[Part]],
        shared: Mlp | None = None,
    ) -> None:
        """Each expert is its gate, and its projections up and down."""
        if not experts:
            raise ConfigError("The number of experts in config.json must be positive")
        self._kernels, self._team, self._route, self._shared = build.kernels, build.team, route, shared
        self._own, units = range(len(experts)), range(len(experts[0][-1].columns))
        if self._team.experts:
            self._own = self._team.experts.share(len(experts), "experts")
        else:
            units = self._team.tensor.share(len(units), "units in an expert", GRANULE)
        kept = [experts[index] for index in self._own]
        self._router = build.matrix(router)
        self._up = build.matrices([(gate.take(units), up.take(units)) for gate, up, _ in kept], activation, gated=True)
        self._down = build.matrices([[down.take(columns=units)] for *_, down in kept])
        self._router.float32 = build.has_experts = True

    def weigh(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The experts' inputs, and the weights of their outputs."""
        return x, weights

    def __call__(self, x: Tensor) -> Tensor:
        kernels, ranks, counts = self._kernels, self._team.ranks, self._team.step_tokens
        everyones = ranks.join(x, counts, 0)
        weights, choices = self._route(kernels.linear(everyones, self._router))
        groups = kernels.group((choices - self._own.start if self._own.start else choices).int(), len(self._own))
        inputs, weights = self.weigh(everyones, weights)
        inner = kernels.grouped_linear(inputs, self._up, groups)
        term = kernels.mix(kernels.grouped_linear(inner, self._down, groups), weights)
        if ranks.size > 1:
            term = ranks.sum(term).narrow(0, sum(counts[: ranks.index]), len(x))
        return self._team.tensor.sum(term.add_(self._shared.own_term(x)) if self._shared else term)
