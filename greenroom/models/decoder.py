"""What all decoders have in common: an embedding, blocks around a residual stream, a norm and a head."""

from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from transformers import PreTrainedConfig

from greenroom.errors import ConfigError
from greenroom.kernels.interface import Batch
from greenroom.models.builder import Builder
from greenroom.models.layers import Norm, Vocabulary
from greenroom.models.model import Model
from greenroom.models.parts import linear


class Block(NamedTuple):
    attention_norm: Norm
    attention: Callable[[Tensor, list[Batch]], Tensor]
    mlp_norm: Norm
    mlp: Callable[[Tensor], Tensor]


class Decoder(Model):
    """A worker builds only the blocks of its pipeline stage."""

    divisible = True
    embedding_name, norm_name = "model.embed_tokens", "model.norm"
    # Settings that are honoured even if no layer reads them: transformers derives others from them, or they are for
    # a kind of layer that a checkpoint may not have.
    implied: tuple[str, ...] = ()

    def __init__(self, build: Builder, config: PreTrainedConfig) -> None:
        def vocabulary(name: str) -> Vocabulary:
            return Vocabulary(build, linear(name, config.vocab_size, config.hidden_size))

        self.build, self.kernels, self.config, self.stages = build, build.kernels, config, build.team.stages
        self.width, tied = config.hidden_size, config.tie_word_embeddings
        for setting in self.implied:
            getattr(config, setting)  # one that is never read counts as not implemented
        if self.stages.first or (self.stages.last and tied and not build.pooling):
            self._embedding = vocabulary(self.embedding_name)
        self._blocks = [self.block(layer) for layer in self.stages.share(config.num_hidden_layers, "layers")]
        self.adapters = build.adapters if build.adapters.changes else None
        if not self.stages.last:
            return
        self._norm = self.norm(self.norm_name)
        if not build.pooling:
            self._head = self._embedding if tied else vocabulary("lm_head")
        elif build.pooling.labels:
            self._classifier = build.matrix(linear("score", len(build.pooling.labels), config.hidden_size))
            self._classifier.float32 = True
        build.ignore("lm_head.", "score.", "v_head.")  # heads for other tasks; the last is TRL's value head

    def window_of(self, layer: int, kind: str, size: int | None) -> int:
        """`size`, unless `layer_types` gives the layer full attention, or no sequence can be that long."""
        kinds = getattr(self.config, "layer_types", None)
        own = kinds[layer] if kinds else kind
        if own not in (kind, "full_attention"):
            raise ConfigError(f"{own} in config.json's layer_types is not supported")
        if size is not None and size < 0:
            raise ConfigError(f"The window for {kind} in config.json cannot be {size}")
        return size if own == kind and size and size < self.most_positions(self.config) else 0

    @abstractmethod
    def norm(self, name: str) -> Norm: ...

    @abstractmethod
    def block(self, layer: int) -> Block: ...

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        return self._embedding.embed(ids)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head.logits(hidden)

    def hidden_states(self, inputs: Tensor, batches: list[Batch], rows: Tensor | None = None) -> Tensor:
        residual, update = self.embed(inputs, batches[0].positions) if self.stages.first else inputs, None
        for block in self._blocks:
            update = block.attention(block.attention_norm(residual, update), batches)
            if rows is not None and block is self._blocks[-1]:  # the other rows have left their keys and values
                residual, update = residual.index_select(0, rows), update.index_select(0, rows)
                if not len(rows):
                    return update
                self.build.adapters.keep_rows(rows)
            update = block.mlp(block.mlp_norm(residual, update))
        assert update is not None
        return self._norm(residual, update) if self.stages.last else residual.add_(update)

    def head(self, hidden: Tensor) -> Tensor:
        if not self.build.pooling:
            return self.logits(hidden)
        return self.kernels.linear(hidden, self._classifier) if self.build.pooling.labels else hidden.float()
