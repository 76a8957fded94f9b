"""Log-probabilities: their way to the host, and those of prompts."""

import numpy as np
import torch
from torch import Tensor

from greenroom.kernels.interface import Kernels, Scores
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


class PromptScores:
    """Those of a whole prompt have one place. Small results kept between large logits would fragment the heap."""

    def __init__(self, end: int, alternatives: int, device: torch.device) -> None:
        self.alternatives = alternatives
        self.end = end  # the last position, which has no next token
        self.position = 0
        self._scores = Scores(
            logprob=torch.empty(end, device=device),
            rank=torch.empty(end, dtype=torch.int32, device=device),
            top_ids=torch.empty(end, alternatives, dtype=torch.int32, device=device),
            top_logprobs=torch.empty(end, alternatives, device=device),
        )
        self._download: Download | None = None

    def extend(self, part: Scores) -> None:
        count = len(part.logprob)
        for whole, own in zip(self._scores, part, strict=True):
            whole[self.position : self.position + count] = own
        self.position += count
        if self.position == self.end:
            self._download = Download(self._scores, part.logprob.device)

    def result(self) -> list[Logprobs]:
        return as_logprobs(self._download.wait()) if self._download else []


class PromptScorer:
    def __init__(self, kernels: Kernels, model: Model, tokens: Tensor, most_rows: int) -> None:
        """Logits are made `most_rows` at a time, so that they take no more memory than a step's own."""
        self._kernels, self._model, self._tokens, self._most_rows = kernels, model, tokens, most_rows
        self.open: dict[int, PromptScores] = {}  # by slot

    def admit(self, admission: Admission) -> None:
        self.open.pop(admission.slot, None)
        wanted = admission.params.prompt_logprobs
        if wanted is not None and len(admission.tokens) == 4 * admission.prompt_length:
            self.open[admission.slot] = PromptScores(admission.prompt_length - 1, wanted, self._kernels.device)

    @property
    def busy(self) -> bool:
        return any(scores.position < scores.end for scores in self.open.values())

    def score(self, hidden: Tensor, slots: np.ndarray, counts: np.ndarray) -> None:
        for slot, count, end in zip(slots.tolist(), counts.tolist(), counts.cumsum().tolist(), strict=True):
            if (scores := self.open.get(slot)) and scores.position < scores.end:
                for rows in hidden[end - count : end][: scores.end - scores.position].split(self._most_rows):
                    following = self._tokens[slot, scores.position + 1 :][: len(rows)]
                    scores.extend(self._kernels.score(self._model.head(rows), following, scores.alternatives))
