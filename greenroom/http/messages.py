"""Anthropic's POST /v1/messages and /v1/messages/count_tokens."""

import contextlib
from typing import Annotated, Literal

import jiter
import msgspec
from msgspec import Struct

from greenroom.errors import GreenroomError, RequestError, checked, parse_object
from greenroom.frontend.chats import ContentPart, text_of
from greenroom.frontend.generation import Delta, Part
from greenroom.frontend.requests import Request
from greenroom.http.blocks import Block, BlocksExchange
from greenroom.http.exchange import Json
from greenroom.http.openai import ResponseFormat
from greenroom.http.replies import describe_for_anthropic
from greenroom.http.tokens import TokenCount


class InputBlock(ContentPart):
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    content: str | list[ContentPart] | None = None
    is_error: bool | None = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[InputBlock]


class Tool(Struct):
    name: str
    type: Literal["custom"] | None = None  # the others run on Anthropic's servers
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: str


class OutputConfig(Struct):
    effort: str | None = None
    format: ResponseFormat | None = None


class Fields(Struct):
    messages: Annotated[list[Turn], msgspec.Meta(min_length=1)]
    system: str | list[ContentPart] = ""
    tools: list[Tool] = []
    tool_choice: ToolChoice = msgspec.field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: ResponseFormat | None = None
    chat_template_kwargs: Json = {}
    stop_sequences: list[str] | None = None
    stream: bool = False

    def as_chat(self) -> Json:
        system, choice = text_of(self.system, "system"), self.tool_choice
        messages = [{"role": "system", "content": system}] * bool(system)
        messages += (message for turn in self.messages for message in _messages_of(turn))
        prefilled = messages[-1]["role"] == "assistant" and bool(messages[-1]["content"])
        thinking = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        return {
            "messages": messages,
            "tools": [
                {"function": msgspec.structs.asdict(tool) | {"parameters": tool.input_schema}} for tool in self.tools
            ],
            "tool_choice": {"any": "required", "tool": {"function": {"name": choice.name}}}.get(
                choice.type, choice.type
            ),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "reasoning_effort": self.output_config.effort,
            "chat_template_kwargs": thinking | self.chat_template_kwargs,
            "add_generation_prompt": not prefilled,
            "continue_final_message": prefilled,
        }


def _messages_of(turn: Turn) -> list[Json]:
    """Each tool result is a message of its own, ahead of the turn's text."""
    if isinstance(turn.content, str):
        return [{"role": turn.role, "content": turn.content}]
    results, calls, texts, reasoning = list[Json](), list[Json](), list[ContentPart](), ""
    for block in turn.content:
        match block.type:
            case "tool_result":
                content = "Error: " * bool(block.is_error) + text_of(block.content)
                results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": content})
            case "tool_use":
                calls.append({"id": block.id, "function": {"name": block.name, "arguments": block.input}})
            case "thinking" | "redacted_thinking":
                reasoning += block.thinking or ""
            case _:
                texts.append(block)
    own = {"role": turn.role, "content": text_of(texts), "tool_calls": calls, "reasoning": reasoning}
    return [*results, own] if texts or calls or not results else results


class Message(BlocksExchange):
    unsupported = BlocksExchange.unsupported | {"container": [], "mcp_servers": [[]], "logprobs": []}

    def translate(self, fields: Json) -> Request:
        own = checked(fields, Fields)
        if "max_tokens" not in fields:
            raise RequestError("`max_tokens` is required", "max_tokens")
        if form := own.output_config.format or own.output_format:
            form.strict = True
            form.apply(fields, "output_config")
        return self.start_chat(own.as_chat(), {"stop": own.stop_sequences} | fields, own.stream)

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
