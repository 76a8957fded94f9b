# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)
"""Formats are found from what a template renders, or from the model's own description of its replies."""

import logging
import random
import re

import pytest
from transformers.utils.chat_parsing import parse_response

from greenroom.errors import ConfigError, RequestError
from greenroom.frontend.formats import OutputFormat, Structure, Tool
from tests.frontend.formats.samples import MODELS, TOOLS, Reply, cut, format_of, parse, prompt_of, published, renderer

CALLS = [("get_weather", {"city": "<Os\nlo>", "days": 2, "tags": ["a"], "note": None}), ("get", {})]


def template(call, preamble=""):
    """One that shows tools, and writes each past call as `call` says."""
    return renderer(
        preamble + "{{ tools | tojson }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


TAGGED = "{% for k, v in f.arguments.items() %}<parameter={{ k }}>{{ v }}</parameter>{% endfor %}"
INVOKE = '<invoke name="{{ f.name }}">' + TAGGED.replace("={{ k }}", ' name="{{ k }}"') + "</invoke>"
DSML = re.sub("</?", r"\g<0>｜DSML｜", INVOKE).replace('{{ k }}"', '{{ k }}" string="true"')
AS_JSON = '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("minimax_m2", f"<minimax:tool_call>{INVOKE}</minimax:tool_call>"),
        ("deepseek_v32", f"<｜DSML｜function_calls>{DSML}</｜DSML｜function_calls>"),
        ("deepseek_v4", f"<｜DSML｜tool_calls>{DSML}</｜DSML｜tool_calls>"),
        ("seed_oss", "<seed:tool_call><function={{ f.name }}>" + TAGGED + "</function></seed:tool_call>"),
        ("internlm", f"<|action_start|><|plugin|>{AS_JSON}<|action_end|>"),
        ("nemotron_json", f"<TOOLCALL>[{AS_JSON}]</TOOLCALL>"),
        ("jamba", f"<tool_calls>[{AS_JSON}]</tool_calls>"),
        (
            "kimi_k2",
            "<|tool_calls_section_begin|><|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>"
            "{{ f.arguments | tojson }}<|tool_call_end|><|tool_calls_section_end|>",
        ),
    ],
)
def test_formats_that_trl_has_no_template_of(name, call):
    found, named = OutputFormat(template(call), {}), OutputFormat(published("smollm2"), {}, name)
    assert found.readable
    assert found.write_calls(CALLS) == named.write_calls(CALLS)
    assert parse(found.parser("", TOOLS, False), found.write_calls(CALLS)).decoded() == Reply("", CALLS)


@pytest.mark.parametrize(
    "render",
    [
        template("CALL {{ f.name }} WITH {{ f.arguments | tojson }}"),
        template(f"<other:calls>{INVOKE}</other:calls>"),  # its inner tags alone would be read
        template("", preamble='{# <tool_call>{"name": "arguments": <think> #}'),
        renderer("{{ raise_exception('No') }}"),
    ],
)
def test_what_we_cannot_read_is_known(render):
    found = OutputFormat(render, {})
    assert not found.readable
    assert found.parser("", TOOLS, False) is None


def test_the_prompt_decides_where_a_template_writes_no_calls():
    found = OutputFormat(template("", preamble="Answer with <|tool_call|> and a list."), {})
    assert found.write_calls(CALLS[1:]) == '<|tool_call|>[{"name": "get", "arguments": {}}]'


@pytest.mark.parametrize("model", MODELS)
def test_calls_that_we_write_are_read_back(model):
    parser = format_of(model).parser(prompt_of(model), TOOLS, forced=model == "unknown")
    assert parse(parser, format_of(model).write_calls(CALLS)).decoded() == Reply("", CALLS)


def test_ids_and_ends_of_turns():
    assert format_of("kimi").call_id("get", 3) == "functions.get:3"
    assert format_of("hermes").call_id("get", 3) is None
    assert OutputFormat(published("gemma4"), {"<|tool_response>": 50, "<|tool>": 46}).end_ids == {50}
    assert OutputFormat(published("glm5"), {"<|observation|>": 7, "<|system|>": 8}).end_ids == {7}


OWN_TEMPLATE = template("<|do|>{{ f.name }} WITH {{ f.arguments | tojson }}")
OWN_TOKENS = {"<|do|>": 1, "<|end|>": 2, "<|user|>": 3, "<|hm|>": 4, "<|/hm|>": 5}
DESCRIPTION = {
    "start_anchor": "<|assistant|>",
    "fields": {
        "thinking": {"open": "<|hm|>", "close": "<|/hm|>"},
        "tool_calls": {
            "open_pattern": r"<\|do\|>(?P<name>\w+) WITH ",
            "close": [";;", "<|end|>"],
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<|end|>"},
    },
}


def described(*names, description=DESCRIPTION, render=OWN_TEMPLATE):
    return OutputFormat(render, OWN_TOKENS, *names, response_template=description)


@pytest.mark.parametrize(
    ("prompt", "output"),
    [
        ("<|assistant|>", '<|hm|>\nWell.<|/hm|>\nOn it. <|do|>get_weather WITH {"days": "2"};;<|do|>get WITH {}'),
        ("<|hm|>Old<|assistant|><|hm|>", "Well.<|/hm|>Just text"),
    ],
)
def test_a_described_reply_is_read_as_transformers_reads_it(prompt, output):
    functions = [{"name": tool.name, "parameters": tool.parameters} for tool in TOOLS]
    theirs = parse_response(output + "<|end|>", DESCRIPTION, prefix=prompt, tools=functions)
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in theirs.get("tool_calls", [])]
    form = described()
    assert form.readable
    assert form.markers == OWN_TOKENS.keys() - {"<|user|>"}
    for chunks in [output], output, cut(output, random.Random(0)):
        ours = parse(form.parser(prompt, TOOLS, False), chunks).decoded()
        assert ours == Reply(theirs["content"], calls, theirs["thinking"])


@pytest.mark.parametrize("arguments", ['{"city": "Os', "{oops};; and on"])
def test_a_described_call_that_is_cut_or_malformed_is_reported(arguments):
    reply = parse(described().parser("<|assistant|>", TOOLS, False), f"<|do|>get WITH {arguments}")
    assert reply.broken_off
    assert not reply.calls
    assert reply.text.startswith(arguments[:5])


def test_what_a_description_cannot_enforce_is_refused():
    form, answer = described(), Structure("choice", ["no"])
    with pytest.raises(RequestError, match="`strict`"):
        form.grammar("", [Tool("f", strict=True)], False, True, None)
    with pytest.raises(RequestError, match="structured answer"):
        form.grammar("", TOOLS, False, True, answer)
    assert form.grammar("", TOOLS, True, True, None)
    assert parse(form.parser("", TOOLS, True), '{"name": "get", "arguments": {}}').calls == (("get", "{}"),)
    assert form.parser("", [], False, structured=True) is None


def test_our_own_format_comes_first_unless_the_description_is_named():
    output = "<tool_call>get</tool_call>"
    assert parse(described(render=published("glm5")).parser("", TOOLS, False), output).calls
    assert parse(described("hf", render=published("glm5")).parser("", TOOLS, False), output) == Reply(output)


def test_a_description_that_transformers_refuses(caplog):
    newer = DESCRIPTION | {"version": 99}
    with caplog.at_level(logging.WARNING):
        assert not described(description=newer).readable
    assert "response_template" in caplog.text
    for description in newer, None:
        with pytest.raises(ConfigError, match="response_template"):
            described("hf", description=description)
