"""Times each interface and feature at a usual size and at ten times that, on a model too small to hide their work.

Words on the command line choose the rows that contain them all.
"""

import contextlib
import json
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from transformers import AutoTokenizer, LlamaConfig

from greenroom import LLM, LoRARequest, SamplingParams, StructuredOutputsParams
from greenroom.bench.prompts import WORDS
from greenroom.config import flag
from tools.live_server import COMMAND, LiveServer
from tools.random_models import write_adapter

Json = dict[str, Any]
Job = list[tuple[list[dict[str, str]], int]]  # chats, and their output tokens
Runner = Callable[[Json, Job], None]

REQUESTS, OUTPUT, TURNS, TEXTS_TOGETHER = 100, 24, 40, 32
REGEX = {"regex": "([a-z]+ ){9000}"}
TOOL_TEXT = {"type": "string", "pattern": f"^{REGEX['regex']}$"}
PLAIN = {"ignore_eos": True}
FEATURES: dict[str, Json] = {
    "plain": PLAIN,
    "grammar": {"structured_outputs": REGEX},
    "adapter": PLAIN | {"model": "adapter"},
    "stops, penalties": PLAIN | {"stop": ["no such text"], "repetition_penalty": 1.1},
    "logprobs": PLAIN | {"logprobs": 5},
    "choices": PLAIN | {"n": 2},
    "tool call": {"tools": {"type": "object", "properties": {"text": TOOL_TEXT}, "required": ["text"]}},
}
# These act below the interfaces, so one dialect stands for all.
ENGINES: dict[str, Json] = {
    "int4": {"quantization": "int4"},
    "two ranks": {"data_parallel_size": 2},
    "tensor split": {"tensor_parallel_size": 2},
    "pipeline": {"pipeline_parallel_size": 2},
    "KV store": {"kv_offloading_size": 0.25},
}
COMPLETIONS, CHAT, RESPONSES, MESSAGES = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"
NOT_OFFERED = {
    COMPLETIONS: ["tool call"],
    RESPONSES: ["choices"],
    MESSAGES: ["choices", "logprobs"],
    "LLM": ["tool call"],
}
VECTOR_ROUTES = {"embed": "/v1/embeddings", "classify": "/classify", "score": "/v1/rerank"}
rng = random.Random(0)


def write_model(folder: Path, architecture: str) -> None:
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    head = {"architectures": [architecture], "num_labels": 1}
    LlamaConfig(vocab_size=49152, max_position_embeddings=16384, **sizes, **head).save_pretrained(folder)
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)
    write_adapter(folder, 64)


def chat(turns: int) -> list[dict[str, str]]:
    roles = ["user", "assistant"] * turns
    return [{"role": role, "content": " ".join(rng.choices(WORDS, k=12))} for role in roles[: turns | 1]]


def text_of(messages: list[dict[str, str]]) -> str:
    return " ".join(one["content"] for one in messages)


JOBS: dict[str, Callable[[int], Job]] = {
    "many": lambda scale: [(chat(3), OUTPUT) for _ in range(REQUESTS * scale)],
    "long": lambda scale: [(chat(TURNS * scale), 4 * OUTPUT * scale)],
}
VECTOR_JOBS: dict[str, Callable[[int], Job]] = {
    "many": lambda scale: JOBS["many"](10 * scale),
    "long": lambda scale: [(chat(3 * scale), 0) for _ in range(2 * REQUESTS)],
}


def bodies_of(route: str, feature: Json, job: Job) -> list[Json]:
    if route in VECTOR_ROUTES.values():
        texts = [text_of(messages) for messages, _ in job]
        groups = (texts[at : at + TEXTS_TOGETHER] for at in range(0, len(texts), TEXTS_TOGETHER))
        return [{"query": "rivers", "documents": some} if "rerank" in route else {"input": some} for some in groups]
    if schema := feature.get("tools"):
        tool = {"name": "say", "parameters": schema}
        forms = {CHAT: {"type": "function", "function": tool}, RESPONSES: {"type": "function", **tool}}
        offer, choice = forms.get(route, {"name": "say", "input_schema": schema}), "required"
        feature = {"tools": [offer], "tool_choice": {"type": "any"} if route == MESSAGES else choice}
    if route != COMPLETIONS and "logprobs" in feature:
        feature = feature | {"logprobs": True, "top_logprobs": feature["logprobs"]}
    if route == RESPONSES:
        return [feature | {"input": messages, "max_output_tokens": tokens} for messages, tokens in job]
    if route == COMPLETIONS:
        return [feature | {"prompt": text_of(messages), "max_tokens": tokens} for messages, tokens in job]
    return [feature | {"messages": messages, "max_tokens": tokens} for messages, tokens in job]


def over_http(server: LiveServer, route: str, feature: Json, job: Job) -> None:
    def ask(body: Json) -> None:
        with server.open(route, body | {"stream": True}) as reply:
            if reply.status != 200 or b'"error":{' in reply.read():
                raise RuntimeError(f"{route} failed: {reply.status} {reply.read()!r}")

    with ThreadPoolExecutor(32) as clients:
        list(clients.map(ask, bodies_of(route, feature, job)))


def as_batch(server: LiveServer, route: str, feature: Json, job: Job) -> None:
    with tempfile.TemporaryDirectory() as folder:
        bodies = enumerate(bodies_of(route, feature, job))
        lines = (json.dumps({"custom_id": str(key), "url": route, "body": body}) for key, body in bodies)
        Path(folder, "in").write_text("\n".join(lines))
        command = [*COMMAND, "run-batch", "--url", server.url, "-i", "in", "-o", "out"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)


def chat_offline(llm: LLM, feature: Json, job: Job) -> None:
    fields = {name: value for name, value in feature.items() if name != "model"}
    if "structured_outputs" in fields:
        fields["structured_outputs"] = StructuredOutputsParams(**REGEX)
    adapter = LoRARequest("adapter") if "model" in feature else None
    params = SamplingParams(max_tokens=job[0][1], **fields)
    llm.chat([messages for messages, _ in job], params, use_tqdm=False, lora_request=adapter)


def pool_offline(llm: LLM, task: str, _: Json, job: Job) -> None:
    getattr(llm, task)(*["rivers"] * (task == "score"), [text_of(messages) for messages, _ in job], use_tqdm=False)


def is_chosen(*names: str) -> bool:
    return all(word in " ".join(names) for word in sys.argv[1:])


def resident_mib() -> int:
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total >> 20


def cost_of(work: Callable[[], None]) -> tuple[float, int]:
    """Seconds, and the most memory that all processes held meanwhile."""

    def watch() -> int:
        most = 0
        while not done.wait(0.2):
            most = max(most, resident_mib())
        return max(most, resident_mib())

    done = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        peak, started = thread.submit(watch), time.perf_counter()
        try:
            work()
        finally:
            done.set()
        return time.perf_counter() - started, peak.result()


def measure(interface: str, title: str, run: Runner, feature: Json, jobs: dict[str, Callable[[int], Job]]) -> None:
    if not is_chosen(interface, title) or title in NOT_OFFERED.get(interface, ()):
        return
    run(feature, jobs["many"](1))
    cells = []
    for kind, make in jobs.items():
        *usual, (tenfold, peak) = (cost_of(partial(run, feature, make(scale))) for scale in (1, 1, 1, 10))
        seconds, growth = statistics.mean(one for one, _ in usual), peak - max(held for _, held in usual)
        cells.append(f"{kind} {seconds:.2f} s, {tenfold:.2f} s ({tenfold / seconds:.1f}x), {growth:+} MiB")
    print(f"{interface:21} {title:17}", *(f"{cell:42}" for cell in cells), flush=True)


def words_of(value: Any) -> list[str]:
    return value if isinstance(value, list) else [json.dumps(value) if isinstance(value, dict) else str(value)]


def serve(model: Path, settings: Json) -> LiveServer:
    given = ((flag(name), *words_of(value)) for name, value in settings.items())
    return LiveServer(model, *(word for words in given for word in words))


def generation(model: Path, settings: Json, features: dict[str, Json], routes: Iterable[str]) -> None:
    with serve(model, settings) as server:
        for title, feature in features.items():
            for route in routes:
                measure(route, title, partial(over_http, server, route), feature, JOBS)
            measure("run-batch", title, partial(as_batch, server, CHAT), feature, JOBS)
    with LLM(model, log_level="warning", **settings) as llm:
        for title, feature in features.items():
            measure("LLM", title, partial(chat_offline, llm), feature, JOBS)


def pooling(model: Path, settings: Json, tasks: list[str]) -> None:
    with serve(model, settings) as server:
        for task, route in ((task, VECTOR_ROUTES[task]) for task in tasks):
            measure(route, task, partial(over_http, server, route), {}, VECTOR_JOBS)
            measure("run-batch", task, partial(as_batch, server, route), {}, VECTOR_JOBS)
    with LLM(model, log_level="warning", **settings) as llm:
        for task in tasks:
            measure("LLM", task, partial(pool_offline, llm, task), {}, VECTOR_JOBS)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model, base = Path(folder), {"load_format": "dummy", "kv_cache_memory_bytes": "64M"}
        write_model(model, "LlamaForCausalLM")
        equipped = {"lora_modules": [f"adapter={folder}"], "tool_call_parser": "hermes"}
        generation(model, base | equipped, FEATURES, [COMPLETIONS, CHAT, RESPONSES, MESSAGES])
        draft = {"draft model": {"speculative_config": {"model": folder}}}
        for title, settings in (ENGINES | draft).items():
            generation(model, base | settings, {title: PLAIN}, [CHAT])
        pooling(model, base | {"runner": "pooling"}, ["embed"])
        write_model(model, "LlamaForSequenceClassification")
        pooling(model, base, ["classify", "score"])


if __name__ == "__main__":
    main()
