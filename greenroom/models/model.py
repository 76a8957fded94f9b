"""What the runner needs of an architecture."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor
from transformers import PreTrainedConfig

from greenroom.kernels.interface import Batch
from greenroom.models.builder import Builder


class Model(ABC):
    causal: ClassVar[bool] = True

    @abstractmethod
    def __init__(self, build: Builder, config: PreTrainedConfig) -> None: ...

    @abstractmethod
    def hidden_states(self, ids: Tensor, batches: list[Batch], rows: Tensor | None = None) -> Tensor:
        """Those of `rows`, or of all. `batches` is by cache group.

        In a pair's second text, an encoder's ids have the vocabulary's size added.
        """

    @abstractmethod
    def head(self, hidden: Tensor) -> Tensor:
        """In float32: the logits of tokens or of labels, or else embeddings."""

    @staticmethod
    def most_positions(config: PreTrainedConfig) -> int:
        most, rope = config.max_position_embeddings, getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "yarn":
            most = max(most, int(rope.get("original_max_position_embeddings", most) * (rope.get("factor") or 1)))
        return most
