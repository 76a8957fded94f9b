"""From logits to tokens. Only the sequences that ask for an adjustment pay for it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from greenroom.kernels.interface import Kernels, Sequences
from greenroom.messages import Admission, Logprobs

LEAST_LOGPROB = -9999.0  # JSON has no infinity


@dataclass(slots=True)
class Extras:
    bias: tuple[Tensor, Tensor] | None
    end_ids: Tensor | None  # masked until `min_length`
    min_length: int
    penalized: bool
    logprobs: int | None


class Sampler:
    def __init__(self, kernels: Kernels, sequences: Sequences) -> None:
        self._kernels, self._sequences = kernels, sequences
        self._extras: dict[int, Extras] = {}

    def admit(self, admission: Admission) -> None:
        params, device = admission.params, self._kernels.device
        bias = end_ids = None
        if params.logit_bias:
            ids, amounts = zip(*params.logit_bias.items(), strict=True)
            bias = torch.tensor(ids, device=device), torch.tensor(amounts, dtype=torch.float32, device=device)
        if params.min_tokens and admission.end_ids:
            end_ids = torch.tensor(admission.end_ids, device=device)
        self._extras.pop(admission.slot, None)
        if bias or end_ids is not None or params.penalized or params.logprobs is not None:
            min_length = admission.prompt_length + params.min_tokens
            self._extras[admission.slot] = Extras(bias, end_ids, min_length, params.penalized, params.logprobs)

    def sample(self, logits: Tensor, slots: Tensor, host_slots: list[int]) -> tuple[Tensor, dict[int, list[Logprobs]]]:
        rows = [(row, slot, self._extras[slot]) for row, slot in enumerate(host_slots) if slot in self._extras]
        wanted = {row: extras.logprobs for row, _, extras in rows if extras.logprobs is not None}
        raw = logits[list(wanted)] if wanted else None
        for row, slot, extras in rows:
            if extras.bias:
                logits[row].index_add_(0, *extras.bias)
            if extras.end_ids is not None:
                too_soon = self._sequences.length[slot] < extras.min_length
                logits[row, extras.end_ids] = logits[row, extras.end_ids].masked_fill(too_soon, -torch.inf)
        if any(extras.penalized for _, _, extras in rows):
            self._kernels.penalize(logits, slots, self._sequences)
        tokens = self._kernels.sample(logits, slots, self._sequences)
        return tokens, {} if raw is None else self._logprobs(raw, tokens[list(wanted)], wanted)

    def _logprobs(self, logits: Tensor, tokens: Tensor, wanted: dict[int, int]) -> dict[int, list[Logprobs]]:
        scores = self._kernels.score(logits, tokens, max(wanted.values()))
        columns = _finite(scores.logprob), scores.rank.tolist(), scores.top_ids.tolist(), _finite(scores.top_logprobs)
        return {
            row: [Logprobs(logprob, rank, ids[:count], top[:count])]
            for (row, count), logprob, rank, ids, top in zip(wanted.items(), *columns, strict=True)
        }


def _finite(logprobs: Tensor) -> list:
    return logprobs.nan_to_num(LEAST_LOGPROB).clamp(min=LEAST_LOGPROB).tolist()
