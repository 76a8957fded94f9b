"""Sends tokens to their experts, and brings the results back together."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from greenroom.kernels.gpu.launch import ceil_div, kernel
from greenroom.kernels.interface import Groups

_PAIRS = tl.constexpr(2048)
_COLUMNS = 1024


@triton.jit
def _experts_of(choices: tl.tensor, pairs: tl.tensor, count: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    chosen = tl.load(choices + pairs, pairs < count)
    return tl.where(pairs < count, tl.where((chosen >= 0) & (chosen < EXPERTS), chosen, EXPERTS), EXPERTS + 1)


@kernel()
def _group(order: tl.tensor, starts: tl.tensor, choices: tl.tensor, count: tl.tensor, EXPERTS: tl.constexpr) -> None:
    """A program counts the pairs that come before its expert's, then lists its own."""
    expert, place = tl.program_id(0), 0
    for at in range(0, count, _PAIRS):
        place += tl.sum((_experts_of(choices, at + tl.arange(0, _PAIRS), count, EXPERTS) < expert).to(tl.int32))
    tl.store(starts + expert, place)
    for at in range(0, count, _PAIRS):
        pairs = at + tl.arange(0, _PAIRS)
        own = (_experts_of(choices, pairs, count, EXPERTS) == expert).to(tl.int32)
        tl.store(order + place + tl.cumsum(own, 0) - 1, pairs, own != 0)
        place += tl.sum(own)
    tl.store(starts + EXPERTS + 1, count, expert == EXPERTS)


def group(choices: Tensor, experts: int) -> Groups:
    groups = Groups(choices.new_empty(choices.numel()), choices.new_empty(experts + 2))
    _group((experts + 1,), *groups, choices, choices.numel(), experts, num_warps=8)
    return groups


@kernel("out", "pairs")
def _mix(
    out: tl.tensor, pairs: tl.tensor, weights: tl.tensor,
    CHOICES: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for choice in tl.static_range(CHOICES):
        pair = token * CHOICES + choice
        total += tl.load(pairs + pair * WIDTH + columns, columns < WIDTH).to(tl.float32) * tl.load(weights + pair)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


def mix(pairs: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    (tokens, choices), width = weights.shape, pairs.shape[1]
    out = pairs.new_empty((tokens, width), dtype=dtype)
    _mix((tokens, ceil_div(width, _COLUMNS)), out, pairs, weights, choices, width, _COLUMNS)
    return out
