"""The steps that kernels are checked and timed on: one for each size at which a kernel may go another way."""

from typing import NamedTuple

import torch

from greenroom.kernels.gpu import fused_attention
from greenroom.kernels.interface import halves

_MOST_TOKENS = 16384  # larger steps launch the same kernels
MOST_CONTEXT = 2048
_USUAL_PROMPT = 2048
_USUAL_CROWD = 256
_LEAST_GRAPH_TOKENS = 16


class Limits(NamedTuple):
    """Those of the server's steps."""

    tokens: int
    sequences: int
    max_len: int
    block_size: int
    cache_dtype: torch.dtype

    def as_reached(self) -> "Limits":
        """Without what no case reaches, so that a verdict still holds after the length is lowered to fit the cache."""
        tokens = min(self.tokens, _MOST_TOKENS)
        return self._replace(tokens=tokens, max_len=min(self.max_len, tokens + MOST_CONTEXT))


class StepShape(NamedTuple):
    counts: tuple[int, ...]  # each sequence's new tokens
    uncached: bool = False  # nothing comes before them
    graphed: bool = False  # as in a graph of mixed steps, empty sequences follow

    @property
    def tokens(self) -> int:
        return sum(self.counts)

    @property
    def is_mixed(self) -> bool:
        return 1 < len(self.counts) < self.tokens

    @property
    def title(self) -> str:
        sequences = f"{len(self.counts)} sequences" if len(self.counts) > 1 else "1 sequence"
        return f"{self.tokens} tokens in {sequences}" + (", as in a graph" if self.graphed else "")


def steps_within(limits: Limits, most_graph_tokens: int) -> list[StepShape]:
    """Those whose speed matters most come first, since tuning may run out of time."""
    most_tokens = limits.tokens
    most_sequences = min(limits.sequences, most_tokens)
    longest = min(most_tokens, limits.max_len - 1)
    prompt = min(longest, _USUAL_PROMPT)
    lengths = halves(min(longest, fused_attention.MOST_TIMED_TOKENS))
    graph_sizes = [size for size in halves(min(most_tokens, most_graph_tokens)) if size >= _LEAST_GRAPH_TOKENS]
    steps = [
        StepShape((1,)),
        StepShape((prompt,)),
        *(StepShape((length,), uncached=True) for length in lengths if length >= fused_attention.LEAST_TOKENS),
        StepShape((1,) * min(most_sequences, _USUAL_CROWD)),
        *(StepShape((1,) * sequences) for sequences in reversed(halves(most_sequences))),
        *(_mixed(tokens, prompt) for tokens in halves(most_tokens)),
        *(_mixed(tokens, prompt)._replace(graphed=True) for tokens in graph_sizes),
    ]
    return list(dict.fromkeys(steps))


def _mixed(tokens: int, longest: int) -> StepShape:
    """A sequence that decodes, one with a draft, and prompts."""
    counts = [1]
    while left := tokens - sum(counts):
        counts.append(min(left, longest, 3 if len(counts) == 1 else left))
    return StepShape(tuple(counts))
