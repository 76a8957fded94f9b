"""Qwen2, with biases; Qwen3, with norms on queries and keys; and Qwen3's mixture of experts."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from greenroom.models.experts import Experts, experts_per_token, top_softmax
from greenroom.models.families.llama import Mistral
from greenroom.models.layers import Attention
from greenroom.models.parts import Part, linear


class Qwen2(Mistral):
    implied = "use_sliding_window", "max_window_layers"

    def projections(self, name: str) -> list[Part]:
        *inward, out = super().projections(name)
        return [*(replace(part, biased=True) for part in inward), replace(out, biased=False)]


class Qwen3(Mistral):
    implied: tuple[str, ...] = Qwen2.implied

    def attention(self, name: str, layer: int) -> Attention:
        attention = Attention(self.build, self.heads(layer), *self.projections(name))
        attention.add_norms(f"{name}.q_norm", f"{name}.k_norm", self.config.rms_norm_eps)
        return attention


class Qwen3Moe(Qwen3):
    implied = "use_sliding_window", "intermediate_size"

    def mlp(self, block: str, layer: int) -> Callable[[Tensor], Tensor]:
        config, name, count = self.config, f"{block}.mlp", self.config.num_experts
        if layer in config.mlp_only_layers or not count or (layer + 1) % config.decoder_sparse_step:
            return super().mlp(block, layer)
        route = top_softmax(experts_per_token(config, count), config.norm_topk_prob)
        experts = [self.mlp_parts(f"{name}.experts.{expert}", config.moe_intermediate_size) for expert in range(count)]
        return Experts(self.build, self.activation, linear(f"{name}.gate", count, self.width), route, experts)
