"""Kills and freezes a server's actors at random, under seeded streams, and compares each with its undisturbed twin.

python -m tools.chaos [MODEL] [--faults 200]
"""

import argparse
import contextlib
import itertools
import random
import signal
import statistics
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import psutil

from tools.live_server import LiveServer, is_running, joined, wait_for

TARGETS = [("worker", 0), ("worker", 1), ("engine", 0), ("engine", 1), ("coordinator", 0)]
CLIENTS = 6
ADMIN_KEY = "chaos"


@dataclass
class Report:
    faults: Counter[str] = field(default_factory=Counter)
    streams: int = 0
    failovers: int = 0
    problems: list[str] = field(default_factory=list)
    back_after: list[float] = field(default_factory=list)
    noticed_after: list[float] = field(default_factory=list)


def make_requests(rng: random.Random, count: int, tokens: int) -> list[dict[str, Any]]:
    def request(seed: int) -> dict[str, Any]:
        prompt = [rng.randrange(300, 1000) for _ in range(rng.choice([5, 40, 200]))]
        extras = rng.choice([{}, {"n": 2}, {"logprobs": 2}, {"stop": ["e t"], "min_tokens": tokens // 2}])
        penalties = rng.choice([{}, {"repetition_penalty": 1.2, "frequency_penalty": 0.3}])
        basics = {"prompt": prompt, "seed": seed, "max_tokens": tokens, "ignore_eos": True, "return_token_ids": True}
        return basics | extras | penalties

    return [request(seed) for seed in range(count)]


class Chaos:
    def __init__(self, server: LiveServer, rng: random.Random, stop_share: float) -> None:
        self.server, self.rng, self.stop_share, self.report = server, rng, stop_share, Report()

    def strike_during_start(self) -> None:
        def workers() -> list[psutil.Process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                titled = [process for process in self.server.tree() if "worker" in " ".join(process.cmdline()[:2])]
                return [process for process in titled if process.parent() not in titled]
            return []

        victim = self.rng.choice(wait_for(workers))
        time.sleep(self.rng.uniform(0, 0.2))
        victim.kill()
        self.report.faults["SIGKILL during the start"] += 1

    def strike(self, when: str) -> None:
        """One fault, and sometimes a second for the replacement. Returns when the victim is back."""
        target = self.rng.choice(TARGETS)
        number = signal.SIGSTOP if self.rng.random() < self.stop_share else signal.SIGKILL
        wait_for(lambda: self.server.actors()[target]["state"] == "ready")
        struck, pid = time.monotonic(), self.server.signal(*target, number)
        self.report.faults[f"{number.name} {when}"] += 1
        wait_for(lambda: self.server.actors()[target]["pid"] not in (pid, None))
        if number == signal.SIGSTOP:
            self.report.noticed_after.append(time.monotonic() - struck)
        again = self.rng.random() < 0.15
        if again:
            pid = self.server.signal(*target, signal.SIGKILL)
            self.report.faults["SIGKILL of the replacement"] += 1
        self.server.wait_until_back(*target, pid)
        if number == signal.SIGKILL and not again and target[0] != "coordinator":
            self.report.back_after.append(time.monotonic() - struck)

    def strike_draining_rank(self, pool: ThreadPoolExecutor) -> None:
        restart = pool.submit(self.server.call, "/admin/restart", {}, {"Authorization": f"Bearer {ADMIN_KEY}"})
        wait_for(lambda: self.server.actors()["worker", 0]["state"] != "ready" or restart.done())
        self.server.signal("worker", 0, signal.SIGKILL)
        self.report.faults["SIGKILL during a rolling restart"] += 1
        if (outcome := restart.result())[0] != 200:
            self.report.problems.append(f"The rolling restart failed: {outcome}")

    def check(self, request: dict[str, Any], twin: dict[int, Any], events: Any = None) -> None:
        try:
            if joined(events or self.server.stream(**request)) != twin:
                self.report.problems.append(f"The stream with seed {request['seed']} differs from its twin")
        except (RuntimeError, OSError) as error:
            self.report.problems.append(f"The stream with seed {request['seed']} failed: {error}")
        self.report.streams += 1


def run(model: str, faults: int, seed: int = 0, tokens: int = 32, stop_share: float = 0.15, pause: float = 2) -> Report:
    rng, calm = random.Random(seed), threading.Event()
    requests = make_requests(rng, 4 * CLIENTS, tokens)
    with LiveServer(model) as server, ThreadPoolExecutor(CLIENTS) as pool:
        twins = list(pool.map(lambda request: joined(server.stream(**request)), requests))

    def client(first: int) -> None:
        for turn, index in enumerate(itertools.cycle(range(first, len(requests), CLIENTS))):
            if calm.is_set():
                return
            chaos.check(requests[index] | {"cache_salt": f"{turn}"}, twins[index])  # the salt forces a prefill

    server = LiveServer(model, "-dp", "2", "-asc", "2", "--admin-key", ADMIN_KEY, "--shutdown-timeout", "120")
    chaos = Chaos(server, rng, stop_share)
    chaos.strike_during_start()
    with server, ThreadPoolExecutor(CLIENTS + 1) as pool:
        clients = [pool.submit(client, first) for first in range(CLIENTS)]
        try:
            for turn in itertools.takewhile(lambda _: chaos.report.faults.total() < faults - 1, itertools.count()):
                time.sleep(rng.uniform(0, pause))
                chaos.strike_draining_rank(pool) if turn % 25 == 3 else chaos.strike("under load")
        finally:
            calm.set()
        for finished in clients:
            finished.result()
        chaos.report.failovers = int(server.metric("greenroom:failovers_total"))
        _strike_during_shutdown(chaos, requests[:CLIENTS], twins)
    return chaos.report


def _strike_during_shutdown(chaos: Chaos, requests: list[dict[str, Any]], twins: list[dict[int, Any]]) -> None:
    server = chaos.server
    streams = [server.stream(rank=0, **request) for request in requests]
    with ThreadPoolExecutor(len(streams)) as pool:
        firsts = list(pool.map(next, streams))
    tree, worker = server.tree(), psutil.Process(server.actors()["worker", 0]["pid"])
    worker.suspend()
    server.process.terminate()
    wait_for(lambda: "Draining" in server.log)
    with contextlib.suppress(psutil.NoSuchProcess):
        worker.kill()
        chaos.report.faults["SIGKILL during the drain"] += 1
    for request, twin, first, rest in zip(requests, twins, firsts, streams, strict=False):
        chaos.check(request, twin, itertools.chain([first], rest))
    if server.process.wait(60) != 0 or any(map(is_running, tree)):
        chaos.report.problems.append("The server did not end cleanly")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    report = run(arguments.model, arguments.faults, arguments.seed)
    print(f"{report.faults.total()} faults: {dict(report.faults)}")
    print(f"{report.streams} streams, {report.failovers} failovers, {len(report.problems)} problems")
    for label, seconds in (("killed rank back", report.back_after), ("frozen actor noticed", report.noticed_after)):
        if seconds:
            print(f"{label}: median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s")
    sys.exit("\n".join(report.problems) or 0)


if __name__ == "__main__":
    main()
