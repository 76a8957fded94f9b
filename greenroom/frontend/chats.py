"""A conversation, in the form of OpenAI's chat completions. The other dialects are translated into it."""

import secrets
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from greenroom.errors import RequestError
from greenroom.frontend.formats import Tool

MAX_TOOLS = 512


class ContentPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class Call(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class CustomCall(Struct):
    name: str
    input: str


class ToolCall(Struct):
    function: Call | None = None
    id: str | None = None
    custom: CustomCall | None = None

    def __post_init__(self) -> None:
        if not (self.function or self.custom):
            raise ValueError("a tool call needs `function`")

    @property
    def call(self) -> Call:
        """A custom tool takes one text, which templates can show only as an argument."""
        if self.custom:
            return Call(self.custom.name, {"input": self.custom.input})
        assert self.function
        return self.function


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    function_call: Call | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    audio: Any = None

    def __post_init__(self) -> None:
        if self.audio:
            raise ValueError("only text content is supported, not `audio`")
        if self.function_call and not self.tool_calls:
            self.tool_calls = [ToolCall(self.function_call)]


class ToolOffer(Struct):
    function: Tool
    type: Literal["function"] = "function"


class Named(Struct):
    name: str


class NamedChoice(Struct):
    function: Named
    type: Literal["function"] = "function"


class NamedSchema(Struct, kw_only=True):
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class ResponseFormat(NamedSchema):
    """Responses and Messages have the schema at this level."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @property
    def named(self) -> NamedSchema:
        return self.json_schema or self

    def described(self) -> dict[str, Any] | None:
        """For a prompt. None if there is no schema."""
        named = self.named
        if self.type != "json_schema":
            return None
        return {"name": named.name or "response", "description": named.description or "", "schema": named.schema}


class Chat(Struct):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    tools: Annotated[list[ToolOffer], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Annotated[str, Meta(pattern="^[a-z]{1,16}$")] | None = None
    response_format: ResponseFormat | None = None
    documents: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    def callable_tools(self) -> list[Tool]:
        tools = [offer.function for offer in self.tools]
        names = {tool.name for tool in tools}
        if len(names) < len(tools) or "" in names:
            raise RequestError("Each of `tools` needs a name of its own", "tools")
        if isinstance(self.tool_choice, NamedChoice):
            tools = [tool for tool in tools if tool.name == self.tool_choice.function.name]
        if self.forces_call and not tools:
            raise RequestError("`tool_choice` asks for a tool that is not in `tools`", "tool_choice")
        return [] if self.tool_choice == "none" else tools


def new_call_id() -> str:
    """Nine letters and digits, which is all that Mistral's templates take."""
    return secrets.token_hex(5)[:9]


def text_of(content: str | list[ContentPart] | None, field: str = "messages") -> str:
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if part.type not in ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"):
            raise RequestError(f"Only text content is supported, not a part of type {part.type[:40]!r}", field)
        if part.text is None and part.refusal is None:
            raise RequestError(f"A part of type {part.type!r} needs `text`", field)
    return "\n".join(part.text or part.refusal or "" for part in content)
