"""Several nodes, as real servers on hosts of their own."""

import functools
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil
import pytest

from greenroom.config import ServerConfig
from greenroom.errors import ConfigError
from greenroom.frontend.frontend import seed_source
from tests.actors.faulty_server import ABORT, PACED
from tests.actors.test_supervision import begun, operate
from tests.hosts import hosts
from tests.models_for_tests import write_tiny_model
from tools.live_server import LiveServer, is_running, joined, wait_for

KEY = {"GREENROOM_DATA_PARALLEL_KEY": "the nodes' shared secret"}
SMALL = "--kv-cache-memory-bytes", "16M", "--max-model-len", "8192", "--admin-key", "secret"
LONG = {"prompt": "Hi", "seed": PACED, "max_tokens": 300, "ignore_eos": True, "return_token_ids": True}


def on_first_host(test):
    @functools.wraps(test)
    def run(**fixtures):
        fixtures["lan"][0].inside(lambda: test(**fixtures))

    return run


@pytest.fixture
def lan():
    with hosts(3) as made:
        yield made


@pytest.fixture
def start(lan, tiny_model, tmp_path):
    def start(host, *flags, model=tiny_model, **environment):
        command = [*lan[host].prefix, sys.executable, "-m", "tests.actors.faulty_server"]
        environment = (
            os.environ | KEY | {"BROKEN_RANKS": "/dev/null", "PYTHONPATH": str(Path(__file__).parents[2])} | environment
        )
        shared = *SMALL, "--host", lan[host].address, "-dpa", lan[0].address, "-dp", "2"
        server = LiveServer(model, *shared, *flags, command=command, env=environment)
        servers.push(server)
        return server

    with ExitStack() as servers:
        yield start


def state(server, rank):
    return server.actors().get(("engine", rank), {}).get("state")


def until_it_serves(server, rank):
    def serves():  # a request whose rank goes down is answered by another
        status = server.call("/v1/completions", {"prompt": "Hi"}, {"X-data-parallel-rank": str(rank)})[0]
        return status == 200 and state(server, rank) == "ready"

    wait_for(serves)


@on_first_host
def test_no_stream_is_lost_or_changed_whatever_befalls_a_node(lan, start):
    def streams():
        return [begun(head.stream(rank, **LONG)) for rank in (0, 1, 1)]

    def check(events):
        nonlocal failovers
        assert [joined(one) for one in events] == [twin] * 3
        before, failovers = failovers, head.metric("greenroom:failovers_total")
        assert failovers > before

    joiner = "--headless", "-dpr", "1", "-dpl", "1"
    node = start(1, *joiner).wait_until_serving()  # before the head
    head, failovers = start(0, "-dpl", "1", "-asc", "1").wait_until_serving(), 0
    until_it_serves(head, 1)
    twin, engine = joined(head.stream(1, **LONG)), head.actors()["engine", 1]
    wait_for(lambda: head.metric("vllm:iteration_tokens_total_sum", engine=1) >= 300)

    events = streams()
    with lan[1].cut_off():
        check(events)
        wait_for(lambda: state(head, 1) == "down")
        later = begun(head.stream(**LONG))
    until_it_serves(head, 1)
    assert head.actors()["engine", 1]["pid"] == engine["pid"] and joined(later) == twin

    events = streams()
    with lan[1].cut_off():  # healed as the rank is being given up, while it still has tokens to send
        wait_for(lambda: head.metric("greenroom:failovers_total") > failovers)
    check(events)
    until_it_serves(head, 1)
    wait_for(lambda: not head.metric("vllm:num_requests_running"))

    events = streams()
    status, reply = head.call("/v1/completions", {"prompt": "Hi", "seed": ABORT}, {"X-data-parallel-rank": "1"})
    assert status == 500 and "killed a rank" in reply["error"]["message"]
    check(events)
    until_it_serves(head, 1)
    pid = head.actors()["engine", 1]["pid"]
    assert operate(head, "restart").returncode == 0
    wait_for(lambda: head.actors()["engine", 1]["pid"] not in (pid, None))
    until_it_serves(head, 1)

    events = streams()
    lan[1].kill_all()
    successor = start(2, *joiner)
    check(events)
    until_it_serves(head, 1)
    assert node.process.poll() == -signal.SIGKILL

    head.process.kill()
    head = start(0, "-dpl", "0").wait_until_serving()
    assert joined(head.stream(**LONG)) == twin and "Lost the head" in successor.log


@pytest.fixture
def other(tmp_path):
    return write_tiny_model(tmp_path, max_position_embeddings=32768, initializer_range=0.1)


@on_first_host
def test_a_node_that_differs_is_refused_with_the_reason(lan, start, other):
    head = start(0, "-dpl", "1")
    different = start(1, "--headless", "-dpr", "1", "--block-size", "32", model=other)
    stranger = start(2, "--headless", "-dpr", "1", GREENROOM_DATA_PARALLEL_KEY="some other long secret")
    assert different.process.wait(400) == 1
    reason = different.log.splitlines()[-1]
    assert "refused this node" in reason and "weights' digest" in reason and "--block-size is 32" in reason
    wait_for(lambda: "another --data-parallel-key" in stranger.log)
    assert state(head.wait_until_serving(), 1) is None
    with socket.create_connection((lan[0].address, 29550)) as raw:
        raw.sendall(b"\xff" + bytes(8) + b"\x7f\x03")
        assert b"CURVE" in raw.makefile("rb").read(64)


@on_first_host
def test_nodes_behind_a_load_balancer_serve_their_own_ranks_and_stand_in_for_each_other(lan, start, tmp_path):
    def served(server):
        return [server.metric("vllm:request_success_total", engine=rank) for rank in range(3)]

    (broken := tmp_path / "broken").write_text("")
    ports = start(0, "-dp", "3", "-dpl", "2", "-dpm", "--port", "8000", "--max-restarts", "99", BROKEN_RANKS=broken)
    lone = start(1, "-dp", "3", "-dpn", "2").wait_until_serving()
    for port, count in ((8000, 1), (8001, 2)):
        ports.wait_until_serving().url = f"http://{lan[0].address}:{port}"
        for _ in range(count):
            ports.complete(prompt="Hi")
    twin = joined(lone.stream(0, **LONG))
    assert (served(ports), served(lone)) == ([1, 2, 0], [0, 0, 1])
    assert lone.call("/v1/completions", {"prompt": "Hi"}, {"X-data-parallel-rank": "1"})[0] == 400

    wait_for(lambda: state(lone, 0) == "ready")
    events = begun(lone.stream(**LONG))
    lone.signal("worker", 2, signal.SIGKILL)
    assert joined(events) == twin and sum(served(lone)[:2]) == 1

    url, ports.url = ports.url, (probes := f"http://{lan[0].address}:9256")
    assert ports.call("/readyz")[0] == 200 and ports.open("/status").status == 404
    broken.write_text("1")
    ports.url = url
    ports.signal("worker", 1, signal.SIGKILL)
    ports.url = probes
    wait_for(lambda: ports.call("/readyz")[0] == 503)
    assert ports.call("/health")[0] == 200
    broken.write_text("")
    wait_for(lambda: ports.call("/readyz")[0] == 200)


@contextmanager
def absent_hub(host):
    """It notes who calls, and with what token. Its 503 sends the hub's client to its cache."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            hub.callers.add((self.client_address[0], self.headers["Authorization"]))
            self.send_error(503)

    with HTTPServer((host.address, 0), Handler) as hub:
        hub.callers, hub.url = set(), f"http://{host.address}:{hub.server_port}"
        threading.Thread(target=hub.serve_forever).start()
        try:
            yield hub
        finally:
            hub.shutdown()


@on_first_host
def test_ray_places_ranks_and_places_them_again_when_a_node_is_lost(lan, start, tiny_model, tmp_path, monkeypatch):
    def ray_node(host, *flags):
        words = "--node-ip-address", lan[host].address, "--object-store-memory", "80000000", "--disable-usage-stats"
        command = [*lan[host].prefix, Path(sys.executable).with_name("ray"), "start", *words, *flags]
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    pytest.importorskip("ray")
    for name in [name for name in os.environ if name.startswith("HF_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    address = f"{lan[0].address}:6379"
    environment = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_health_check_period_ms": "1000",
        "RAY_health_check_timeout_ms": "2000",
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    token = f"hf_{secrets.token_hex(16)}"
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder, absent_hub(lan[0]) as hub:
        # Only the head is told of the cache that has the model, of the hub and of the token.
        cache = tmp_path / "hub/models--org--tiny"
        shutil.copytree(tiny_model, cache / "snapshots" / ("a" * 40))
        (cache / "refs").mkdir()
        (cache / "refs/main").write_text("a" * 40)
        own = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": hub.url, "HF_TOKEN": token, "RAY_ADDRESS": address}
        ray_node(0, "--head", "--include-dashboard=false", "--num-cpus=1", f"--temp-dir={folder}")
        ray_node(1, f"--address={address}", "--num-cpus=1")
        head = start(0, "-dpb", "ray", "-tp", "2", "-asc", "1", model="org/tiny", **own, **environment)
        head.wait_until_serving()
        wait_for(lambda: [state(head, rank) for rank in (0, 1)] == ["ready"] * 2)
        (rank,) = (rank for rank in (0, 1) if head.actors()["engine", rank]["node"].startswith(lan[1].address))
        request = LONG | {"max_tokens": 400}
        twin, events = joined(head.stream(**request)), begun(head.stream(rank, **request))
        lan[1].kill_all()
        ray_node(2, f"--address={address}", "--num-cpus=1")
        assert joined(events) == twin
        wait_for(lambda: head.actors().get(("engine", rank), {}).get("node", "").startswith(lan[2].address))
        until_it_serves(head, rank)
        worker = psutil.Process(head.actors()["worker", rank]["pid"])
        head.process.kill()
        wait_for(lambda: not is_running(worker))
        assert {(host.address, f"Bearer {token}") for host in lan} <= hub.callers
        logs = [path.read_text(errors="replace") for path in Path(folder).rglob("logs/**/*") if path.is_file()]
        assert logs and not any(token in text for text in [head.log, *logs])


def test_nodes_draw_different_seeds():
    def first_seed(rank):
        settings = {"model": "m", "data_parallel_size": 2, "data_parallel_key": "k" * 16, "data_parallel_rank": rank}
        return seed_source(ServerConfig.of(settings | {"seed": 0}), f"api-0.3@{secrets.token_hex(3)}").random()

    assert first_seed(0) == first_seed(0) != first_seed(1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data_parallel_size_local": 1, "data_parallel_key": None}, "shared secret"),
        ({"data_parallel_key": "short"}, "^Invalid --data-parallel-key: "),
        ({"data_parallel_start_rank": 1, "data_parallel_size_local": 2}, "past --data-parallel-size"),
        ({"data_parallel_rank": 1, "data_parallel_hybrid_lb": True}, "exclude each other"),
        ({"data_parallel_size_local": 1, "enable_expert_parallel": True}, "on one node"),
        ({"prefill_ranks": 1}, "needs --kv-transfer-config"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        ServerConfig.of({"model": "m", "data_parallel_size": 2, "data_parallel_key": "k" * 16} | settings)
