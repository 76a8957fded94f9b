"""Mailboxes between hosts, under ZMQ's CURVE."""

import hashlib
import secrets
import socket
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from greenroom.actors.mailbox import Mailbox, Receiver
from greenroom.messages import Message
from greenroom.urls import bracketed

PING_MILLISECONDS, SILENT_MILLISECONDS = 1000, 3000
RETRY_SECONDS = 0.25


class Network(NamedTuple):
    """Every listener has the same pair of keys. CURVE never sends a listener's public key, and answers only a caller
    that has it, so here that key is as secret as the other, and each side proves that it knows the shared secret.
    """

    host: str  # this node's address
    public_key: bytes
    secret_key: bytes

    @classmethod
    def toward(cls, head: str, secret: str) -> Self:
        """Raises `OSError` while the head's name does not resolve, or there is no route to it."""
        family, kind, _, _, address = socket.getaddrinfo(head, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            try:
                probe.bind((address[0], 0))
            except OSError:
                probe.connect(address)  # which sends nothing, and picks the interface
            host = probe.getsockname()[0]
        key = z85.encode(hashlib.scrypt(secret.encode(), salt=b"greenroom nodes", n=1 << 14, r=8, p=1, dklen=32))
        return cls(host, zmq.curve_public(key), key)

    def listen(self, mailbox: Mailbox, port: int = 0) -> str:
        """Returns the address. What the mailbox was bound to before stays as it was."""
        self.prepare(mailbox.socket)
        mailbox.socket.curve_secretkey, mailbox.socket.curve_server = self.secret_key, True
        mailbox.socket.bind(tcp_address(self.host, port))
        return mailbox.socket.last_endpoint.decode()

    def prepare(self, own: Any) -> None:
        own.heartbeat_ivl, own.heartbeat_timeout = PING_MILLISECONDS, SILENT_MILLISECONDS
        own.handshake_ivl = own.connect_timeout = SILENT_MILLISECONDS
        own.ipv6 = ":" in self.host


def tcp_address(host: str, port: int) -> str:
    return f"tcp://{bracketed(host)}:{port or '*'}"


class Link(Mailbox):
    """To a peer on another host. ZMQ would reconnect silently, with messages lost in between; this tells its owner,
    and comes back as a stranger, so that the peer gives up what it was doing for the old connection.
    """

    def __init__(
        self, network: Network, address: str, name: str, receive: Receiver, peer: str, changed: Callable[[], object]
    ) -> None:
        self._network, self._address, self._name, self._changed = network, address, name, changed
        self.refusals = 0  # connections in a row that ended before they were trusted
        super().__init__(receive, peer)

    def send(self, message: Message, to: str = "") -> bool:
        return self.linked and super().send(message)

    def close(self) -> None:
        self.linked = False
        self._loop.remove_reader(self._monitor.fileno())
        self.socket.disable_monitor()
        self._monitor.close(linger=0)
        super().close()

    def _open(self) -> None:
        super()._open()
        self.linked, own, token = False, self.socket, secrets.token_hex(8)
        self._network.prepare(own)
        own.curve_publickey, own.curve_secretkey = zmq.curve_keypair()
        own.curve_serverkey, own.identity = self._network.public_key, f"{self._name}#{token}".encode()
        own.reconnect_ivl = int(1000 * RETRY_SECONDS)
        self._monitor = own.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED, f"inproc://{token}"
        )
        self._loop.add_reader(self._monitor.fileno(), self._watch)
        self._loop.call_soon(self._watch)
        own.connect(self._address)

    def _watch(self) -> None:
        while not self._monitor.closed and self._monitor.poll(0):
            if recv_monitor_message(self._monitor)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self.linked, self.refusals = True, 0
            elif self.linked:
                self.drain()
                if self.socket.closed:  # by its owner, on what has just come
                    return
                self.close()
                self._open()
            else:
                self.refusals += 1
                continue
            self._changed()
