"""Llama, and with a sliding window, Mistral."""

from torch import Tensor
from transformers import PreTrainedConfig

from greenroom.kernels.interface import Batch
from greenroom.models.builder import Builder
from greenroom.models.layers import Attention, GatedMlp, Norm, rotations_of


class Layer:
    def __init__(self, build: Builder, config: PreTrainedConfig, name: str, rotations: Tensor, window: int) -> None:
        self.attention_norm = Norm(build, config, f"{name}.input_layernorm")
        self.attention = Attention(build, config, f"{name}.self_attn", rotations, window)
        self.mlp_norm = Norm(build, config, f"{name}.post_attention_layernorm")
        self.mlp = GatedMlp(build, config, f"{name}.mlp")


class Llama:
    def __init__(self, build: Builder, config: PreTrainedConfig) -> None:
        self._kernels = build.kernels
        rotations = rotations_of(build, config)
        self._embedding = build.matrix({"model.embed_tokens": config.vocab_size}, config.hidden_size)
        self._layers = [
            Layer(build, config, f"model.layers.{index}", rotations, self.window_of(config, index))
            for index in range(config.num_hidden_layers)
        ]
        self._norm = Norm(build, config, "model.norm")
        tied = config.tie_word_embeddings
        self._head = self._embedding if tied else build.matrix({"lm_head": config.vocab_size}, config.hidden_size)
        self._head.float32 = True

    @staticmethod
    def window_of(config: PreTrainedConfig, layer: int) -> int:
        return 0

    def hidden_states(self, ids: Tensor, batches: list[Batch]) -> Tensor:
        residual, update = self._kernels.embed(ids, self._embedding), None
        for layer in self._layers:
            update = layer.attention(layer.attention_norm(residual, update), batches)
            update = layer.mlp(layer.mlp_norm(residual, update))
        return self._norm(residual, update)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._kernels.linear(hidden, self._head)


class Mistral(Llama):
    @staticmethod
    def window_of(config: PreTrainedConfig, layer: int) -> int:
        kinds = getattr(config, "layer_types", None)
        return 0 if kinds and kinds[layer] == "full_attention" else config.sliding_window or 0
