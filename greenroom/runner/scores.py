"""Log-probabilities: their way to the host, and those of prompts."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from greenroom.kernels.interface import Kernels
from greenroom.messages import Admission, Logprobs
from greenroom.models.model import Model
from greenroom.runner.copies import Download

LEAST_LOGPROB = -9999.0  # JSON has no infinity


def as_logprobs(scores: list[Tensor]) -> list[Logprobs]:
    """From the tensors of a `Scores`, on the host."""
    chosen, ranks, top_ids, top = scores
    return list(map(Logprobs, _finite(chosen).tolist(), ranks.tolist(), _packed(top_ids.int()), _packed(_finite(top))))


def _finite(logprobs: Tensor) -> Tensor:
    return logprobs.nan_to_num(LEAST_LOGPROB).clamp(min=LEAST_LOGPROB)


def _packed(rows: Tensor) -> list[bytes]:
    return [row.tobytes() for row in rows.numpy()]


@dataclass(slots=True)
class PromptScores:
    alternatives: int
    end: int  # the last position, which has no next token
    position: int = 0
    parts: list[Download] = field(default_factory=list)

    def result(self) -> list[Logprobs]:
        return [logprobs for part in self.parts for logprobs in as_logprobs(part.wait())]


class PromptScorer:
    def __init__(self, kernels: Kernels, model: Model, tokens: Tensor, most_rows: int) -> None:
        """Logits are made `most_rows` at a time, so that they take no more memory than a step's own."""
        self._kernels, self._model, self._tokens, self._most_rows = kernels, model, tokens, most_rows
        self.open: dict[int, PromptScores] = {}  # by slot

    def admit(self, admission: Admission) -> None:
        self.open.pop(admission.slot, None)
        wanted = admission.params.prompt_logprobs
        if wanted is not None and len(admission.tokens) == 4 * admission.prompt_length:
            self.open[admission.slot] = PromptScores(wanted, admission.prompt_length - 1)

    @property
    def busy(self) -> bool:
        return any(scores.position < scores.end for scores in self.open.values())

    def score(self, hidden: Tensor, slots: np.ndarray, counts: np.ndarray) -> None:
        for slot, count, end in zip(slots.tolist(), counts.tolist(), counts.cumsum().tolist(), strict=True):
            if (scores := self.open.get(slot)) and scores.position < scores.end:
                for rows in hidden[end - count : end][: scores.end - scores.position].split(self._most_rows):
                    following = self._tokens[slot, scores.position + 1 :][: len(rows)]
                    part = self._kernels.score(self._model.head(rows), following, scores.alternatives)
                    scores.parts.append(Download(part, self._kernels.device))
                    scores.position += len(rows)
