"""A real server meets a wrong kernel or a broken graph at its first start, and never gives wrong tokens."""

import signal
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.models_for_tests import write_tiny_model
from tests.runner.test_triton_engine import ENVIRONMENT
from tools.live_server import LiveServer

PROMPT = list(range(10, 23))
FAILED_CAPTURE = "capturing a graph failed (CUDA error: operation not permitted when stream is capturing)"
SMALL = "--max-num-batched-tokens", "16", "--max-num-seqs", "2", "--max-model-len", "32"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    return write_tiny_model(folder, dtype=torch.float32, vocab_size=301, eos_token_id=None, num_hidden_layers=1)


@pytest.fixture(scope="module")
def expected(model):
    oracle = AutoModelForCausalLM.from_pretrained(model)
    return oracle.generate(torch.tensor([PROMPT]), max_new_tokens=6)[0, len(PROMPT) :].tolist()


@pytest.fixture
def serve(model, tmp_path):
    def serve(fault, *flags):
        command = sys.executable, "-m", "tests.runner.planted_server"
        environment = ENVIRONMENT | {"PLANTED": fault, "TRITON_CACHE_DIR": str(tmp_path)}
        flags = "--kernels", "triton", "--kv-cache-memory-bytes", "1M", *SMALL, *flags
        return LiveServer(model, *flags, command=command, env=environment)

    return serve


def greedy_tokens(server):
    reply = server.complete(prompt=PROMPT, max_tokens=6, temperature=0, return_token_ids=True)
    return reply["choices"][0]["token_ids"]


def findings(server):
    return [line for line in server.log.splitlines() if "Self-check:" in line]


def test_torchs_kernel_takes_a_wrong_ones_place_and_a_restarted_worker_remembers(serve, expected):
    with serve("wrong product") as server:
        assert greedy_tokens(server) == expected
        server.wait_until_back("worker", 0, server.signal("worker", 0, signal.SIGKILL))
        assert greedy_tokens(server) == expected
        (finding,) = findings(server)
        assert "the Triton kernel linear failed" in finding
        assert server.log.count("Checking the kernels") == 1


@pytest.mark.parametrize(
    ("fault", "flags", "kernel"),
    [("wrong attention", [], "attend"), ("wrong product", ["--batch-invariant"], "linear")],
)
def test_a_wrong_kernel_that_nothing_can_replace_stops_the_start_by_name(serve, fault, flags, kernel):
    server = serve(fault, *flags)
    with pytest.raises(RuntimeError, match=f"The Triton kernel {kernel} failed its self-check") as refusal, server:
        pass
    assert server.process.returncode > 0
    assert "Traceback" not in str(refusal.value)


@pytest.mark.parametrize(
    ("fault", "flags", "reason"),
    [
        ("failed capture", [], FAILED_CAPTURE),
        ("failed capture on one shard", ["--tensor-parallel-size", "2"], FAILED_CAPTURE),
        ("stale graph", [], "a graph's result differs from an eager step's"),
    ],
    ids=["failed", "split", "stale"],
)
def test_after_a_faulty_graph_steps_run_eagerly(serve, expected, fault, flags, reason):
    with serve(fault, *flags) as server:
        assert greedy_tokens(server) == expected
        (finding,) = findings(server)
        assert f"{reason}, so steps run eagerly" in finding
