"""Anthropic's /v1/messages: the request, as a chat."""

import json
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct

from greenroom.errors import RequestError
from greenroom.frontend.chats import ResponseFormat
from greenroom.http.exchange import Json

# Claude Code begins `system` with this line for Anthropic's accounts. It has a hash of the request, so in a prompt
# it would keep every request from the prefix cache.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


# Blocks and sources of any other type hold media, or come from tools that run on Anthropic's servers. Decoding
# refuses them by their type.
class Text(Struct, tag="text"):
    text: str

    def as_text(self) -> str:
        return self.text


class TextSource(Struct, tag="text"):
    data: str


class ContentSource(Struct, tag="content"):
    content: str | list[Text]


class Document(Struct, tag="document"):
    source: TextSource | ContentSource
    title: str | None = None
    context: str | None = None

    def as_text(self) -> str:
        body = self.source.data if isinstance(self.source, TextSource) else _joined(self.source.content)
        return "\n".join(line for line in (self.title, self.context, body) if line)


class SearchResult(Struct, tag="search_result"):
    title: str
    source: str
    content: list[Text]

    def as_text(self) -> str:
        return "\n".join((self.title, self.source, _joined(self.content)))


class ToolReference(Struct, tag="tool_reference"):
    """A client's tool search has found this one of `tools`. The prompt shows them all from the start."""

    tool_name: str

    def as_text(self) -> str:
        return f"The tool {self.tool_name} is available."


class Thought(Struct, tag="thinking"):
    thinking: str


class RedactedThought(Struct, tag="redacted_thinking"):
    """Only Anthropic can read it."""


class ToolUse(Struct, tag="tool_use"):
    name: str
    id: str | None = None
    input: Json | None = None


Readable = Text | Document | SearchResult | ToolReference


class ToolResult(Struct, tag="tool_result"):
    tool_use_id: str | None = None
    content: str | list[Readable] | None = None
    is_error: bool | None = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Readable | Thought | RedactedThought | ToolUse | ToolResult]
    clear_at: Any = None
    output_config: Any = None

    def __post_init__(self) -> None:
        for name in ("clear_at", "output_config"):
            if getattr(self, name) not in (None, "never"):
                raise ValueError(f"`{name}` is not supported in a message")


class Tool(Struct):
    name: str
    type: Literal["custom"] | None = None  # the others are defined by Anthropic, and have no schema here
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] | None = None
    strict: bool | None = None

    def as_function(self) -> Json:
        examples = (f"Example input: {json.dumps(one, ensure_ascii=False)}" for one in self.input_examples or ())
        description = "\n".join(line for line in (self.description, *examples) if line)
        return {"name": self.name, "description": description, "parameters": self.input_schema, "strict": self.strict}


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
    system: str | list[Text] = ""
    tools: list[Tool] = []
    tool_choice: ToolChoice = msgspec.field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: ResponseFormat | None = None
    chat_template_kwargs: Json = {}
    stop_sequences: list[str] | None = None
    stream: bool = False

    @property
    def response_format(self) -> ResponseFormat | None:
        return self.output_config.format or self.output_format

    def as_chat(self) -> Json:
        system = BILLING_LINE.sub("", _joined(self.system))
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        messages += (message for turn in self.messages for message in _messages_of(turn))
        last = messages[-1]
        is_prefilled = last["role"] == "assistant" and bool(last["content"]) and not last.get("tool_calls")
        thinking = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        choice = self.tool_choice
        forced = {"any": "required", "tool": {"function": {"name": choice.name}}}
        return {
            "messages": messages,
            "tools": [{"function": tool.as_function()} for tool in self.tools],
            "tool_choice": forced.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "reasoning_effort": self.output_config.effort,
            "response_format": self.response_format,
            "chat_template_kwargs": thinking | self.chat_template_kwargs,
            "add_generation_prompt": not is_prefilled,
            "continue_final_message": is_prefilled,
        }


def _joined(content: str | Sequence[Readable]) -> str:
    return content if isinstance(content, str) else "\n".join(block.as_text() for block in content)


def _messages_of(turn: Turn) -> list[Json]:
    """Each tool result is a message of its own, ahead of the turn's text."""
    if isinstance(turn.content, str):
        return [{"role": turn.role, "content": turn.content}]
    results, calls = list[Json](), list[Json]()
    readable, thoughts = list[Readable](), list[str]()
    for block in turn.content:
        if isinstance(block, ToolResult):
            content = ("Error: " if block.is_error else "") + _joined(block.content or "")
            results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": content})
        elif isinstance(block, Readable):
            readable.append(block)
        elif turn.role != "assistant":
            kind = block.__struct_config__.tag
            raise RequestError(f"Only the assistant's messages can have a block of type {kind!r}", "messages")
        elif isinstance(block, ToolUse):
            calls.append({"id": block.id, "function": {"name": block.name, "arguments": block.input}})
        elif isinstance(block, Thought):
            thoughts.append(block.thinking)
    text = _joined(readable) if readable or not calls else None
    own = {"role": turn.role, "content": text, "tool_calls": calls, "reasoning": "".join(thoughts)}
    return [*results, own] if readable or calls or not results else results
