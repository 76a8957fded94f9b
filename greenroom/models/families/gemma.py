"""Gemma 3's text model: norms after attention and the MLP as well as before, and a rope for each kind of layer."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from greenroom.errors import ConfigError
from greenroom.kernels.interface import Activation, Heads
from greenroom.models.builder import Builder
from greenroom.models.decoder import Block
from greenroom.models.families.llama import Mistral
from greenroom.models.layers import Attention, Norm, activation_named, require
from greenroom.models.rotary import rotations_of

NORM_OFFSET = 1.0  # a norm's weight is stored as its difference from one


class Gemma3(Mistral):
    def __init__(self, build: Builder, config: PreTrainedConfig) -> None:
        # transformers does not apply this softcap, so there is no telling whether a checkpoint was tuned with it.
        require(config, attn_logit_softcapping=None, use_bidirectional_attention=False)
        if build.dtype is torch.float16 and build.kernels.device.type != "cpu":
            raise ConfigError("Gemma 3's activations overflow float16; use --dtype bfloat16")
        self._rotations: dict[str, Tensor] = {}
        super().__init__(build, config)
        self._embedding_scale = float(torch.tensor(self.width**0.5, dtype=build.dtype))  # rounded, as in training
        self._softcap = config.final_logit_softcapping
        build.ignore("vision_tower.", "multi_modal_projector.")

    @property
    def activation(self) -> Activation:
        return activation_named(self.config.hidden_activation, "hidden_activation")

    def heads(self, layer: int) -> Heads:
        config, window, kind = self.config, self.window(layer), self.config.layer_types[layer]
        if kind not in self._rotations:
            self._rotations[kind] = rotations_of(self.build, config, self.head_size, kind)
        counts, scale = (config.num_attention_heads, config.num_key_value_heads), config.query_pre_attn_scalar**-0.5
        return Heads(*counts, self.head_size, scale, window, rotations=self._rotations[kind])

    def norm(self, name: str) -> Norm:
        return Norm(self.build, name, self.width, self.config.rms_norm_eps, offset=NORM_OFFSET)

    def attention(self, name: str, layer: int) -> Attention:
        attention = Attention(self.build, self.heads(layer), *self.projections(name))
        attention.add_norms(f"{name}.q_norm", f"{name}.k_norm", self.config.rms_norm_eps, NORM_OFFSET)
        return attention

    def block(self, layer: int) -> Block:
        before_attention, attention, after_attention, mlp = super().block(layer)
        before_mlp, after_mlp = (
            self.norm(f"model.layers.{layer}.{at}_feedforward_layernorm") for at in ("pre", "post")
        )
        return Block(
            before_attention,
            lambda x, batches: after_attention(attention(x, batches)),
            before_mlp,
            lambda x: after_mlp(mlp(x)),
        )

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        return super().embed(ids, positions).mul_(self._embedding_scale)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = super().logits(hidden)
        if not self._softcap:
            return logits
        # In float32, the batch's size would decide how tanh is rounded.
        return logits.double().div_(self._softcap).tanh_().mul_(self._softcap).float()
