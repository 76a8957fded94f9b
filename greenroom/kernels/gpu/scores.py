"""Log-probabilities. The likeliest tokens are taken one by one, each from the span that then has the best."""

import torch
import triton.language as tl
from torch import Tensor

from greenroom.kernels.gpu.launch import kernel
from greenroom.kernels.gpu.spans import (
    NO_ENTRY,
    SPAN,
    SPANS_PER_PROGRAM,
    count_spans,
    finite,
    from_entry,
    load_spans,
    to_entry,
)
from greenroom.kernels.interface import Scores


@kernel("logits", "bests", "weights", "likelier")
def _tally(
    logits: tl.tensor, tokens: tl.tensor, bests: tl.tensor, weights: tl.tensor, likelier: tl.tensor,
    SIZE: tl.constexpr, ROOM: tl.constexpr,
) -> None:  # fmt: skip
    row, spans = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPANS_PER_PROGRAM + tl.arange(0, SPANS_PER_PROGRAM)
    logits, places = logits + row * SIZE, row * ROOM + spans
    ids, x = load_spans(logits, spans, SIZE)
    best = tl.max(to_entry(x, ids), 1)
    tl.store(bests + places, best)
    tl.store(weights + places, tl.sum(tl.exp(x - from_entry(best)[0][:, None]), 1))
    tl.store(likelier + places, tl.sum((x > finite(tl.load(logits + tl.load(tokens + row)))).to(tl.int32), 1))


@kernel("logits", "bests", "weights", "likelier")
def _score(
    logprobs: tl.tensor, ranks: tl.tensor, top_ids: tl.tensor, top_logprobs: tl.tensor, count: tl.tensor,
    logits: tl.tensor, tokens: tl.tensor, bests: tl.tensor, weights: tl.tensor, likelier: tl.tensor,
    SIZE: tl.constexpr, ROOM: tl.constexpr,
) -> None:  # fmt: skip
    row, spans = tl.program_id(0).to(tl.int64), tl.arange(0, ROOM)
    logits, places, live = logits + row * SIZE, row * ROOM + spans, spans * SPAN < SIZE
    entries = tl.load(bests + places, live, NO_ENTRY)
    peak = from_entry(tl.max(entries))[0]
    shares = tl.load(weights + places, live, 0.0) * tl.exp(from_entry(entries)[0] - peak)
    log_total = tl.log(tl.sum(tl.where(live, shares, 0.0)))
    tl.store(logprobs + row, tl.load(logits + tl.load(tokens + row)) - peak - log_total)
    tl.store(ranks + row, 1 + tl.sum(tl.load(likelier + places, live, 0)))
    for place in range(count):
        best = tl.max(entries)
        token = from_entry(best)[1]
        tl.store(top_ids + row * count + place, token)
        tl.store(top_logprobs + row * count + place, tl.load(logits + token) - peak - log_total)
        ids, x = load_spans(logits, token // SPAN + tl.arange(0, 1), SIZE)
        others = to_entry(x, ids)
        entries = tl.where(spans == token // SPAN, tl.max(tl.where(others < best, others, NO_ENTRY)), entries)


def score(logits: Tensor, tokens: Tensor, count: int) -> Scores:
    rows, size = logits.shape
    (programs, room), count = count_spans(size), min(count, size)
    tallies = (logits.new_empty((rows, room), dtype=kind) for kind in (torch.int64, torch.float32, torch.int32))
    shared = logits, tokens, *tallies, size, room
    scores = Scores(
        logits.new_empty(rows), tokens.new_empty(rows), tokens.new_empty(rows, count), logits.new_empty(rows, count)
    )
    _tally((rows, programs), *shared, num_warps=8)
    _score((rows,), *scores, count, *shared)
    return scores
