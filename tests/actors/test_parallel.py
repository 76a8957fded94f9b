"""One model over several real workers, against the same model on one."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from tests.actors.faulty_server import HANG, PACED, RAISE
from tests.actors.test_supervision import begun, faulty, operate, settle
from tests.models_for_tests import write_tiny_model
from tools.live_server import LiveServer, joined

SIZES = "--max-num-batched-tokens", "64", "--kv-cache-memory-bytes", "8M", "--admin-key", "secret"
SPLITS = {
    "tp": ("-tp", "2"),
    "pp": ("-pp", "2"),
    "tp and dp": ("-tp", "2", "-dp", "2"),
    "ep and dp": ("-ep", "-dp", "2"),
    "ep, tp and dp": ("-ep", "-tp", "2", "-dp", "2"),
    "pp, and more tp than KV heads": ("-tp", "3", "-pp", "2"),
}
PROMPTS = [list(range(500 + length, 500 + 2 * length)) for length in (1, 2, 17, 40, 150)]
SCORED = {"max_tokens": 12, "seed": 1, "ignore_eos": True, "return_token_ids": True, "logprobs": 0, "echo": True}
STREAM = {"prompt": "Hi", "seed": PACED, "max_tokens": 80, "ignore_eos": True, "return_token_ids": True, "logprobs": 1}
GUIDED = {"prompt": "Hi", "seed": 4, "max_tokens": 30, "structured_outputs": {"regex": "[a-f]{20} [0-9]{9}"}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    settings = {"num_local_experts": 5, "num_experts_per_tok": 2, "num_hidden_layers": 3, "attention_bias": True}
    return write_tiny_model(tmp_path_factory.mktemp("experts"), "granitemoe", torch.float32, **settings)


def answers(server):
    with ThreadPoolExecutor(8) as pool:
        guided = pool.submit(server.complete, **GUIDED)
        choices = list(pool.map(lambda prompt: server.complete(prompt=prompt, **SCORED)["choices"][0], PROMPTS))
    logprobs = torch.tensor([value for choice in choices for value in choice["logprobs"]["token_logprobs"][1:]])
    return [choice["token_ids"] for choice in choices], guided.result()["choices"][0]["text"], logprobs


@pytest.fixture(scope="module")
def expected(model):
    with LiveServer(model, *SIZES) as server:
        return answers(server)


@pytest.fixture(scope="module", params=SPLITS)
def pool(request, model, tmp_path_factory):
    with faulty(
        model, tmp_path_factory.mktemp("faults") / "none", *SIZES, "-asc", "1", *SPLITS[request.param]
    ) as server:
        server.split = request.param
        yield server


@pytest.fixture
def server(pool):
    settle(pool)
    return pool


def test_it_matches_one_worker(server, expected):
    *same, logprobs = answers(server)
    assert same == list(expected[:2])
    torch.testing.assert_close(logprobs, expected[2], rtol=0, atol=1e-4)


def test_killing_a_worker_changes_no_stream(server):
    request = STREAM | {"max_tokens": 200 if server.split in ("tp", "pp") else 120}  # the others' steps are slower
    alone, place = joined(server.stream(**request)), 0 if server.split == "ep and dp" else 1
    failovers = server.metric("greenroom:failovers_total")
    streams = [begun(server.stream(rank, **request)) for rank in (None, 0, 0)]
    pid = server.signal("worker", 0, signal.SIGKILL, place)
    assert [joined(events) for events in streams] == [alone] * 3
    assert server.metric("greenroom:failovers_total") > failovers
    assert f"(pid {pid}) died: killed by SIGKILL" in server.log


@pytest.mark.parametrize("pool", ["pp", "ep and dp"], indirect=True)
def test_a_request_that_kills_workers_fails_alone(server):
    alone, mate = joined(server.stream(**STREAM)), begun(server.stream(**STREAM))
    status, reply = server.call("/v1/completions", {"prompt": "Hi", "seed": RAISE})
    assert status == 500 and "killed a rank" in reply["error"]["message"]
    assert joined(mate) == alone


def test_a_request_that_hangs_ranks_in_step_fails_alone(model, tmp_path):
    with faulty(model, tmp_path / "none", *SIZES, "-ep", "-dp", "2", "--step-timeout", "3") as server:
        alone, mate = joined(server.stream(**STREAM)), begun(server.stream(0, **STREAM))
        status, reply = server.call("/v1/completions", {"prompt": "Hi", "seed": HANG}, {"X-data-parallel-rank": "1"})
        assert status == 500 and "killed a rank" in reply["error"]["message"]
        assert joined(mate) == alone


@pytest.mark.parametrize("pool", ["ep and dp"], indirect=True)
def test_ranks_that_share_experts_sleep_and_any_coordinator_wakes_them(server):
    def wake_ups():
        return sum(psutil.Process(thread.id).num_ctx_switches().voluntary for thread in worker.threads())

    worker = psutil.Process(server.actors()["worker", 1]["pid"])
    before = wake_ups()
    first = server.complete(0, **STREAM)["choices"]
    server.complete(0, **STREAM | {"seed": 3, "max_tokens": 200})
    working = wake_ups() - before
    time.sleep(0.5)
    assert wake_ups() - before - working < working / 4
    pid = server.signal("coordinator", 0, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(server.complete, 1, **STREAM)
        time.sleep(0.2)  # so that the call to wake is lost
        psutil.Process(pid).kill()
        assert second.result()["choices"] == first
    assert "none can come or go" in operate(server, "scale", "3").stderr
    assert operate(server, "restart").returncode == 0
    assert server.complete(1, **STREAM)["choices"] == first
