"""Measures what a pool of two ranks and two API servers costs, and how it routes.

python -m tools.footprint [start] [routing] [leaks] [--model MODEL]
"""

import argparse
import os
import random
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tools.live_server import LiveServer

POOL = "-dp", "2", "-asc", "2"
MIB = 1 << 20


def memory_and_files(server: LiveServer) -> tuple[float, int]:
    tree = server.tree()
    return sum(process.memory_full_info().pss for process in tree) / MIB, sum(process.num_fds() for process in tree)


def start(model: str) -> None:
    with tempfile.TemporaryDirectory() as kernels:
        for label in ("first start, compiling the kernels", "second start"):
            began = time.monotonic()
            with LiveServer(model, *POOL, env=os.environ | {"NUMBA_CACHE_DIR": kernels}) as server:
                print(f"{label}: {time.monotonic() - began:.1f} s")
                for rank in (0, 1):
                    server.complete(rank, prompt="Hello", max_tokens=8)
                print(f"  memory (PSS), the touched KV included: {memory_and_files(server)[0]:.0f} MiB")
                time.sleep(5)
                tree = server.tree()
                used = sum(sum(process.cpu_times()[:2]) for process in tree)
                time.sleep(20)
                used = sum(sum(process.cpu_times()[:2]) for process in tree) - used
                print(f"  idle: {used / 20:.2%} of a core")


def routing(model: str, chats: int = 16, turns: int = 4) -> None:
    def chat(number: int) -> None:
        rng, history = random.Random(number), list(system)
        for _ in range(turns):
            history += [rng.randrange(300, 1000) for _ in range(rng.randint(20, 60))]
            reply = server.complete(prompt=history, max_tokens=16, ignore_eos=True, return_token_ids=True)
            history += reply["choices"][0]["token_ids"]

    system = list(range(1000, 1200))
    for clients in (1, 8):
        for flags in ((), POOL):
            with LiveServer(model, *flags) as server, ThreadPoolExecutor(clients) as pool:
                list(pool.map(chat, range(chats)))
                hits, queries = (server.metric(f"vllm:prefix_cache_{name}_total") for name in ("hits", "queries"))
                most = max(server.metric("vllm:request_success_total", engine=rank) for rank in (0, 1))
            label = f"{clients} at a time, {'two ranks' if flags else 'one rank'}"
            print(f"{label}: hit rate {hits / queries:.1%}, the busier rank has {most / chats / turns:.0%}")


def leaks(model: str, rounds: int = 10, requests: int = 5000, restarts: int = 10) -> None:
    def request(number: int) -> Any:
        body = {"prompt": [300 + number % 40000] * (20 if number % 16 == 0 else 1), "max_tokens": 1 + number % 2}
        return list(server.stream(**body)) if number % 2 else server.complete(**body)

    targets = [("worker", 0), ("engine", 1), ("coordinator", 0), ("engine", 0), ("worker", 1)]
    with LiveServer(model, *POOL, "--kv-cache-memory-bytes", "64M") as server, ThreadPoolExecutor(64) as pool:
        for turn in range(1, rounds + 1):
            list(pool.map(request, range((turn - 1) * requests, turn * requests)))
            print("{} requests: {:.0f} MiB, {} files".format(turn * requests, *memory_and_files(server)), flush=True)
        for turn in range(1, rounds + 1):
            for index in range(restarts):
                target = targets[index % len(targets)]
                server.wait_until_back(*target, server.signal(*target, signal.SIGKILL))
            list(pool.map(request, range(200)))
            print("{} restarts: {:.0f} MiB, {} files".format(turn * restarts, *memory_and_files(server)), flush=True)


def main() -> None:
    parts: dict[str, Any] = {"start": start, "routing": routing, "leaks": leaks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        parts[name](arguments.model)


if __name__ == "__main__":
    main()
