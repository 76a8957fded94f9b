import http.client
import json
import random
import re
from collections import Counter
from urllib.parse import urlsplit

import pytest

from greenroom.http.openai import UNSUPPORTED
from greenroom.sampling import SamplingParams
from tests.models_for_tests import SMOL_VOCAB
from tools.live_server import LiveServer

ROUTES = {
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
}
SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "maxLength": 3}}, "required": ["a"]}
TOOL, TEXT = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}, [{"type": "text", "text": "a"}]
CALL = {"name": "f", "arguments": '{"a": "b"}'}
ANTHROPIC = {
    "system": TEXT, "max_tokens": 3, "stop_sequences": ["a"], "thinking": {"type": "disabled"},
    "tools": [{"name": "f", "input_schema": SCHEMA}], "tool_choice": {"type": "tool", "name": "f"},
    "messages": [
        {"role": "assistant", "content": [
            {"type": "thinking", "thinking": "a"}, {"type": "tool_use", "id": "1", "name": "f", "input": {}},
        ]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": TEXT}, *TEXT]},
    ],
}  # fmt: skip
FULL_BODIES = {
    "/v1/completions": {
        "prompt": [[1, 2], [3]], "max_tokens": 3, "echo": True, "logprobs": 1, "n": 2, "bad_words": ["a b"],
        "allowed_token_ids": [0, 81, 82], "structured_outputs": {"regex": "a+"}, "truncate_prompt_tokens": 1,
    },
    "/v1/chat/completions": {
        "max_tokens": 3, "tools": [{"type": "function", "function": TOOL}], "tool_choice": "required",
        "chat_template_kwargs": {"a": 1}, "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "messages": [
            {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "type": "function", "function": CALL}]},
            {"role": "tool", "tool_call_id": "1", "content": TEXT},
        ],
    },
    "/v1/responses": {
        "max_output_tokens": 3, "instructions": "a", "tools": [{"type": "function", **TOOL}], "top_logprobs": 1,
        "tool_choice": {"type": "function", "name": "f"}, "text": {"format": {"type": "json_object"}},
        "reasoning": {"effort": "low"}, "metadata": {"a": "b"},
        "input": [
            {"role": "user", "content": TEXT}, {"type": "reasoning", "summary": []},
            {"type": "function_call", "call_id": "1", **CALL},
            {"type": "function_call_output", "call_id": "1", "output": "a"},
        ],
    },
    "/v1/messages": ANTHROPIC,
    "/v1/messages/count_tokens": ANTHROPIC,
    "/tokenize": {"prompt": "a", "return_token_strs": True},
    "/detokenize": {"tokens": [1, 2]},
}  # fmt: skip
FIELDS = [
    *SamplingParams.__struct_fields__, *UNSUPPORTED, "model", "stream", "stream_options", "priority", "cache_salt",
    "top_logprobs", "max_completion_tokens", "add_special_tokens", "return_token_ids", "request_id",
    "data_parallel_rank", "echo", "response_format", "tools", "tool_choice", "chat_template_kwargs", "documents",
    "reasoning_effort", "return_tokens_as_token_ids", "previous_response_id", "tenant",
]  # fmt: skip


@pytest.fixture(scope="module")
def server(tiny_model):
    template = "{% for message in messages %}{{ message.content }}.{% endfor %}{{ tools[0].function.name if tools }}"
    with LiveServer(tiny_model, "--max-model-len", "64", "--chat-template", template) as server:
        yield server
        assert not any(actor["restarts"] for actor in server.actors().values())
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    "fields",
    [
        *(
            {"prompt": prompt}
            for prompt in ("", [], [[]], [-1], [SMOL_VOCAB], [2**70], [1, "a"], 5, [1] * 64, "x " * 99)
        ),
        {"prompt": "x" * 2_000_000},
        {"prompt": ["a"] * 17, "n": 128},
        *({"logit_bias": bias} for bias in ({"-1": 1}, {SMOL_VOCAB: 1}, {"x": 1}, {"1": "x"})),
        *({"stop_token_ids": [token], "min_tokens": 1} for token in (-1, SMOL_VOCAB)),
        *({"max_tokens": count} for count in (0, -1, 65, 1.5)),
        *({"stop": stop} for stop in ([""], ["a"] * 33, "a" * 1025, 1)),
        *({"allowed_token_ids": ids} for ids in ([-1], [SMOL_VOCAB], [])),
        *({"truncate_prompt_tokens": count} for count in (0, -2, 65)),
        {"bad_words": [""]},
        {"allowed_token_ids": list(range(40000)), "n": 100},
        {"thinking_token_budget": 5},
        {"prompt_logprobs": 21},
        {"prompt_logprobs": 1, "stream": True},
        {"n": 129},
        {"n": 2, "temperature": 0},
        {"min_tokens": 17},
        {"temperature": 2.1},
        {"top_k": -2},
        {"repetition_penalty": 0},
        {"seed": 2**63},
        {"logprobs": 21},
        {"guided_json": {}},
        {"cache_salt": ""},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_a_bad_field_is_named(server, fields):
    status, reply = server.call("/v1/completions", {"prompt": "Hi"} | fields)
    assert (status, reply["error"]["code"], reply["error"]["param"]) == (400, 400, next(iter(fields)))


@pytest.mark.parametrize(
    "messages",
    [
        [],
        "Hi",
        [{"role": "user"}],
        [{"role": "pirate", "content": "Hi"}],
        [{"role": "user", "content": [{"type": "image_url"}]}],
    ],
)
def test_bad_messages_are_named(server, messages):
    status, reply = server.call("/v1/chat/completions", {"messages": messages})
    assert (status, reply["error"]["param"]) == (400, "messages")


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"{}",
        b'{"prompt":"\xff"}',
        b'{"a":' + b"[" * 100_000,
        b'{"prompt":"a","b":' + b"[" * 64 + b"]" * 64 + b"}",
        b'{"prompt":"a","c":[' + b"[]," * 300_000 + b"0]}",
        b'{"top_p":NaN}',
    ],
    ids=lambda body: str(body[:20]),
)
def test_a_bad_body_is_refused(server, body):
    assert server.call("/v1/completions", body)[0] == 400


def test_an_oversized_body_is_refused_before_it_is_sent(server):
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc)
    connection.request("POST", "/v1/completions", headers={"Content-Length": str(1 << 30)})
    assert connection.getresponse().status == 413
    connection.close()


@pytest.mark.parametrize("route", ROUTES)
def test_null_means_the_default(server, route):
    request = ROUTES[route] | {"seed": 1}
    assert (
        server.call(route, dict.fromkeys(FIELDS) | request)[1]["choices"] == server.call(route, request)[1]["choices"]
    )


def variants(rng, body, values):
    """`body` with one value, at any depth, replaced or left out."""
    if not (isinstance(body, dict | list) and body) or rng.random() < 0.15:
        return rng.choice(values)
    key, body = rng.choice(list(body) if isinstance(body, dict) else range(len(body))), body.copy()
    body[key] = variants(rng, body[key], values)
    if rng.random() < 0.05:
        del body[key]
    return body


def test_no_generated_body_causes_a_server_error_or_harms_a_canary(server):
    values = [0, 1, 2, -1, 0.5, 1e-320, 1e308, -1e308, 2**31, 2**63 - 1, 2**64, True, False, None, "", "a", "\0", [],
              [0], [[0]], ["a"], [None], {}, {"0": -1e308}, {"a": 1}, [{"role": "assistant", "tool_calls": [{}]}],
              "<|im_end|>", "\ud800", "assistant", {"$ref": "#"}]  # fmt: skip
    rng, canary, accepted = random.Random(0), {"prompt": "Hi", "seed": 1, "logprobs": 1}, Counter()
    expected = server.complete(**canary)["choices"]
    for _ in range(4000):
        route = rng.choice(list(FULL_BODIES))
        if rng.random() < 0.5:
            fields = variants(rng, FULL_BODIES[route] | {"stream": rng.random() < 0.3}, values)
        else:
            names = rng.sample([*FIELDS[:24] * 3, *FIELDS], rng.choice([1, 1, 2]))
            fields = ROUTES.get(route, FULL_BODIES[route]) | {name: rng.choice(values) for name in names}
        with server.open(route, json.dumps(fields).encode()) as reply:
            body = reply.read()
        assert reply.status in (200, 400, 404), (route, fields, body)
        if reply.status == 200:
            accepted[route] += 1
            for text in re.findall(rb"^(?:data: )?(\{.*)", body, re.MULTILINE):
                json.loads(text, parse_constant=pytest.fail)
    assert min(accepted[route] for route in FULL_BODIES) > 10
    assert server.complete(**canary)["choices"] == expected


def test_a_page_from_another_origin_cannot_drive_an_open_server(server):
    origins = "https://other.invalid", "null", server.url
    assert [server.call("/v1/completions", {"prompt": "Hi"}, {"Origin": one})[0] for one in origins] == [403, 403, 200]


def test_automatic_truncation_leaves_room_for_the_output(server):
    usage = server.complete(prompt=[5] * 99, truncate_prompt_tokens=-1, max_tokens=10.0, ignore_eos=True)["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (54, 10)
