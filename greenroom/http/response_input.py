"""OpenAI's /v1/responses: the request, as a chat."""

from typing import Annotated, Literal

import msgspec
from msgspec import Struct

from greenroom.frontend.chats import ContentPart, text_of
from greenroom.http.exchange import Json
from greenroom.http.openai import ResponseFormat
from greenroom.sampling import Count, TokenLimit

Short = Annotated[str, msgspec.Meta(max_length=512)]


class Item(Struct, omit_defaults=True):
    type: Literal["message", "reasoning", "function_call", "function_call_output", "item_reference"] | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[ContentPart] | None = None

    def __post_init__(self) -> None:
        if self.id and not (self.type or self.role):
            self.type = "item_reference"
        needed = {
            "item_reference": ("id",),
            "reasoning": (),
            "function_call": ("name",),
            "function_call_output": ("output",),
        }
        for name in needed.get(self.type or "", ("role", "content")):
            if getattr(self, name) is None:
                raise ValueError(f"an item of type {self.type or 'message'} needs `{name}`")


class Tool(Struct):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class NamedTool(Struct):
    type: Literal["function"]
    name: str


class TextOptions(Struct):
    format: ResponseFormat | None = None


class Reasoning(Struct):
    effort: str | None = None


class Fields(Struct):
    input: str | Annotated[list[Item], msgspec.Meta(max_length=16384)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = msgspec.field(default_factory=TextOptions)
    reasoning: Reasoning = msgspec.field(default_factory=Reasoning)
    chat_template_kwargs: Json = {}
    max_output_tokens: TokenLimit | None = None
    top_logprobs: Count | None = None
    include: list[str] = []
    metadata: Annotated[dict[Short, Short], msgspec.Meta(max_length=16)] = {}
    store: bool = True
    stream: bool = False

    def echoed(self) -> Json:
        """The fields that a response repeats."""
        names = "instructions previous_response_id tools tool_choice parallel_tool_calls max_output_tokens metadata"
        return msgspec.to_builtins({name: getattr(self, name) for name in names.split()})

    def as_chat(self, items: list[Item]) -> Json:
        choice = self.tool_choice
        return {
            "messages": [{"role": "system", "content": self.instructions}] * bool(self.instructions) + _messages(items),
            "tools": [{"function": msgspec.structs.asdict(tool)} for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else {"function": {"name": choice.name}},
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "chat_template_kwargs": self.chat_template_kwargs,
        }


def _messages(items: list[Item]) -> list[Json]:
    """The assistant's items in a row are one message."""
    messages = list[Json]()
    for item in items:
        text = text_of(item.output if item.type == "function_call_output" else item.content, "input")
        if item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text})
        elif item.type in (None, "message") and item.role != "assistant":
            messages.append({"role": item.role, "content": text})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": "", "reasoning": "", "tool_calls": []})
            if item.type == "function_call":
                call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                messages[-1]["tool_calls"].append(call)
            else:
                messages[-1]["reasoning" if item.type == "reasoning" else "content"] += text
    return messages
