"""Sends the largest requests that the limits allow to a toy model, and measures what other clients feel meanwhile.

The model is so small that it stands in for a fast GPU. Words on the command line choose the rows that contain them all.
"""

import contextlib
import http.client
import json
import random
import sys
import tempfile
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from transformers import AutoTokenizer, LlamaConfig

from tools.live_server import LiveServer

Json = dict[str, Any]
COMPLETIONS, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
MOST_SECONDS = 60  # then the client leaves
rng = random.Random(0)


class Load(NamedTuple):
    path: str
    body: Callable[[], Json]
    clients: int = 1


def ids(count: int) -> list[int]:
    return [rng.randrange(100, 40_000) for _ in range(count)]


def chat(content: str) -> Json:
    return {"messages": [{"role": "user", "content": content}]}


def cjk(count: int) -> str:
    return "".join(map(chr, rng.choices(range(0x4E00, 0x9FFF), k=count)))


def wide_schema() -> Json:
    return {"type": "object", "properties": {f"p{rng.getrandbits(48)}": {"type": "string"} for _ in range(10_000)}}


def schema_format() -> Json:
    return {"type": "json_schema", "json_schema": {"schema": wide_schema()}}


def many_tools() -> list[Json]:
    parameters = {"type": "object", "properties": {"x": {"type": "integer"}}}
    return [{"type": "function", "function": {"name": f"f{one}", "parameters": parameters}} for one in range(512)]


ECHO = {"echo": True, "logprobs": 20, "max_tokens": 1}
ENDLESS = {"max_tokens": 1000, "ignore_eos": True}
NEAR_MISSES = ["a" * (500 + number) + "b" + "a" * 400 for number in range(31)] + ["a" * 1023 + "b"]
LOADS = {
    "nothing": Load(COMPLETIONS, lambda: {"prompt": "Hi", **ENDLESS}),
    "echoed logprobs, streamed": Load(COMPLETIONS, lambda: {"prompt": ids(2000), "n": 86, "stream": True, **ECHO}),
    "echoed logprobs": Load(COMPLETIONS, lambda: {"prompt": [ids(2000) for _ in range(86)], **ECHO}),
    "prompt logprobs": Load(COMPLETIONS, lambda: {"prompt": ids(31_000), "n": 6, "prompt_logprobs": 20}),
    "2,048 choices": Load(COMPLETIONS, lambda: {"prompt": [ids(9) for _ in range(16)], "n": 128, **ENDLESS}),
    "2,048 prompts": Load(COMPLETIONS, lambda: {"prompt": [ids(2440) for _ in range(2048)], "max_tokens": 1}),
    "chat logprobs": Load(CHAT, lambda: chat("Hi") | ENDLESS | {"n": 64, "logprobs": True, "top_logprobs": 20}),
    "chat logprobs, streamed": Load(
        CHAT, lambda: chat("Hi") | ENDLESS | {"n": 128, "logprobs": True, "top_logprobs": 20, "stream": True}
    ),
    "response logprobs, streamed": Load(
        RESPONSES,
        lambda: {"input": "Hi", "top_logprobs": 20, "stream": True, "max_output_tokens": 6000, "ignore_eos": True},
    ),
    "stop strings": Load(
        COMPLETIONS,
        lambda: {"prompt": "a", "n": 128, "allowed_token_ids": [81], "stop": NEAR_MISSES, "max_tokens": 4000},
    ),
    "allowed ids and biases": Load(
        COMPLETIONS,
        lambda: {"prompt": "a", "n": 32, "logit_bias": dict.fromkeys(range(30_000), 1), **ENDLESS},
    ),
    "count 8M CJK characters": Load("/v1/messages/count_tokens", lambda: chat(cjk(7_990_000)), clients=4),
    "tokenize 8M characters": Load("/tokenize", lambda: {"prompt": "to be or " * 880_000, "return_token_strs": True}),
    "detokenize 2M ids": Load("/detokenize", lambda: {"tokens": ids(2_000_000)}),
    "100,000 messages": Load("/tokenize", lambda: {"messages": chat("Hello there")["messages"] * 100_000}),
    "512 tools": Load(CHAT, lambda: chat("Hi") | {"tools": many_tools(), "tool_choice": "required", "max_tokens": 99}),
    "wide schemas": Load(COMPLETIONS, lambda: {"prompt": "a", "response_format": schema_format()}, 6),
}


def write_model(folder: Path) -> None:
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaConfig(vocab_size=49152, max_position_embeddings=32768, **sizes).save_pretrained(folder)
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)


def send(server: LiveServer, path: str, body: bytes) -> str:
    """Reads the reply without parsing it, so that this process stays free to time the others."""
    deadline = time.monotonic() + MOST_SECONDS
    connection = http.client.HTTPConnection(urllib.parse.urlsplit(server.url).netloc, timeout=MOST_SECONDS)
    with contextlib.closing(connection), contextlib.suppress(TimeoutError):
        connection.request("POST", path, body)
        reply = connection.getresponse()
        while time.monotonic() < deadline:
            if not reply.read1(1 << 20):
                return str(reply.status)
    return "left"


@contextlib.contextmanager
def worst_of(measure: Callable[[], Iterator[float]]) -> Iterator[list[float]]:
    """Keeps the largest value that `measure` yields in a thread, until the block ends."""

    def watch() -> None:
        while not ended.is_set():
            for value in measure():
                worst[0] = max(worst[0], value)
                if ended.is_set():
                    return

    worst = [0.0]
    ended = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            yield worst
        finally:
            ended.set()
        watching.result()


def measure(server: LiveServer, load: Load) -> str:
    def timed(path: str, body: Json | None = None) -> Iterator[float]:
        started = time.monotonic()
        server.open(path, body).read()
        yield time.monotonic() - started
        time.sleep(0.02)

    def gaps() -> Iterator[float]:
        last = None
        for _ in server.stream(prompt="Hi", **ENDLESS):
            yield time.monotonic() - (last or time.monotonic())
            last = time.monotonic()

    def memory() -> Iterator[float]:
        yield api_server.memory_info().rss
        time.sleep(0.05)

    api_server = psutil.Process(server.actors()["api", 0]["pid"])
    before = api_server.memory_info().rss
    bodies = [json.dumps(load.body(), ensure_ascii=False, separators=(",", ":")).encode() for _ in range(load.clients)]
    started = time.monotonic()
    with (
        worst_of(lambda: timed("/health")) as health,
        worst_of(gaps) as gap,
        worst_of(lambda: timed(COMPLETIONS, {"prompt": "Hi", "max_tokens": 1})) as newcomer,
        worst_of(memory) as peak,
        ThreadPoolExecutor(load.clients) as pool,
    ):
        outcomes = set(pool.map(lambda body: send(server, load.path, body), bodies))
        seconds = time.monotonic() - started
        time.sleep(0.5)  # ending a request is work too
    waits = " ".join(f"{1000 * worst[0]:8.0f}" for worst in (health, gap, newcomer))
    return f"{','.join(sorted(outcomes)):>8} {seconds:6.1f} {waits} {(peak[0] - before) / 2**20:8.0f}"


def main() -> None:
    print(f"{'':28} {'reply':>8} {'s':>6} {'/health':>8} {'gap':>8} {'newcomer':>8} {'more MiB':>8}   (worst, in ms)")
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        with LiveServer(folder, "--load-format", "dummy", "--kv-cache-memory-bytes", "1G") as server:
            for name, load in LOADS.items():
                if all(word in name for word in sys.argv[1:]):
                    print(f"{name:28} {measure(server, load)}", flush=True)


if __name__ == "__main__":
    main()
