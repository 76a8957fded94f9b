"""Llama, and the families that differ from it in a few numbers."""

from collections.abc import Callable

from torch import Tensor
from transformers import PreTrainedConfig

from greenroom.kernels.interface import Batch
from greenroom.models.builder import Builder
from greenroom.models.layers import Attention, GatedMlp, Norm, head_size_of, rotations_of
from greenroom.models.model import Model


class Llama(Model):
    def __init__(self, build: Builder, config: PreTrainedConfig) -> None:
        self.kernels, self.config = build.kernels, config
        self.rotations = rotations_of(build, config)
        self._embedding = build.matrix({"model.embed_tokens": config.vocab_size}, config.hidden_size)
        self._layers = [
            (
                self.norm(build, f"model.layers.{index}.input_layernorm"),
                Attention(
                    build, config, f"model.layers.{index}.self_attn", self.rotations, self.window(index), self.scale
                ),
                self.norm(build, f"model.layers.{index}.post_attention_layernorm"),
                self.mlp(build, f"model.layers.{index}"),
            )
            for index in range(config.num_hidden_layers)
        ]
        self._norm = self.norm(build, "model.norm")
        if build.pooling:
            build.ignore("lm_head.")
            labels = len(build.pooling.labels)
            self._head = build.matrix({"score": labels}, config.hidden_size) if labels else None
        elif config.tie_word_embeddings:
            self._head = self._embedding
        else:
            self._head = build.matrix({"lm_head": config.vocab_size}, config.hidden_size)
        if self._head:
            self._head.float32 = True

    @property
    def scale(self) -> float:
        return head_size_of(self.config) ** -0.5

    def window(self, layer: int) -> int:
        return 0

    def norm(self, build: Builder, name: str) -> Norm:
        return Norm(build, name, self.config.hidden_size, self.config.rms_norm_eps)

    def mlp(self, build: Builder, layer: str) -> Callable[[Tensor], Tensor]:
        return GatedMlp(build, self.config, f"{layer}.mlp")

    def embed(self, ids: Tensor) -> Tensor:
        return self.kernels.embed(ids, self._embedding)

    def hidden_states(self, ids: Tensor, batches: list[Batch], rows: Tensor | None = None) -> Tensor:
        residual, update = self.embed(ids), None
        for attention_norm, attention, mlp_norm, mlp in self._layers:
            update = attention(attention_norm(residual, update), batches)
            if rows is not None and attention is self._layers[-1][1]:  # the others have left their keys and values
                residual, update = residual.index_select(0, rows), update.index_select(0, rows)
                if not len(rows):
                    return update
            update = mlp(mlp_norm(residual, update))
        return self._norm(residual, update)

    def head(self, hidden: Tensor) -> Tensor:
        return self.kernels.linear(hidden, self._head) if self._head else hidden.float()


class Mistral(Llama):
    def window(self, layer: int) -> int:
        kinds = getattr(self.config, "layer_types", None)
        return 0 if kinds and kinds[layer] == "full_attention" else self.config.sliding_window or 0
