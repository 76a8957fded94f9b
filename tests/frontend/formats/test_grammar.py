# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)
import functools
import json
import random
import re

import jsonschema
import msgspec
import numpy as np
import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from llguidance import LLMatcher, LLTokenizer

from greenroom.errors import RequestError
from greenroom.frontend.formats import Structure, Tool, convert_gbnf, structure_grammar
from tests.frontend.formats.samples import MODELS, NOW, TOOLS, WEATHER, Reply, format_of, parse, prompt_of
from tests.frontend.formats.test_parser import ANALYSIS, CALL, HERMES, xml
from tests.frontend.formats.test_published import WRITE_NO_CALLS, written_turn

SMOL, EOS = "HuggingFaceTB/SmolLM2-135M-Instruct", 2
MARKERS = sorted({token for model in MODELS.values() for token in model.tokens})
ENDINGS = ["\n</parameter>", "</think>", "[/THINK]", "<|end|>", "<|eom|>", "<|end_message|>", "<channel|>", '<|"|>']
ENDINGS += [f"</{name}>" for name in ("param", "arg_value", "parameter", "steptml:parameter", "atem:parameter")]
ENDINGS += ["</｜DSML｜parameter>", "</｜DSML｜ parameter>"]
MARKER_KINDS = "special", "added", "spelled"
TREE = Tool(
    "plant.tree",
    parameters={
        "$defs": {"Leaf": {"type": "object", "properties": {"$ref": {"const": {"$ref": "#"}}}, "required": ["$ref"]}},
        "properties": {
            "const": {"$ref": "#/$defs/Leaf"},
            "size": {"type": "number", "minimum": 0, "maximum": 2},
            "again": {"$ref": "#/properties/size"},
            "child": {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
        },
        "required": ["const", "again"],
    },
)
MAP = Tool("map", parameters={"type": "object", "additionalProperties": {"type": "string", "enum": ["1", "null"]}})
STRICT = [msgspec.structs.replace(WEATHER, strict=True), NOW]
FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}


class Vocabulary:
    def __init__(self, marker_kind):
        self.tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json"))
        if marker_kind != "spelled":
            (self.tokenizer.add_special_tokens if marker_kind == "special" else self.tokenizer.add_tokens)(MARKERS)
        self.guidance = LLTokenizer(self.tokenizer.to_str(), eos_token=EOS)
        # Walks favour the tokens that end strings, objects and thoughts, or they would take very long.
        self.weights = np.ones(self.guidance.vocab_size)
        for text, token in self.tokenizer.get_vocab().items():
            self.weights[token] = 3000 if text in MARKERS or text in '"}])<,Ċ' else 1
        self.weights[self.tokenizer.token_to_id("get")] = 3000  # where a tool's name vies with a marker
        self.weights[EOS] = 6000

    def matcher(self, grammar):
        matcher = LLMatcher(self.guidance, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def allowed(self, matcher):
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        assert not matcher.is_error(), matcher.get_error()
        return mask[: len(self.weights)].astype(bool)

    def accepts(self, grammar, text):
        """Character by character, but for the markers that the model has as tokens."""
        matcher = self.matcher(grammar)
        markers = [re.escape(marker) for marker in MARKERS if f"<[{self.tokenizer.token_to_id(marker)}]>" in grammar]
        units = re.findall("|".join([*markers, "."]), text, re.DOTALL)
        tokens = [token for unit in units for token in self.tokenizer.encode(unit).ids]
        return matcher.consume_tokens(tokens) and matcher.is_accepting()

    def walk(self, grammar, generator):
        """The text of each token on a random way through the grammar."""
        matcher, tokens = self.matcher(grammar), []
        endings = [self.tokenizer.encode(text).ids for text in ENDINGS]
        while len(tokens) < 10_000:
            allowed = np.flatnonzero(self.allowed(matcher))
            sums = self.weights[allowed].cumsum()
            step = [int(allowed[sums.searchsorted(generator.random() * sums[-1])])]
            if step == [EOS]:
                stream = tokenizers.decoders.DecodeStream(skip_special_tokens=False)
                return [stream.step(self.tokenizer, token) or "" for token in tokens]
            if len(allowed) > 100 and generator.random() < 0.3:
                possible = [ending for ending in endings if matcher.validate_tokens(ending) == len(ending)]
                step = generator.choice(possible or [step])
            assert matcher.consume_tokens(step), matcher.get_error()
            tokens += step
        raise AssertionError(f"The walk did not end: {self.tokenizer.decode(tokens)!r}")


vocabulary_with = functools.cache(Vocabulary)


def grammar_of(model, kind, tools, forced=False, parallel=True, answer=None, prompt_end=None):
    output_format = format_of(model, vocabulary_with(kind).tokenizer.token_to_id)
    return output_format.grammar(prompt_end or prompt_of(model), tools, forced, parallel, answer)


def walks(model, kind, tools, count, forced=False, parallel=True, answer=None):
    vocabulary, generator = vocabulary_with(kind), random.Random(0)
    grammar = grammar_of(model, kind, tools, forced, parallel, answer)
    for _ in range(count):
        chunks = vocabulary.walk(grammar, generator)
        parser = format_of(model, vocabulary.tokenizer.token_to_id).parser(prompt_of(model), tools, forced)
        reply = parse(parser, chunks) if parser else Reply("".join(chunks))
        assert not reply.broken_off, "".join(chunks)
        yield reply.decoded()


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("kind", "parallel"), [("special", False), *((kind, True) for kind in MARKER_KINDS)])
def test_forced_output_parses_to_calls_that_fit(model, kind, parallel):
    tools = [*TOOLS, TREE, MAP] if parallel else [WEATHER]
    schemas = {tool.name: tool.parameters or {"const": {}} for tool in tools}
    counts = []
    for reply in walks(model, kind, tools, 8 if parallel else 3, forced=True, parallel=parallel):
        assert reply.text == ""
        for name, arguments in reply.calls:
            jsonschema.validate(arguments, schemas[name])
        counts.append(len(reply.calls))
    assert min(counts) >= 1
    assert parallel or max(counts) == 1


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("answer", [Structure("json", FLAG), Structure("choice", ["[yes]", "no"])])
def test_an_answer_or_calls(model, answer):
    for reply in walks(model, "special", STRICT, 5, answer=answer):
        assert bool(reply.text) != bool(reply.calls)
        if reply.text and answer.kind == "json":
            jsonschema.validate(json.loads(reply.text), FLAG)
        elif reply.text:
            assert reply.text in answer.spec


GOOD = '{"city": "Oslo", "days": 2}'
GOOD_CALL = f'{{"name": "get_weather", "arguments": {GOOD}}}'
GOOD_HERMES = f"<tool_call>\n{GOOD_CALL}\n</tool_call>"
# model, a call as the model would write it, and the same twice
NATIVE = [
    ("hermes", GOOD_HERMES, f"{GOOD_HERMES}\n{GOOD_HERMES}"),
    ("qwen3", f"<think>\nA <b>\n</think>\n\n{GOOD_HERMES}", f"{GOOD_HERMES}\n{GOOD_HERMES}"),
    ("coder", xml(city="Oslo", days=2, hourly=True), "\n".join([xml(city="Oslo", days=2)] * 2)),
    (
        "llama",
        GOOD_CALL.replace("arguments", "parameters"),
        "; ".join([GOOD_CALL.replace("arguments", "parameters")] * 2),
    ),
    ("llama", "<|python_tag|>" + GOOD_CALL.replace("arguments", "parameters"), None),
    ("nemo", f"[TOOL_CALLS] [{GOOD_CALL}]", f"[TOOL_CALLS][{GOOD_CALL}, {GOOD_CALL}]"),
    ("mistral", f"[THINK]Hm[/THINK][TOOL_CALLS]get_weather[ARGS]{GOOD}", f"[TOOL_CALLS]get_weather[ARGS]{GOOD}" * 2),
    ("granite", f"<tool_call>[{GOOD_CALL}]", f"<|tool_call|>[\n  {GOOD_CALL},\n  {GOOD_CALL}\n]"),
    ("pythonic", '[get_weather(city="Oslo", days=2, hourly=False)]', '[get(), get_weather(city="Oslo", days=2)]'),
    ("harmony", f"{ANALYSIS}<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{GOOD}", None),
    ("harmony", f" to=functions.get_weather<|channel|>commentary json<|message|>{GOOD}", None),
]


@pytest.mark.parametrize("kind", MARKER_KINDS)
@pytest.mark.parametrize(("model", "one", "two"), NATIVE)
@pytest.mark.parametrize("mode", ["forced", "strict", "answer"])
def test_native_calls_pass_and_wrong_ones_do_not(model, one, two, kind, mode):
    accepts = vocabulary_with(kind).accepts
    answer = Structure("json", FLAG) if mode == "answer" else None
    many, single = (grammar_of(model, kind, STRICT, mode == "forced", parallel, answer) for parallel in (True, False))
    assert accepts(many, one)
    assert accepts(single, one)
    if two:
        assert accepts(many, two)
        assert not accepts(single, two)
    for right, wrong in ("2", "0"), ("days", "weeks"), ("get_weather", "get_rain"), (one[-1:], ""):
        assert not accepts(many, wrong.join(one.rsplit(right, 1)))
    final = "<|channel|>final<|message|>" if model == "harmony" else ""
    assert accepts(many, final + "It is <b>sunny</b> [1] {x}.") == (mode == "strict")
    if mode != "strict":
        assert accepts(many, final + '{"ok": true}') == (mode == "answer")


@pytest.mark.parametrize("kind", MARKER_KINDS)
@pytest.mark.parametrize("model", sorted(MODELS.keys() - {model for model, _, _ in NATIVE} - {"unknown"}))
def test_calls_as_the_template_writes_them_pass_and_wrong_ones_do_not(model, kind):
    def written(*calls):
        template, _, tool_parser, _ = MODELS[model]
        # Where these two write Python's single quotes, the grammar has JSON's.
        if tool_parser or template in WRITE_NO_CALLS or model in ("lfm", "minicpm"):
            return format_of(model).write_calls(calls)
        prompt, reply = written_turn(template, STRICT, calls)
        reply = reply.removeprefix("<|content_text|><|end_message|><|message_model|>")  # Inkling's for no text
        return "".join(prompt.rpartition("<think>")[1:]) + reply if "<think>" in prompt[-9:] else reply

    def accepts(text, forced, parallel=True):
        return vocabulary_with(kind).accepts(grammar_of(model, kind, STRICT, forced, parallel), text)

    good = "get_weather", {"city": 'O"s <b>\nlo', "days": 2, "hourly": True, "note": "ab", "tags": ["x", "y"]}
    for forced in True, False:
        assert accepts(written(good, ("get", {})), forced)
        assert accepts(written(good), forced, parallel=False)
        assert not accepts(written(good, good), forced, parallel=False)
        for wrong in {"days": 0}, {"note": "a"}, {"tags": ["x"] * 3}, {"weeks": 1}:
            assert not accepts(written((good[0], good[1] | wrong)), forced)
        assert not accepts(written(("get_rain", {})), forced)


@pytest.mark.parametrize("kind", MARKER_KINDS)
def test_only_strict_tools_are_held_to_their_schemas_unless_forced(kind):
    accepts = vocabulary_with(kind).accepts
    assert grammar_of("hermes", kind, TOOLS) is None
    assert grammar_of("unknown", kind, STRICT, parallel=False) is None
    assert accepts(grammar_of("hermes", kind, TOOLS, parallel=False), f"So:\n{HERMES}")
    assert not accepts(grammar_of("hermes", kind, STRICT), f"So:\n{HERMES}")
    assert accepts(grammar_of("coder", kind, TOOLS, parallel=False), xml(anything="at all"))
    untagged = xml(city="Oslo", days=2).removeprefix("<tool_call>")
    assert accepts(grammar_of("coder", kind, STRICT), untagged)
    assert not accepts(grammar_of("coder", kind, STRICT), untagged.replace("2", "0"))
    assert not accepts(grammar_of("unknown", kind, TOOLS, forced=True), CALL)


@pytest.mark.parametrize("kind", MARKER_KINDS)
def test_the_answer_starts_where_the_reasoning_ends(kind):
    def accepts(model, prompt_end, text):
        grammar = grammar_of(model, kind, [], answer=Structure("regex", "[0-9]+"), prompt_end=prompt_end)
        return vocabulary_with(kind).accepts(grammar, text)

    assert accepts("qwen3", None, "12")
    assert accepts("qwen3", None, "<think>a</think>\n\n12")
    assert not accepts("qwen3", None, "<think>a</think>b</think>12")
    assert accepts("qwen3", "<think>\n", "a</think>12")
    assert not accepts("qwen3", "<think>\n", "12")
    assert not accepts("qwen3", "<think></think>", "<think>a</think>12")
    analysis = "<|start|>assistant<|channel|>analysis<|message|>"
    assert accepts("harmony", analysis, "a<|end|><|start|>assistant<|channel|>final<|message|>12")
    assert accepts("harmony", analysis.replace("analysis", "final"), "12")


def spaced_out(grammar):
    """What a model writes in 300 tokens if it takes whitespace wherever it can, and else the lowest token."""
    vocabulary = vocabulary_with("special")
    matcher, tokens = vocabulary.matcher(grammar), []
    wishes = [EOS, *(vocabulary.tokenizer.encode(space).ids[0] for space in "\n\t ")]
    while EOS not in tokens and len(tokens) < 300:
        allowed = vocabulary.allowed(matcher)
        tokens.append(next(token for token in [*wishes, int(allowed.argmax())] if allowed[token]))
        matcher.consume_token(tokens[-1])
    assert tokens.pop() == EOS
    return [vocabulary.tokenizer.decode([token], skip_special_tokens=False) for token in tokens]


def test_whitespace_in_an_answer_is_capped():
    chunks = spaced_out(structure_grammar(Structure("json", FLAG | {"x-guidance": {"whitespace_pattern": r"\s+"}})))
    assert len(chunks) < 80
    jsonschema.validate(json.loads("".join(chunks)), FLAG)


@pytest.mark.parametrize("model", ["hermes", "coder", "llama", "nemo", "granite", "pythonic", "unknown"])
def test_whitespace_in_a_call_is_capped(model):
    tools = [Tool("f", parameters=FLAG)]
    chunks = spaced_out(grammar_of(model, "special", tools, forced=True, parallel=False))
    reply = parse(format_of(model).parser(prompt_of(model), tools, True), chunks).decoded()
    assert reply in [Reply(calls=[("f", {"ok": value})]) for value in (False, True)]


AWKWARD = ['a" | /.*/', "b\nstart: /.*/", "\\", "é😀\x7f", "<[2]>", "", "a"]


@pytest.mark.parametrize(
    ("structure", "good", "bad"),
    [
        (Structure("choice", AWKWARD), AWKWARD, ["b", "aa"]),
        (Structure("regex", "a/ | /b\nc"), ["a/ ", " /b\nc"], ["a", "b"]),
        (Structure("regex", r"^\d{2}\\$"), ["12\\"], ["1\\"]),
        (Structure("regex", ""), [""], ["a"]),
        (Structure("grammar", 'start: r0+\nr0: "a" | "(" start ")"'), ["a(a)"], ["(a"]),
        (Structure("grammar", r'root ::= "\u00e9" [\u0020-\u005D]'), ["é]", "é "], ["éa"]),
        (Structure("grammar", 'root ::= "x" tail\ntail ::= [0-9]+'), ["x12"], ["x"]),
        (Structure("json", {"type": "object"}), ["{}", '{\n    "a": [1, 2]\n}'], ["[]", '{"a":  1}']),
    ],
)
def test_structures(structure, good, bad):
    accepts = vocabulary_with("special").accepts
    for grammar in map(
        convert_gbnf, [structure_grammar(structure), grammar_of("qwen3", "special", TOOLS, answer=structure)]
    ):
        assert [text for text in good + bad if accepts(grammar, text)] == good


def test_awkward_names_stay_data():
    tool = Tool('a"\n| /.*/', parameters={"properties": {"k": {"enum": AWKWARD}}, "required": ["k"]})
    for model, named in ("hermes", tool), ("coder", msgspec.structs.replace(tool, name="a|/.*/\\")):
        for reply in walks(model, "special", [named], 8, forced=True, parallel=False):
            assert reply.calls in [[(named.name, {"k": value})] for value in AWKWARD]


@pytest.mark.parametrize("model", ["coder", "gemma"])
@pytest.mark.parametrize(
    "schema",
    [
        {"required": [[]], "properties": {"a": {"type": "string", "minLength": "1", "maxLength": -1}}},
        {"properties": ["a"]},
        {"properties": {"<a=>": {"type": "null"}}},
        {"properties": {f"a{n}": {"type": "null"} for n in range(2001)}},
    ],
)
def test_without_strict_what_cannot_be_enforced_is_left_out(model, schema):
    grammar = grammar_of(model, "special", [Tool("f", parameters=schema)], forced=True)
    assert vocabulary_with("special").accepts(grammar, format_of(model).write_calls([("f", {})]))


def test_gemma_takes_what_zod_writes_for_optional_and_never():
    properties = {"a": {"anyOf": [{"not": {}}, {"type": "integer"}]}, "b": {"not": {}}}
    grammar = grammar_of("gemma", "special", [Tool("f", None, {"properties": properties}, True)], forced=True)
    for key in "ab":
        call = format_of("gemma").write_calls([("f", {key: 1})])
        assert vocabulary_with("special").accepts(grammar, call) == (key == "a")


def test_only_strict_tools_are_refused_for_rules_that_cannot_be_enforced():
    schema = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    loose, strict = (grammar_of("hermes", "special", [Tool("f", None, schema, on)], True) for on in (False, True))
    assert LLMatcher.validate_grammar(loose, vocabulary_with("special").guidance) == ""
    assert "uniqueItems" in LLMatcher.validate_grammar(strict, vocabulary_with("special").guidance)


@pytest.mark.parametrize(
    ("model", "tool", "message"),
    [
        ("hermes", Tool("f", parameters={"type": "string"}), "schema of an object"),
        ("hermes", Tool("f", parameters={"required": [[]]}, strict=True), "list of names"),
        ("hermes", Tool("f", parameters={"maximum": float("nan")}), "Cannot make a grammar"),
        ("hermes", Tool("f", parameters=functools.reduce(lambda s, _: {"items": s}, range(5000), {})), "too deeply"),
        ("mistral", Tool("a b"), "no way to write the name 'a b'"),
        ("pythonic", Tool("f", parameters={"properties": {"a=": {}}}, strict=True), "no way to write the name 'a='"),
        ("coder", Tool("f", parameters={"minProperties": 1}, strict=True), "minProperties"),
        ("coder", Tool("f", None, {"properties": {"a": {"type": "string", "maxLength": "1})/"}}}, True), "integers"),
        ("coder", Tool("f", None, {"properties": {f"a{n}": {"$ref": "#"} for n in range(900)}}, True), "larger than"),
        ("glm", Tool("f", None, {"properties": {f"a{n}": {} for n in range(2001)}}, True), "`properties` at most"),
    ],
)
def test_tools_that_cannot_be_expressed(model, tool, message):
    with pytest.raises(RequestError, match=message):
        grammar_of(model, "special", [tool], forced=True)


@pytest.mark.parametrize(
    ("structure", "message"),
    [
        (Structure("choice", []), "one or more strings"),
        (Structure("choice", [1]), "one or more strings"),
        (Structure("json", "x"), "JSON schema"),
        (Structure("regex", "a\\"), "backslash"),
        (Structure("regex", "\ud800"), "Cannot make a grammar"),
        (Structure("grammar", "root ::= ("), "GBNF"),
    ],
)
def test_structures_that_cannot_be_expressed(structure, message):
    with pytest.raises(RequestError, match=message):
        convert_gbnf(structure_grammar(structure))
