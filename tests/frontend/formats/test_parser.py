import json
import random
import sys

import pytest

from greenroom.errors import ConfigError
from greenroom.frontend.formats import REASONING_FORMATS, TOOL_FORMATS, OutputFormat, Tool
from tests.frontend.formats.samples import MODELS, TOOLS, Reply, format_of, parse, prompt_of

OSLO, NOW = ("get_weather", {"city": "Oslo"}), ("get", {})
CALL = '{"name": "get_weather", "arguments": {"city": "Oslo"}}'
HERMES = f"<tool_call>\n{CALL}\n</tool_call>"
ANALYSIS = "<|channel|>analysis<|message|>Look it up.<|end|><|start|>assistant"


def xml(**values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=get_weather>\n{parameters}</function>\n</tool_call>"


def weather(**arguments):
    return [("get_weather", arguments)]


# model, output, text, calls, reasoning
EXAMPLES = [
    ("hermes", HERMES, "", [OSLO], ""),
    ("hermes", f'Let me see.\n\n{HERMES}\n<tool_call>{{"name":"get"}}</tool_call>\n', "Let me see.", [OSLO, NOW], ""),
    ("hermes", f"Before{HERMES}after. ", "Before\nafter. ", [OSLO], ""),
    ("hermes", f"<tool_call>{CALL}", "", [OSLO], ""),
    ("hermes", f"<tool_call>{CALL}\n{CALL}</tool_call> Done", "Done", [OSLO, OSLO], ""),
    ("hermes", f"<tool_call>{CALL[:-1]}\n</tool_call>", "", [OSLO], ""),
    ("hermes", '<tool_call>{"arguments": {"city": "Oslo"}, "name": "get_weather"}</tool_call>', "", [OSLO], ""),
    ("hermes", r'<tool_call>{"name": "get_weather", "arguments": "{\"city\": \"Oslo\"}"}</tool_call>', "", [OSLO], ""),
    ("hermes", '<tool_call>{"name": "get", "arguments": null}{"name": "get", "arguments": ""}', "", [NOW, NOW], ""),
    ("hermes", '<tool_call>{"x": [{"name": "no"}], "name": "other"}</tool_call>', "", [("other", {})], ""),
    (
        "hermes",
        r'<tool_call>{"name": "get_weather", "arguments": {"city": "</tool_call>}\"<tool_call>\\"}}</tool_call>',
        "",
        weather(city='</tool_call>}"<tool_call>\\'),
        "",
    ),
    ("hermes", f"A <tool_call> tag:{HERMES}", "A <tool_call> tag:", [OSLO], ""),
    ("qwen3", f"<think>\nUse <tool_call>.\n</think>\n\n{HERMES}", "", [OSLO], "Use <tool_call>."),
    ("qwen3", "\n<think>\n\n</think>\n\n    indented\n", "    indented\n", [], ""),
    ("qwen3", "<think>a < b </thinker", "", [], "a < b </thinker"),
    ("coder", "On it.\n" + xml(city="Oslo") + "\n" + xml(), "On it.", [OSLO, *weather()], ""),
    ("coder", "<function=get_weather><parameter=city>Oslo</parameter></function></tool_call>", "", [OSLO], ""),
    (
        "coder",
        xml(city="12", days=12, hourly=True, note=None, zip="12345", id=7, unit="c", extra=[1]),
        "",
        weather(city="12", days=12, hourly=True, note=None, zip="12345", id=7, unit="c", extra=[1]),
        "",
    ),
    (
        "coder",
        xml(city='  <b>"x"</b>\\\n</function>\n', days="NaN", note="nullo", tags=["</parameter>", "it's"], id="true"),
        "",
        weather(
            city='  <b>"x"</b>\\\n</function>\n', days="NaN", note="nullo", tags=["</parameter>", "it's"], id="true"
        ),
        "",
    ),
    ("coder", xml(city="", note="null"), "", weather(city="", note=None), ""),
    ("llama", CALL.replace("arguments", "parameters"), "", [OSLO], ""),
    ("llama", f'<|python_tag|>{CALL}; {{"type": "function", "name": "get", "parameters": {{}}}}', "", [OSLO, NOW], ""),
    ("llama", '\n{"name": "get"}\nIs that all?', "Is that all?", [NOW], ""),
    ("nemo", f'[TOOL_CALLS] [{CALL[:-1]}, "id": "a1b2c3d4e"}}, {{"name": "get"}}] Sent.', "Sent.", [OSLO, NOW], ""),
    ("mistral", 'Sure[TOOL_CALLS]get_weather[ARGS]{"city": "Oslo"}[TOOL_CALLS]get{}', "Sure", [OSLO, NOW], ""),
    ("mistral", "[THINK]Hm [1].[/THINK][TOOL_CALLS]get[CALL_ID]a1b2c3d4e[ARGS]{}", "", [NOW], "Hm [1]."),
    ("granite", f"<tool_call>[{CALL}]", "", [OSLO], ""),
    ("granite", f"<|tool_call|>[\n    {CALL},\n    {CALL}\n]", "", [OSLO, OSLO], ""),
    ("granite", f"[{CALL}]", "", [OSLO], ""),
    ("pythonic", '[get_weather(city="Oslo"), get()]', "", [OSLO, NOW], ""),
    ("pythonic", "<|python_start|>[ get_weather( city = Oslo, ), ]<|python_end|>", "", [OSLO], ""),
    (
        "pythonic",
        r"""[get_weather(a='it\'s "\x41\d\U0001F600)]', b=(1, -.5, True, None,), c={'k': [], 2: false}, d='''x
'y' ''', e="")]""",
        "",
        weather(a="it's \"A\\d😀)]", b=[1, -0.5, True, None], c={"k": [], "2": False}, d="x\n'y' ", e=""),
        "",
    ),
    ("harmony", f"{ANALYSIS}<|channel|>final<|message|>Sunny.<|return|>", "Sunny.", [], "Look it up."),
    (
        "harmony",
        f'{ANALYSIS}<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{{"city":"Oslo"}}',
        "",
        [OSLO],
        "Look it up.",
    ),
    (
        "harmony",
        f"{ANALYSIS}{ANALYSIS}<|channel|>commentary<|message|>One moment.<|end|>"
        "<|start|>assistant to=functions.get<|channel|>commentary json<|message|><|call|>",
        "One moment.",
        [NOW],
        "Look it up.\nLook it up.",
    ),
    ("harmony", " to=functions.get<|channel|>analysis<|message|>{}<|call|>", "", [NOW], ""),
    ("harmony", "<|channel|>analysis to=python code<|message|>print(1)<|call|>", "", [], "print(1)"),
]
ONLY_TEXT = [
    ("hermes", "  a < b, <tool> and <tool_call>, </tool_call> \n"),
    ("hermes", '<tool_call>{"city": "Oslo"}</tool_call>'),
    ("hermes", '<tool_call>{"name": "\\ud800"}</tool_call>'),
    ("hermes", "It ends in <tool_c"),
    ("qwen3", " <thinker> and <think>later</think>"),
    ("coder", "<function=other>\n</function>"),
    ("llama", '{"name": "Ada", "parameters": {}}'),
    ("llama", '{"name": "get", "description": "Tells the time"}'),
    ("llama", f"For example {CALL}"),
    ("llama", '{"name": "get'),
    ("granite", "[1, 2] and <tool_call>"),
    ("pythonic", "[print(a=1)]"),
    ("pythonic", "[get](a link)"),
    ("pythonic", "[get(1)]"),
    ("harmony", " together, with no header"),
]


def parser_of(model, tools=TOOLS, forced=False, prompt_end=None):
    return format_of(model).parser(prompt_end or prompt_of(model), tools, forced)


def cut(text, generator):
    ends = sorted(generator.choices(range(len(text) + 1), k=len(text) // 3))
    return [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True)]


@pytest.mark.parametrize(("model", "output", "text", "calls", "reasoning"), EXAMPLES)
def test_examples(model, output, text, calls, reasoning):
    assert parse(parser_of(model), [output]).decoded() == Reply(text, calls, reasoning)


@pytest.mark.parametrize(("model", "output"), ONLY_TEXT)
def test_what_only_looks_like_a_call_is_text(model, output):
    assert parse(parser_of(model), [output]) == Reply(output)


@pytest.mark.parametrize(("model", "output"), [example[:2] for example in EXAMPLES] + ONLY_TEXT)
def test_cuts_do_not_matter_wherever_the_output_ends(model, output):
    generator = random.Random(0)
    for end in range(len(output) + 1):
        start = output[:end]
        whole = parse(parser_of(model), [start])
        assert parse(parser_of(model), start) == whole
        assert parse(parser_of(model), cut(start, generator)) == whole
        if not whole.broken_off:
            assert all(isinstance(arguments, dict) for _, arguments in whole.decoded().calls)


@pytest.mark.parametrize("model", MODELS)
def test_cuts_do_not_matter_in_damaged_output(model):
    generator = random.Random(1)
    outputs = [example[1] for example in EXAMPLES if example[0] == model] or [CALL]
    scraps = [*MODELS[model][1], *"\"'\\{}[]()<>,:= \n", "\\u", "é", *outputs]
    for _ in range(300):
        output, forced = generator.choice(outputs), model == "unknown" or generator.random() < 0.2
        for _ in range(generator.randint(1, 3)):
            at = generator.randint(0, len(output))
            output = output[:at] + generator.choice(scraps) + output[at + generator.randint(0, 3) :]
        whole = parse(parser_of(model, forced=forced), [output])
        assert parse(parser_of(model, forced=forced), output) == whole, output
        assert parse(parser_of(model, forced=forced), cut(output, generator)) == whole, output


@pytest.mark.parametrize(
    ("model", "start", "arguments"),
    [
        ("hermes", '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Os', '{"city": "Os'),
        ("coder", "<tool_call>\n<function=get_weather>\n<parameter=note>\nOs", '{"note": "Os'),
        ("coder", '<tool_call>\n<function=get_weather>\n<parameter=tags>\n["Os', '{"tags": ["Os'),
        ("llama", '{"name": "get_weather", "parameters": {"city": "Os', '{"city": "Os'),
        ("mistral", '[TOOL_CALLS]get_weather[ARGS]{"city": "Os', '{"city": "Os'),
        ("pythonic", "[get_weather(city='Os", '{"city": "Os'),
        ("harmony", ' to=functions.get_weather<|channel|>commentary<|message|>{"city": "Os', '{"city": "Os'),
    ],
)
def test_arguments_stream_and_an_end_among_them_is_reported(model, start, arguments):
    parser = parser_of(model)
    name, *pieces = parser.push(start)
    assert name == ("call", "get_weather")
    assert "".join(piece.text for piece in pieces) == arguments
    assert parser.finish() == []
    assert parser.broken_off


@pytest.mark.parametrize(
    ("model", "output", "forced", "reply"),
    [
        ("hermes", 'So <tool_call>\n{"na', False, Reply("So ", broken_off=True)),
        ("hermes", "<tool_call>", False, Reply(broken_off=True)),
        ("hermes", '<tool_call>{"name": "get", "arguments": {}}\n</tool_', False, Reply(calls=(("get", "{}"),))),
        ("nemo", '[TOOL_CALLS][{"name": "get"}, {"na', False, Reply(calls=(("get", "{}"),), broken_off=True)),
        ("granite", "<tool_c", True, Reply(broken_off=True)),
        ("unknown", '{"na', True, Reply(broken_off=True)),
        ("unknown", '{"name": "get", "ar', True, Reply(calls=(("get", ""),), broken_off=True)),
        ("harmony", "<|channel|>commentary to=functions.ge", False, Reply(broken_off=True)),
        ("harmony", "<|channel|>fin", False, Reply()),
        (
            "hermes",
            '<tool_call>{"name": "get", "arguments": {"a": [1</tool_call>',
            False,
            Reply(calls=(("get", '{"a": [1'),), broken_off=True),
        ),
    ],
)
def test_unfinished_output(model, output, forced, reply):
    assert parse(parser_of(model, forced=forced), [output]) == reply


@pytest.mark.parametrize(
    ("model", "prompt_end", "output", "reply"),
    [
        ("qwen3", "<|im_start|>assistant\n<think>\n", "Hm.\n</think>\n\nYes", Reply("Yes", reasoning="Hm.")),
        ("qwen3", "<|im_start|>assistant\n<think>Well", "then</think>Yes", Reply("Yes", reasoning="then")),
        ("qwen3", "<|im_start|>assistant\n<think>\n\n</think>\n\n", "<think>Yes", Reply("<think>Yes")),
        ("qwen3", "what is <think>\n<|im_start|>assistant\n", "A tag", Reply("A tag")),
        ("qwen3", "what is </think>\n<|im_start|>assistant\n", "<think>Hm", Reply(reasoning="Hm")),
        ("harmony", "<|start|>assistant<|channel|>final<|message|>It is", " to=be<|return|>", Reply(" to=be")),
        ("harmony", "<|start|>assistant<|channel|>analysis<|message|>", "Hm<|end|>", Reply(reasoning="Hm")),
    ],
)
def test_the_prompt_decides_where_the_reply_starts(model, prompt_end, output, reply):
    assert parse(parser_of(model, prompt_end=prompt_end), output) == reply


def test_nothing_is_parsed_without_need():
    assert parser_of("hermes", tools=[]) is None
    assert parser_of("coder", tools=[]) is None
    assert parser_of("unknown") is None
    assert parser_of("qwen3", tools=[], prompt_end="<think></think>\n") is None
    assert parse(parser_of("qwen3", tools=[]), [HERMES]) == Reply(HERMES)


def test_markers_are_the_added_tokens_that_the_formats_use():
    assert format_of("coder").markers == {"<tool_call>", "</tool_call>"}
    assert format_of("granite").markers == {"<|tool_call|>"}
    for model in "qwen3", "mistral", "harmony", "unknown":
        assert format_of(model).markers == set(MODELS[model][1])


def test_names_override_the_template():
    chosen = OutputFormat(MODELS["hermes"][0], {}, "pythonic", "mistral")
    assert parse(chosen.parser("", TOOLS, False), "[THINK]a[/THINK][get()]") == Reply("", (("get", "{}"),), "a")
    with pytest.raises(ConfigError, match=r"--tool-call-parser 'banana'.*" + ", ".join(TOOL_FORMATS)):
        OutputFormat("", {}, tool_parser="banana")
    with pytest.raises(ConfigError, match=r"--reasoning-parser 'banana'.*" + ", ".join(REASONING_FORMATS)):
        OutputFormat("", {}, reasoning_parser="banana")


@pytest.mark.parametrize(
    ("model", "start", "end"),
    [
        ("hermes", '<tool_call>{"name": "get", "arguments": {"tags": ', "}}"),
        ("pythonic", "[get(tags=", ")]"),
        ("coder", "<function=get_weather><parameter=tags>", "</parameter></function>"),
    ],
)
def test_nesting_has_no_limit(model, start, end):
    nested = "[" * 5 * sys.getrecursionlimit() + "]" * 5 * sys.getrecursionlimit()
    reply = parse(parser_of(model), [start, nested, end])
    assert reply.calls[0][1] == f'{{"tags": {nested}}}'
    assert not reply.broken_off


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": ["city"]},
        {"properties": {"city": {"$ref": "#/properties/city"}}},
        {"properties": {"city": {"anyOf": 3, "type": [], "enum": 1}}},
        {"properties": {"city": {"type": {"a": []}}}, "$ref": 5},
        {"$ref": "#/nowhere/0"},
    ],
)
def test_a_senseless_schema_does_no_harm(schema):
    reply = parse(parser_of("coder", [Tool("get_weather", parameters=schema)]), [xml(city="Oslo")])
    assert json.loads(reply.calls[0][1]) == {"city": "Oslo"}
