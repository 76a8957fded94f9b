"""Llama 4's text model: attention within chunks, some layers without positions, and experts that weigh their input."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from greenroom.errors import ConfigError
from greenroom.kernels.interface import Batch, Heads
from greenroom.models.builder import Builder
from greenroom.models.experts import Experts, experts_per_token
from greenroom.models.families.llama import Llama
from greenroom.models.layers import Attention, Mlp
from greenroom.models.parts import Part, linear, stacked
from greenroom.models.rotary import turning_rows


class TunedAttention(Attention):
    """It grows sharper with the position, so that it does not fade over a long context."""

    sharpness: Tensor  # [positions, 1]

    def queries(self, x: Tensor, batch: Batch) -> Tensor:
        return super().queries(x, batch).mul_(self.sharpness.index_select(0, batch.positions))


class InputWeightedExperts(Experts):
    def weigh(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        # In float32, the batch's size would decide how the sigmoid is rounded.
        shares = weights.double().sigmoid_().float()
        return (x[:, None] * shares[..., None]).flatten(0, 1), torch.ones_like(weights)


class Llama4(Llama):
    implied = (
        "no_rope_layer_interval", "interleave_moe_layer_step", "intermediate_size_mlp", "use_qk_norm",
        "attn_temperature_tuning", "floor_scale", "attn_scale",
    )  # fmt: skip

    def __init__(self, build: Builder, config: PreTrainedConfig) -> None:
        super().__init__(build, config)
        build.ignore("vision_model.", "multi_modal_projector.")

    @cached_property
    def sharpness(self) -> Tensor:
        floors = (torch.arange(self.build.max_len)[:, None] + 1) // self.config.floor_scale
        return (floors.float().log1p() * self.config.attn_scale + 1).to(self.kernels.device)

    def heads(self, layer: int) -> Heads:
        config = self.config
        chunk = self.window_of(layer, "chunked_attention", config.attention_chunk_size)
        heads = replace(super().heads(layer), window=chunk, chunked=chunk > 0)
        if not config.no_rope_layers[layer]:  # despite its name, it marks the layers that have rope
            return replace(heads, rotations=None)
        if not config.use_qk_norm:
            return heads
        # The norm follows the rotation. The kernels' comes first, which is the same unless the rotation also scales.
        if (kind := config.rope_parameters["rope_type"]) in ("yarn", "longrope"):
            raise ConfigError(f"use_qk_norm in config.json is not supported with the rope type {kind}")
        ones = torch.ones(2, self.head_size, device=self.kernels.device)
        return replace(heads, norms=ones, epsilon=config.rms_norm_eps)

    def projections(self, name: str) -> list[Part]:
        *turning, values, out = super().projections(name)
        size = self.head_size
        return [*(part.take(turning_rows(part.rows[::size], size, interleaved=True)) for part in turning), values, out]

    def attention(self, name: str, layer: int) -> Callable[[Tensor, list[Batch]], Tensor]:
        if self.config.no_rope_layers[layer] or not self.config.attn_temperature_tuning:
            return super().attention(name, layer)
        attention = TunedAttention(self.build, self.heads(layer), *self.projections(name))
        attention.sharpness = self.sharpness
        return attention

    def mlp(self, block: str, layer: int) -> Callable[[Tensor], Tensor]:
        def stack(module: str, outputs: int, inputs: int) -> list[Part]:
            return stacked(linear(f"{name}.experts.{module}", outputs, inputs, transposed=True), count, bare=True)

        build, config, name = self.build, self.config, f"{block}.feed_forward"
        if layer not in config.moe_layers:
            return Mlp(build, self.activation, *self.mlp_parts(name, config.intermediate_size_mlp))
        count, units = config.num_local_experts, config.intermediate_size
        ups, downs = stack("gate_up_proj", 2 * units, self.width), stack("down_proj", self.width, units)
        experts = [[*up.split(units, units), down] for up, down in zip(ups, downs, strict=True)]
        router, chosen = linear(f"{name}.router", count, self.width), experts_per_token(config, count)
        shared = Mlp(build, self.activation, *self.mlp_parts(f"{name}.shared_expert", units))
        return InputWeightedExperts(build, self.activation, router, lambda row: row.topk(chosen), experts, shared)
