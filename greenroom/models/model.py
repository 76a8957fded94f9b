"""What the runner needs of an architecture."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor
from transformers import PreTrainedConfig

from greenroom.kernels.interface import Batch
from greenroom.models.adapters import Adapters
from greenroom.models.builder import Builder


class Model(ABC):
    causal: ClassVar[bool] = True
    divisible: ClassVar[bool] = False  # among workers
    replayable: ClassVar[bool] = True  # as a graph
    adapters: Adapters | None = None
    caches: list[list[Tensor]]  # each cache group's layers, once it is loaded
    width: int  # of the residual stream, if it is divisible

    @abstractmethod
    def __init__(self, build: Builder, config: PreTrainedConfig) -> None: ...

    @abstractmethod
    def hidden_states(self, inputs: Tensor, batches: list[Batch], rows: Tensor | None = None) -> Tensor:
        """Those of `rows`, or of all. `batches` is by cache group.

        `inputs` are token ids; in a pair's second text, an encoder's have the vocabulary's size added. Between
        pipeline stages, both `inputs` and the result are the float32 residual stream.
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
