"""Times each interface and feature at a usual size and at ten times that, on a model too small to hide their work."""

import json
import random
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from transformers import AutoTokenizer, LlamaConfig

from greenroom import LLM, LoRARequest, SamplingParams, StructuredOutputsParams
from greenroom.bench.prompts import WORDS
from tools.live_server import COMMAND, LiveServer
from tools.random_models import write_adapter

REQUESTS, OUTPUT, TURNS = 100, 24, 40
REGEX = {"regex": "([a-z]+ ){9000}"}
FEATURES: dict[str, dict[str, Any]] = {
    "plain": {"ignore_eos": True},
    "grammar": {"structured_outputs": REGEX},
    "adapter": {"ignore_eos": True, "model": "adapter"},
    "stop strings, penalties": {"ignore_eos": True, "stop": ["no such text"], "repetition_penalty": 1.1},
}
ROUTES = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"
Job = list[tuple[list[dict[str, str]], int]]  # chats, and their output tokens
rng = random.Random(0)


def write_model(folder: Path) -> None:
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaConfig(vocab_size=49152, max_position_embeddings=16384, **sizes).save_pretrained(folder)
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)
    write_adapter(folder, 64)


def chat(turns: int) -> list[dict[str, str]]:
    roles = ["user", "assistant"] * turns
    return [{"role": role, "content": " ".join(rng.choices(WORDS, k=12))} for role in roles[: turns | 1]]


JOBS: dict[str, Callable[[int], Job]] = {
    "many": lambda scale: [(chat(3), OUTPUT) for _ in range(REQUESTS * scale)],
    "long": lambda scale: [(chat(TURNS * scale), 4 * OUTPUT * scale)],
}


def body_of(route: str, messages: list[dict[str, str]], tokens: int) -> dict[str, Any]:
    if route == "/v1/responses":
        return {"input": messages, "max_output_tokens": tokens}
    given = {"prompt": " ".join(one["content"] for one in messages)} if route == ROUTES[0] else {"messages": messages}
    return given | {"max_tokens": tokens}


def over_http(server: LiveServer, route: str, feature: dict[str, Any], job: Job) -> None:
    def ask(request: tuple[list[dict[str, str]], int]) -> None:
        with server.open(route, body_of(route, *request) | feature | {"stream": True}) as reply:
            if reply.status != 200 or b'"error":{' in reply.read():
                raise RuntimeError(f"{route} failed: {reply.status} {reply.read()!r}")

    with ThreadPoolExecutor(32) as clients:
        list(clients.map(ask, job))


def as_batch(server: LiveServer, feature: dict[str, Any], job: Job) -> None:
    with tempfile.TemporaryDirectory() as folder:
        lines = (
            {"custom_id": str(key), "url": ROUTES[1], "body": body_of(ROUTES[1], *one) | feature}
            for key, one in enumerate(job)
        )
        Path(folder, "in").write_text("\n".join(map(json.dumps, lines)))
        subprocess.run(
            [*COMMAND, "run-batch", "--url", server.url, "-i", "in", "-o", "out"],
            cwd=folder,
            check=True,
            capture_output=True,
        )


def offline(llm: LLM, feature: dict[str, Any], job: Job) -> None:
    fields = {name: value for name, value in feature.items() if name != "model"}
    if "structured_outputs" in fields:
        fields["structured_outputs"] = StructuredOutputsParams(**REGEX)
    adapter = LoRARequest("adapter") if "model" in feature else None
    params = SamplingParams(max_tokens=job[0][1], **fields)
    llm.chat([messages for messages, _ in job], params, use_tqdm=False, lora_request=adapter)


def measure(title: str, run: Callable[[dict[str, Any], Job], None]) -> None:
    def memory() -> int:
        return sum(one.memory_full_info().pss for one in (psutil.Process(), *psutil.Process().children(True))) >> 20

    for feature in FEATURES:
        run(FEATURES[feature], JOBS["many"](1))
        cells, before = [], memory()
        for kind, make in JOBS.items():
            seconds = []
            for job in (make(1), make(10)):
                started = time.perf_counter()
                run(FEATURES[feature], job)
                seconds.append(time.perf_counter() - started)
            cells.append(f"{kind} {seconds[0]:.2f} s, {seconds[1]:.2f} s ({seconds[1] / seconds[0]:.1f}x)")
        print(f"{title:21} {feature:24}", *(f"{cell:32}" for cell in cells), f"{memory() - before:+} MiB", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        flags = "--load-format", "dummy", "--lora-modules", f"adapter={folder}", "--kv-cache-memory-bytes", "32M"
        with LiveServer(folder, *flags) as server:
            for route in ROUTES:
                measure(route, partial(over_http, server, route))
            measure("run-batch", partial(as_batch, server))
        with LLM(folder, load_format="dummy", lora_modules=[f"adapter={folder}"], kv_cache_memory_bytes="32M") as llm:
            measure("LLM", partial(offline, llm))


if __name__ == "__main__":
    main()
