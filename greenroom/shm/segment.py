"""File descriptors that can be handed to a new process, and memory behind them."""

import mmap
import os
from collections.abc import Callable
from multiprocessing.reduction import DupFd
from typing import Any


class Descriptor:
    """Owns a file descriptor. As an argument of a new process, it gives that process a duplicate."""

    def __init__(self, number: int) -> None:
        self._number = number

    def fileno(self) -> int:
        return self._number

    def close(self) -> None:
        if self._number >= 0:
            os.close(self._number)
            self._number = -1

    def __reduce__(self) -> tuple[Callable[[Any], "Descriptor"], tuple[Any]]:
        return _inherit, (DupFd(self._number),)


def _inherit(duplicate: Any) -> Descriptor:
    number = duplicate.detach()
    os.set_inheritable(number, False)  # a program that the child runs must not keep its peers waiting
    return Descriptor(number)


def new_segment(label: str, size: int = 0) -> Descriptor:
    """Zeroed memory that is freed with its last holder, and does not count against the size of /dev/shm."""
    segment = Descriptor(os.memfd_create(f"greenroom-{label}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING))
    os.ftruncate(segment.fileno(), size)
    return segment


def map_segment(segment: Descriptor) -> mmap.mmap:
    return mmap.mmap(segment.fileno(), 0)
