# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)
"""The published chat templates that trl ships: the parser reads back the calls that each of them writes."""

import functools
import json
import random
import re

import pytest

from greenroom.frontend.formats import OutputFormat, Tool
from tests.frontend.formats.samples import EOS, PUBLISHED, Reply, cut, parse, published

NAMES = sorted(path.stem for path in PUBLISHED.glob("*.jinja") if "training" not in path.stem)
# These tell the model of tools, but expect past calls as text.
WRITE_NO_CALLS = {"lfm2", "lfm2_v3", "phi4_mini", "phi4_mini_reasoning", "smollm3", "smollm3_v2"}
WRITE_NO_CALLS |= {"olmo3_think", "olmo3_think_v2", "olmo3_think_v3"}
WRITE_ONE_CALL = {"gptoss", "llama3_1", "llama3_2"}
# These put a string between quotes as it is, so no reader can tell where it ends or what a backslash means.
DO_NOT_ESCAPE = {"lfm2_2_5", "lfm2_2_5_v2", "lfm2_2_5_vl_v2"}
TURN_ENDS = EOS, "<|im_end|>", "<|eot_id|>", "<|eot|>", "<|call|>", "<turn|>", "<|tool_response>", "</assistant>"
TURN_ENDS += "<｜end▁of▁sentence｜>", "<|content_model_end_sampling|>"

TEXT, REASONING = "One moment: 1 < 2 [sic].", "It asks for <b>two</b> things.\nSo call."
PLAIN_STRINGS = {
    "digits": "007",
    "number": "12",
    "word": "null",
    "empty": "",
    "spaced": "  two\n\n\tlines \n",
    "unicode": "Tromsø 東京 😀",
    "brackets": "a, b=1) ] } {c: [",
    "markup": "<b>&amp;</b> </function> </invoke> </function></tool_call> <tool_call> </think> [ARGS] ```",
}
QUOTING_STRINGS = {"quotes": """it's "so", '' \"\"\"""", "slashes": "C:\\new\\table\\", "json": '{"a": [1, "b"]}'}
OTHERS = {
    "count": ("integer", -3),
    "ratio": ("number", 1.5e-7),
    "flag": ("boolean", False),
    "nothing": (["string", "null"], None),
    "rows": ("array", [1, "it's", [], {"k": None}, True]),
    "tree": ("object", {"a b": {"deep": ["]", "}", "é\n"]}, "n": 0.5, "none": {}}),
}
PROPERTIES = {key: {"type": "string", "description": key} for key in PLAIN_STRINGS | QUOTING_STRINGS}
PROPERTIES |= {key: {"type": kind, "description": key} for key, (kind, _) in OTHERS.items()}
TOOLS = [
    Tool("write_file", "Writes", {"type": "object", "properties": PROPERTIES}),
    Tool("mcp.clock-now", "Tells the time", {"type": "object", "properties": {}}),
]


def written_turn(name, tools, calls, text="", reasoning=""):
    """The prompt, and the rest of the assistant's turn as the template writes it. None if it leaves out the calls."""
    render, question = published(name), {"role": "user", "content": "Go on"}
    offers = [
        {"type": "function", "function": {"name": tool.name, "description": "", "parameters": tool.parameters or {}}}
        for tool in tools
    ]
    thinking = {"enable_thinking": True, "thinking": True}
    prompt = render([question], offers, True, **thinking)
    thought = dict.fromkeys(("reasoning", "reasoning_content", "thinking"), reasoning) if reasoning else {}
    for content, encode in (text, dict), (text, json.dumps), (None, json.dumps):
        functions = [{"name": called, "arguments": encode(arguments)} for called, arguments in calls]
        tool_calls = [{"id": "a1b2c3d4e", "type": "function", "function": function} for function in functions]
        turn = {"role": "assistant", "content": content, "tool_calls": tool_calls} | thought
        try:
            whole = render([question, turn], offers, False, **thinking)
        except Exception:
            continue
        # The model's own part starts where the prompt ends, or at the tag in which the two part ways.
        # If that tag closes the reasoning, it is what the prompt has with thinking off.
        start = next((at for at, character in enumerate(prompt) if character != whole[at]), len(prompt))
        if start < len(prompt):
            start = len(re.sub("<[^<>]*$", "", whole[:start]))
            start += len(re.match("(</think>\n?)?", whole[start:])[0])
        reply = re.sub(f"\n?({'|'.join(map(re.escape, TURN_ENDS))})\\s*", "", whole[start:])
        if calls[0][0] in reply:
            return whole[:start], reply
    return None


@functools.cache
def format_of(name):
    return OutputFormat(published(name), {})


def writes_calls(name):
    return written_turn(name, TOOLS, [("write_file", {"count": 1})]) is not None


def awkward_calls(name):
    strings = PLAIN_STRINGS if name in DO_NOT_ESCAPE else PLAIN_STRINGS | QUOTING_STRINGS
    others = {key: value for key, (_, value) in OTHERS.items()}
    return [("write_file", strings), ("mcp.clock-now", {}), ("write_file", others)]


def check(name, prompt, reply, expected):
    generator = random.Random(0)
    for chunks in [reply], reply, cut(reply, generator), cut(reply, generator):
        assert parse(format_of(name).parser(prompt[-200:], TOOLS, False), chunks).decoded() == expected, reply


@pytest.mark.parametrize("name", NAMES)
def test_calls_are_read_back(name):
    assert format_of(name).readable == (writes_calls(name) or name in WRITE_NO_CALLS)
    calls = awkward_calls(name)
    if name in WRITE_NO_CALLS:
        check(name, "", format_of(name).write_calls(calls), Reply("", calls))
    if not writes_calls(name):
        return
    groups = [[call] for call in calls] if name in WRITE_ONE_CALL else [calls, calls[:1]]
    for group in groups:
        for text, reasoning in ("", ""), (TEXT, ""), ("", REASONING), (TEXT, REASONING):
            if name == "gptoss" and text:
                continue  # it writes text that stands beside a call as reasoning
            prompt, reply = written_turn(name, TOOLS, group, text, reasoning)
            # Some templates drop the text or the reasoning of a turn with calls.
            check(name, prompt, reply, Reply(text * (text in reply), group, reasoning * (reasoning in reply)))


@pytest.mark.parametrize("name", NAMES)
def test_reasoning_is_split_off_wherever_the_source_has_think_tags(name):
    source = (PUBLISHED / f"{name}.jinja").read_text("utf-8")
    pairs = ("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought\n", "<channel|>")
    for opener, closer in pairs:
        has_tags = opener in source or closer in source
        parser = format_of(name).parser("", [], False)
        reasoning = parser and parse(parser, f"{opener}Hm{closer}Yes").reasoning
        assert (reasoning == "Hm") == has_tags
