"""The ways in which uvicorn is changed."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle


class SignalFreeServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


class HangUpProtocol(HttpToolsProtocol):
    """Tells every unanswered request that its client has left. Of several in a pipeline, uvicorn tells the last."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._unanswered = deque[RequestResponseCycle]()

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._unanswered.append(self.cycle)

    def on_response_complete(self) -> None:
        if self._unanswered:
            self._unanswered.popleft()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        while self._unanswered:
            cycle = self._unanswered.popleft()
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)


class UpgradeDecliningProtocol(HangUpProtocol):
    """Answers a request with `Upgrade: h2c` over HTTP/1.1. Java's client sends that header by default.

    httptools skips the body of a request that asks for an upgrade. So such a request is held back, and parsed again
    without the header.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.held_head = b""
        self.parser = ReparsingParser(self)  # type: ignore[assignment]

    def on_headers_complete(self) -> None:
        if not (self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers)):
            super().on_headers_complete()
            return
        first_line = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = [b"%b: %b" % (name, value) for name, value in self.headers if name != b"upgrade"]
        self.held_head = b"\r\n".join([first_line, *headers, b"", b""])

    def on_message_complete(self) -> None:
        if not self.held_head:
            super().on_message_complete()


class ReparsingParser:
    """httptools' parser, which starts over with the head that its protocol has held back."""

    def __init__(self, protocol: UpgradeDecliningProtocol) -> None:
        self._protocol = protocol
        self._parser = protocol.parser

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parser, name)

    def feed_data(self, data: bytes | memoryview) -> None:
        while data:
            try:
                self._parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                if not self._protocol.held_head:  # CONNECT
                    raise
                data = memoryview(data)[upgrade.args[0] :]
            head, self._protocol.held_head = self._protocol.held_head, b""
            # A new parser, since after `Connection: close` the old one reads no further.
            self._parser = httptools.HttpRequestParser(self._protocol)
            self._parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn sets its own
            self._parser.feed_data(head)


def protocol_with_deadline(seconds: float) -> type[asyncio.Protocol]:
    """uvicorn would wait for a request's headers for ever."""

    class Protocol(UpgradeDecliningProtocol):
        _deadline: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._arm()

        def on_message_begin(self) -> None:
            super().on_message_begin()
            self._arm()

        def on_headers_complete(self) -> None:
            self._disarm()
            super().on_headers_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            self._disarm()
            super().connection_lost(exc)

        def _arm(self) -> None:
            self._deadline = self._deadline or self.loop.call_later(seconds, self.transport.close)

        def _disarm(self) -> None:
            if self._deadline:
                self._deadline.cancel()
            self._deadline = None

    return Protocol
