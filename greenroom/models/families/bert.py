"""BERT and RoBERTa encoders, for embeddings and classification."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from greenroom.errors import ConfigError
from greenroom.kernels.interface import Batch, Heads
from greenroom.models.builder import Builder
from greenroom.models.layers import Attention, Mlp, Norm, activation_named
from greenroom.models.model import Model
from greenroom.models.parts import linear

PROJECTIONS = "self.query", "self.key", "self.value", "output.dense"


class Layer:
    def __init__(self, build: Builder, config: PreTrainedConfig, name: str) -> None:
        hidden, inner, heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
        if hidden % (2 * heads):
            raise ConfigError("hidden_size must be num_attention_heads times an even number")
        self._attention = Attention(
            build,
            Heads(heads, heads, hidden // heads, (hidden // heads) ** -0.5, causal=False),
            *(linear(f"{name}.attention.{projection}", hidden, hidden, True) for projection in PROJECTIONS),
        )
        self._attention_norm = Norm(build, f"{name}.attention.output.LayerNorm", hidden, config.layer_norm_eps, True)
        up = linear(f"{name}.intermediate.dense", inner, hidden, True)
        self._mlp = Mlp(
            build, activation_named(config.hidden_act), up, linear(f"{name}.output.dense", hidden, inner, True)
        )
        self._mlp_norm = Norm(build, f"{name}.output.LayerNorm", hidden, config.layer_norm_eps, True)

    def __call__(self, x: Tensor, batches: list[Batch]) -> Tensor:
        x = self._attention_norm(x, self._attention(x, batches))
        return self._mlp_norm(x, self._mlp(x))


class Bert(Model):
    causal = False
    head_names = "pooler.dense", "classifier"

    def __init__(self, build: Builder, config: PreTrainedConfig) -> None:
        if getattr(config, "position_embedding_type", "absolute") != "absolute" or config.is_decoder:
            raise ConfigError("Only encoders with absolute positions are supported; see config.json")
        hidden, self._kernels, self._vocab_size = config.hidden_size, build.kernels, config.vocab_size
        self._pad = config.pad_token_id
        sizes = {
            "word": config.vocab_size,
            "token_type": config.type_vocab_size,
            "position": config.max_position_embeddings,
        }
        self._words, self._types, self._positions = (
            build.matrix(linear(f"embeddings.{kind}_embeddings", size, hidden)) for kind, size in sizes.items()
        )
        self._norm = Norm(build, "embeddings.LayerNorm", hidden, config.layer_norm_eps, True)
        self._layers = [Layer(build, config, f"encoder.layer.{index}") for index in range(config.num_hidden_layers)]
        build.ignore("embeddings.position_ids", "pooler.", "cls.", "lm_head.", "classifier.")
        self._classifier = []
        if build.pooling and build.pooling.labels:
            for name, size in zip(self.head_names, (hidden, len(build.pooling.labels)), strict=True):
                self._classifier.append(build.matrix(linear(name, size, hidden, True)))
                self._classifier[-1].float32 = True

    def hidden_states(self, inputs: Tensor, batches: list[Batch], rows: Tensor | None = None) -> Tensor:
        (batch,), embed = batches, self._kernels.embed
        types = (inputs // self._vocab_size).clamp_(max=self._types.outputs - 1)
        tokens = inputs % self._vocab_size
        x = embed(tokens, self._words).add_(embed(types, self._types))
        x = self._norm(x, embed(self._position_ids(tokens, batch.positions), self._positions))
        for layer in self._layers:
            x = layer(x, batches)
        return x if rows is None else x.index_select(0, rows)

    def _position_ids(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return positions

    def head(self, hidden: Tensor) -> Tensor:
        if not self._classifier:
            return hidden.float()
        dense, out = self._classifier
        # In float64, since torch's vector and scalar code round differently, and the batch decides which one runs.
        return self._kernels.linear(torch.tanh(self._kernels.linear(hidden, dense).double()).float(), out)


class Roberta(Bert):
    head_names = "classifier.dense", "classifier.out_proj"

    @staticmethod
    def most_positions(config: PreTrainedConfig) -> int:
        return config.max_position_embeddings - config.pad_token_id - 1

    def _position_ids(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """A pad token's position is its own id. The other tokens count on from there, and pass over pad tokens."""
        is_text = (tokens != self._pad).to(positions.dtype)
        counts = is_text.cumsum(0, dtype=positions.dtype)
        rows = torch.arange(len(tokens), device=tokens.device)
        first_rows = (rows - positions).clamp_(min=0)  # an encoder's sequences are whole in one step
        earlier_counts = (counts - is_text).index_select(0, first_rows)
        return (counts - earlier_counts) * is_text + self._pad
