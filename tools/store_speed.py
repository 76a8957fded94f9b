"""Times the first token of a long prompt by prefill and from each KV store, and a failed-over stream's pause.

python -m tools.store_speed [host] [mooncake]

Mooncake runs in a network namespace, which takes root.
"""

import itertools
import random
import signal
import statistics
import sys
import time

from tests.hosts import hosts
from tests.stores.cluster import Cluster, mooncake_flags
from tools.live_server import LiveServer, wait_for

MODEL, LENGTH, ROUNDS = "HuggingFaceTB/SmolLM2-360M-Instruct", 2000, 3
FLAGS = "-dp", "2", "-asc", "1", "--max-model-len", "2304", "--kv-cache-memory-bytes", "512M"
BODY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "logprobs": 1}


def first_token(server: LiveServer, rank: int, prompt: list[int]) -> tuple[float, object]:
    started = time.perf_counter()
    choices = server.complete(rank, prompt=prompt, max_tokens=1, **BODY)["choices"]
    return time.perf_counter() - started, choices


def longest_pause(server: LiveServer, prompt: list[int]) -> float:
    times = []
    for count, _ in enumerate(server.stream(0, prompt=prompt, max_tokens=64, **BODY)):
        times.append(time.perf_counter())
        if count == 2:
            pid = server.signal("worker", 0, signal.SIGKILL)
    server.wait_until_back("worker", 0, pid)
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def measure(name: str, *flags: str) -> None:
    """Rank 0 computes each prompt, and rank 1, which has never seen it, loads it."""
    prompts = [random.Random(seed).choices(range(1000, 40_000), k=LENGTH) for seed in range(ROUNDS + 1)]
    with LiveServer(MODEL, *FLAGS, *flags) as server:
        for rank in range(2):
            first_token(server, rank, prompts[-1][:40])
        prefills, loads = [], []
        for prompt in prompts[:ROUNDS]:
            prefill, computed = first_token(server, 0, prompt)
            wait_for(lambda: not server.metric("vllm:kv_cache_usage_perc"))  # the saves are over
            load, loaded = first_token(server, 1, prompt)
            assert loaded == computed
            prefills.append(prefill)
            loads.append(load)
        prefill, load = statistics.median(prefills), statistics.median(loads)
        print(f"{name}: prefill {prefill:.2f} s, from the store {1000 * load:.0f} ms, {prefill / load:.0f}x")
        pause = longest_pause(server, prompts[-1])
        print(f"{name}: a failed-over stream paused for {pause:.2f} s")


def with_mooncake() -> None:
    Cluster("1GB")
    measure("Mooncake", *mooncake_flags())


if __name__ == "__main__":
    wanted = sys.argv[1:] or ["host", "mooncake"]
    if "host" in wanted:
        measure("Host memory", "--kv-offloading-size", "1")
    if "mooncake" in wanted:
        with hosts(1) as (host,):
            host.inside(with_mooncake)
