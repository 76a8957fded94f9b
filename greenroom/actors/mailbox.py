"""Typed messages over ZMQ, on an asyncio loop."""

import asyncio
from collections.abc import Callable
from typing import Any

import msgspec
import zmq

from greenroom.logs import log
from greenroom.messages import Message

BURST = 64  # messages handled before the loop's other work gets a turn
EVENTS, READABLE, MORE, NO_WAIT = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.SNDMORE), int(zmq.NOBLOCK)  # enums are slow

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Message).decode


class Mailbox:
    """A ROUTER that is bound under the owner's name, or a DEALER that is connected to `peer`.

    A plain socket on the loop's poller: pyzmq's asyncio sockets cost several futures per message.
    """

    def __init__(self, directory: str, name: str, receive: Callable[[Message, str], None], peer: str = "") -> None:
        self.peer, self._receive = peer, receive
        context: Any = zmq.Context.instance()
        self._socket = context.socket(zmq.DEALER if peer else zmq.ROUTER)
        # No message may be dropped. Admission bounds the queues, and a peer that stops reading is killed.
        self._socket.hwm, self._socket.linger = 0, 0
        if peer:
            self._socket.identity, self._socket.reconnect_ivl = name.encode(), 10
            self._socket.connect(f"ipc://{directory}/{peer}")
        else:
            self._socket.router_mandatory = True
            self._socket.bind(f"ipc://{directory}/{name}")
        self._loop, self._drain_due = asyncio.get_running_loop(), False
        self._loop.add_reader(self._socket.fileno(), self.drain)
        self._drain_soon()

    def send(self, message: Message, to: str = "") -> bool:
        """False if a ROUTER has no connection to `to`."""
        self._drain_soon()  # the descriptor signals edges only, and a send can swallow one
        try:
            if to:
                self._socket.send(to.encode(), MORE)
            self._socket.send(_encode(message))
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return False
        return True

    def drain(self) -> None:
        self._drain_due = False
        for _ in range(BURST):
            if self._socket.closed or not self._socket.getsockopt(EVENTS) & READABLE:
                return
            sender = self.peer or self._socket.recv(NO_WAIT).decode(errors="replace")
            try:
                message = _decode(self._socket.recv(NO_WAIT))
            except msgspec.DecodeError as error:
                log.warning("Dropped a malformed message from %r: %s", sender, error)
            else:
                self._receive(message, sender)
        self._drain_soon()

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()

    def _drain_soon(self) -> None:
        if not self._drain_due:
            self._drain_due = True
            self._loop.call_soon(self.drain)
