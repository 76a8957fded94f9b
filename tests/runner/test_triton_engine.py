"""The GPU's way through the engine: on a GPU if there is one, and else in Triton's interpreter."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.models_for_tests import write_tiny_model
from tools.live_server import LiveServer

ENVIRONMENT = os.environ | {"TRITON_INTERPRET": str(int(not torch.cuda.is_available()))}
PROMPTS = [[5], list(range(10, 27)), list(range(100, 140))]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("triton"), dtype=torch.float32, vocab_size=301, eos_token_id=None)


def serve(model, *flags):
    sizes = "--max-num-batched-tokens", "24", "--kv-cache-memory-bytes", "1M"
    return LiveServer(model, "--kernels", "triton", *sizes, *flags, env=ENVIRONMENT)


def complete(server, prompts, **fields):
    request = {"max_tokens": 6, "ignore_eos": True, "return_token_ids": True, "logprobs": 2} | fields
    return server.complete(prompt=prompts, **request)["choices"]


def test_greedy_tokens_are_those_of_transformers(model):
    oracle = AutoModelForCausalLM.from_pretrained(model)
    expected = [oracle.generate(torch.tensor([prompt]), max_new_tokens=6)[0, -6:].tolist() for prompt in PROMPTS]
    with serve(model) as server:
        assert [choice["token_ids"] for choice in complete(server, PROMPTS, temperature=0)] == expected


def test_batch_invariant_gives_the_same_bits_alone_in_a_crowd_and_prefilled(model):
    with serve(model, "--batch-invariant", "--dtype", "half") as server, ThreadPoolExecutor(3) as pool:
        (alone,) = complete(server, PROMPTS[1], seed=1, cache_salt="alone")
        crowd = list(pool.map(lambda prompt: complete(server, prompt, seed=1), PROMPTS))
        (prefilled,) = complete(server, PROMPTS[1] + alone["token_ids"][:-1], seed=1, max_tokens=1, cache_salt="new")
    assert crowd[1] == [alone]
    assert prefilled["logprobs"]["top_logprobs"] == alone["logprobs"]["top_logprobs"][-1:]
