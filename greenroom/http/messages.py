"""Anthropic's POST /v1/messages and /v1/messages/count_tokens: the reply, as blocks and events."""

import contextlib
from functools import partial

import jiter

from greenroom.errors import GreenroomError, RequestError, checked, parse_object
from greenroom.frontend.generation import Delta, Part
from greenroom.frontend.requests import Request
from greenroom.http.blocks import Block, BlocksExchange
from greenroom.http.exchange import Json
from greenroom.http.message_input import Fields
from greenroom.http.openai import make_formatted
from greenroom.http.replies import describe_for_anthropic
from greenroom.http.tokens import TokenCount


class Message(BlocksExchange):
    unsupported = BlocksExchange.unsupported | {"container": [], "mcp_servers": [[]], "logprobs": []}

    def translate(self, fields: Json) -> Request:
        own = checked(fields, Fields)
        if "max_tokens" not in fields:
            raise RequestError("`max_tokens` is required", "max_tokens")
        if own.response_format:
            own.response_format.strict = True
        start = partial(self.start_chat, own.as_chat(), streamed=own.stream)
        name = "output_config.format" if own.output_config.format else "output_format"
        return make_formatted(start, {"stop": own.stop_sequences} | fields, own.response_format, name)

    def whole(self, deltas: list[Delta]) -> Json:
        self.events(deltas[0])
        return self._message(self.blocks) | self._stop()

    def ending(self, error: GreenroomError | None) -> bytes:
        if error:
            self.emit("error", error=describe_for_anthropic(error)["error"])
        else:
            self.emit("message_delta", delta=self._stop(), usage=self._usage())
            self.emit("message_stop")
        return self.take_events()

    def begin(self) -> None:
        self.emit("message_start", message=self._message([]))

    def opened(self, index: int, block: Block) -> None:
        self.emit("content_block_start", index=index, content_block=_content(block))

    def grown(self, index: int, block: Block, part: Part) -> None:
        kind, key = {
            "text": ("text", "text"),
            "reasoning": ("thinking", "thinking"),
            "call": ("input_json", "partial_json"),
        }[block.kind]
        self.emit("content_block_delta", index=index, delta={"type": f"{kind}_delta", key: part.text})

    def closed(self, index: int, block: Block, whole: bool) -> None:
        if whole and block.kind == "call":
            try:
                parse_object(block.text, "The input that the model wrote for a tool")
            except RequestError as error:  # here arguments are an object, so they cannot be passed on as written
                raise GreenroomError(f"{error}. A tool with `strict` prevents this") from None
        self.emit("content_block_stop", index=index)

    def _message(self, blocks: list[Block]) -> Json:
        head = {"id": f"msg_{self.request_id}", "type": "message", "role": "assistant", "model": self.model}
        return head | {
            "content": list(map(_content, blocks)),
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop(self) -> Json:
        last = self.last
        sequence = last.stop_reason if isinstance(last.stop_reason, str) and last.finish_reason == "stop" else None
        if last.called or last.finish_reason == "length":
            return {"stop_reason": "tool_use" if last.called else "max_tokens", "stop_sequence": None}
        return {"stop_reason": "stop_sequence" if sequence else "end_turn", "stop_sequence": sequence}

    def _usage(self) -> Json:
        prompt, cached, output = self.generation.usage()
        return {"input_tokens": prompt - cached, "cache_read_input_tokens": cached, "output_tokens": output}


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    arguments: Json = {}
    with contextlib.suppress(ValueError):  # of a call that was cut short, as much as the SDK makes of its stream
        arguments = jiter.from_json(block.text.encode(), allow_inf_nan=False, partial_mode=True)
    return {"type": "tool_use", "id": block.id, "name": block.name, "input": arguments}


class MessageTokens(TokenCount):
    def chat(self, fields: Json) -> Json:
        return checked(fields, Fields).as_chat()
