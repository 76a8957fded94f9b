# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)
import json
import random
import sys

import pytest

from greenroom.errors import ConfigError
from greenroom.frontend.formats import REASONING_FORMATS, TOOL_FORMATS, OutputFormat, Tool
from tests.frontend.formats.samples import MODELS, TOOLS, Reply, cut, format_of, parse, prompt_of, published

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
    ("hermes", '<tool_call>{"x": [{"name": "no"}], "name": "f"}</tool_call>', "", [("f", {"x": [{"name": "no"}]})], ""),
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
    # Formats of which trl has no template, as their makers' templates and model cards write them
    (
        "minimax",
        'One moment.\n<minimax:tool_call>\n<invoke name="get_weather">\n<parameter name="city"> 12\n</parameter>\n'
        '<parameter name="days">2</parameter>\n</invoke>\n<invoke name="get">\n</invoke>\n</minimax:tool_call>',
        "One moment.",
        [*weather(city=" 12\n", days=2), NOW],
        "",
    ),
    (
        "deepseek4",
        '\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="get_weather">\n'
        '<｜DSML｜parameter name="a" string="true">1</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="b" string="false">1</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>',
        "",
        weather(a="1", b=1),
        "",
    ),
    (
        "kimi",
        "Sure.<|tool_calls_section_begin|><|tool_call_begin|>functions.get_weather:0<|tool_call_argument_begin|>"
        '{"city": "Oslo"}<|tool_call_end|> <|tool_call_begin|> functions.get:1 <|tool_call_argument_begin|> {} '
        "<|tool_call_end|> <|tool_calls_section_end|>",
        "Sure.",
        [OSLO, NOW],
        "",
    ),
    (
        "step",
        '<｜tool_calls_begin｜>\n<｜tool_call_begin｜>function<｜tool_sep｜><steptml:invoke name="get_weather">\n'
        '<steptml:parameter name="city">a < 5</steptml:parameter>\n</steptml:invoke><｜tool_call_end｜>\n'
        "<｜tool_calls_end｜>\nSent.",
        "Sent.",
        weather(city="a < 5"),
        "",
    ),
    ("phi", f"<|tool_call|>[{CALL}, {CALL}]<|/tool_call|>", "", [OSLO, OSLO], ""),
    ("functools", f"Use functools: functools[{CALL}, {CALL}]", "Use functools:", [OSLO, OSLO], ""),
    # Slips that leave no doubt of what was meant
    ("hermes", '<tool_call>{"name": "get_weather", "city": "Oslo"}</tool_call>', "", [OSLO], ""),
    ("coder", xml(tags='["a"]}]', days=2), "", weather(tags=["a"], days=2), ""),
    ("lfm", "<|tool_call_start|>[get_weather(city='L'Aquila')]<|tool_call_end|>", "", weather(city="L'Aquila"), ""),
    ("kimi", "<|tool_call_begin|>get:3<|tool_call_argument_begin|>{}<|tool_call_end|>", "", [NOW], ""),
    ("gemma", '<|tool_call>call:get_weather{"city": "Oslo"}<tool_call|>', "", [OSLO], ""),
    ("coder", xml(city="Oslo", days=2).replace("</parameter>\n", "", 1), "", weather(city="Oslo", days=2), ""),
    (
        "coder",
        "\n".join([xml(days=2, tags=["a"], note=None, city="Oslo").replace("</parameter>\n", "")] * 2),
        "",
        weather(days=2, tags=["a"], note=None, city="Oslo") * 2,
        "",
    ),
    ("coder", "<function=get_weather>\n<parameter=city>\nOslo\n</function>", "", [OSLO], ""),
    (
        "coder",
        xml(days=1, city="a\n<parameter=days>\n<parameter=other>"),
        "",
        weather(days=1, city="a\n<parameter=days>\n<parameter=other>"),
        "",
    ),
    (
        "glm",
        "<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>Oslo\n<arg_key>days</arg_key>\n<arg_value>2\n"
        "</tool_call>",
        "",
        weather(city="Oslo", days=2),
        "",
    ),
    # Calls that come before the reasoning is closed
    ("qwen3", f"<think>\nLook it up.\n{HERMES}\n{HERMES}\n", "", [OSLO, OSLO], "Look it up."),
    ("qwen3", f"<think>Look it up.\n{HERMES}\n</think>\n\nOne moment.", "One moment.", [OSLO], "Look it up."),
    ("qwen3.5", f"<think>Use <tool_call> so:\n{xml(city='Oslo')}</think>", "", [OSLO], "Use <tool_call> so:"),
    ("qwen3", f"<think>Say {HERMES}? No.</think>Hi", "Hi", [], f"Say {HERMES}? No."),
    ("qwen3", f"<think>Say {HERMES}</think>Now.{HERMES}", "Now.", [OSLO], f"Say {HERMES}"),
    ("qwen3", '<think><tool_call>{"name": "x"}</think>Hi', "Hi", [], '<tool_call>{"name": "x"}'),
    ("qwen3", f"<think><tool_call>{CALL[:-5]}</think>Hi", "Hi", [], f"<tool_call>{CALL[:-5]}"),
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
    ("glm", "Between <tool_call> and </tool_call>, or <tool_call>...</tool_call>"),
    ("minimax", '<invoke name="other">'),
    ("gemma", "<|tool_call>call: me maybe"),
    ("inkling", "Hello, with no header"),
    ("harmony", " together, with no header"),
]


def parser_of(model, tools=TOOLS, forced=False, prompt_end=None):
    return format_of(model).parser(prompt_end or prompt_of(model), tools, forced)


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
    outputs.append(format_of(model).write_calls([("get_weather", {"city": "Oslo", "tags": ["a"], "note": None}), NOW]))
    scraps = [*MODELS[model].tokens, *"\"'\\{}[]()<>,:= \n", "\\u", "é", *outputs]
    for _ in range(150):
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
        ("glm", "<tool_call>get_weather<arg_key>city</arg_key><arg_value>Os", '{"city": "Os'),
        ("minimax", '<minimax:tool_call>\n<invoke name="get_weather">\n<parameter name="city">Os', '{"city": "Os'),
        ("gemma", '<|tool_call>call:get_weather{city:<|"|>Os', '{"city": "Os'),
        ("kimi", '<|tool_call_begin|>functions.get_weather:0<|tool_call_argument_begin|>{"city": "Os', '{"city": "Os'),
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
        (
            "qwen3",
            '<think>Hm<tool_call>{"name": "get", "arguments": {"a',
            False,
            Reply("", (("get", '{"a'),), "Hm", True),
        ),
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


def test_a_value_that_only_begins_as_a_list_does_not_pass_for_one():
    reply = parse(parser_of("coder"), xml(tags='["a"], ["b"]'))
    assert reply.broken_off and '["b"]' in reply.text


def test_nothing_is_mended_under_a_grammar():
    """There, what looks like a slip is what the schema was checked against."""
    city = "Oslo\n<parameter=days>\n2"
    reply = parse(parser_of("qwen3.5", forced=True), f"<think>{xml()}</think>{xml(city=city, days=3)}")
    assert reply.decoded() == Reply("", weather(city=city, days=3), xml())
    strict = [Tool("get_weather", strict=True)]
    assert parse(parser_of("qwen3", strict), f"<think>{HERMES}") == Reply(reasoning=HERMES)


def test_nothing_is_parsed_without_need():
    assert parser_of("hermes", tools=[]) is None
    assert parser_of("coder", tools=[]) is None
    assert parser_of("unknown") is None
    assert parser_of("qwen3", tools=[], prompt_end="<think></think>\n") is None
    assert parse(parser_of("qwen3", tools=[]), [HERMES]) == Reply(HERMES)


def test_markers_are_the_added_tokens_that_the_formats_use():
    assert format_of("coder").markers == {"<tool_call>", "</tool_call>"}
    assert format_of("granite").markers == {"<|tool_call|>"}
    for model in "qwen3", "mistral", "harmony", "glm", "gemma", "deepseek4.1", "kimi", "unknown":
        assert format_of(model).markers == set(MODELS[model].tokens)


def test_names_override_the_template():
    chosen = OutputFormat(published("qwen2_5"), {}, "pythonic", "mistral")
    assert parse(chosen.parser("", TOOLS, False), "[THINK]a[/THINK][get()]") == Reply("", (("get", "{}"),), "a")
    with pytest.raises(ConfigError, match=r"--tool-call-parser 'banana'.*" + ", ".join(TOOL_FORMATS)):
        OutputFormat(published("smollm2"), {}, tool_parser="banana")
    with pytest.raises(ConfigError, match=r"--reasoning-parser 'banana'.*" + ", ".join(REASONING_FORMATS)):
        OutputFormat(published("smollm2"), {}, reasoning_parser="banana")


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
