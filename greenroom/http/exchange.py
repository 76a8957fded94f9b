"""One request and its reply. A dialect says how its fields become a `Request`, and how deltas become a reply."""

import asyncio
import contextlib
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import msgspec
from starlette.datastructures import Headers
from starlette.requests import Request as HttpRequest
from starlette.types import Receive, Scope, Send

from greenroom.errors import GreenroomError, RequestError, checked
from greenroom.frontend.generation import Delta, Generation
from greenroom.frontend.requests import Options, Request
from greenroom.http.hang_up import until_hang_up
from greenroom.http.replies import encode_json, json_chunks, parse_fields, read_body
from greenroom.http.server import HEAVY_VALUES, INLINE_VALUES, ApiServer

Json = dict[str, Any]
INLINE_BYTES = 8192  # a larger body is prepared in a thread, so that it does not hold up other streams
INLINE_OBJECTS = 64  # likewise: some chat templates take time in the square of the number of messages
VALUES_PER_DELTA = 16  # that take as long to write as what surrounds its tokens
MOST_PROMPT_VALUES = 4_000_000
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
        self._body_bytes = len(body)
        self.request = self.translate(fields)

    @abstractmethod
    def translate(self, fields: Json) -> Request | None:
        """None if the ranks are not needed. This may run in a thread."""

    @abstractmethod
    def whole(self, deltas: list[Delta]) -> Json:
        """The unstreamed reply, from one delta for each choice. This may run in a thread."""

    @classmethod
    def is_light(cls, body: bytearray) -> bool:
        return len(body) <= INLINE_BYTES and body.count(b"{") <= INLINE_OBJECTS

    def values_per_prompt_token(self) -> int:
        """How many each choice's reply has for each token of its prompt."""
        alternatives = self.request.params.prompt_logprobs if self.request else None
        return 0 if alternatives is None else 1 + alternatives

    def size_of(self, deltas: list[Delta]) -> int:
        """About how many values their part of the reply has."""
        echoed = sum(len(delta.prompt.tokens) for delta in deltas if delta.first) if self._repeats_prompts else 0
        return echoed + sum(VALUES_PER_DELTA + delta.size for delta in deltas)

    async def deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        def encode() -> list[bytes]:
            reply = self.whole(deltas)
            return json_chunks(reply) if size > HEAVY_VALUES else [encode_json(reply)]

        deltas = await self.generation.read() if self.request else []
        size = self.size_of(deltas) if self.request else self._body_bytes
        *chunks, last = await self.server.write_out(encode, size)
        length = len(last) + sum(map(len, chunks))
        headers = {"content-type": "application/json", "content-length": str(length)} | self._id_headers
        await send({"type": "http.response.start", "status": 200, "headers": Headers(headers).raw})
        for chunk in chunks:
            try:
                async with asyncio.timeout(self.server.settings.stalled_client_timeout):
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
            except TimeoutError:
                return  # uvicorn closes the connection
            await asyncio.sleep(0)
        self.release()
        await send({"type": "http.response.body", "body": last})

    @classmethod
    async def endpoint(cls, http: HttpRequest) -> Any:
        server: ApiServer = http.app.state.server

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            with server.admitted() as release, contextlib.ExitStack() as held:
                with server.buffering() as note_growth:
                    body = await read_body(http, server.settings.stalled_client_timeout, note_growth)
                    held.enter_context(until_hang_up(receive))
                    await server.started.wait()
                    if cls.is_light(body):
                        exchange = cls(server, http, body)
                    else:
                        exchange = await server.prepare(partial(cls, server, http, body), len(body))
                    del body
                exchange.release = release
                await exchange._respond(scope, receive, send)

        return respond

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        server = self.server
        if not self.request:
            await self.deliver(scope, receive, send)
            return
        prompt_tokens = sum(len(prompt.tokens) for prompt in self.request.prompts)
        self._check_reply_size(prompt_tokens * self.request.params.n)
        with server.holding(prompt_tokens):
            await server.vet(self.request)
            with server.generate(self.request, self.streamed) as self.generation, server.heeding(self.generation):
                await self.deliver(scope, receive, send)

    def _check_reply_size(self, repeated_tokens: int) -> None:
        values = repeated_tokens * self.values_per_prompt_token()
        self._repeats_prompts = values > 0
        if values > MOST_PROMPT_VALUES:
            raise RequestError(
                f"The reply would have {values:,} tokens and logprobs of its prompts, counting each of `n` choices, "
                f"and may have {MOST_PROMPT_VALUES:,}. Lower `n` or the logprobs, or send fewer prompts at once"
            )


class StreamingExchange(Exchange):
    repeats_output: ClassVar[bool] = False  # its last events have the whole reply again

    @abstractmethod
    def events(self, delta: Delta) -> bytes:
        """This may run in a thread, as may `ending`."""

    @abstractmethod
    def ending(self, error: GreenroomError | None) -> bytes: ...

    async def deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self.streamed:
            await super().deliver(scope, receive, send)
            return
        headers = Headers(STREAM_HEADERS | self._id_headers).raw
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            last = await self._send_all_but_last(send)
        except GreenroomError as error:
            last = self.ending(error)
        else:
            last += await self.server.write_out(partial(self.ending, None), self._repeated_size())
        self.release()
        await send({"type": "http.response.body", "body": last})

    async def _send_all_but_last(self, send: Send) -> bytes:
        """Returns the last events, so that they can go in one write with the stream's end."""
        generation = self.generation
        while True:
            deltas = await generation.read()
            # A backlog goes in parts, so that it is written out no faster than the client reads it.
            parts = [deltas] if len(deltas) < 2 or self.size_of(deltas) <= INLINE_VALUES else [[one] for one in deltas]
            for part in parts:
                size = self.size_of(part) + (self._repeated_size() if generation.done else 0)
                events = await self.server.write_out(partial(self._events_of, part), size)
                if generation.done and part is parts[-1]:
                    return events
                await send({"type": "http.response.body", "body": events or b": keep-alive\n\n", "more_body": True})
                if len(parts) > 1:
                    await asyncio.sleep(0)

    def _events_of(self, deltas: list[Delta]) -> bytes:
        return b"".join(map(self.events, deltas))

    def _repeated_size(self) -> int:
        return self.generation.output_tokens * self.generation.token_size if self.repeats_output else 0
