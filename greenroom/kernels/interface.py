"""What a model and the sampler may ask of a device.

An activation is a contiguous [tokens, width] tensor. Its float type is the back end's choice: a kernel takes
float32 and whatever another kernel of that back end returned. Index tensors are int32. All that varies from
step to step is in tensors, and no kernel needs their values on the host, so a step can be replayed as a graph.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from greenroom.kernels.quantized import Coding, Quantized

# clamped_silu is gpt-oss's, and always gated; see `reference.activate`.
Activation = Literal["silu", "gelu", "gelu_tanh", "clamped_silu"]
Step = Callable[[], Tensor]  # a forward pass whose inputs are at fixed addresses


def halves(most: int) -> list[int]:
    """`most`, and each half of it down to 1. Kernels change their ways only at powers of two, so these meet all."""
    return list(dict.fromkeys(-(-most >> halvings) for halvings in range(most.bit_length() + 1)))


def is_out_of_memory(error: BaseException) -> bool:
    """cuBLAS, graphs and loading a kernel each have their own way to say it."""
    return isinstance(error, torch.OutOfMemoryError) or bool(re.search("out of memory|ALLOC_FAILED", str(error)))


@dataclass(slots=True)
class Matrix:
    """A weight of `outputs` x `inputs`, or one for each expert, as `Kernels.pack` gave it. It may be read-only."""

    packed: Tensor
    outputs: int
    inputs: int
    bias: Tensor | None = None  # float32 [outputs], or [experts, outputs]
    activation: Activation | None = None
    gated: bool = False  # the result is half as wide: activation(first half) * second half
    float32: bool = False  # the result must be float32, as logits are
    coding: Coding | None = None  # if it came from `Kernels.pack_quantized`
    permutation: Tensor | None = None  # int64 [inputs] or [experts, inputs]: each one's column of `x`, which may repeat

    @property
    def width(self) -> int:
        return self.outputs // 2 if self.gated else self.outputs

    def arranged(self, x: Tensor, groups: "Groups | None" = None) -> Tensor:
        """`x` with its columns in the weight's order. Experts have their own orders, so each pair gets a row."""
        if self.permutation is None:
            return x
        if groups is None:
            return x.index_select(1, self.permutation)
        experts = torch.searchsorted(groups.starts[1:-2], groups.order.argsort(), right=True)
        columns = self.permutation.index_select(0, experts).view(len(x), -1)
        return x.gather(1, columns).view(-1, self.inputs)


@dataclass(slots=True)
class Norm:
    weight: Tensor  # float32, as is the bias
    epsilon: float
    bias: Tensor | None = None
    centered: bool = False  # a layer norm, rather than an RMS norm


@dataclass(slots=True)
class Heads:
    """One layer's attention."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int = 0  # a token sees this many positions, its own included; 0 is all
    chunked: bool = False  # the window starts at a multiple of its size, rather than sliding
    causal: bool = True  # if not, a token sees its whole sequence, which is all in this step, and there is no window
    latent: bool = False  # the values are the keys, and are not part of `qkv`
    softcap: float = 0.0  # scaled scores become softcap * tanh(score / softcap)
    sinks: Tensor | None = None  # float32 [heads]: one more scaled score, whose value is zero
    norms: Tensor | None = None  # float32 [2, head size]: weights of an RMS norm on each query, and each key
    epsilon: float = 0.0
    # float32 [positions, n]: cosines, then sines. After the norm, element i < n / 2 turns with i + n / 2.
    rotations: Tensor | None = None
    cache: Tensor = field(default_factory=Tensor)


class Prompt(NamedTuple):
    """A sequence's place in a batch."""

    sequence: int
    first_token: int
    length: int


@dataclass(slots=True)
class Batch:
    """Where a step's tokens sit, for one cache group. A sequence's tokens are adjacent, at consecutive positions."""

    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: the row of `block_table` that belongs to the token's sequence
    starts: Tensor  # [sequences + 1]: each sequence's first token, then the token count
    block_table: Tensor  # [slots, blocks]. Entries behind a sliding window or past the last token are arbitrary.
    uncached: Sequence[Prompt] = ()  # in order, some or all of the sequences that start at position 0
    # For a graph of mixed steps: any sequence may be empty, and at most this many have several tokens.
    most_prompts: int = 0


class Groups(NamedTuple):
    """A step's (token, choice of expert) pairs, by expert. Pairs whose expert is not here come last."""

    order: Tensor  # [pairs]: the pairs' numbers, in any order within an expert
    starts: Tensor  # [experts + 2]: where each expert's pairs start in `order`, then the rest, then the pair count


@dataclass(slots=True)
class Sequences:
    """What sampling knows of each sequence, by slot."""

    tokens: Tensor  # [slots, max length]: the prompt, then the output
    prompt_length: Tensor
    seed: Tensor  # int64
    top_k: Tensor  # 0 is off
    temperature: Tensor  # float32, as are the rest; 0 is greedy
    top_p: Tensor
    min_p: Tensor
    repetition_penalty: Tensor
    frequency_penalty: Tensor
    presence_penalty: Tensor


class Draws(NamedTuple):
    """What each row of logits is for. Several rows may belong to one slot."""

    slots: Tensor
    lengths: Tensor  # tokens before the one that is drawn


class Scores(NamedTuple):
    logprob: Tensor  # float32 [rows], of the given token
    rank: Tensor  # [rows]: one more than the number of likelier tokens
    top_ids: Tensor  # [rows, count], likeliest first, the lower id first in a tie
    top_logprobs: Tensor  # float32 [rows, count]


class Workers:
    """All that share a model, which must run its steps in the same way. This one stands for a worker that is alone."""

    def exchange(self, own: bytes) -> list[bytes]:
        """Each worker's, in the same order on all of them. It waits for the others, and uses no device."""
        return [own]

    def finish_collectives(self) -> None:
        """Wait until NCCL's watchdog has let go of every collective so far."""


class Kernels(ABC):
    device = torch.device("cpu")
    batch_invariant = False
    needs_self_check = False
    mixed_graph_tokens = 0  # the most in a graph that has prompt tokens too; see `Batch.most_prompts`
    workers = Workers()

    def set_threads(self, threads: int) -> None:  # noqa: B027 (optional)
        """Use this many host threads from now on, if the back end has any."""

    def graph_size(self, tokens: int) -> int:
        """The size that a decoding step is padded to, so that few graphs serve all steps."""
        return tokens

    def capture(self, step: Step, probe: Callable[[], None] = lambda: None) -> Step:
        """A quicker way to call `step`, whose result holds until the next graph runs. `step` may be run meanwhile.

        `probe` gives the step other inputs, on which the quicker way may be tried.
        """
        return step

    def interpose(self, call: Callable[[], None]) -> None:
        """Make a call that works on tensors in place, as a collective does, here and in each replay of this step."""
        call()

    @abstractmethod
    def pack(self, weight: Tensor, gated: bool = False) -> Tensor:
        """Lay out an [outputs, inputs] or [experts, outputs, inputs] weight on the device, keeping its precision."""

    def pack_quantized(self, weight: Quantized, gated: bool = False) -> Tensor:
        """Like `pack`, and as one tensor too, but it stays small. Experts' results are stacked."""
        return self.pack(weight.values(), gated)

    def packed_bytes(self, outputs: int, inputs: int, precision: torch.dtype | Coding, gated: bool = False) -> int:
        """The size of what `pack` or `pack_quantized` returns for one such weight, padding included."""
        return outputs * inputs * (torch.float32 if isinstance(precision, Coding) else precision).itemsize

    @abstractmethod
    def embed(self, ids: Tensor, matrix: Matrix) -> Tensor:
        """The given rows of a weight, as a residual stream."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, addend: Tensor | None = None) -> Tensor:
        """x @ weight.T + bias + addend, and then the activation."""

    @abstractmethod
    def group(self, choices: Tensor, experts: int) -> Groups:
        """Sort [tokens, choices per token] by expert. A choice may be negative or too high."""

    @abstractmethod
    def grouped_linear(self, x: Tensor, matrix: Matrix, groups: Groups) -> Tensor:
        """A row for each pair: `linear` by its expert, or zeros. `x` has a row for each token, or for each pair.

        The weights of an expert that no pair chose are not read.
        """

    @abstractmethod
    def mix(self, pairs: Tensor, weights: Tensor) -> Tensor:
        """For each token, the sum of its rows of `pairs` times the float32 [tokens, choices per token] `weights`."""

    @abstractmethod
    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        """Add `update` to `residual` in place, and return the sum's norm."""

    @abstractmethod
    def new_cache(self, blocks: int, block_size: int, heads: Heads, dtype: torch.dtype) -> Tensor:
        """One layer's keys and values. Blocks are the first dimension; the layout within one is the back end's."""

    @abstractmethod
    def rotate_and_store(self, qkv: Tensor, heads: Heads, batch: Batch) -> Tensor:
        """Norm and rotate queries and keys, write keys and values to the cache, and return the queries.

        A row of `qkv` is the query heads, then the key heads, then the value heads.
        """

    @abstractmethod
    def attend(self, queries: Tensor, heads: Heads, batch: Batch) -> Tensor:
        """Attention over the cache. What a token may not see can hold anything, NaN included."""

    @abstractmethod
    def forbid(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        """In row `rows[r]`, set logit t to minus infinity unless bit t % 32 of `masks[r, t // 32]` is set."""

    @abstractmethod
    def penalize(self, logits: Tensor, draws: Draws, sequences: Sequences) -> None:
        """Apply, in place, the repetition penalty (prompt and output), then frequency and presence (output only)."""

    @abstractmethod
    def sample(self, logits: Tensor, draws: Draws, sequences: Sequences) -> Tensor:
        """Draw a token from each row of float32 `logits`, which may be overwritten.

        Temperature, min_p, top_k and top_p apply in that order, and tokens that tie at a cut all stay. The draw is
        the argmax after adding `reference.gumbel_noise`; greedy ties go to the lowest id. Whatever the logits
        hold, NaN and infinities included, the result is a valid id.
        """

    @abstractmethod
    def score(self, logits: Tensor, tokens: Tensor, count: int) -> Scores:
        """Log-probabilities of one given token, and of the `count` likeliest, for each row of float32 `logits`."""
