"""Parts that measure a real server under load. Its weights are made on the device, so no checkpoint is written."""

import asyncio
import shutil
import statistics
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import uvloop

from greenroom.bench.load import run_load
from greenroom.bench.results import Run
from greenroom.bench.settings import BenchSettings
from tools.gpu_check.check import NO_DRAFTS, Check
from tools.gpu_check.records import Column
from tools.live_server import LiveServer

SCHEMES = {"fp8": 8, "int8": 8.5, "int4": 4.5}  # bits for each weight, with its share of a scale
LONG_PROMPT = 32768
ARRIVALS = {64: 20, 2048: 4}  # a prompt's tokens, and how many such arrive in a second


def speed(check: Check, shape: str) -> None:
    with _server(check, shape) as server:
        _measure(check, server, shape, "ours")


def invariant(check: Check) -> None:
    with _server(check, "8B", "--batch-invariant") as server:
        _measure(check, server, "8B", "invariant")


def quantized(check: Check) -> None:
    """Small limits keep each start short: there are few kernels to compile, and one graph."""
    limits = ["--max-num-seqs", "1", "--max-num-batched-tokens", "16", "--max-model-len", "512"]
    limits += ["--kv-cache-memory-bytes", "256M"]
    kernels = "reference" if check.rehearsal else check.kernels  # the CPU's quantized kernels are slow to compile
    for scheme in ["int4"] if check.rehearsal else SCHEMES:
        with _server(check, "8B", "--quantization", scheme, "--kernels", kernels, *limits) as server:
            check.rate(f"8B {scheme}, one stream", one_stream(check, server))


def long_prefill(check: Check) -> None:
    with _server(check, "8B") as server:
        _prefill(check, server, clients=1, requests=2, length=check.prompt_length)  # a server's first steps are small
        rate = _prefill(check, server, clients=1, requests=3, length=check.scaled(LONG_PROMPT))
        check.rate("8B, long prefill", rate)


def mixed(check: Check) -> None:
    """The streams last about twice as long as the prompts keep coming."""

    async def both(length: int, rate: float) -> list[Run]:
        decoding = {"requests": streams, "input_len": 32, "output_len": 4 * check.output_length}
        arriving = {"requests": 4 * rate, "input_len": check.scaled(length), "output_len": 1}
        pace = rate * (64 if check.rehearsal else 1)
        return await asyncio.gather(_load(server, streams, **decoding), _load(server, pace, rate=[pace], **arriving))

    streams = check.crowd // 4
    with _server(check, "8B") as server:
        for length, rate in ARRIVALS.items():
            decoded, prefilled = uvloop.run(both(length, rate))
            assert decoded.per_token_ms and prefilled.first_token_ms
            work = f"8B, {streams} streams among prompts of {check.scaled(length)}"
            check.rate(work, decoded.output_tokens_per_s)
            check.figure(f"{work}: a stream's token, median", decoded.per_token_ms.p50, "ms")
            check.figure(f"{work}: a stream's longest wait", decoded.longest_gap_ms, "ms")
            check.figure(f"{work}: a prompt's first token, median", prefilled.first_token_ms.p50, "ms")
            check.figure(f"{work}: a prompt's first token, p90", prefilled.first_token_ms.p90, "ms")


def one_stream(check: Check, server: LiveServer) -> float:
    return uvloop.run(_load(server, 1, requests=3, input_len=32, output_len=check.output_length)).output_tokens_per_s


def _server(check: Check, shape: str, *flags: str) -> AbstractContextManager[LiveServer]:
    return check.server(check.model(shape, weights=False), "--load-format", "dummy", *NO_DRAFTS, *flags)


def _measure(check: Check, server: LiveServer, shape: str, column: Column) -> None:
    check.rate(f"{shape}, one stream", one_stream(check, server), column)
    check.rate(f"{shape}, prefill", _prefill(check, server, clients=8, requests=64, length=check.prompt_length), column)

    crowd = {"requests": check.crowd, "input_len": check.context - check.output_length // 2}
    uvloop.run(_load(server, check.crowd, **crowd, output_len=1))  # so that the next run finds its prompts cached
    with _watching_idleness(check):
        run = uvloop.run(_load(server, check.crowd, **crowd, output_len=check.output_length))
    check.rate(f"{shape}, decode in a crowd", run.output_tokens_per_s, column)
    # If the cache is too small for the crowd, the rate above is partly one of prefill.
    check.figure("The crowd's prompt tokens that were cached", 100 * run.cached_tokens / run.prompt_tokens, "%")


def _prefill(check: Check, server: LiveServer, clients: int, requests: int, length: int) -> float:
    run = uvloop.run(_load(server, clients, requests=requests, input_len=length, output_len=1))
    check.expect(not run.cached_tokens, "A prefill found tokens in the cache")
    return run.prompt_tokens / run.seconds


async def _load(server: LiveServer, level: float, **settings: Any) -> Run:
    """`level` is a number of clients, or a rate. Loads have the same prompts if they have the same level and length."""
    seeded = BenchSettings(seed=settings["input_len"], **settings)
    run = await run_load(seeded, server.url, level, [], lambda *_: None)
    if run.errors:
        raise RuntimeError(f"Requests failed: {run.errors}")
    return run


@contextmanager
def _watching_idleness(check: Check) -> Iterator[None]:
    if check.rehearsal or not shutil.which("nvidia-smi"):
        yield
        return
    query = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "-lms", "200"]
    card = f"--id=GPU-{torch.cuda.get_device_properties(0).uuid}"
    with subprocess.Popen([*query, card], stdout=subprocess.PIPE, text=True) as watcher:
        try:
            yield
        finally:
            watcher.terminate()
        if samples := [int(word) for word in watcher.communicate()[0].split() if word.isdigit()]:
            check.figure("GPU idle in the crowd", 100 - statistics.median(samples), "%")
        else:
            check.note("nvidia-smi gave no utilization")
