"""OpenAI's /v1/responses: the request, as a chat."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

import msgspec
from msgspec import Struct

from greenroom.errors import checked
from greenroom.frontend.chats import ContentPart, ResponseFormat, text_of
from greenroom.http.exchange import Json
from greenroom.sampling import Count, TokenLimit

Short = Annotated[str, msgspec.Meta(max_length=512)]
# Items of any other type hold what only OpenAI can read, or come from tools that OpenAI defines.
ItemType = Literal[
    "message",
    "reasoning",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
    "item_reference",
]
NEEDED_FIELDS = {
    "message": ("role", "content"),
    "function_call": ("name",),
    "function_call_output": ("output",),
    "custom_tool_call": ("name", "input"),
    "custom_tool_call_output": ("output",),
    "item_reference": ("id",),
}


class Item(Struct, omit_defaults=True):
    type: ItemType | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ContentPart] | None = None
    summary: list[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: str | list[ContentPart] | None = None

    def __post_init__(self) -> None:
        if self.type is None:
            self.type = "item_reference" if self.id and not self.role else "message"
        for name in NEEDED_FIELDS.get(self.type, ()):
            if getattr(self, name) is None:
                raise ValueError(f"an item of type {self.type} needs `{name}`")

    def as_call(self) -> Json:
        name = f"{self.namespace}.{self.name}" if self.namespace else self.name
        if self.type == "custom_tool_call":
            return {"id": self.call_id, "custom": {"name": name, "input": self.input}}
        return {"id": self.call_id, "function": {"name": name, "arguments": self.arguments}}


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
            "response_format": self.text.format,
            "chat_template_kwargs": self.chat_template_kwargs,
        }


class _TypedItem(Struct):
    type: ItemType | None = None


class _TypedFunction(Struct):
    type: Literal["function"]


class _Types(Struct):
    input: str | list[_TypedItem] = []
    tools: list[_TypedFunction] = []
    tool_choice: str | _TypedFunction = "auto"


def read_fields(fields: Json) -> Fields:
    """Types go first, so that what is not supported is refused for its type, not for one of its fields."""
    checked(fields, _Types)
    return checked(fields, Fields)


@dataclass(slots=True)
class _Turn:
    """The assistant's reasoning, text and calls are items of their own, but one message."""

    reasoning: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def takes(self, item: Item) -> bool:
        if item.type in ("message", "reasoning"):
            return not (self.texts or self.calls)
        return True

    def add(self, item: Item) -> None:
        if item.type == "message":
            self.texts.append(text_of(item.content, "input"))
        elif item.type == "reasoning":
            self.reasoning.append(text_of(item.content or item.summary, "input"))
        else:
            self.calls.append(item.as_call())

    def as_message(self) -> Json:
        content, reasoning = "\n".join(self.texts), "".join(self.reasoning)
        return {"role": "assistant", "content": content or None, "reasoning": reasoning, "tool_calls": self.calls}


def _messages(items: list[Item]) -> list[Json]:
    messages = list[Json | _Turn]()
    for item in items:
        if item.type in ("function_call_output", "custom_tool_call_output"):
            content = text_of(item.output, "input")
            messages.append({"role": "tool", "tool_call_id": item.call_id, "name": item.name, "content": content})
        elif item.type == "message" and item.role != "assistant":
            messages.append({"role": item.role, "content": text_of(item.content, "input")})
        else:
            turn = messages[-1] if messages else None
            if not (isinstance(turn, _Turn) and turn.takes(item)):
                messages.append(turn := _Turn())
            turn.add(item)
    return [message.as_message() if isinstance(message, _Turn) else message for message in messages]
