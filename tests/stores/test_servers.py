"""Real servers with KV stores. A block that was loaded must give the very bits of one that was computed."""

import contextlib
import random
import signal

import pytest
import torch

from greenroom.config import EngineConfig
from greenroom.errors import ConfigError
from greenroom.inspection.inspector import inspect_model
from greenroom.kernels.reference import ReferenceKernels
from greenroom.models.loading import load_models
from greenroom.models.team import Team
from greenroom.stores.mooncake import import_libraries
from tests.actors.test_supervision import begun, settle
from tests.hosts import hosts
from tests.models_for_tests import EXPERTS, MIXED_WINDOWS, write_tiny_model
from tests.stores.cluster import Cluster, mooncake_flags
from tools.live_server import LiveServer, joined, wait_for

SIZES = "--max-num-batched-tokens", "64", "--kv-cache-memory-bytes", "8M", "--max-model-len", "8192", "-asc", "1"
HOST = "--kv-offloading-size", "0.05"
HITS, SAVES = "vllm:external_prefix_cache_hits_total", "greenroom:kv_store_saves_total"
TOKENS = "vllm:generation_tokens_total"
SCORED = {"max_tokens": 20, "seed": 1, "ignore_eos": True, "return_token_ids": True, "logprobs": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With a window on its first layer only, so that each stage of a pipeline lacks a cache group."""
    folder = tmp_path_factory.mktemp("windows")
    return write_tiny_model(folder, "gpt_oss", torch.float32, head_dim=12, **MIXED_WINDOWS | EXPERTS)


def prompt(seed, length=100):
    return random.Random(seed).choices(range(1000), k=length)


def ask(server, tokens, rank=None, **more):
    """What was generated, and how much of the prompt was cached."""
    reply = server.complete(rank, prompt=tokens, **SCORED | more)
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def ask_and_save(server, tokens, rank=None, groups=2):
    before, (choices, cached) = server.metric(SAVES, outcome="kept"), ask(server, tokens, rank)
    wait_for(lambda: server.metric(SAVES, outcome="kept") >= before + groups * ((len(tokens) + 19) // 16))
    assert not cached
    return choices


@pytest.mark.parametrize("split", ["-tp 2", "-pp 2", "-ep", "draft"])
def test_ranks_share_the_host_store_and_it_outlives_them(model, tiny_model, split):
    draft = "-sc", f'{{"model": "{tiny_model}", "num_speculative_tokens": 3}}'
    with LiveServer(model, *SIZES, *HOST, "-dp", "2", *(draft if split == "draft" else split.split())) as server:
        computed = ask_and_save(server, prompt(0), 0)
        assert ask(server, prompt(0), 1) == (computed, 96)
        assert ask(server, prompt(0), 1, cache_salt="other") == (computed, 0)
        assert server.metric(HITS) == 96

        wait_for(lambda: not server.metric("vllm:kv_cache_usage_perc"))
        saved, before = server.metric(SAVES, outcome="kept"), server.metric(TOKENS)
        events = server.stream(0, prompt=prompt(1), **SCORED | {"max_tokens": 8000})  # more than is read
        seen = [next(events)]
        wait_for(lambda: server.metric(SAVES, outcome="kept") >= saved + 2 * 10)
        server.signal("worker", 0, signal.SIGKILL)
        wait_for(lambda: server.metric("greenroom:failovers_total"))
        left = server.metric(TOKENS) - before + 50
        while (left := left - len(seen[-1]["choices"][0]["token_ids"])) > 0:
            seen.append(next(events))
        events.close()
        assert server.metric(HITS) - 96 > len(prompt(1))  # so, some of the output too
        (resumed,) = joined(seen).values()
        same = SCORED | {"max_tokens": len(resumed["tokens"]), "cache_salt": "other"}
        (alone,) = joined(server.stream(prompt=prompt(1), **same)).values()
        assert (resumed["tokens"], resumed["logprobs"]) == (alone["tokens"], alone["logprobs"])
        settle(server)
        assert ask(server, prompt(0), 0) == (computed, 96)


def test_a_preempted_request_loads_what_it_had(tiny_model):
    with LiveServer(tiny_model, *SIZES, *HOST, "--kv-cache-memory-bytes", "64K", "--max-model-len", "400") as server:
        prompts = [prompt(seed) for seed in range(3)]
        alone = [ask(server, one, max_tokens=300, cache_salt="other")[0][0] | {"index": 0} for one in prompts]
        assert [choice | {"index": 0} for choice in ask(server, prompts, max_tokens=300)[0]] == alone
        assert server.metric("vllm:num_preemptions_total") and server.metric(HITS)


def test_one_rank_prefills_and_another_decodes(model):
    with LiveServer(model, *SIZES, *HOST, "-dp", "2", "--prefill-ranks", "1") as server:
        for seed, more in enumerate([{"n": 2}, {"echo": True}, {"max_tokens": 1}, {"prompt_logprobs": 1}]):
            assert ask(server, prompt(seed), **more) == ask(server, prompt(seed), 1, cache_salt="other", **more)
        assert server.metric(TOKENS, engine=0) == 5
        assert server.metric(HITS, engine=1) == 3 * 96
        streamed = joined(server.stream(prompt=prompt(9), **SCORED))
        assert streamed == joined(server.stream(1, prompt=prompt(9), cache_salt="other", **SCORED))
        server.signal("engine", 0, signal.SIGKILL)
        assert ask(server, prompt(10))[0] == ask(server, prompt(10), 1, cache_salt="other")[0]


@pytest.fixture
def mooncake():
    try:
        import_libraries()
    except ConfigError as error:
        pytest.skip(str(error))


def test_servers_share_mooncake_and_do_without_it(model, mooncake):
    def hits():
        return [second.metric(HITS, engine=rank) for rank in (0, 1)]

    def is_shared(seeds=iter(range(100, 10_000))):  # noqa: B008 (never the same twice)
        """Returns a prompt that went from one server to both ranks of the other. Workers connect in their own time."""
        tokens, before = prompt(next(seeds)), hits()
        computed = ask(first, tokens)[0]
        wait_for(lambda: not first.metric("vllm:kv_cache_usage_perc"))
        loaded, cached = ask(second, tokens)
        assert loaded == computed
        return cached == 96 and hits() == [count + 96 for count in before] and tokens

    def run():
        nonlocal first, second
        cluster, flags = Cluster("64MB"), (*SIZES, *mooncake_flags())
        with contextlib.ExitStack() as stack:
            servers = [
                LiveServer(model, *flags, *own) for own in ((), ("-dp", "2", "--prefill-ranks", "1"), ("-tp", "2"))
            ]
            for server in servers:
                stack.push(server)
            first, second, split = (server.wait_until_serving() for server in servers)
            fresh = iter(range(10_000, 20_000))
            wait_for(lambda: ask(split, prompt(next(fresh))) and split.metric(SAVES, outcome="kept"))
            assert ask(split, wait_for(is_shared))[1] == 0  # its blocks are other bytes

            long = SCORED | {"prompt": prompt(1), "max_tokens": 400}
            alone = joined(first.stream(**long))
            for round_number, fault in enumerate((signal.SIGSTOP, signal.SIGKILL)):
                events = begun(second.stream(**long, cache_salt=fault.name))
                cluster.master.send_signal(fault)
                if fault == signal.SIGSTOP:  # a worker must also be able to start
                    first.signal("worker", 0, signal.SIGKILL)
                assert joined(events) == alone
                assert ask(second, prompt(2 + round_number)) == ask(first, prompt(2 + round_number))
                wait_for(lambda: not second.metric("vllm:kv_cache_usage_perc"))
                cluster.master.send_signal(signal.SIGCONT) if fault == signal.SIGSTOP else cluster.start_master()
                wait_for(is_shared)
            assert "going on without it" in second.log and second.metric(SAVES, outcome="dropped")
            assert not any(actor["restarts"] for actor in second.actors().values())
            assert first.actors()["worker", 0]["restarts"] == 1

    first = second = None
    with hosts(1) as (host,):
        host.inside(run)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_connector": "NixlConnector"}, "only kv_connector"),
        ({"kv_load_failure_policy": "fail"}, "kv-transfer-config"),
        ({}, "master_server_address"),
        ({"kv_connector_extra_config": {"master_server_address": "a:1", "enable_offload": True}}, "enable_offload"),
        ({"kv_connector_extra_config": {"master_server_address": "a:1", "global_segment_size": "900TB"}}, "available"),
    ],
)
def test_what_cannot_work_is_refused(model, mooncake, settings, message):
    with pytest.raises(ConfigError, match=message):
        transfer = {"kv_connector": "MooncakeStoreConnector"} | settings
        inspect_model(EngineConfig.of({"model": model, "kv_transfer_config": transfer}))


@pytest.mark.parametrize(("size", "message"), [(1e-6, "too small"), (1e6, "available")])
def test_the_host_store_must_fit(model, size, message):
    with pytest.raises(ConfigError, match=message):
        inspect_model(EngineConfig.of({"model": model, "kv_offloading_size": size}))


def test_a_worker_does_not_restart_on_other_weights_under_the_same_store(tmp_path):
    config = EngineConfig.of({"model": write_tiny_model(tmp_path, vocab_size=301), "kv_offloading_size": 0.05})
    info, kernels = inspect_model(config), ReferenceKernels()
    write_tiny_model(tmp_path, vocab_size=301, initializer_range=0.1)
    with pytest.raises(ConfigError, match="have changed"):
        load_models(config, info, kernels, Team(config, kernels, None), None)
