import http.client
import json
import random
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
FIELDS = [
    *SamplingParams.__struct_fields__, *UNSUPPORTED, "model", "stream", "stream_options", "priority", "cache_salt",
    "top_logprobs", "max_completion_tokens", "add_special_tokens", "return_token_ids", "request_id",
    "data_parallel_rank",
]  # fmt: skip


@pytest.fixture(scope="module")
def server(tiny_model):
    with LiveServer(tiny_model, "--max-model-len", "64") as server:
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
        {"prompt": ["a"] * 9, "n": 128},
        *({"logit_bias": bias} for bias in ({"-1": 1}, {SMOL_VOCAB: 1}, {"x": 1}, {"1": "x"})),
        *({"stop_token_ids": [token], "min_tokens": 1} for token in (-1, SMOL_VOCAB)),
        *({"max_tokens": count} for count in (0, -1, 65, 1.5)),
        *({"stop": stop} for stop in ([""], ["a"] * 33, "a" * 1025, 1)),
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
        b'{"prompt":"\\ud800"}',
        b'{"a":' + b"[" * 100_000,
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


def test_no_generated_body_causes_a_server_error_or_harms_a_canary(server):
    values = [0, 1, 2, -1, 0.5, 1e-320, 1e308, -1e308, 2**31, 2**63 - 1, 2**64, True, False, "", "a", "\0", [], [0],
              [[0]], ["a"], {}, {"0": -1e308}, {"a": 1}, [{"role": "assistant", "tool_calls": [{}]}]]  # fmt: skip
    rng, canary, accepted = random.Random(0), {"prompt": "Hi", "seed": 1, "logprobs": 1}, 0
    expected = server.complete(**canary)["choices"]
    for _ in range(1500):
        route = rng.choice(list(ROUTES))
        names = rng.sample([*FIELDS[:18] * 3, *FIELDS, *ROUTES[route]], rng.choice([1, 1, 2]))
        fields = {name: rng.choice(values) for name in names}
        with server.open(route, ROUTES[route] | {"max_tokens": 3} | fields) as reply:
            body = reply.read()
        assert reply.status in (200, 400, 404), (fields, body)
        if reply.status == 200 and not fields.get("stream"):
            accepted += bool(json.loads(body, parse_constant=pytest.fail)["choices"])
    assert accepted > 30
    assert server.complete(**canary)["choices"] == expected
