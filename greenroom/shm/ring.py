"""A ring in shared memory: one writer, many readers, messages of any size.

The ring is a stream of length-prefixed messages, so one that is larger than the ring passes through in pieces.
No cursor is shared. Each reader has two eventfds, which count the bytes written for it and the bytes that it has
freed; those system calls also order the memory accesses, for which Python has no fence. Each reader is tied to
the writer by a socket that carries nothing and closes with its process, so that no wait outlives its peer.
"""

import os
import select
import socket
import struct
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack, closing
from typing import NamedTuple

from greenroom.errors import PeerGoneError
from greenroom.shm.segment import Descriptor, map_segment, new_segment

LENGTH = struct.Struct("<Q")


class Link(NamedTuple):
    """One side's view of the tie between the writer and a reader."""

    memory: Descriptor
    written: Descriptor
    freed: Descriptor
    tether: Descriptor


def new_ring(readers: int, capacity: int, owner: ExitStack) -> tuple[list[Link], list[Link]]:
    """The writer's links, and a link per reader. Close `owner` once each process has been handed its part."""

    def owned(number: int) -> Descriptor:
        return owner.enter_context(closing(Descriptor(number)))

    memory = owner.enter_context(closing(new_segment("ring", capacity)))
    os.posix_fallocate(memory.fileno(), 0, capacity)  # a shortage shows now, not as SIGBUS under load
    writer_links, reader_links = [], []
    for _ in range(readers):
        written, freed = (owned(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)) for _ in range(2))
        near, far = (owned(end.detach()) for end in socket.socketpair())
        writer_links.append(Link(memory, written, freed, near))
        reader_links.append(Link(memory, written, freed, far))
    return writer_links, reader_links


def _take(counter: Descriptor) -> int:
    try:
        return os.eventfd_read(counter.fileno())
    except BlockingIOError:
        return 0


def _wait(counters: list[Descriptor], tethers: Iterable[Descriptor]) -> None:
    poller = select.poll()
    for descriptor in (*counters, *tethers):
        poller.register(descriptor, select.POLLIN)
    if {counter.fileno() for counter in counters}.isdisjoint(number for number, _ in poller.poll()):
        raise PeerGoneError("the other end of the ring has exited")


class RingWriter:
    def __init__(self, links: list[Link]) -> None:
        self._links = links
        self._memory = map_segment(links[0].memory)
        self._room = [len(self._memory)] * len(links)
        self._head = 0
        self._backlog: deque[memoryview] = deque()

    def post(self, message: bytes) -> Descriptor | None:
        """Queue a message and `flush`, without blocking."""
        self._backlog.append(memoryview(LENGTH.pack(len(message)) + message))
        return self.flush()

    def flush(self) -> Descriptor | None:
        """Write what fits. If some is left, return the descriptor that becomes readable when there is more room."""
        while self._backlog:
            data = self._backlog[0]
            if min(self._room) < len(data):
                self._room = [room + _take(link.freed) for room, link in zip(self._room, self._links, strict=True)]
            size = min(len(data), len(self._memory) - self._head, *self._room)
            if size == 0:
                return self._links[self._room.index(0)].freed
            self._memory[self._head : self._head + size] = data[:size]
            self._head = (self._head + size) % len(self._memory)
            for index, link in enumerate(self._links):
                self._room[index] -= size
                os.eventfd_write(link.written.fileno(), size)
            if size == len(data):
                self._backlog.popleft()
            else:
                self._backlog[0] = data[size:]
        return None

    def send(self, message: bytes) -> None:
        """Block until the whole message is in the ring."""
        full = self.post(message)
        while full:
            _wait([full], (link.tether for link in self._links))
            full = self.flush()


class RingReader:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._memory = map_segment(link.memory)
        self._tail = 0
        self._received = bytearray()

    def poll(self) -> bytearray | None:
        """The next message, if all of it has come. If not, `link.written` becomes readable when more does."""
        if (message := self._next_message()) is not None:
            return message
        if size := _take(self._link.written):
            end = self._tail + size
            self._received += self._memory[self._tail : end]
            self._received += self._memory[: max(0, end - len(self._memory))]
            self._tail = end % len(self._memory)
            os.eventfd_write(self._link.freed.fileno(), size)
        return self._next_message()

    def receive(self) -> bytearray:
        while (message := self.poll()) is None:
            self.wait()
        return message

    def wait(self, *bells: Descriptor) -> None:
        """Until there is more to read, or one of these eventfds has been rung."""
        _wait([self._link.written, *bells], [self._link.tether])
        for bell in bells:
            _take(bell)

    def _next_message(self) -> bytearray | None:
        if len(self._received) < LENGTH.size:
            return None
        end = LENGTH.size + LENGTH.unpack_from(self._received)[0]
        if len(self._received) < end:
            return None
        message = self._received[LENGTH.size : end]
        del self._received[:end]
        return message
