"""Clients that leave, stall or come in too great a number."""

import json
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tools.live_server import LiveServer, wait_for

ENDLESS = {"prompt": "Hi", "max_tokens": 32000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = "-asc", "3", "--max-num-seqs", "2", "--max-num-queued-reqs", "3", "--stalled-client-timeout", "4"
    with LiveServer(tiny_model, *flags, "--scheduling-policy", "priority") as server:
        yield server
        assert "Traceback" not in server.log


def send(server, body, missing=0):
    address, data = urlsplit(server.url), json.dumps(body).encode()
    connection = socket.create_connection((address.hostname, address.port))
    connection.sendall(
        b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (len(data) + missing, data)
    )
    return connection


def load(server):
    return [server.metric(f"vllm:{name}") for name in ("num_requests_running", "num_requests_waiting")]


def wait_until_aborted(server, count):
    wait_for(lambda: server.metric("vllm:request_success_total", finished_reason="abort") == count)
    wait_for(lambda: load(server) == [0, 0] and server.metric("vllm:kv_cache_usage_perc") == 0)


def test_every_api_server_reports_the_same_totals_also_after_one_dies(server):
    with ThreadPoolExecutor(3) as pool:
        usages = [reply["usage"] for reply in pool.map(lambda i: server.complete(prompt=[i] * 20), range(12))]
    for _ in range(2):
        for _ in range(6):
            assert server.metric("vllm:request_success_total") == 12
            assert server.metric("vllm:time_to_first_token_seconds_bucket", le="+Inf") == 12
            assert server.metric("vllm:prompt_tokens_total") == sum(usage["prompt_tokens"] for usage in usages)
            assert server.metric("vllm:generation_tokens_total") == sum(usage["completion_tokens"] for usage in usages)
        server.wait_until_back("api", 0, server.signal("api", 0, 9))
    assert load(server) == [0, 0]
    with server.open("/metrics") as reply:
        families = {family.name: family for family in text_string_to_metric_families(reply.read().decode())}
    assert sum(sample.value for sample in families["greenroom:restarts"].samples) == 2
    assert families["vllm:cache_config_info"].samples[0].labels["block_size"] == "16"


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_frees_running_and_queued_sequences(server, stream):
    before = server.metric("vllm:request_success_total", finished_reason="abort")
    with send(server, ENDLESS | {"stream": stream, "n": 3}):
        wait_for(lambda: load(server) == [2, 1])
    wait_until_aborted(server, before + 3)


def test_a_client_that_stops_reading_is_dropped(server):
    before = server.metric("vllm:request_success_total", finished_reason="abort")
    with send(server, ENDLESS | {"stream": True, "logprobs": 20}):
        wait_until_aborted(server, before + 1)


def test_a_body_that_never_ends_times_out(server):
    with send(server, ENDLESS, missing=1) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_priority_gets_past_a_full_rank(server):
    before = server.metric("vllm:request_success_total", finished_reason="abort")
    with send(server, ENDLESS | {"n": 2}):
        wait_for(lambda: load(server) == [2, 0])
        assert server.complete(prompt="Hi", priority=-1, ignore_eos=True)["usage"]["completion_tokens"] == 16
    wait_until_aborted(server, before + 2)


def test_the_queue_is_bounded_across_api_servers_and_a_dead_ones_share_is_released(server):
    with ExitStack() as connections:
        for _ in range(3):
            connections.enter_context(send(server, ENDLESS))
        wait_for(lambda: load(server) == [2, 1])
        for _ in range(6):
            with server.open("/v1/completions", ENDLESS | {"stream": True}) as reply:
                assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
        for api in range(3):
            server.wait_until_back("api", api, server.signal("api", api, 9))
        wait_for(lambda: load(server) == [0, 0])
        assert server.complete(prompt="Hi")["choices"]


def test_half_a_request_is_dropped_and_a_restarted_rank_reads_no_weights(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    with LiveServer(folder, "--stalled-client-timeout", "4", "--kernels", "cpu") as server:
        with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), timeout=60) as half:
            half.sendall(b"POST /v1/completions HTTP/1.1\r\nHost:")
            assert half.recv(1) == b""
        before = server.complete(prompt="Hi", seed=0)["choices"]
        (folder / "model.safetensors").unlink()
        server.signal("worker", 0, signal.SIGKILL)
        assert server.complete(prompt="Hi", seed=0)["choices"] == before
