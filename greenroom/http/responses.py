"""OpenAI's /v1/responses: the reply, as output items and events."""

import itertools
import secrets
import time
from functools import partial
from typing import Any

import msgspec
from starlette.requests import Request as HttpRequest
from starlette.responses import Response as HttpResponse

from greenroom.errors import GreenroomError, RequestError
from greenroom.frontend.generation import Delta, Part, Scored
from greenroom.frontend.requests import Request
from greenroom.http.blocks import Block, BlocksExchange
from greenroom.http.exchange import Exchange, Json
from greenroom.http.openai import describe_scores, make_formatted, renaming
from greenroom.http.replies import JsonResponse, describe_error, encode_json
from greenroom.http.response_input import Fields, Item, read_fields
from greenroom.http.server import ApiServer
from greenroom.http.tokens import TokenCount

EVENT_NAMES = {
    "text": "response.output_text",
    "reasoning": "response.reasoning_text",
    "call": "response.function_call_arguments",
}
ITEM_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}


class Stored(msgspec.Struct):
    response: Json
    items: list[Item]  # the whole conversation, so that it does not depend on earlier responses


class Response(BlocksExchange):
    unsupported = BlocksExchange.unsupported | {
        "background": [False], "context_management": [[]], "conversation": [], "prompt": [], "truncation": ["disabled"],
    }  # fmt: skip

    @classmethod
    def is_light(cls, body: bytearray) -> bool:
        return Exchange.is_light(body) and b'id"' not in body  # an id may stand for a long history

    def translate(self, fields: Json) -> Request:
        own, store = read_fields(fields), self.server.store
        self._history, self._key = _history(self, own), secrets.token_hex(24)
        scored = own.top_logprobs is not None or "message.output_text.logprobs" in own.include
        sampling = {
            "max_tokens": own.max_output_tokens or fields.get("max_tokens"),
            "logprobs": (own.top_logprobs or 0) if scored else None,
        }
        fields = {name: value for name, value in (fields | sampling).items() if value is not None}
        start = partial(self.start_chat, own.as_chat(self._history), streamed=own.stream)
        with renaming("messages", "input"):
            request = make_formatted(start, fields, own.text.format, "text.format")
        self._numbers, self._output = itertools.count(), list[Json]()
        self._head: Json = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "store": own.store and store.is_on,
            "temperature": request.params.temperature,
            "top_p": request.params.top_p,
            **own.echoed(),
        }
        return request

    def whole(self, deltas: list[Delta]) -> Json:
        self.events(deltas[0])
        return self._finish()

    def ending(self, error: GreenroomError | None) -> bytes:
        if error:
            details = describe_error(error)["error"] | {"code": "server_error"}
            # The SDK raises only if there is an `error`.
            self.emit("error", message=details["message"], code="server_error", param=details["param"], error=details)
        else:
            response = self._finish()
            self.emit(f"response.{response['status']}", response=response)
        return self.take_events()

    def emit(self, kind: str, **fields: Any) -> None:
        super().emit(kind, **fields, sequence_number=next(self._numbers))

    def begin(self) -> None:
        for kind in ("response.created", "response.in_progress"):
            self.emit(kind, response=self._head | {"status": "in_progress", "output": []})

    def opened(self, index: int, block: Block) -> None:
        self.emit("response.output_item.added", output_index=index, item=self._item(block, "in_progress"))
        if block.kind != "call":
            self.emit("response.content_part.added", **self._place(index, block), part=self._part(block))

    def grown(self, index: int, block: Block, part: Part) -> None:
        self.emit(
            f"{EVENT_NAMES[block.kind]}.delta",
            **self._place(index, block),
            delta=part.text,
            **self._scores(block, part.scored),
        )

    def closed(self, index: int, block: Block, whole: bool) -> None:
        self._output.append(item := self._item(block, "completed" if whole else "incomplete"))
        done, place = f"{EVENT_NAMES[block.kind]}.done", self._place(index, block)
        if block.kind == "call":
            self.emit(done, **place, name=block.name, arguments=block.text)
        else:
            self.emit(done, **place, text=block.text, **self._scores(block, block.scored))
            self.emit("response.content_part.done", **place, part=item["content"][0])
        self.emit("response.output_item.done", output_index=index, item=item)

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            return item | {"type": "function_call", "call_id": block.id, "name": block.name, "arguments": block.text}
        own = {"type": "message", "role": "assistant"} if block.kind == "text" else {"type": "reasoning", "summary": []}
        return {**item, **own, "content": [] if status == "in_progress" else [self._part(block)]}

    def _part(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        return {"type": "output_text", "text": block.text, "annotations": [], **self._scores(block, block.scored)}

    def _scores(self, block: Block, scored: list[Scored]) -> Json:
        return (
            {"logprobs": [describe_scores(self.maker.tokenizer, one) for one in scored]} if block.kind == "text" else {}
        )

    def _finish(self) -> Json:
        (prompt, cached, output), cut = self.generation.usage(), self.last.finish_reason == "length"
        response: Json = self._head | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "error": None,
            "output": self._output,
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
                "output_tokens": output,
                "output_tokens_details": {"reasoning_tokens": self.generation.choices[0].reasoning_tokens},
                "total_tokens": prompt + output,
            },
        }
        if response["store"]:
            stored = Stored(response, self._history + msgspec.convert(self._output, list[Item]))
            response["store"] = self.server.store.write(self.options.tenant, response["id"], encode_json(stored))
        return response

    def _item_id(self, block: Block) -> str:
        """It names the response, so that a reference to it can be looked up."""
        return f"{ITEM_PREFIXES[block.kind]}_{self._key}_{block.id}"

    def _place(self, index: int, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": index}
        return place if block.kind == "call" else place | {"content_index": 0}


class InputTokens(TokenCount):
    is_light = Response.is_light

    def chat(self, fields: Json) -> Json:
        own = read_fields(fields)
        return own.as_chat(_history(self, own))

    def translate(self, fields: Json) -> None:
        with renaming("messages", "input"):
            super().translate(fields)

    def whole(self, deltas: list[Delta]) -> Json:
        return super().whole(deltas) | {"object": "response.input_tokens"}


def _history(exchange: Exchange, own: Fields) -> list[Item]:
    def read(key: str, param: str) -> list[Item]:
        items = msgspec.json.decode(exchange.server.store.read(exchange.options.tenant, key, param), type=Stored).items
        known.update((item.id, item) for item in items if item.id)
        return items

    def resolved(item: Item) -> Item:
        if item.type != "item_reference":
            return item
        if item.id not in known:
            read("resp_" + "".join((item.id or "").split("_")[1:2]), "input")
        if item.id not in known:
            raise RequestError("An item in `input` refers to none that is stored", "input", 404)
        return known[item.id]

    known = dict[str | None, Item]()
    earlier = read(own.previous_response_id, "previous_response_id") if own.previous_response_id else []
    given = [Item(role="user", content=own.input)] if isinstance(own.input, str) else own.input
    return earlier + list(map(resolved, reversed(given)))[::-1]  # the newest response holds the earlier ones' items


def stored_response(http: HttpRequest) -> HttpResponse:
    server: ApiServer = http.app.state.server
    tenant, key = http.scope.get("tenant", b""), http.path_params["id"]
    if http.query_params.get("stream", "false") != "false":
        raise RequestError("A stored response cannot be streamed", "stream")
    stored = msgspec.json.decode(server.store.read(tenant, key, None), type=Stored)
    if http.method != "DELETE":
        return JsonResponse(stored.response)
    server.store.delete(tenant, key)
    return JsonResponse({"id": key, "object": "response", "deleted": True})
