"""Changes to logits before a draw."""

import torch
import triton.language as tl
from torch import Tensor

from greenroom.kernels.gpu.launch import ceil_div, kernel
from greenroom.kernels.interface import Draws, Sequences

_IDS = 4096
_TOKENS = tl.constexpr(1024)


@kernel("logits")
def _forbid(
    logits: tl.tensor, rows: tl.tensor, masks: tl.tensor, mask_stride: tl.tensor, SIZE: tl.constexpr, IDS: tl.constexpr
) -> None:
    index, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * IDS + tl.arange(0, IDS)
    words = tl.load(masks + index * mask_stride + ids // 32, ids < SIZE, -1)
    tl.store(logits + tl.load(rows + index).to(tl.int64) * SIZE + ids, float("-inf"), words >> ids % 32 & 1 == 0)


def forbid(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    size = logits.shape[1]
    _forbid((rows.shape[0], ceil_div(size, _IDS)), logits, rows, masks, masks.stride(0), size, _IDS, num_warps=8)


@kernel()
def _penalize(
    logits: tl.tensor, counts: tl.tensor, slots: tl.tensor, lengths: tl.tensor,
    tokens: tl.tensor, tokens_stride: tl.tensor, prompt_lengths: tl.tensor,
    repetitions: tl.tensor, frequencies: tl.tensor, presences: tl.tensor, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """`counts` is scratch, shaped as `logits` is. Only the entries of a sequence's own tokens are touched."""
    row = tl.program_id(0).to(tl.int64)
    slot, length = tl.load(slots + row), tl.load(lengths + row)
    repetition, frequency, presence = (
        tl.load(repetitions + slot),
        tl.load(frequencies + slot),
        tl.load(presences + slot),
    )
    if (repetition == 1) & (frequency == 0) & (presence == 0):
        return
    logits, counts, tokens = logits + row * SIZE, counts + row * SIZE, tokens + slot.to(tl.int64) * tokens_stride
    each = tl.arange(0, _TOKENS)
    for at in range(0, length, _TOKENS):
        tl.store(counts + tl.load(tokens + at + each, at + each < length, 0), 0, at + each < length)
    tl.debug_barrier()
    for at in range(tl.load(prompt_lengths + slot), length, _TOKENS):
        tl.atomic_add(counts + tl.load(tokens + at + each, at + each < length, 0), 1, at + each < length, "relaxed")
    tl.debug_barrier()
    for at in range(0, length, _TOKENS):
        live = at + each < length
        ids = tl.load(tokens + at + each, live, 0)
        # Of a token's occurrences, whichever gets the count applies the penalty.
        count = tl.atomic_xchg(counts + ids, -1, live, "relaxed")
        live &= count >= 0
        logit = tl.load(logits + ids, live, 0.0)
        logit = tl.where(logit > 0, logit / repetition, logit * repetition)
        tl.store(logits + ids, logit - tl.where(count > 0, frequency * count + presence, 0.0), live)


def penalize(logits: Tensor, draws: Draws, sequences: Sequences) -> None:
    rows, size = logits.shape
    _penalize(
        (rows,), logits, torch.empty_like(logits, dtype=torch.int32), *draws,
        sequences.tokens, sequences.tokens.stride(0), sequences.prompt_length,
        sequences.repetition_penalty, sequences.frequency_penalty, sequences.presence_penalty, size, num_warps=8,
    )  # fmt: skip
