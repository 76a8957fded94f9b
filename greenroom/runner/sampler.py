"""From logits to tokens. Only the sequences that ask for an adjustment pay for it."""

from concurrent import futures
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from greenroom.kernels.interface import Draws, Kernels
from greenroom.messages import Admission, Extra, ModelInfo, Result
from greenroom.runner.masks import Mask, MaskMaker
from greenroom.runner.scores import PromptScores, as_logprobs
from greenroom.runner.slots import Slots
from greenroom.runner.transfer import Download, upload

GRAMMAR_PATIENCE = 0.002  # then a sequence whose mask is late sits the step out


@dataclass(slots=True)
class Wishes:
    bias: tuple[np.ndarray, np.ndarray] | None
    end_ids: np.ndarray | None  # masked until `min_length`
    min_length: int
    penalized: bool
    logprobs: int | None
    mask: Mask | None


class Sampled(Download):
    """A step's result, on its way to the host. It has the tokens, and then the scores of the rows that want them."""

    def __init__(
        self, tensors: list[Tensor], device: torch.device, rows: dict[int, Wishes], withheld: list[int]
    ) -> None:
        super().__init__(tensors, device)
        self._rows, self._withheld = rows, withheld
        self.prompts: dict[int, PromptScores] = {}

    def result(self) -> Result:
        drawn, *scores = self.wait()
        tokens, scored = drawn[:, None].tolist(), iter(as_logprobs(scores) if scores else ())
        result = Result(tokens, {}, extras={row: Extra(prompt.result()) for row, prompt in self.prompts.items()})
        for row, wishes in self._rows.items():
            if wishes.logprobs is not None:
                result.logprobs[row] = [logprobs := next(scored)]
                del logprobs.top_ids[wishes.logprobs :], logprobs.top_logprobs[wishes.logprobs :]
            if wishes.mask and (error := wishes.mask.take(tokens[row][0])):
                result.extras[row] = Extra(error=error)
        for row in self._withheld:
            tokens[row] = []
        return result


class Sampler:
    def __init__(self, kernels: Kernels, info: ModelInfo, slots: Slots, prompts: dict[int, PromptScores]) -> None:
        self._kernels, self._slots, self._prompts, self._masks = kernels, slots, prompts, MaskMaker(info)
        self._wishes: dict[int, Wishes] = {}

    def admit(self, admission: Admission) -> None:
        params, mask = admission.params, self._masks.make(admission)
        bias = end_ids = None
        if params.logit_bias:
            bias = np.fromiter(params.logit_bias, np.int32), np.fromiter(params.logit_bias.values(), np.float32)
        if params.min_tokens and admission.end_ids:
            end_ids = np.array(admission.end_ids, np.int32)
        if (old := self._wishes.pop(admission.slot, None)) and old.mask and old.mask.matcher:
            old.mask.matcher.pending.cancel()
        if bias or mask or end_ids is not None or params.penalized or params.logprobs is not None:
            min_length = admission.prompt_length + params.min_tokens
            self._wishes[admission.slot] = Wishes(bias, end_ids, min_length, params.penalized, params.logprobs, mask)

    def has_masks(self, slots: list[int]) -> bool:
        return bool(self._wishes) and any(self._wishes[slot].mask for slot in slots if slot in self._wishes)

    def sample(self, logits: Tensor, draws: Draws, slots: list[int]) -> Sampled:
        kernels, sequences = self._kernels, self._slots.sequences
        rows = {row: self._wishes[slot] for row, slot in enumerate(slots) if slot in self._wishes}
        withheld = self._withhold(rows, slots)
        masks = {row: wishes.mask for row, wishes in rows.items() if wishes.mask}
        self._forbid(logits, {row: mask.matcher.bits() for row, mask in masks.items() if mask.matcher})
        wanted = {row: wishes.logprobs for row, wishes in rows.items() if wishes.logprobs is not None}
        if wanted:
            scored = self._upload(list(wanted))
            raw = logits.index_select(0, scored)
        self._forbid(logits, {row: mask.word_bits() for row, mask in masks.items()})
        if biases := {row: wishes.bias for row, wishes in rows.items() if wishes.bias}:
            places = self._places({row: ids for row, (ids, _) in biases.items()})
            logits[places] += upload(np.concatenate([values for _, values in biases.values()]), kernels.device)
        if end_ids := {row: wishes.end_ids for row, wishes in rows.items() if wishes.end_ids is not None}:
            places = self._places(end_ids)
            least = self._upload([rows[row].min_length if row in rows else 0 for row in range(len(slots))])
            logits[places] = logits[places].masked_fill((draws.lengths < least)[places[0]], -torch.inf)
        if any(wishes.penalized for wishes in rows.values()):
            kernels.penalize(logits, draws, sequences)
        tokens = kernels.sample(logits, draws, sequences)
        sequences.tokens.index_put_(draws, tokens)
        scores = kernels.score(raw, tokens.index_select(0, scored), max(wanted.values())) if wanted else ()
        sampled = Sampled([tokens, *scores], kernels.device, rows, withheld)
        for row, slot in enumerate(slots if self._prompts else ()):
            if slot in self._prompts and row not in withheld:
                sampled.prompts[row] = self._prompts.pop(slot)
        return sampled

    def _withhold(self, rows: dict[int, Wishes], slots: list[int]) -> list[int]:
        """Take out the rows whose grammar's mask is not ready. Their last token will be computed again."""
        matchers = {row: own.mask.matcher for row, own in rows.items() if own.mask and own.mask.matcher}
        late = {row: matcher.pending for row, matcher in matchers.items() if not matcher.pending.done()}
        if not late:
            return []
        _, pending = futures.wait(late.values(), GRAMMAR_PATIENCE)
        withheld = [row for row in late if late[row] in pending]
        for row in withheld:
            del rows[row]
            self._slots.computed[slots[row]] -= 1
        return withheld

    def _forbid(self, logits: Tensor, bits: dict[int, np.ndarray | None]) -> None:
        if given := {row: own for row, own in bits.items() if own is not None}:
            self._kernels.forbid(logits, self._upload(list(given)), self._upload(list(given.values())))

    def _places(self, ids: dict[int, np.ndarray]) -> tuple[Tensor, ...]:
        """All rows' ids as one index, so that the launches do not grow with the batch."""
        rows = np.repeat(list(ids), [len(own) for own in ids.values()])
        return self._upload([rows, np.concatenate(list(ids.values()))]).unbind()

    def _upload(self, numbers: list) -> Tensor:
        return upload(np.array(numbers, np.int32), self._kernels.device)
