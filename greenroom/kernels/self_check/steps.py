"""The steps that kernels are checked and timed on: one for each size at which a kernel may go another way."""

from typing import NamedTuple

import torch

from greenroom.kernels.gpu import fused_attention
from greenroom.kernels.interface import halves

_MOST_TOKENS = 16384  # larger steps launch the same kernels
_USUAL_PROMPT = 2048
_USUAL_CROWD = 256


class Limits(NamedTuple):
    """Those of the server's steps."""

    tokens: int
    sequences: int
    max_len: int
    block_size: int
    cache_dtype: torch.dtype


class StepShape(NamedTuple):
    counts: tuple[int, ...]  # each sequence's new tokens
    uncached: bool = False  # nothing comes before them

    @property
    def tokens(self) -> int:
        return sum(self.counts)

    @property
    def is_mixed(self) -> bool:
        return 1 < len(self.counts) < self.tokens

    @property
    def title(self) -> str:
        return f"{self.tokens} tokens in {len(self.counts)} sequence{'s' if len(self.counts) > 1 else ''}"


def steps_within(limits: Limits) -> list[StepShape]:
    """Those whose speed matters most come first, since tuning may run out of time."""
    most_tokens = min(limits.tokens, _MOST_TOKENS)
    most_sequences = min(limits.sequences, most_tokens)
    longest = min(most_tokens, limits.max_len - 1)
    prompt = min(longest, _USUAL_PROMPT)
    lengths = halves(min(longest, fused_attention.MOST_TIMED_TOKENS))
    steps = [
        StepShape((1,)),
        StepShape((prompt,)),
        StepShape((1,) * min(most_sequences, _USUAL_CROWD)),
        *(StepShape((length,), uncached=True) for length in lengths if length >= fused_attention.LEAST_TOKENS),
        *(StepShape((1,) * sequences) for sequences in reversed(halves(most_sequences))),
        *(_mixed(tokens, prompt) for tokens in halves(most_tokens)),
    ]
    return list(dict.fromkeys(steps))


def _mixed(tokens: int, longest: int) -> StepShape:
    """A sequence that decodes, one with a draft, and prompts."""
    counts = [1]
    while left := tokens - sum(counts):
        counts.append(min(left, longest, 3 if len(counts) == 1 else left))
    return StepShape(tuple(counts))
