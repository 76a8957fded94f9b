"""GPT-2: learned positions, layer norms, and weights that are stored as inputs by outputs."""

from torch import Tensor
from transformers import PreTrainedConfig

from greenroom.errors import ConfigError
from greenroom.kernels.interface import Heads
from greenroom.models.builder import Builder
from greenroom.models.decoder import Block, Decoder
from greenroom.models.layers import Attention, Mlp, Norm, activation_named, require
from greenroom.models.parts import Part, linear


class Gpt2(Decoder):
    embedding_name, norm_name = "transformer.wte", "transformer.ln_f"
    implied = ("reorder_and_upcast_attn",)  # scores are always float32

    def __init__(self, build: Builder, config: PreTrainedConfig) -> None:
        require(config, add_cross_attention=False)
        if config.n_head < 1 or config.n_embd % config.n_head:
            raise ConfigError("n_head in config.json must divide n_embd")
        super().__init__(build, config)
        if self.stages.first:
            self._positions = build.matrix(linear("transformer.wpe", config.n_positions, self.width))

    def norm(self, name: str) -> Norm:
        return Norm(self.build, name, self.width, self.config.layer_norm_epsilon, centered=True)

    def block(self, layer: int) -> Block:
        def part(module: str, outputs: int, inputs: int) -> Part:
            return linear(f"{name}.{module}", outputs, inputs, biased=True, transposed=True)

        build, config, width, name = self.build, self.config, self.width, f"transformer.h.{layer}"
        size, units = width // config.n_head, config.n_inner or 4 * width
        scale = size**-0.5 if config.scale_attn_weights else 1.0
        scale /= layer + 1 if config.scale_attn_by_inverse_layer_idx else 1
        heads = Heads(config.n_head, config.n_head, size, scale)
        projections = [*part("attn.c_attn", 3 * width, width).split(*[width] * 3), part("attn.c_proj", width, width)]
        activation = activation_named(config.activation_function, "activation_function")
        build.ignore(f"h.{layer}.attn.bias", f"h.{layer}.attn.masked_bias")  # early files hold the causal mask
        return Block(
            self.norm(f"{name}.ln_1"),
            Attention(build, heads, *projections),
            self.norm(f"{name}.ln_2"),
            Mlp(build, activation, part("mlp.c_fc", units, width), part("mlp.c_proj", width, units)),
        )

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        return super().embed(ids, positions).add_(self.kernels.embed(positions, self._positions))
