import json
import socket
import subprocess

import pytest

from greenroom.bench.client import Trace, Usage
from greenroom.bench.results import Latency, summarize
from tools.live_server import COMMAND, LiveServer, wait_for


@pytest.fixture(scope="module")
def server(tiny_model):
    with LiveServer(tiny_model, "--profile-steps") as server:
        yield server


@pytest.fixture
def bench(server, tmp_path):
    def bench(*words, fails=False):
        command = [*COMMAND, "bench", server.url, *map(str, words), "--json", "out.json"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert bool(done.returncode) == fails and "Traceback" not in done.stderr, done.stderr
        return done.stderr.splitlines()[-1] if fails else json.loads((tmp_path / "out.json").read_text())

    return bench


def test_a_sweep_counts_what_the_server_counts_and_is_plotted(server, bench, tmp_path):
    before = server.metric("vllm:generation_tokens_total")
    runs = bench("--concurrency", "1,3", "--input-len", 20, "--output-len", 5)
    assert [(run["requests"], run["output_tokens"]) for run in runs] == [(4, 20), (12, 60)]
    assert server.metric("vllm:generation_tokens_total") - before == 80 + 2 * 2  # and a first request for each run
    assert all(20 <= run["prompt_tokens"] / run["requests"] <= 22 and not run["cached_tokens"] for run in runs)
    (tmp_path / "out.json").rename(tmp_path / "earlier.json")
    assert bench("--rate", 50, "--requests", 5, "--compare", "earlier.json", "--plot", "p.svg")[0]["load"] == "50/s"
    assert all(text in (tmp_path / "p.svg").read_text() for text in ("earlier: http", "3 at once", "50/s"))


def test_shared_prefixes_and_earlier_turns_hit_the_cache(bench):
    sizes = "--concurrency", 1, "--requests", 3, "--prefix-len", 64, "--input-len", 48, "--output-len", 2
    assert bench("--prompts", "shared-prefix", *sizes)[0]["cached_tokens"] == 2 * 64
    (chats,) = bench("--prompts", "many-turn", "--turns", 2, *sizes)
    assert chats["requests"] == 6 and chats["cached_tokens"] >= 2 * 64 + 3 * (64 + 48)


def test_a_file_as_people_save_it(bench, tmp_path):
    lines = ['{"prompt": "Hi", "max_tokens": 3}', "", '{"body": {"messages": [{"role": "user", "content": "é"}]}} ']
    (tmp_path / "a.jsonl").write_text("\r\n".join(lines), "utf-8-sig")
    (run,) = bench("--file", "a.jsonl", "--output-len", 4, "--extra-body", '{"ignore_eos": true}')
    assert (run["requests"], run["output_tokens"]) == (2, 7)
    (tmp_path / "a.jsonl").write_text('{"prompt": "Hi"}\n\n{"prompt": }')
    assert "a.jsonl, line 3" in bench("--file", "a.jsonl", fails=True)


def test_failures_are_named_and_earlier_results_kept(bench, tmp_path):
    assert "HTTP 400" in bench("--output-len", 10**6, "--requests", 2, fails=True)
    assert "Cannot write" in bench("--plot", "missing/p.png", fails=True)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "named no model" in bench(f"127.0.0.1:{closed.getsockname()[1]}", "--requests", 1, fails=True)
    assert json.loads((tmp_path / "out.json").read_text())[0]["requests"] == 1


def test_the_figures():
    traces = [Trace(0, [1, 2, 5], usage=Usage(9, 3)), Trace(1, [4], usage=Usage(9, 1)), Trace(0, [9], error="cut")]
    run = summarize("url", "model", "load", traces, 8)
    assert (run.requests, run.errors, run.output_tokens_per_s, run.longest_gap_ms) == (2, {"cut": 1}, 0.5, 3000)
    assert (run.first_token_ms, run.per_token_ms) == (Latency(2000, 2800, 2980), Latency(2000, 2000, 2000))


def test_profile_steps_logs_each_phase(server):
    phases = "schedule", "transfer", "prepare", "linear", "attention", "sample", "output"
    assert wait_for(lambda: server.complete(prompt="Hi") and all(f" {phase} " in server.log for phase in phases))
