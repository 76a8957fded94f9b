"""Real processes that are killed, frozen, poisoned and drained."""

import asyncio
import contextlib
import itertools
import json
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import IncompleteRead
from pathlib import Path

import openai
import psutil
import pytest
import uvloop

from greenroom.actors.process import Child, Death
from greenroom.actors.unit import FROZEN_TICKS
from tests.actors.faulty_server import ABORT, HANG, PACED, RAISE, RAISE_IN_DECODE, SLOW
from tools import chaos
from tools.live_server import COMMAND, LiveServer, is_running, joined, wait_for

LONG = {"prompt": "Hi", "seed": 3, "max_tokens": 1500, "ignore_eos": True, "return_token_ids": True}
STEADY = LONG | {"seed": PACED, "max_tokens": 400}  # four seconds at the least
ENDLESS = LONG | {"max_tokens": 32000}
LONG_STALL = FROZEN_TICKS + 3  # seconds
FOR_EVER = 10_000


def plant_stalls(broken, stalls):
    path = broken.with_suffix(".stalls")
    path.write_text(json.dumps(stalls))
    return path


def faulty(model, broken, *flags, stalls=None):
    broken.write_text("")
    environment = os.environ | {
        "BROKEN_RANKS": str(broken),
        "STALLS": str(plant_stalls(broken, stalls or {})),
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    return LiveServer(model, *flags, command=[sys.executable, "-m", "tests.actors.faulty_server"], env=environment)


def begun(events):
    return itertools.chain([next(events)], events)


def settle(server):
    wait_for(lambda: all(actor["state"] == "ready" and actor["pid"] for actor in server.actors().values()))


def restarts(server):
    return sum(actor["restarts"] for (role, _), actor in server.actors().items() if role == "worker")


def operate(server, *words, key="secret"):
    return subprocess.run([*COMMAND, *words, "--url", server.url, "--admin-key", key], capture_output=True, text=True)


@pytest.fixture(scope="module")
def broken(tmp_path_factory):
    return tmp_path_factory.mktemp("faults") / "broken"


@pytest.fixture(scope="module")
def pool(tiny_model, broken):
    with faulty(
        tiny_model, broken, "-dp", "2", "--admin-key", "secret", "--max-restarts", "2", "--kv-cache-memory-bytes", "32M"
    ) as server:
        yield server


@pytest.fixture
def server(pool):
    settle(pool)
    return pool


@pytest.fixture(scope="module")
def twin(pool):
    return joined(pool.stream(**LONG))


@pytest.mark.parametrize("role", ["worker", "engine"])
def test_a_killed_ranks_streams_go_on_unchanged(server, role):
    request = STEADY | {"n": 2, "logprobs": 2, "frequency_penalty": 0.1, "min_tokens": 370, "stop": "e"}
    expected, failovers = joined(server.stream(**request)), server.metric("greenroom:failovers_total")
    events = begun(server.stream(0, **request))
    pid = server.signal(role, 0, signal.SIGKILL)
    assert joined(events) == expected
    assert server.metric("greenroom:failovers_total") == failovers + 2
    server.wait_until_back(role, 0, pid)
    assert f"{role} 0 (pid {pid}) died: killed by SIGKILL; restarting rank 0" in server.log
    assert "rank 0 is back after" in server.log


def test_frozen_actors_are_replaced_but_a_slow_step_is_left_alone(server):
    before = restarts(server)
    frozen = {role: server.signal(role, 0, signal.SIGSTOP) for role in ("worker", "coordinator", "api")}
    with server.open(
        "/v1/completions", {"prompt": "Hi", "seed": SLOW, "stream": True}, {"X-data-parallel-rank": "1"}
    ) as slow:
        body = slow.read()
    assert body.startswith(b": keep-alive\n\n") and body.endswith(b"data: [DONE]\n\n") and b"error" not in body[-200:]
    for role, pid in frozen.items():
        server.wait_until_back(role, 0, pid)
        assert f"{role} 0 (pid {pid}) died: frozen" in server.log
    assert restarts(server) == before + 1


def test_a_start_that_holds_the_gil_is_left_alone(tiny_model, tmp_path):
    stalls = {"inspector-0": LONG_STALL, "worker-0": LONG_STALL}
    with faulty(tiny_model, tmp_path / "none", "--max-restarts", "0", stalls=stalls) as server:
        assert server.complete(prompt="Hi")["choices"]
        assert "died" not in server.log


def test_a_worker_that_is_stopped_as_it_starts_is_replaced(server, broken):
    plant_stalls(broken, {"worker-0": FOR_EVER})
    try:
        killed = server.signal("worker", 0, signal.SIGKILL)
        wait_for(lambda: server.actors()["worker", 0]["pid"] not in (killed, None))
        stopped = server.signal("worker", 0, signal.SIGSTOP)
    finally:
        plant_stalls(broken, {})
    server.wait_until_back("worker", 0, stopped)
    assert f"worker 0 (pid {stopped}) died: frozen: stopped by a signal" in server.log


def test_a_rank_recovers_however_often_it_is_killed_as_it_starts(server, broken):
    plant_stalls(broken, {"worker-0": FOR_EVER})
    try:
        for _ in range(7):
            killed = server.signal("worker", 0, signal.SIGKILL)
            wait_for(lambda: server.actors()["worker", 0]["pid"] not in (killed, None), 60)  # noqa: B023 (called at once)
    finally:
        plant_stalls(broken, {})
    server.wait_until_back("worker", 0, server.signal("worker", 0, signal.SIGKILL))
    assert server.complete(0, prompt="Hi")["choices"]


def test_a_kill_for_lack_of_memory_is_not_taken_for_one_from_outside(monkeypatch):
    async def death_with(oom_kills):
        monkeypatch.setattr("greenroom.actors.process.count_oom_kills", iter(oom_kills).__next__)
        ours, theirs = socket.socketpair()
        (process := multiprocessing.get_context("spawn").Process(target=time.sleep, args=[600])).start()
        with theirs, ThreadPoolExecutor(1) as thread:
            child = Child(process, ours, thread)
            process.kill()
            theirs.close()
            return await child.death

    assert uvloop.run(death_with([4, 4])) == Death("killed by SIGKILL", "killed", from_outside=True)
    assert uvloop.run(death_with([4, 5])) == Death("killed by SIGKILL, perhaps for lack of memory", "killed")


@pytest.mark.parametrize(
    ("stalls", "last_words"),
    [
        # The download outlasts the timeout and is left alone. The other worker waits for the one that is stuck.
        ({"download": LONG_STALL, "worker-0-1": FOR_EVER}, r"worker 0/1 \(pid \d+\) died: hung: not ready after 6 s"),
        ({"inspector-0": FOR_EVER}, r"inspector 0 \(pid \d+\) died: hung: no heartbeat for over 6 s"),
        ({"kernel": FOR_EVER}, r"inspector 0 \(pid \d+\) died: hung: not ready after 6 s"),
    ],
    ids=["worker", "inspector", "kernel"],
)
def test_a_start_that_never_ends_is_ended(tiny_model, tmp_path, stalls, last_words):
    flags = "-tp", "2", "--start-timeout", "6", "--max-restarts", "0"
    with contextlib.ExitStack() as stack:
        server = stack.push(faulty(tiny_model, tmp_path / "none", *flags, stalls=stalls))
        assert server.process.wait(300) == 1
        assert re.fullmatch(rf"greenroom: error: {last_words} \(--start-timeout\)", server.log.splitlines()[-1])


def test_a_killed_api_server_costs_only_its_own_connections(server, twin):
    streams = [begun(server.stream(**LONG)) for _ in range(8)]
    pid = server.actors()["api", 0]["pid"]
    own = sum(connection.status == "ESTABLISHED" for connection in psutil.Process(pid).net_connections("tcp"))
    os.kill(pid, signal.SIGKILL)
    lost = 0
    for events in streams:
        try:
            assert joined(events) == twin
        except (OSError, RuntimeError, IncompleteRead):
            lost += 1
    assert lost <= own


@pytest.mark.parametrize("poison", [ABORT, RAISE, RAISE_IN_DECODE, ABORT, RAISE])
def test_a_request_that_kills_ranks_fails_alone(server, twin, poison):
    mates, before = [begun(server.stream(rank, **LONG)) for rank in (0, 0, 1)], restarts(server)
    status, reply = server.call("/v1/completions", {"prompt": "Hi", "seed": poison}, {"X-data-parallel-rank": "0"})
    assert status == 500 and "killed a rank" in reply["error"]["message"]
    assert [joined(events) for events in mates] == [twin] * 3
    settle(server)
    assert restarts(server) - before in ((3, 4) if poison == RAISE_IN_DECODE else (2,))


def test_a_request_is_not_blamed_for_a_run_of_kills_from_outside(server):
    def rank_at_work():
        return [rank for rank in (0, 1) if server.metric("vllm:num_requests_running", engine=rank)]

    def kill(rank):
        pid = server.signal("worker", rank, signal.SIGKILL)
        wait_for(lambda: server.actors()["worker", rank]["pid"] not in (pid, None))

    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.complete, prompt="Hi", seed=SLOW)
        for _ in range(5):
            (rank,) = wait_for(rank_at_work)
            kill(rank)
        assert reply.result()["choices"]


def test_a_rank_that_keeps_failing_is_left_down_until_a_restart(server, broken, twin):
    broken.write_text("1")
    server.signal("worker", 1, signal.SIGKILL)
    wait_for(lambda: server.actors()["worker", 1]["state"] == "down" and "rank 1 is left down" in server.log)
    assert "fell off the bus; restarting rank 1 in 0.25 s" in server.log
    assert server.call("/ready")[0] == 200 and joined(server.stream(**LONG)) == twin
    assert server.call("/v1/completions", LONG, {"X-data-parallel-rank": "1"})[0] == 503
    healthy = server.actors()["worker", 0]["pid"]
    assert "fell off the bus" in operate(server, "restart").stderr
    assert server.actors()["worker", 0]["pid"] != healthy
    broken.write_text("")
    assert operate(server, "restart").stdout == "rank 0: ready\nrank 1: ready\n"


def test_scaling_and_rolling_restarts_lose_nothing(server, twin):
    def keep_streaming():
        while not done:
            assert joined(server.stream(**LONG)) == twin

    def workers():
        return [psutil.Process(actor["pid"]) for (role, _), actor in server.actors().items() if role == "worker"]

    done, cpus = False, os.sched_getaffinity(0)
    with ThreadPoolExecutor(2) as threads:
        clients = [threads.submit(keep_streaming) for _ in range(2)]
        try:
            first = workers()
            assert operate(server, "scale", "3").returncode == 0
            assert workers()[:2] == first and server.complete(2, prompt="Hi")
            assert operate(server, "scale", "1").stdout == "rank 0: ready\n"
            assert workers() == first[:1] and not is_running(first[1])
            assert operate(server, "scale", "2").returncode == operate(server, "restart").returncode == 0
            assert not is_running(first[0])
        finally:
            done = True
        for client in clients:
            client.result()
    for worker in workers():
        assert all(os.sched_getaffinity(thread.id) == set(worker.cpu_affinity()) <= cpus for thread in worker.threads())
    assert "admin key" in operate(server, "scale", "1", key="wrong").stderr
    assert "data_parallel_size" in operate(server, "scale", "0").stderr
    assert "ranks at most" in operate(server, "scale", "256").stderr


def test_with_one_rank_a_stream_waits_for_its_replacement_up_to_a_deadline(tiny_model, tmp_path):
    flags = "--failover-timeout", "10", "--step-timeout", "4", "--max-restarts", "50"
    with faulty(tiny_model, tmp_path / "broken", *flags) as server:
        expected, events = joined(server.stream(**STEADY)), begun(server.stream(**STEADY))
        server.signal("engine", 0, signal.SIGKILL)
        assert joined(events) == expected and server.metric("greenroom:failovers_total") == 1
        assert server.call("/v1/completions", {"prompt": "Hi", "seed": HANG})[0] == 500
        assert "hung: a step took over 4 s" in server.log

        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
        stream = begun(
            iter(client.completions.create(model=server.model, prompt="Hi", stream=True, extra_body=ENDLESS))
        )
        (tmp_path / "broken").write_text("0")
        server.signal("worker", 0, signal.SIGKILL)
        with pytest.raises(openai.APIError, match="No rank could take the request for 10 s"):
            for chunk in stream:
                assert chunk.choices[0].finish_reason is None
        assert server.call("/health")[0] == server.call("/ready")[0] == 503


def test_with_no_rank_left_the_server_fails_with_the_cause(tiny_model):
    with LiveServer(tiny_model, "--max-restarts", "0") as server:
        events, tree = begun(server.stream(**ENDLESS)), server.tree()
        pid = server.signal("engine", 0, signal.SIGKILL)
        with pytest.raises(RuntimeError, match="The server has failed"):
            joined(events)
        assert server.process.wait(60) == 1
        assert server.log.splitlines()[-1] == f"greenroom: error: engine 0 (pid {pid}) died: killed by SIGKILL"
        assert not any(process.is_running() for process in tree)


@pytest.mark.parametrize("ending", ["finish", "deadline", "second signal"])
def test_sigterm_drains(tiny_model, tmp_path, ending):
    flags = "-asc", "2", "--shutdown-timeout", "1" if ending == "deadline" else "100"
    with faulty(tiny_model, tmp_path / "none", *flags) as server:
        events = begun(server.stream(**STEADY if ending == "finish" else ENDLESS))
        worker = psutil.Process(server.signal("worker", 0, signal.SIGSTOP))
        os.killpg(server.process.pid, signal.SIGTERM)
        if ending != "deadline":
            wait_for(lambda: all(server.call("/ready")[0] == 503 for _ in range(10)))  # from both API servers
            assert (server.call("/v1/completions", LONG)[0], server.call("/health")[0]) == (503, 200)
            assert server.call("/tokenize", {"prompt": "Hi"})[0] == 503
        worker.resume()
        if ending == "finish":
            assert len(joined(events)[0]["tokens"]) == STEADY["max_tokens"]
        else:
            if ending == "second signal":
                server.process.terminate()
            with pytest.raises(RuntimeError, match="shutting down"):
                joined(events)
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log


def files_held_by(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [one.path for one in (*process.open_files(), *process.memory_maps())]
    return []


@pytest.mark.parametrize("when", ["importing", "serving", "after the fork server died"])
def test_nothing_survives_the_supervisor(tiny_model, when):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))  # short enough for sockets
        server = LiveServer(tiny_model, env=os.environ | {"TMPDIR": str(folder)})
        stack.push(server)
        tree = wait_for(lambda: len(server.tree()) > 2 and server.tree())
        if when != "importing":
            tree = server.wait_until_serving().tree()
            assert server.call("/v1/responses", {"input": "private", "max_output_tokens": 1})[0] == 200
            assert list(folder.glob("*/responses/*"))
            if when == "after the fork server died":
                psutil.Process(server.actors()["worker", 0]["pid"]).parent().kill()
                server.wait_until_back("worker", 0, server.signal("worker", 0, signal.SIGKILL))
                assert server.complete(prompt="Hi")
                tree += server.tree()
            server.signal("worker", 0, signal.SIGSTOP)
        held = {path for process in tree for path in files_held_by(process)}
        server.process.kill()
        wait_for(lambda: not any(map(is_running, tree)))
        assert not list(folder.glob("greenroom*"))
    assert held and not [path for path in held if path.startswith("/dev/shm/")]


def test_a_process_that_outlasts_sigkill_does_not_hold_up_its_rank(monkeypatch):
    async def run():
        ours, held_open = socket.socketpair()  # as a thread that is stuck in a driver would keep it
        (process := multiprocessing.get_context("spawn").Process(target=time.sleep, args=[600])).start()
        with held_open, ThreadPoolExecutor(1) as thread:
            child = Child(process, ours, thread)
            child.kill(verdict := Death("frozen", "killed"))
            assert await asyncio.wait_for(child.death, 100) == verdict

    monkeypatch.setattr("greenroom.actors.process.DYING_SECONDS", 0.1)
    uvloop.run(run())


def test_chaos(tiny_model):
    report = chaos.run(str(tiny_model), faults=16, tokens=300, stop_share=0.1, pause=0.3)
    assert report.problems == []
    assert report.failovers > 0 and report.streams > 0
