"""File descriptors that can be handed to a new process, and memory behind them."""

import ctypes
import mmap
import os
from collections.abc import Callable
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np

HUGE_PAGE = 2 << 20
MAP_FIXED, MADV_COLLAPSE = 0x10, 25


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


def map_in_huge_pages(segment: Descriptor) -> memoryview:
    """Read-only. Huge pages are read about a tenth faster; they need Linux 6.1, and an address that is aligned."""
    libc, size = ctypes.CDLL(None, use_errno=True), os.fstat(segment.fileno()).st_size
    room = mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE, mmap.PROT_READ)
    start = np.frombuffer(room, np.uint8).ctypes.data
    span = ctypes.c_void_p(start + -start % HUGE_PAGE), ctypes.c_size_t(size)
    # Private, since kernels before 6.7 refuse a shared mapping of sealed memory. The pages are shared all the same.
    if libc.mmap(*span, mmap.PROT_READ, mmap.MAP_PRIVATE | MAP_FIXED, segment.fileno(), ctypes.c_long(0)) == -1:
        raise OSError(ctypes.get_errno(), "cannot map shared memory")
    libc.madvise(*span, MADV_COLLAPSE)  # if it fails, the pages stay small
    return memoryview(room)[-start % HUGE_PAGE :][:size]
