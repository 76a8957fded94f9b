"""Tools, templates that show each format's signs, and a way to run a parser."""

import json
from typing import NamedTuple

from greenroom.frontend.formats import OutputFormat, Tool

WEATHER = Tool(
    "get_weather",
    parameters={
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
            "unit": {"enum": ["c", "f"]},
            "hourly": {"type": "boolean"},
            "note": {"anyOf": [{"type": "string", "minLength": 2, "maxLength": 6}, {"type": "null"}]},
            "tags": {"type": "array", "items": {"type": "string"}, "maxItems": 2},
            "zip": {"type": "string", "pattern": "^[0-9]{5}$"},
            "id": {"type": ["integer", "string"]},
        },
        "required": ["city", "days"],
    },
)
NOW = Tool("get")
TOOLS = [WEATHER, NOW]

HARMONY_TOKENS = ["<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|call|>", "<|return|>"]
THINK_TOKENS = ["<think>", "</think>"]
# name: (template, added tokens)
MODELS = {
    "hermes": ('{{ "<tool_call>{\\"name\\": ...}</tool_call>" }}', ["<tool_call>", "</tool_call>"]),
    "qwen3": ('<think></think><tool_call>{"name": ...}</tool_call>', ["<tool_call>", "</tool_call>", *THINK_TOKENS]),
    "coder": ("<tool_call><function=f><parameter=p>", ["<tool_call>", "</tool_call>", *THINK_TOKENS]),
    "llama": ('ipython {"name": ..., "parameters": ...}', ["<|python_tag|>"]),
    "nemo": ("[TOOL_CALLS][{{ calls }}]", ["[TOOL_CALLS]"]),
    "mistral": ("[THINK][/THINK][TOOL_CALLS]f[ARGS]", ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]),
    "granite": ("Reply with <|tool_call|> and a list", ["<|tool_call|>"]),
    "pythonic": ("Reply as [func_name1(a=1)]", ["<|python_start|>", "<|python_end|>"]),
    "harmony": ("<|start|>assistant<|channel|>final<|message|>", HARMONY_TOKENS),
    "unknown": ("{{ messages }}", []),
}


def format_of(model, token_id=lambda token: 0):
    template, tokens = MODELS[model]
    ids = {token: token_id(token) for token in [*tokens, "<|im_start|>"]}
    return OutputFormat(template, {token: key for token, key in ids.items() if key is not None})


def prompt_of(model):
    return "<|start|>assistant" if model == "harmony" else "<|im_start|>assistant\n"


class Reply(NamedTuple):
    text: str = ""
    calls: tuple = ()  # of names and argument texts
    reasoning: str = ""
    broken_off: bool = False

    def decoded(self):
        return self._replace(calls=[(name, json.loads(arguments)) for name, arguments in self.calls])


def parse(parser, chunks):
    joined, calls = {"text": "", "reasoning": ""}, []
    for kind, text in [piece for chunk in chunks for piece in parser.push(chunk)] + parser.finish():
        assert text
        text.encode()
        if kind == "call":
            calls.append((text, ""))
        elif kind == "arguments":
            calls[-1] = calls[-1][0], calls[-1][1] + text
        else:
            joined[kind] += text
    assert parser.calls == len(calls)
    return Reply(joined["text"], tuple(calls), joined["reasoning"], parser.broken_off)
