"""Llama, which most other families are a few changes to."""

from collections.abc import Callable
from functools import cached_property

from torch import Tensor

from greenroom.kernels.interface import Activation, Batch, Heads
from greenroom.models.decoder import Block, Decoder
from greenroom.models.layers import Attention, Mlp, Norm, activation_named
from greenroom.models.parts import Part, linear
from greenroom.models.rotary import rotations_of


class Llama(Decoder):
    @property
    def head_size(self) -> int:
        return getattr(self.config, "head_dim", None) or self.width // self.config.num_attention_heads

    @property
    def activation(self) -> Activation:
        return activation_named(self.config.hidden_act)

    @cached_property
    def rotations(self) -> Tensor:
        return rotations_of(self.build, self.config, self.head_size)

    def window(self, layer: int) -> int:
        return 0

    def heads(self, layer: int) -> Heads:
        counts, size = (self.config.num_attention_heads, self.config.num_key_value_heads), self.head_size
        return Heads(*counts, size, size**-0.5, self.window(layer), rotations=self.rotations)

    def projections(self, name: str) -> list[Part]:
        """Of queries, keys and values, and back to the residual stream."""
        config, biased = self.config, getattr(self.config, "attention_bias", False)
        queries, keys = config.num_attention_heads * self.head_size, config.num_key_value_heads * self.head_size
        sizes = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        inward = [linear(f"{name}.{projection}", size, self.width, biased) for projection, size in sizes.items()]
        return [*inward, linear(f"{name}.o_proj", self.width, queries, biased)]

    def mlp_parts(self, name: str, units: int) -> list[Part]:
        biased = getattr(self.config, "mlp_bias", False)
        ups = [linear(f"{name}.{projection}", units, self.width, biased) for projection in ("gate_proj", "up_proj")]
        return [*ups, linear(f"{name}.down_proj", self.width, units, biased)]

    def norm(self, name: str) -> Norm:
        return Norm(self.build, name, self.width, self.config.rms_norm_eps)

    def attention(self, name: str, layer: int) -> Callable[[Tensor, list[Batch]], Tensor]:
        return Attention(self.build, self.heads(layer), *self.projections(name))

    def mlp(self, block: str, layer: int) -> Callable[[Tensor], Tensor]:
        return Mlp(self.build, self.activation, *self.mlp_parts(f"{block}.mlp", self.config.intermediate_size))

    def block(self, layer: int) -> Block:
        name = f"model.layers.{layer}"
        return Block(
            self.norm(f"{name}.input_layernorm"),
            self.attention(f"{name}.self_attn", layer),
            self.norm(f"{name}.post_attention_layernorm"),
            self.mlp(name, layer),
        )


class Mistral(Llama):
    def window(self, layer: int) -> int:
        return self.window_of(layer, "sliding_attention", self.config.sliding_window)
