"""From logits to tokens. Only the sequences that ask for an adjustment pay for it."""

import itertools
from concurrent import futures
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from greenroom.kernels.interface import Draws, Kernels
from greenroom.messages import Admission, Extra, ModelInfo, Result
from greenroom.runner.copies import Download, upload
from greenroom.runner.masks import Bits, Mask, MaskMaker
from greenroom.runner.scores import PromptScores, as_logprobs
from greenroom.runner.slots import Slots

NO_TOKEN = -1  # in a result, for a row of logits that are NaN
NAN_LOGITS = "The model's logits are NaN. Its weights may be damaged, or may overflow --dtype float16"
GRAMMAR_PATIENCE = 0.002  # then a sequence whose mask is late sits the step out


@dataclass(slots=True)
class Wishes:
    bias: tuple[np.ndarray, np.ndarray] | None
    end_ids: np.ndarray | None  # masked until `min_length`
    min_length: int
    penalized: bool
    logprobs: int | None
    mask: Mask | None
    guided: bool  # the mask depends on the output so far, and is not only a fixed list of allowed ids


class Sampled(Download):
    """A step's result, on its way to the host.

    It has the tokens, then where drafts were wrong if there were any, then the scores of the rows that want them.
    """

    def __init__(
        self, tensors: list[Tensor], device: torch.device, runs: list[range], rows: dict[int, Wishes], late: set[int]
    ) -> None:
        """`runs` are each sequence's rows, or none if each has one. Those that are `late` yield nothing."""
        super().__init__(tensors, device)
        self._runs, self._rows, self._late = runs, rows, late
        self.prompts: dict[int, PromptScores] = {}  # by row

    def result(self) -> Result:
        drawn, *rest = self.wait()
        tokens = drawn.tolist()
        if not (self._runs or self._rows or self._late or self.prompts or NO_TOKEN in tokens):
            return Result([[token] for token in tokens], {})
        wrong = rest.pop(0).tolist() if self._runs else []
        wanted = (row for row, wishes in self._rows.items() if wishes.logprobs is not None)
        scores, result = dict(zip(wanted, as_logprobs(rest) if rest else (), strict=True)), Result([], {})
        for entry, run in enumerate(self._runs or (range(row, row + 1) for row in range(len(tokens)))):
            end = run.start if run.start in self._late else 1 + next((row for row in run[:-1] if wrong[row]), run[-1])
            if NO_TOKEN in tokens[run.start : end]:
                result.tokens.append([0] * (end - run.start))  # the scheduler counts on them until it is aborted
                result.extras[entry] = Extra(error=NAN_LOGITS, is_servers_fault=True)
                continue
            result.tokens.append(tokens[run.start : end])
            if prompt := self.prompts.get(run.start):
                result.extras[entry] = Extra(prompt.result())
            for row in range(run.start, end) if (wishes := self._rows.get(run.start)) else ():
                assert wishes
                if wishes.logprobs is not None:
                    result.logprobs.setdefault(entry, []).append(scores[row].with_count(wishes.logprobs))
                if wishes.mask and (error := wishes.mask.take(tokens[row])):
                    result.extras[entry] = Extra(error=error)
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
            self._wishes[admission.slot] = Wishes(
                bias, end_ids, min_length, params.penalized, params.logprobs, mask, guided=admission.guide is not None
            )

    def has_masks(self, slots: list[int]) -> bool:
        return bool(self._wishes) and any(self._wishes[slot].mask for slot in slots if slot in self._wishes)

    def sample(self, logits: Tensor, draws: Draws, slots: list[int]) -> Sampled:
        """A sequence with a draft has a row for each of its tokens, and one more."""
        kernels, sequences = self._kernels, self._slots.sequences
        rows = {row: self._wishes[slot] for row, slot in enumerate(slots) if slot in self._wishes}
        runs = _runs(slots) if len(set(slots)) < len(slots) else []
        drafts = sequences.tokens[draws] if runs else None
        # A hidden state with a NaN spoils every logit, so one of each row is enough to look at.
        is_nan = logits[:, 0].isnan()
        late = self._withhold(rows, slots)
        masks = self._masks_of(rows, runs, drafts)
        self._forbid(logits, {row: bits.grammar for row, bits in masks.items()})
        wanted = {row: wishes.logprobs for row, wishes in rows.items() if wishes.logprobs is not None}
        if wanted:
            scored = self._upload(list(wanted))
            raw = logits.index_select(0, scored)
        self._forbid(logits, {row: bits.words for row, bits in masks.items()})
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
        wrong = [] if drafts is None else [self._take_back(draws, tokens != drafts)]
        scores = kernels.score(raw, tokens.index_select(0, scored), max(wanted.values())) if wanted else ()
        sampled = Sampled([tokens.masked_fill(is_nan, NO_TOKEN), *wrong, *scores], kernels.device, runs, rows, late)
        for row, slot in enumerate(slots if self._prompts else ()):
            if slot in self._prompts and row not in late:
                sampled.prompts[row] = self._prompts.pop(slot)
        return sampled

    def _take_back(self, draws: Draws, wrong: Tensor) -> Tensor:
        """What was computed from a wrong token on does not count."""
        ends = draws.lengths.masked_fill(~wrong, torch.iinfo(torch.int32).max)
        self._slots.computed.scatter_reduce_(0, draws.slots.long(), ends, "amin")
        return wrong

    def _masks_of(self, rows: dict[int, Wishes], runs: list[range], drafts: Tensor | None) -> dict[int, Bits]:
        """A row's mask needs the drafts only if its sequence is guided, and has drafted tokens before that row."""
        masks = {row: wishes.mask for row, wishes in rows.items() if wishes.mask}
        guided = [run for run in runs if len(run) > 1 and run.start in masks and rows[run.start].guided]
        guided_rows = {row for run in guided for row in run}
        bits = {row: mask.along([])[0] for row, mask in masks.items() if row not in guided_rows}
        if guided:
            assert drafts is not None
            bits |= self._masks_along_drafts(masks, guided, drafts)
        return bits

    def _masks_along_drafts(self, masks: dict[int, Mask], runs: list[range], drafts: Tensor) -> dict[int, Bits]:
        """Masks are made on the host, so this waits for the device to give it the drafted tokens.

        Where a draft's further masks are not to be had, its token is replaced by one that is never right.
        """
        tokens = drafts.tolist()
        bits, cuts = dict[int, Bits](), []
        for run in runs:
            own = masks[run.start].along(tokens[run.start : run[-1]])
            bits.update(zip(run, own, strict=False))
            cuts.append(run[len(own) - 1])
        drafts.index_fill_(0, self._upload(cuts).long(), -1)
        return bits

    def _withhold(self, rows: dict[int, Wishes], slots: list[int]) -> set[int]:
        """Take out the rows whose grammar's mask is not ready. Their last token will be computed again."""
        matchers = {row: own.mask.matcher for row, own in rows.items() if own.mask and own.mask.matcher}
        late = {row: matcher.pending for row, matcher in matchers.items() if not matcher.pending.done()}
        if not late:
            return set()
        _, pending = futures.wait(late.values(), GRAMMAR_PATIENCE)
        withheld = {row for row in late if late[row] in pending}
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


def _runs(slots: list[int]) -> list[range]:
    ends = itertools.accumulate((len(list(run)) for _, run in itertools.groupby(slots)), initial=0)
    return list(itertools.starmap(range, itertools.pairwise(ends)))
