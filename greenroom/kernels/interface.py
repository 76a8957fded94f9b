"""What a model and the sampler may ask of a device.

An activation is a contiguous [tokens, width] tensor. Its float type is the back end's choice: a kernel takes
float32 and whatever another kernel of that back end returned. Index tensors are int32. All that varies from
step to step is in tensors, and no kernel needs their values on the host, so a step can be replayed as a graph.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Activation = Literal["silu", "gelu_pytorch_tanh"]


@dataclass(slots=True)
class Matrix:
    """A weight of `outputs` x `inputs` in the layout that `Kernels.pack` gave it. It may be read-only memory."""

    packed: Tensor
    outputs: int
    inputs: int
    bias: Tensor | None = None  # float32 [outputs]


@dataclass(slots=True)
class Batch:
    """Where a step's tokens sit, for one cache group. A sequence's tokens are adjacent, at consecutive positions."""

    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: the row of `block_table` that belongs to the token's sequence
    starts: Tensor  # [sequences + 1]: each sequence's first token, then the token count
    block_table: Tensor  # [slots, blocks]. Entries behind a sliding window or past the last token are arbitrary.


@dataclass(slots=True)
class Sequences:
    """What sampling knows of each sequence, by slot."""

    tokens: Tensor  # [slots, max length]: the prompt, then the output
    length: Tensor  # tokens known, which is also the position of the one being sampled
    prompt_length: Tensor
    seed: Tensor  # int64
    top_k: Tensor  # 0 is off
    temperature: Tensor  # float32, as are the rest; 0 is greedy
    top_p: Tensor
    min_p: Tensor
    repetition_penalty: Tensor
    frequency_penalty: Tensor
    presence_penalty: Tensor


class Scores(NamedTuple):
    logprob: Tensor  # float32 [rows], of the given token
    rank: Tensor  # [rows]: one more than the number of likelier tokens
    top_ids: Tensor  # [rows, count], likeliest first, the lower id first in a tie
    top_logprobs: Tensor  # float32 [rows, count]


class Kernels(ABC):
    device = torch.device("cpu")

    def set_threads(self, threads: int) -> None:  # noqa: B027 (optional)
        """Use this many host threads from now on, if the back end has any."""

    @abstractmethod
    def pack(self, weight: Tensor, gated: bool = False) -> Tensor:
        """Lay out an [outputs, inputs] weight, keeping its precision. If `gated`, the gate's half comes first."""

    @abstractmethod
    def embed(self, ids: Tensor, matrix: Matrix) -> Tensor:
        """The given rows of a weight, as a residual stream."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """x @ weight.T + bias."""

    @abstractmethod
    def gated_linear(self, x: Tensor, matrix: Matrix, activation: Activation) -> Tensor:
        """activation(gate) * up, where gate and up are the halves of `linear`. The weight was packed as `gated`."""

    @abstractmethod
    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
        """Add `update` to `residual` in place, and return the sum's RMS norm times the float32 `weight`."""

    @abstractmethod
    def new_cache(self, blocks: int, block_size: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> Tensor:
        """One layer's keys and values. Blocks are the first dimension; the layout within one is the back end's."""

    @abstractmethod
    def rotate_and_store(self, qkv: Tensor, rotations: Tensor, cache: Tensor, batch: Batch, heads: int) -> Tensor:
        """Rotate queries and keys, write keys and values to the cache, and return the queries.

        A row of `qkv` is `heads` query heads, then the key heads, then the value heads. A row of the float32
        `rotations` is a position's cosines, then its sines; element i of a head pairs with i + head size / 2.
        """

    @abstractmethod
    def attend(self, queries: Tensor, cache: Tensor, batch: Batch, heads: int, scale: float, window: int) -> Tensor:
        """Causal attention over the cache. A token sees the last `window` positions, its own included; 0 is all."""

    @abstractmethod
    def penalize(self, logits: Tensor, slots: Tensor, sequences: Sequences) -> None:
        """Apply, in place, the repetition penalty (prompt and output), then frequency and presence (output only)."""

    @abstractmethod
    def sample(self, logits: Tensor, slots: Tensor, sequences: Sequences) -> Tensor:
        """Draw a token from each row of float32 `logits`, which may be overwritten.

        Temperature, min_p, top_k and top_p apply in that order, and tokens that tie at a cut all stay. The draw is
        the argmax after adding `reference.gumbel_noise`; greedy ties go to the lowest id. Whatever the logits
        hold, NaN and infinities included, the result is a valid id.
        """

    @abstractmethod
    def score(self, logits: Tensor, tokens: Tensor, count: int) -> Scores:
        """Log-probabilities of one given token, and of the `count` likeliest, for each row of float32 `logits`."""
