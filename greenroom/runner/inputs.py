"""A step's inputs. They go up in one copy, and those of the model to a fixed address, where a graph finds them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from greenroom.runner.transfer import upload


class Inputs(NamedTuple):
    token_slots: Tensor
    offsets: Tensor  # from the sequence's first token in this step: only the device knows where that is
    starts: Tensor
    slots: Tensor
    counts: Tensor


class InputBuffer:
    def __init__(self, max_tokens: int, max_sequences: int, spare_slot: int, device: torch.device) -> None:
        self._buffer = torch.zeros(2 * max_tokens + 3 * max_sequences + 1, dtype=torch.int32, device=device)
        self._spare_slot = spare_slot

    def view(self, tokens: int, sequences: int) -> Inputs:
        sizes = [tokens, tokens, sequences + 1, sequences, sequences]
        return Inputs(*self._buffer[: sum(sizes)].split(sizes))

    def upload(self, slots: np.ndarray, counts: np.ndarray, padding: int, *others: list[np.ndarray]) -> list[Tensor]:
        """Each of `others` is joined, and comes back on the device. Padding is sequences that compute nothing new."""
        advances = counts
        if padding:
            slots, advances = np.append(slots, [self._spare_slot] * padding), np.append(counts, [0] * padding)
            counts = np.append(counts, [1] * padding)
        starts = np.concatenate([[0], counts.cumsum()])
        own = [slots.repeat(counts), np.arange(starts[-1]) - starts[:-1].repeat(counts), starts, slots, advances]
        pieces = np.concatenate([piece for part in (own, *others) for piece in part], dtype=np.int32)
        first, *rest = upload(pieces, self._buffer.device).split_with_sizes([sum(map(len, p)) for p in (own, *others)])
        self._buffer[: len(first)] = first
        return rest
