"""A step's inputs. They go up in one copy, and those of the model to a fixed address, where a graph finds them."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from greenroom.kernels.interface import Prompt
from greenroom.runner.copies import upload


class Inputs(NamedTuple):
    token_slots: Tensor
    offsets: Tensor  # from the sequence's first token that is not computed: only the device knows where that is
    starts: Tensor
    slots: Tensor
    counts: Tensor


class Rows(NamedTuple):
    """Runs of tokens, on the host."""

    slots: np.ndarray
    skips: np.ndarray  # tokens between those that are computed and the run
    counts: np.ndarray
    advances: np.ndarray  # what the run adds to those that are computed

    def apart(self) -> "Rows":
        """Each token as a run of its own, which is a decoding step's shape.

        Every key is stored before any is read, so a token still sees those before it.
        """
        if (tokens := self.counts.sum()) == len(self.slots):
            return self
        slots, ones = self.slots.repeat(self.counts), np.ones(tokens, np.int32)
        skips = places_within(self.counts) + self.skips.repeat(self.counts)
        return Rows(slots, skips, ones, np.sign(self.advances).repeat(self.counts))

    def prompts_of(self, slots: Collection[int]) -> list[Prompt]:
        if not slots:
            return []
        firsts = (self.counts.cumsum() - self.counts).tolist()
        runs = zip(self.slots.tolist(), firsts, self.counts.tolist(), strict=True)
        return [Prompt(index, first, count) for index, (slot, first, count) in enumerate(runs) if slot in slots]


def places_within(counts: np.ndarray) -> np.ndarray:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)


class InputBuffer:
    def __init__(self, max_tokens: int, max_sequences: int, spare_slot: int, device: torch.device) -> None:
        self._buffer = torch.zeros(2 * max_tokens + 3 * max_sequences + 1, dtype=torch.int32, device=device)
        self._spare_slot = spare_slot

    def view(self, tokens: int, sequences: int) -> Inputs:
        sizes = [tokens, tokens, sequences + 1, sequences, sequences]
        return Inputs(*self._buffer[: sum(sizes)].split(sizes))

    def upload(self, rows: Rows, padding: int, *others: list[np.ndarray], sequences: int = 0) -> list[Tensor]:
        """Each of `others` is joined, and comes back on the device.

        Padding is sequences of one token that compute nothing new. Empty ones then make up `sequences`.
        """
        empty = max(0, sequences - len(rows.slots) - padding)
        if padding or empty:
            spares = np.full(padding + empty, self._spare_slot)
            fillers = Rows(spares, 0 * spares, np.repeat([1, 0], [padding, empty]), 0 * spares)
            rows = Rows(*map(np.append, rows, fillers))
        slots, skips, counts, advances = rows
        starts = np.concatenate([[0], counts.cumsum()])
        offsets = np.arange(starts[-1]) - (starts[:-1] - skips).repeat(counts)
        own = [slots.repeat(counts), offsets, starts, slots, advances]
        pieces = np.concatenate([piece for part in (own, *others) for piece in part], dtype=np.int32)
        first, *rest = upload(pieces, self._buffer.device).split_with_sizes([sum(map(len, p)) for p in (own, *others)])
        self._buffer[: len(first)] = first
        return rest
