"""A seeded request gives the same tokens and the same logprob bits, whatever happens around it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.models_for_tests import SMOL
from tools.live_server import LiveServer

REQUEST = {
    "prompt": "It was a dark and stormy night; the rain fell in torrents, except at intervals. " * 4,
    "seed": 5,
    "max_tokens": 48,
    "ignore_eos": True,
    "logprobs": 3,
    "top_p": 0.9,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.2,
    "return_token_ids": True,
}


def run(server, salt, rank=0):
    reply = server.complete(rank, cache_salt=salt, **REQUEST)
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module")
def alone(smol_server):
    choices, cached = run(smol_server, "alone")
    assert cached == 0 and len(choices[0]["token_ids"]) == 48
    return choices


def test_in_a_crowd(smol_server, alone):
    with ThreadPoolExecutor(9) as pool:
        crowd = [pool.submit(smol_server.complete, 0, prompt=f"{i} " * 9 * i, max_tokens=6 * i) for i in range(1, 9)]
        assert run(smol_server, "crowd") == (alone, 0)
        assert all(other.result() for other in crowd)


def test_on_another_rank(smol_server, alone):
    assert run(smol_server, "alone", rank=1) == (alone, 0)


def test_from_the_prefix_cache(smol_server, alone):
    assert run(smol_server, "alone") == (alone, len(alone[0]["prompt_token_ids"]) // 16 * 16)


def test_after_preemption_with_other_threads_and_chunks(alone):
    flags = "--max-model-len", "160", "--kv-cache-memory-bytes", "7M", "--max-num-batched-tokens", "23"
    with LiveServer(SMOL, *flags) as server, ThreadPoolExecutor(5) as pool:
        assert [choices for choices, _ in pool.map(lambda salt: run(server, salt), "abcde")] == [alone] * 5
        assert server.metric("vllm:num_preemptions_total") > 0
