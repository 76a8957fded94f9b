"""DeepSeek-V3: latent attention, and experts that are picked group first."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from greenroom.errors import ConfigError
from greenroom.kernels.interface import Heads
from greenroom.models.builder import Builder
from greenroom.models.experts import Experts, experts_per_token
from greenroom.models.families.llama import Llama
from greenroom.models.latent import Bottleneck, LatentAttention
from greenroom.models.layers import Mlp, Norm, require
from greenroom.models.parts import Stored, linear

BOTTLENECK_EPSILON = 1e-6  # whatever rms_norm_eps is


class GroupedRoute:
    """A bias steers the choice of experts, but not their weights."""

    def __init__(self, build: Builder, config: PreTrainedConfig, bias: str) -> None:
        count, self._groups, kept = config.n_routed_experts, config.n_group or 0, config.topk_group or 0
        if not 0 < kept <= self._groups <= count // 2 or count % self._groups:
            raise ConfigError("n_group in config.json must split the experts into topk_group or more equal groups")
        self._dropped, self._per_token = self._groups - kept, experts_per_token(config, count // self._groups * kept)
        self._renormalized, self._scale = config.norm_topk_prob, config.routed_scaling_factor
        self._bias = torch.empty(0)
        build.floats([Stored(bias, (count,))], partial(setattr, self, "_bias"))

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        scores = logits.double().sigmoid_()  # in float32, the batch's size would decide how it is rounded
        steered = scores + self._bias
        if self._dropped:
            groups = steered.unflatten(1, (self._groups, -1))
            worst = groups.topk(2).values.sum(2).topk(self._dropped, largest=False).indices
            groups.scatter_(1, worst[..., None].expand(-1, -1, groups.shape[2]), -torch.inf)
        choices = steered.topk(self._per_token).indices
        weights = scores.gather(1, choices)
        if self._renormalized:
            weights.div_(weights.sum(1, keepdim=True).add_(1e-20))
        return weights.mul_(self._scale).float(), choices


class DeepseekV3(Llama):
    implied = ("intermediate_size",)

    def __init__(self, build: Builder, config: PreTrainedConfig) -> None:
        require(config, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
        require(config, num_key_value_heads=config.num_attention_heads)
        super().__init__(build, config)
        drafting_layers = getattr(config, "num_nextn_predict_layers", 1)
        build.ignore(*(f"layers.{config.num_hidden_layers + extra}." for extra in range(drafting_layers)))

    def heads(self, layer: int) -> Heads:
        config, rope = self.config, self.config.rope_parameters
        count, size, sharpening = config.num_attention_heads, config.qk_nope_head_dim + config.qk_rope_head_dim, 1.0
        if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
            sharpening += 0.1 * rope["mscale_all_dim"] * math.log(max(1, rope["factor"]))
        return Heads(count, count, size, size**-0.5 * sharpening**2, rotations=self.rotations)

    def attention(self, name: str, layer: int) -> LatentAttention:
        def bottleneck(down: str, norm: str, rank: int, rotary: int) -> Bottleneck:
            part = linear(f"{name}.{down}", rank + rotary, self.width, config.attention_bias)
            return Bottleneck(part, Norm(self.build, f"{name}.{norm}", rank, BOTTLENECK_EPSILON))

        config, whole = self.config, self.heads(layer)
        count, query_rank, rank = whole.heads, config.q_lora_rank, config.kv_lora_rank
        return LatentAttention(
            self.build,
            whole,
            config.rope_interleave,
            bottleneck("q_a_proj", "q_a_layernorm", query_rank, 0) if query_rank else None,
            linear(
                f"{name}.{'q_b_proj' if query_rank else 'q_proj'}", count * whole.head_size, query_rank or self.width
            ),
            bottleneck("kv_a_proj_with_mqa", "kv_a_layernorm", rank, config.qk_rope_head_dim),
            linear(f"{name}.kv_b_proj", count * (config.qk_nope_head_dim + config.v_head_dim), rank),
            linear(f"{name}.o_proj", self.width, count * config.v_head_dim, config.attention_bias),
        )

    def mlp(self, block: str, layer: int) -> Callable[[Tensor], Tensor]:
        config, name, build = self.config, f"{block}.mlp", self.build
        if layer < config.first_k_dense_replace:
            return super().mlp(block, layer)
        count, units, shared = config.n_routed_experts, config.moe_intermediate_size, config.n_shared_experts
        return Experts(
            build,
            self.activation,
            linear(f"{name}.gate", count, self.width),
            GroupedRoute(build, config, f"{name}.gate.e_score_correction_bias"),
            [self.mlp_parts(f"{name}.experts.{expert}", units) for expert in range(count)],
            Mlp(build, self.activation, *self.mlp_parts(f"{name}.shared_experts", shared * units)) if shared else None,
        )
