"""The formats, as data that both the parser and the grammars go by."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgspec


class Tool(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Structure(NamedTuple):
    kind: Literal["json", "regex", "choice", "grammar"]
    spec: Any
    lenient: bool = False


class CallFormat(NamedTuple):
    body: Literal["json", "json_list", "named", "xml", "python", "channels"]
    signs: tuple[str, ...] = ()  # a chat template that has all of these uses the format
    openers: tuple[str, ...] = ()
    closer: str = ""
    bare_start: str = ""  # a reply that starts with this character may be a call without an opener
    separator: str = ""
    arguments_key: str = "arguments"
    inner_markers: tuple[str, ...] = ()


class ThinkTags(NamedTuple):
    opener: str
    closer: str


class Turn(NamedTuple):
    """What one reply may hold."""

    call_format: CallFormat | None
    think_tags: ThinkTags | None
    begun: str | None  # the tag, or the header of the channel, that the prompt has left open
    tools: Sequence[Tool]
    forced: bool
    added_tokens: Mapping[str, int]


CALL_ID, ARGS = "[CALL_ID]", "[ARGS]"
FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END = "<function=", "</function>", "<parameter=", "</parameter>"
START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
MESSAGE_ENDS = END, "<|call|>", "<|return|>", START
# What may stand in a name where a format has no quotes around it.
NAME, XML_NAME = re.compile(r"""[^\s<>()\[\]{}=,"']*"""), re.compile(r"[^<>\n]*")

HARMONY = CallFormat("channels", (CHANNEL, MESSAGE), inner_markers=(CHANNEL, CONSTRAIN, MESSAGE, *MESSAGE_ENDS))
# Qwen3-Coder often leaves out the outer tag.
QWEN_XML = CallFormat("xml", ("<tool_call>", FUNCTION, PARAMETER), ("<tool_call>", FUNCTION), "</tool_call>")
MISTRAL = CallFormat("named", ("[TOOL_CALLS]", ARGS), ("[TOOL_CALLS]",), inner_markers=(CALL_ID, ARGS))
MISTRAL_LIST = MISTRAL._replace(body="json_list", signs=("[TOOL_CALLS]",))
GRANITE = CallFormat("json_list", ("<|tool_call|>",), ("<|tool_call|>", "<tool_call>"), "</tool_call>", "[")
HERMES = CallFormat("json", ("<tool_call>", '{"name"'), ("<tool_call>",), "</tool_call>")
PYTHONIC = CallFormat("python", ("[func_name1(",), ("<|python_start|>", "<|python_tag|>"), "<|python_end|>", "[")
LLAMA = CallFormat("json", ('{"name"', '"parameters"', "ipython"), PYTHONIC.openers, PYTHONIC.closer, "{", ";")
LLAMA = LLAMA._replace(arguments_key="parameters")
PLAIN_JSON = CallFormat("json", bare_start="{", separator=";")
DETECTION_ORDER = HARMONY, QWEN_XML, MISTRAL, MISTRAL_LIST, GRANITE, HERMES, PYTHONIC, LLAMA

THINK, MISTRAL_THINK = ThinkTags("<think>", "</think>"), ThinkTags("[THINK]", "[/THINK]")

TOOL_FORMATS: dict[str, CallFormat] = {
    "granite": GRANITE,
    "granite4": HERMES,
    "hermes": HERMES,
    "llama3_json": LLAMA,
    "llama4_json": LLAMA,
    "llama4_pythonic": PYTHONIC,
    "mistral": MISTRAL,
    "openai": HARMONY,
    "pythonic": PYTHONIC,
    "qwen3_coder": QWEN_XML,
    "qwen3_xml": QWEN_XML,
}
REASONING_FORMATS: dict[str, ThinkTags | CallFormat] = {
    "deepseek_r1": THINK,
    "deepseek_v3": THINK,
    "glm45": THINK,
    "mistral": MISTRAL_THINK,
    "nemotron_v3": THINK,
    "openai_gptoss": HARMONY,
    "qwen3": THINK,
}
