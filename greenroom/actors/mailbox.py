"""Typed messages over ZMQ, on an asyncio loop."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import msgspec
import zmq

from greenroom.logs import log
from greenroom.messages import Message

BURST_SECONDS = 0.005  # of handling messages, before the loop's other work gets a turn
EVENTS, READABLE, MORE, NO_WAIT = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.SNDMORE), int(zmq.NOBLOCK)  # enums are slow

Receiver = Callable[[Message, str], None]
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Message).decode


class Mailbox:
    """A ROUTER, or a DEALER for one `peer`.

    A plain socket on the loop's poller: pyzmq's asyncio sockets cost several futures per message.
    """

    linked = True  # whether what is sent now can arrive

    def __init__(self, receive: Receiver, peer: str = "") -> None:
        self.peer, self._receive = peer, receive
        self._loop, self._drain_due = asyncio.get_running_loop(), False
        self._open()

    @classmethod
    def local(cls, directory: str, name: str, receive: Receiver, peer: str = "") -> "Mailbox":
        """Bound under its owner's name, or connected to the peer's."""
        mailbox = cls(receive, peer)
        if peer:
            mailbox.socket.identity, mailbox.socket.reconnect_ivl = name.encode(), 10
            mailbox.socket.connect(f"ipc://{directory}/{peer}")
        else:
            mailbox.socket.bind(f"ipc://{directory}/{name}")
        return mailbox

    def send(self, message: Message, to: str = "") -> bool:
        """False if there is no connection."""
        return self._send(_encode(message), to)

    def send_to_all(self, message: Message, names: set[str]) -> set[str]:
        """Returns those that are connected."""
        data = _encode(message)
        return {name for name in names if self._send(data, name)}

    def _send(self, data: bytes, to: str) -> bool:
        self._drain_soon()  # the descriptor signals edges only, and a send can swallow one
        try:
            if to:
                self.socket.send(to.encode(), MORE)
            self.socket.send(data)
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return False
        return True

    def drain(self, seconds: float = BURST_SECONDS) -> None:
        self._drain_due = False
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if self.socket.closed or not self.socket.getsockopt(EVENTS) & READABLE:
                return
            sender = self.peer or self.socket.recv(NO_WAIT).decode(errors="replace")
            try:
                message = _decode(self.socket.recv(NO_WAIT))
            except msgspec.DecodeError as error:
                log.warning("Dropped a malformed message from %r: %s", sender, error)
            else:
                self._receive(message, sender)
        self._drain_soon()

    def close(self) -> None:
        self._loop.remove_reader(self.socket.fileno())
        self.socket.close()

    def _open(self) -> None:
        context: Any = zmq.Context.instance()
        self.socket = context.socket(zmq.DEALER if self.peer else zmq.ROUTER)
        # No message may be dropped. Admission bounds the queues, and a peer that stops reading is killed.
        self.socket.hwm, self.socket.linger = 0, 0
        if not self.peer:
            self.socket.router_mandatory = True
        self._loop.add_reader(self.socket.fileno(), self.drain)
        self._drain_soon()

    def _drain_soon(self) -> None:
        if not self._drain_due:
            self._drain_due = True
            self._loop.call_soon(self.drain)
