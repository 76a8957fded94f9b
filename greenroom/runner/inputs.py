"""A step's inputs. They sit at fixed addresses and go up in one copy, so that a step can be replayed as a graph."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Inputs(NamedTuple):
    token_slots: Tensor
    offsets: Tensor  # from the sequence's first token in this step: only the device knows where that is
    starts: Tensor
    slots: Tensor
    counts: Tensor
    sampled_slots: Tensor
    sampled_rows: Tensor


class InputBuffer:
    def __init__(self, max_tokens: int, max_sequences: int, device: torch.device) -> None:
        sizes = [max_tokens] * 2 + [max_sequences + 1] * 5
        self._host = torch.zeros(sum(sizes), dtype=torch.int32, pin_memory=device.type != "cpu")
        self._device = self._host.to(device)
        self._host_parts = [part.numpy() for part in self._host.split(sizes)]
        self._device_parts = self._device.split(sizes)

    def upload(self, slots: np.ndarray, counts: np.ndarray, sampled: np.ndarray) -> Inputs:
        starts = np.concatenate([[0], counts.cumsum()])
        offsets = np.arange(starts[-1]) - starts[:-1].repeat(counts)
        parts = slots.repeat(counts), offsets, starts, slots, counts, slots[sampled], starts[1:][sampled] - 1
        for host, part in zip(self._host_parts, parts, strict=True):
            host[: len(part)] = part
        self._device.copy_(self._host, non_blocking=True)
        return Inputs(*(device[: len(part)] for device, part in zip(self._device_parts, parts, strict=True)))
