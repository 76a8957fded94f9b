import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pydantic
import pytest
from transformers import AutoTokenizer

from tests.actors.faulty_server import PACED
from tests.actors.test_supervision import faulty
from tests.http.sdks import sdk_clients
from tests.models_for_tests import SMOL
from tools.live_server import LiveServer, joined

ASK = [{"role": "user", "content": "Describe France."}]


class Country(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)
    in_europe: bool


def test_the_sdks_parse_a_schema_in_all_three_dialects(smol_server):
    openai, anthropic = sdk_clients(smol_server)
    chat = openai.chat.completions.parse(model=SMOL, messages=ASK, response_format=Country, temperature=0)
    response = openai.responses.parse(model=SMOL, input=ASK, text_format=Country, temperature=0)
    assert response.output_parsed == chat.choices[0].message.parsed
    config = {
        "format": {"type": "json_schema", "schema": Country.model_json_schema() | {"additionalProperties": False}}
    }
    message = anthropic.messages.create(
        model=SMOL, messages=ASK, max_tokens=99, output_config=config, extra_body={"temperature": 0}
    )
    assert Country.model_validate_json(message.content[0].text) == response.output_parsed


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"regex": r"\d{3}-[a-f]{2}"}, r"\d{3}-[a-f]{2}"),
        ({"choice": ['say "hi"', "naïve | yes"]}, r'say "hi"|naïve \| yes'),
        ({"grammar": 'root ::= "(" [0-9] ")"'}, r"\(\d\)"),
        ({"grammar": 'start: "a" DIGIT\nDIGIT: /[0-9]/'}, r"a\d"),
        ({"json": '{"enum": [true, null]}'}, "true|null"),
    ],
)
def test_each_kind_of_structure(smol_server, structure, pattern):
    for choice in smol_server.complete(prompt="Say:", n=3, seed=0, max_tokens=30, structured_outputs=structure)[
        "choices"
    ]:
        assert re.fullmatch(pattern, choice["text"]) and choice["finish_reason"] == "stop"


def test_whitespace_cannot_run_on(smol_server):
    schema = {
        "type": "object",
        "properties": {"a": {"type": "boolean"}},
        "required": ["a"],
        "additionalProperties": False,
    }
    bias = dict.fromkeys(AutoTokenizer.from_pretrained(SMOL).convert_tokens_to_ids(["Ġ", "Ċ"]), 100)
    request = {"messages": ASK, "max_tokens": 80, "logit_bias": bias, "structured_outputs": {"json": schema}}
    (choice,) = smol_server.call("/v1/chat/completions", request)[1]["choices"]
    jsonschema.validate(json.loads(choice["message"]["content"]), schema)
    assert choice["finish_reason"] == "stop"


@pytest.mark.parametrize(
    "fields",
    [
        *({"structured_outputs": wish} for wish in (
            {}, {"json": {"type": "banana"}}, {"regex": "("}, {"regex": "a", "choice": ["a"]},
            {"json": "{"}, {"json": {"$ref": "https://schemas.invalid/a"}}, {"json": {"description": "a" * 2**20}},
            {"grammar": "root ::= b"}, {"json": {"uniqueItems": True}}, {"regex": "a", "disable_any_whitespace": True},
            {"json": '{"items":' * 70 + "{}" + "}" * 70}, {"structural_tag": "{}"}, {"choice": []},
        )),
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "banana"}}}},
        {"response_format": {"type": "json_schema"}},
        {"ignore_eos": True, "structured_outputs": {"regex": "a"}},
    ],
    ids=lambda fields: str(fields)[:60],
)  # fmt: skip
def test_a_bad_structure_is_refused(smol_server, fields):
    status, reply = smol_server.call("/v1/completions", {"prompt": "Hi"} | fields)
    assert (status, reply["error"]["param"]) == (400, next(iter(fields)))


@pytest.mark.parametrize("strict", [False, True])
def test_a_reply_goes_on_past_many_optional_properties_and_wide_bounds(smol_server, strict):
    number = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
    flags = {f"flag{n}": {"type": "boolean"} for n in range(600)}
    schema = {"type": "object", "properties": {"n": number} | flags, "required": ["n"], "propertyNames": True}
    form = {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
    (choice,) = smol_server.complete(prompt="A number:", temperature=0, max_tokens=16, response_format=form)["choices"]
    assert re.match(r'\{\s*"n"\s*:\s*-?\d+\s*[,}]', choice["text"])


def test_a_refusal_names_the_field_the_keyword_and_the_place(smol_server):
    schema = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}
    form = {"type": "json_schema", "name": "tags", "schema": schema, "strict": True}
    status, reply = smol_server.call("/v1/responses", {"input": "Hi", "text": {"format": form}})
    assert status == 400
    assert re.fullmatch(
        r"`text(\.format)?` cannot be enforced: `uniqueItems` at #/properties/tags is not supported",
        reply["error"]["message"],
    )


def test_a_slow_grammar_sits_steps_out_and_its_batch_mates_go_on(tiny_model):
    request = {"prompt": "Hi", "seed": 0, "max_tokens": 16, "logit_bias": {"2": -100}}
    slow = request | {"structured_outputs": {"grammar": "start: e\ne: e e | /[a-z ]/"}, "n": 8}
    with LiveServer(tiny_model) as server:
        stream = server.stream(**slow)
        first, before = next(stream), server.metric("vllm:generation_tokens_total")
        server.complete(**request)
        gained = server.metric("vllm:generation_tokens_total") - before - 16
        assert all(re.fullmatch("[a-z ]+", choice["text"]) for choice in joined([first, *stream]).values())
    assert gained < 8 * 16 / 2  # in lockstep, each of the eight would have gained as many


def test_grammars_bad_words_and_prompt_scores_survive_failover(tiny_model, tmp_path):
    pattern = "([0-9]{3}-[a-f]{2} ){50}"
    common = {"prompt": "Hi there", "seed": PACED, "max_tokens": 400, "logprobs": 1, "return_token_ids": True}
    requests = [
        common | {"structured_outputs": {"regex": pattern}, "n": 2},
        common | {"allowed_token_ids": [253, 278], "bad_words": ["a a a"], "echo": True},
    ]
    with faulty(tiny_model, tmp_path / "none", "--enforce-eager") as server, ThreadPoolExecutor(2) as pool:
        streams = [server.stream(**request) for request in requests]
        firsts = list(pool.map(next, streams))
        server.signal("worker", 0, signal.SIGKILL)
        disturbed = [joined([first, *rest]) for first, rest in zip(firsts, streams, strict=True)]
        assert disturbed == [joined(server.stream(**request)) for request in requests]
        assert server.metric("greenroom:failovers_total") >= 2
    assert all(re.fullmatch(pattern, choice["text"]) for choice in disturbed[0].values())
    assert " a a " in disturbed[1][0]["text"] and " a a a" not in disturbed[1][0]["text"]
