"""From logits to tokens. Only the sequences that ask for an adjustment pay for it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from greenroom.kernels.interface import Draws, Kernels, Scores, Sequences
from greenroom.messages import Admission, Logprobs, Result
from greenroom.runner.transfer import Download, upload

LEAST_LOGPROB = -9999.0  # JSON has no infinity


@dataclass(slots=True)
class Extras:
    bias: tuple[Tensor, Tensor] | None
    end_ids: Tensor | None  # masked until `min_length`
    min_length: int
    penalized: bool
    logprobs: int | None


class Sampled(Download):
    """A step's result, on its way to the host."""

    def __init__(self, tokens: Tensor, scores: Scores | None, wanted: dict[int, int], device: torch.device) -> None:
        """`wanted` is the number of alternatives for each row that has scores."""
        super().__init__([tokens, *(scores or ())], device)
        self._wanted = wanted

    def result(self) -> Result:
        tokens, *scores = self.wait()
        logprobs = {}
        if scores:
            chosen, ranks, top_ids, top = scores
            columns = _finite(chosen), ranks.tolist(), top_ids.tolist(), _finite(top)
            for (row, count), logprob, rank, ids, others in zip(self._wanted.items(), *columns, strict=True):
                logprobs[row] = [Logprobs(logprob, rank, ids[:count], others[:count])]
        return Result([[token] for token in tokens.tolist()], logprobs)


class Sampler:
    def __init__(self, kernels: Kernels, sequences: Sequences) -> None:
        self._kernels, self._sequences = kernels, sequences
        self._extras: dict[int, Extras] = {}

    def admit(self, admission: Admission) -> None:
        params = admission.params
        bias = end_ids = None
        if params.logit_bias:
            bias = self._upload(list(params.logit_bias)), self._upload(list(params.logit_bias.values()), np.float32)
        if params.min_tokens and admission.end_ids:
            end_ids = self._upload(admission.end_ids)
        self._extras.pop(admission.slot, None)
        if bias or end_ids is not None or params.penalized or params.logprobs is not None:
            min_length = admission.prompt_length + params.min_tokens
            self._extras[admission.slot] = Extras(bias, end_ids, min_length, params.penalized, params.logprobs)

    def sample(self, logits: Tensor, draws: Draws, host_slots: list[int]) -> tuple[Tensor, Sampled]:
        rows = [(row, self._extras[slot]) for row, slot in enumerate(host_slots) if slot in self._extras]
        wanted = {row: extras.logprobs for row, extras in rows if extras.logprobs is not None}
        if wanted:
            scored = self._upload(list(wanted))
            raw = logits.index_select(0, scored)
        for row, extras in rows:
            if extras.bias:
                logits[row].index_add_(0, *extras.bias)
            if extras.end_ids is not None:
                too_soon = draws.lengths[row] < extras.min_length
                logits[row, extras.end_ids] = logits[row, extras.end_ids].masked_fill(too_soon, -torch.inf)
        if any(extras.penalized for _, extras in rows):
            self._kernels.penalize(logits, draws, self._sequences)
        tokens = self._kernels.sample(logits, draws, self._sequences)
        scores = self._kernels.score(raw, tokens.index_select(0, scored), max(wanted.values())) if wanted else None
        return tokens, Sampled(tokens, scores, wanted, self._kernels.device)

    def _upload(self, numbers: list, dtype: type = np.int32) -> Tensor:
        return upload(np.array(numbers, dtype), self._kernels.device)


def _finite(logprobs: Tensor) -> list:
    return logprobs.nan_to_num(LEAST_LOGPROB).clamp(min=LEAST_LOGPROB).tolist()
