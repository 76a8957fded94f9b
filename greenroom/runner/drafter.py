"""Drafts by a small model. It draws with the target's own noise, so that the two agree as often as they can."""

import numpy as np

from greenroom.kernels.interface import Draws, Kernels
from greenroom.models.model import Model
from greenroom.runner.inputs import Rows
from greenroom.runner.passes import Load, Passes
from greenroom.runner.slots import Slots


class Drafter:
    """Its layers are in the target's cache groups, so it needs no blocks of its own."""

    def __init__(self, kernels: Kernels, slots: Slots, model: Model, passes: Passes) -> None:
        self._kernels, self._slots, self._model, self._passes = kernels, slots, model, passes

    def draft(self, slots: np.ndarray, counts: np.ndarray, yields: np.ndarray) -> None:
        """Write the drafts into the sequences, and fill this model's cache for all that the step computes."""
        drafted, state = np.maximum(yields - 1, 0), self._slots
        for done in range(drafted.max()):
            own = slots[drafted > done]
            ones = np.ones_like(own)
            rows, load = Rows(own, done * ones, ones, 0 * ones), Load(len(own), False)
            prepared, (draw_slots,) = self._passes.prepare(rows, [load], False, [own])
            logits = self._model.head(self._passes.run(prepared)[: len(own)])
            draws = Draws(draw_slots, state.computed.index_select(0, draw_slots).add_(done + 1))
            state.sequences.tokens.index_put_(draws, self._kernels.sample(logits, draws, state.sequences))
        rest = Rows(slots, drafted, counts - drafted, 0 * slots)
        prepared, (none,) = self._passes.prepare(rest, [Load.of(rest.counts, 0 * slots)], False, [slots[:0]])
        self._passes.run(prepared, none)
