"""One request and its reply. A dialect says how its fields become a `Request`, and how deltas become a reply."""

import asyncio
import contextlib
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import msgspec
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.types import Receive, Scope, Send

from greenroom.errors import GreenroomError, RequestError, checked
from greenroom.frontend.generation import Delta, Generation
from greenroom.frontend.requests import Options, Request
from greenroom.http.replies import JsonResponse, parse_fields, read_body
from greenroom.http.server import HEAVY_BYTES, ApiServer

Json = dict[str, Any]
INLINE_BYTES = 8192  # a larger body is prepared in a thread, so that it does not hold up other streams
STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class Addressing(msgspec.Struct):
    model: str = ""


class Exchange(ABC):
    # Fields that would change the answer and are not implemented, each with the values that change nothing.
    unsupported: ClassVar[dict[str, list[Any]]] = {}
    generation: Generation
    release: Callable[[], None]

    def __init__(self, server: ApiServer, http: HttpRequest, body: bytearray) -> None:
        fields, headers, names = parse_fields(body), http.headers, server.settings.model_names
        self.server, self.maker, self.model = server, server.requests, checked(fields, Addressing).model or names[0]
        adapter = "" if self.model in names else server.adapters.find(self.model)
        if adapter is None:
            raise RequestError(f"The model `{self.model[:256]}` does not exist; try `{names[0]}`", "model", 404)
        for name in self.unsupported.keys() & fields.keys():
            if fields[name] not in self.unsupported[name]:
                raise RequestError(f"`{name}` is not supported", name)
        for header, name in (("x-data-parallel-rank", "data_parallel_rank"), ("x-vllm-priority", "priority")):
            with contextlib.suppress(KeyError, ValueError):
                fields[name] = int(headers[header])
        self.options = checked(fields | {"tenant": http.scope.get("tenant", b""), "adapter": adapter}, Options)
        self.given_id = headers.get("x-request-id")
        self.request_id, self.streamed = self.given_id or secrets.token_hex(16), False
        self._id_headers = dict.fromkeys(("x-request-id", "request-id"), self.request_id)
        self.request = self.translate(fields)

    @abstractmethod
    def translate(self, fields: Json) -> Request | None:
        """None if the ranks are not needed. This may run in a thread."""

    @abstractmethod
    def whole(self, deltas: list[Delta]) -> Json:
        """The unstreamed reply, from one delta for each choice. This may run in a thread."""

    @classmethod
    def is_light(cls, body: bytearray) -> bool:
        return len(body) <= INLINE_BYTES

    async def deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        def reply() -> JsonResponse:
            return JsonResponse(self.whole(deltas), headers=self._id_headers)

        deltas = await self.generation.read() if self.request else []
        light = len(deltas) < 64 and not any(
            delta.scored or (delta.extra and delta.extra.prompt_logprobs) for delta in deltas
        )
        response = reply() if light else await asyncio.to_thread(reply)
        self.release()
        await response(scope, receive, send)

    @classmethod
    async def endpoint(cls, http: HttpRequest) -> Any:
        server: ApiServer = http.app.state.server

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            with server.admitted() as release:
                with server.buffering() as note_growth:
                    body = await read_body(http, server.settings.stalled_client_timeout, note_growth)
                    await server.started.wait()
                    threads = server.heavy_lane if len(body) > HEAVY_BYTES else None
                    if cls.is_light(body):
                        exchange = cls(server, http, body)
                    else:
                        exchange = await server.loop.run_in_executor(threads, cls, server, http, body)
                    del body
                exchange.release = release
                await exchange._respond(scope, receive, send)

        return respond

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch_for_hang_up() -> None:
            await receive()
            self.server.fail(self.generation, ClientDisconnect(), "abort")

        if not self.request:
            await self.deliver(scope, receive, send)
            return
        await self.server.vet(self.request)
        with self.server.generate(self.request, self.streamed) as self.generation, self.server.heeding(self.generation):
            watcher = asyncio.create_task(watch_for_hang_up())
            try:
                await self.deliver(scope, receive, send)
            finally:
                watcher.cancel()


class StreamingExchange(Exchange):
    @abstractmethod
    def events(self, delta: Delta) -> bytes: ...

    @abstractmethod
    def ending(self, error: GreenroomError | None) -> bytes: ...

    async def deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self.streamed:
            await super().deliver(scope, receive, send)
            return
        headers, generation = Headers(STREAM_HEADERS | self._id_headers).raw, self.generation
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        events = list[bytes]()
        try:
            while True:
                events.extend(map(self.events, await generation.read()))
                if generation.done:
                    break
                body, events = b"".join(events) or b": keep-alive\n\n", []
                await send({"type": "http.response.body", "body": body, "more_body": True})
            events.append(self.ending(None))
        except ClientDisconnect:
            return
        except GreenroomError as error:
            events.append(self.ending(error))
        self.release()
        await send({"type": "http.response.body", "body": b"".join(events)})
