"""Tensors that one process writes and every later one maps."""

import fcntl
import struct
import warnings
from collections.abc import Iterable

import msgspec
import torch
from torch import Tensor

from greenroom.shm.segment import Descriptor, map_in_huge_pages

Index = dict[str, tuple[int, str, list[int]]]  # offset, dtype and shape by name
FOOTER = struct.Struct("<QQ")  # where the index is, and its size
ALIGNMENT = 64


def share_tensors(segment: Descriptor, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Map the segment's tensors read-only. `tensors` is consumed only if no process has filled it yet."""
    # The lock ends with its holder, and the seal is set last: a writer that was killed leaves neither.
    fcntl.lockf(segment, fcntl.LOCK_EX)
    if not fcntl.fcntl(segment, fcntl.F_GET_SEALS) & fcntl.F_SEAL_WRITE:
        _fill(segment, tensors)
        fcntl.fcntl(segment, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    fcntl.lockf(segment, fcntl.LOCK_UN)
    memory = map_in_huge_pages(segment)
    start, size = FOOTER.unpack(memory[-FOOTER.size :])
    shared = {}
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch warns of read-only memory
        for name, (offset, dtype, shape) in msgspec.msgpack.decode(memory[start : start + size], type=Index).items():
            count = torch.Size(shape).numel()
            shared[name] = torch.frombuffer(memory, dtype=getattr(torch, dtype), count=count, offset=offset).view(shape)
    return shared


def _fill(segment: Descriptor, tensors: Iterable[tuple[str, Tensor]]) -> None:
    index: Index = {}
    with open(segment.fileno(), "wb", closefd=False) as file:
        file.seek(0)
        file.truncate()
        for name, tensor in tensors:
            file.write(bytes(-file.tell() % ALIGNMENT))
            index[name] = (file.tell(), str(tensor.dtype).removeprefix("torch."), list(tensor.shape))
            file.write(tensor.contiguous().view(torch.uint8).numpy().data)
        footer = FOOTER.pack(file.tell(), file.write(msgspec.msgpack.encode(index)))
        file.write(footer)
