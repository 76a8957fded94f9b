"""Copies between the host and the device that neither has to wait for."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    # torch keeps the pinned copy from being reused until the device has read it.
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


class Download:
    def __init__(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        self._tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._event = None if device.type == "cpu" else torch.cuda.current_stream().record_event()

    @property
    def done(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> list[Tensor]:
        if self._event:
            self._event.synchronize()
        return self._tensors
