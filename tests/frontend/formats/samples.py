# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)
"""Tools, a model for each format, and a way to run a parser."""

import functools
import importlib.util
import json
from pathlib import Path
from typing import NamedTuple

from transformers.utils.chat_template_utils import render_jinja_template

from greenroom.frontend.formats import OutputFormat, Tool

PUBLISHED = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
BOS, EOS = "<bos>", "<eos>"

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
CALL_TOKENS = ["<tool_call>", "</tool_call>"]
DEEPSEEK_TOKENS = [f"<｜tool▁{name}｜>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")]
STEP_TOKENS = [token.replace("▁", "_") for token in DEEPSEEK_TOKENS]
KIMI_TOKENS = ["<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", "<|tool_call_argument_begin|>"]
KIMI_TOKENS += ["<|tool_call_begin|>", "<|tool_call_end|>"]
INKLING_TOKENS = ["<|message_model|>", "<|end_message|>", "<|content_thinking|>", "<|content_text|>"]
INKLING_TOKENS += ["<|content_invoke_tool_json|>"]


class Model(NamedTuple):
    template: str  # one of trl's
    tokens: list
    tool_parser: str | None = None  # for the formats that trl has no template of
    prompt: str = "<|im_start|>assistant\n"


MODELS = {
    "hermes": Model("qwen2_5", CALL_TOKENS),
    "qwen3": Model("qwen3", CALL_TOKENS + THINK_TOKENS),
    "coder": Model("qwen3_coder", CALL_TOKENS + THINK_TOKENS),
    "qwen3.5": Model("qwen3_5_think", CALL_TOKENS + THINK_TOKENS),
    "llama": Model("llama3_1", ["<|python_tag|>"]),
    "nemo": Model("mistral_nemo", ["[TOOL_CALLS]"]),
    "mistral": Model("mistral_medium_3_5", ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]),
    "granite": Model("smollm2", ["<|tool_call|>"], "granite"),
    "pythonic": Model("smollm2", ["<|python_start|>", "<|python_end|>"], "pythonic"),
    "harmony": Model("gptoss", HARMONY_TOKENS, prompt="<|start|>assistant"),
    "glm": Model("glm4moe", [*CALL_TOKENS, *THINK_TOKENS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]),
    "minimax": Model("smollm2", ["<minimax:tool_call>", "</minimax:tool_call>"], "minimax_m2"),
    "deepseek3": Model("deepseekv3_v4", DEEPSEEK_TOKENS),
    "deepseek3.1": Model("deepseekv3_v5", DEEPSEEK_TOKENS + THINK_TOKENS),
    "deepseek4": Model("smollm2", ["｜DSML｜"], "deepseek_v4"),
    "deepseek4.1": Model("deepseekv4_1_flash", ["｜DSML｜", *THINK_TOKENS]),
    "kimi": Model("smollm2", KIMI_TOKENS, "kimi_k2"),
    "gemma": Model("gemma4_v5", ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"]),
    "phi": Model("phi4_mini", ["<|tool_call|>", "<|/tool_call|>"]),
    "functools": Model("smollm2", [], "phi4_mini_json"),
    "lfm": Model("lfm2_v2", ["<|tool_call_start|>", "<|tool_call_end|>"]),
    "olmo": Model("olmo3_instruct", ["<function_calls>", "</function_calls>"]),
    "step": Model("smollm2", STEP_TOKENS, "step3"),
    "minicpm": Model("minicpm5", THINK_TOKENS),
    "muse": Model("muse_spark", ["<|start|>", "<|message|>", "<|eom|>", "<|eot|>"], prompt="<|start|>assistant"),
    "inkling": Model("inkling", INKLING_TOKENS, prompt="<|message_model|>"),
    "unknown": Model("smollm2", []),
}


def renderer(source):
    def render(messages, tools, add_generation_prompt, **variables):
        variables |= {"add_generation_prompt": add_generation_prompt, "bos_token": BOS, "eos_token": EOS}
        return render_jinja_template([messages], tools, chat_template=source, **variables)[0][0]

    return render


def published(name):
    return renderer((PUBLISHED / f"{name}.jinja").read_text("utf-8"))


@functools.cache
def format_of(model, token_id=lambda token: 0):
    template, tokens, tool_parser, _ = MODELS[model]
    ids = {token: token_id(token) for token in [*tokens, "<|im_start|>"]}
    return OutputFormat(published(template), {token: key for token, key in ids.items() if key is not None}, tool_parser)


def prompt_of(model):
    return MODELS[model].prompt


def cut(text, generator):
    ends = sorted(generator.choices(range(len(text) + 1), k=len(text) // 3))
    return [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True)]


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
    return Reply(joined["text"], tuple(calls), joined["reasoning"], parser.broken_off)
