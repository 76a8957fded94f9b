"""What OpenAI's completions and chat completions have in common."""

import asyncio
import contextlib
import secrets
import time
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import msgspec
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from greenroom.errors import GreenroomError, RequestError, checked
from greenroom.frontend.generation import Delta, Generation
from greenroom.frontend.requests import Options, Request
from greenroom.http.replies import JsonResponse, describe_error, encode_json, parse_fields, read_body

if TYPE_CHECKING:
    from greenroom.http.server import ApiServer

INLINE_BYTES = 8192  # a larger body is prepared in a thread, so that it does not hold up other streams
STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}

# Fields that would change the answer and are not implemented, each with the values that change nothing.
UNSUPPORTED: dict[str, list[Any]] = {
    "allowed_token_ids": [],
    "audio": [],
    "bad_words": [[]],
    "best_of": [1],
    "chat_template": [],
    "chat_template_kwargs": [{}],
    "documents": [[]],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "guided_choice": [],
    "guided_grammar": [],
    "guided_json": [],
    "guided_regex": [],
    "kv_transfer_params": [{}],
    "logits_processors": [[]],
    "modalities": [["text"]],
    "prompt_embeds": [],
    "prompt_logprobs": [],
    "reasoning_effort": ["none"],
    "repetition_detection": [],
    "response_format": [{"type": "text"}],
    "return_tokens_as_token_ids": [False],
    "structural_tag": [],
    "structured_outputs": [],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "truncate_prompt_tokens": [],
    "use_beam_search": [False],
    "web_search_options": [],
}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Delivery(msgspec.Struct):
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    return_token_ids: bool = False
    request_id: Annotated[str, msgspec.Meta(max_length=256)] = ""


class Exchange(ABC):
    """One request and its reply. A dialect says how its fields become a `Request`, and how a choice looks."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, server: "ApiServer", headers: Headers, body: bytearray) -> None:
        fields = parse_fields(body)
        self.server, self.delivery = server, checked(fields, Delivery)
        names = server.settings.model_names
        if self.delivery.model and self.delivery.model not in names:
            raise RequestError(
                f"The model `{self.delivery.model[:256]}` does not exist; try `{names[0]}`", "model", 404
            )
        for name in UNSUPPORTED.keys() & fields.keys():
            if fields[name] not in UNSUPPORTED[name] and not (name == "tools" and fields.get("tool_choice") == "none"):
                raise RequestError(f"`{name}` is not supported", name)
        for header, name in (("x-data-parallel-rank", "data_parallel_rank"), ("x-vllm-priority", "priority")):
            with contextlib.suppress(KeyError, ValueError):
                fields[name] = int(headers[header])
        self.request = self.translate(fields, checked(fields, Options))
        request_id = headers.get("x-request-id") or secrets.token_hex(16)
        self._headers = {"x-request-id": request_id}
        self._envelope = {
            "id": self.id_prefix + (headers.get("x-request-id") or self.delivery.request_id or request_id),
            "object": self.chunk_object if self.delivery.stream else self.whole_object,
            "created": int(time.time()),
            "model": self.delivery.model or names[0],
        }

    @abstractmethod
    def translate(self, fields: dict[str, Any], options: Options) -> Request: ...

    @abstractmethod
    def content(self, delta: Delta) -> dict[str, Any]:
        """The dialect's own part of a choice."""

    def extras(self, deltas: list[Delta]) -> dict[str, Any]:
        """The dialect's own part of a reply or a chunk."""
        return {}

    @classmethod
    async def endpoint(cls, http: HttpRequest) -> Any:
        server: ApiServer = http.app.state.server
        body = await read_body(http, server.settings.stalled_client_timeout)
        await server.started.wait()

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            with server.admitted():
                small = len(body) <= INLINE_BYTES
                exchange = (
                    cls(server, http.headers, body)
                    if small
                    else await asyncio.to_thread(cls, server, http.headers, body)
                )
                body.clear()
                await exchange._respond(scope, receive, send)

        return respond

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch_for_hang_up() -> None:
            await receive()
            self.server.fail(generation, ClientDisconnect(), "abort")

        with self.server.generate(self.request, self.delivery.stream) as generation:
            watcher = asyncio.create_task(watch_for_hang_up())
            try:
                if self.delivery.stream:
                    await self._stream(generation, send)
                else:
                    reply = self._reply(await generation.read()) | _usage(generation)
                    await JsonResponse(reply, headers=self._headers)(scope, receive, send)
            finally:
                watcher.cancel()

    async def _stream(self, generation: Generation, send: Send) -> None:
        headers = Headers(STREAM_HEADERS | self._headers).raw
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        options = self.delivery.stream_options
        with_usage = options.include_usage and options.continuous_usage_stats
        try:
            while True:
                events = b""
                for delta in await generation.read():
                    chunk = self._reply([delta])
                    events += _event(chunk | _usage(generation) if with_usage else chunk)
                if generation.done:
                    break
                await send({"type": "http.response.body", "body": events or b": keep-alive\n\n", "more_body": True})
            if options.include_usage:
                events += _event(self._envelope | {"choices": []} | _usage(generation))
        except ClientDisconnect:
            return
        except GreenroomError as error:
            events = _event(describe_error(error))
        await send({"type": "http.response.body", "body": events + b"data: [DONE]\n\n"})

    def _reply(self, deltas: list[Delta]) -> dict[str, Any]:
        choices = []
        for delta in deltas:
            choice = {"index": delta.index, **self.content(delta), "finish_reason": delta.finish_reason}
            if delta.finish_reason:
                choice["stop_reason"] = delta.stop_reason
            if self.delivery.return_token_ids:
                choice["token_ids"] = delta.tokens
            choices.append(choice)
        return {**self._envelope, "choices": choices, **self.extras(deltas)}


def _event(content: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % encode_json(content)


def _usage(generation: Generation) -> dict[str, Any]:
    prompt, cached, output = generation.usage()
    counts = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
    return {"usage": counts | {"prompt_tokens_details": {"cached_tokens": cached}}}


async def list_models(http: HttpRequest) -> Response:
    server: ApiServer = http.app.state.server
    await server.started.wait()
    facts = {"object": "model", "created": server.created, "owned_by": "greenroom", "root": server.config.model}
    models = [{"id": name, **facts, "max_model_len": server.model.max_len} for name in server.settings.model_names]
    return JsonResponse({"object": "list", "data": models})
