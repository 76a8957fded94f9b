"""Parts that check what a real server answers, and that it outlives its workers."""

import os
import random
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from transformers import AutoTokenizer

from greenroom.bench.prompts import WORDS
from tools.gpu_check.accuracy import load_oracles
from tools.gpu_check.check import NEW_TOKENS, NO_DRAFTS, SMALL_FLAGS, Check
from tools.gpu_check.speed import one_stream
from tools.live_server import LiveServer, joined, wait_for
from tools.random_models import SHAPES, write_adapter

Messages = list[dict[str, str]]
EXACT_LENGTH = {"ignore_eos": True, "return_token_ids": True}
LONG_REPLY = 3000  # tokens, so that the worker is still at it when the signal comes


class Agreement(NamedTuple):
    """Of a greedy reply with transformers, which is given the reply's own earlier tokens at each place."""

    same: int  # tokens that are float32's first choice
    near_ties: int  # others that rounding can explain
    wrong: int


def agreement(oracles: list[Any], prompt: list[int], reply: list[int]) -> Agreement:
    """Random weights leave near ties, which two right implementations may break differently.

    If no logit is further from float32 than transformers' own worst in bfloat16, then the chosen token is within twice
    that of the best one. A token from a faulty kernel is typically tens of times further behind.
    """
    ids = torch.tensor([prompt + reply[:-1]], device=oracles[0].device)
    with torch.no_grad():
        exact, rounded = (oracle(ids, logits_to_keep=len(reply)).logits[0].float() for oracle in oracles)
    chosen = exact.gather(1, torch.tensor(reply, device=exact.device)[:, None])[:, 0]
    behind = exact.amax(1) - chosen
    same = int((behind == 0).sum())
    close = int((behind <= 2 * (rounded - exact).abs().max()).sum())
    return Agreement(same, close - same, len(reply) - close)


def serve(check: Check) -> None:
    """With the kernels, the limits and the cache size that a user gets by default."""
    model = check.model("1B")
    tokenizer = AutoTokenizer.from_pretrained(model)
    oracles = []

    def judge(name: str, messages: Messages, length: int, events: list[dict[str, Any]]) -> None:
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        reply = [token for event in events for choice in event["choices"] for token in choice.get("token_ids", [])]
        check.expect(events[0]["prompt_token_ids"] == prompt, f"{name}: the prompt's tokens are not transformers'")
        check.expect(len(reply) == length, f"{name}: {len(reply)} tokens came, not {length}")
        found = agreement(oracles, prompt, reply)
        check.figure(f"{name}, tokens that are transformers' first choice", found.same, f"of {len(reply)}")
        check.expect(not found.wrong, f"{name}: {found.wrong} tokens differ from transformers' by more than a near tie")

    with check.server(model, "--kernels", "auto", *NO_DRAFTS) as server:
        check.expect(check.rehearsal or "cuda:" in server.log, "The server did not choose the GPU")
        # On the CPU, since the server has taken the card. So each reply is judged before the next thing can fail.
        oracles += load_oracles(model, "cpu")
        for words in (5, 300):
            messages = _chat_of(words)
            judge(f"A chat of {words} words", messages, NEW_TOKENS, list(_greedy(server, messages, NEW_TOKENS)))
        check.rate("1B, one stream", one_stream(check, server))

        messages = _chat_of(20)
        worker = server.actors()["worker", 0]["pid"]
        stream = _greedy(server, messages, LONG_REPLY)
        events = [next(stream), next(stream)]
        os.kill(worker, signal.SIGKILL)
        _time_the_return(check, server, worker)
        events += stream
        check.expect(server.metric("greenroom:failovers_total"), "The kill interrupted no stream")
    for oracle in oracles:
        oracle.to(check.device)
    judge("A chat across the kill", messages, LONG_REPLY, events)


def failover(check: Check) -> None:
    """From a real checkpoint, since reading it is much of a worker's restart."""
    requests = [{"prompt": prompt, "seed": 1, "max_tokens": 1000} | EXACT_LENGTH for prompt in check.prompts()]
    pool = ThreadPoolExecutor(len(requests))
    with check.server(check.model("8B"), "--batch-invariant") as server:
        streams = pool.map(lambda request: joined(server.stream(**request)), requests)
        wait_for(lambda: server.metric("vllm:generation_tokens_total"))
        _time_the_return(check, server, server.signal("worker", 0, signal.SIGKILL))
        disturbed = list(streams)
        check.expect(server.metric("greenroom:failovers_total"), "The kill interrupted no stream")
        twins = pool.map(lambda request: joined(server.stream(**request, cache_salt="twin")), requests)
        check.expect(disturbed == list(twins), "A failed-over stream differs from its twin")


def features(check: Check) -> None:
    """A draft model, an adapter and the host's KV store, which must all leave the base model's bits alone."""

    def tokens(**fields: Any) -> list[list[int]]:
        """As `Check.generate` draws them."""
        fields |= {"max_tokens": NEW_TOKENS} | EXACT_LENGTH
        replies = [server.complete(prompt=prompt, seed=prompt[0], **fields) for prompt in check.prompts()]
        return [reply["choices"][0]["token_ids"] for reply in replies]

    model = check.model("1B")
    adapter = check.models / "adapter"
    write_adapter(adapter, SHAPES[check.shape("1B")]["hidden_size"])
    expected = [drawn for drawn, _ in check.generate(model, batch_invariant=True)]
    flags = ["-sc.model", str(model), "--lora-modules", f"one={adapter}", "--kv-offloading-size", "0.5"]
    with check.server(model, "--batch-invariant", *flags, *SMALL_FLAGS) as server:
        check.expect(tokens() == expected, "Drafts changed the output")
        check.expect(tokens(model="one") != expected, "The adapter changed nothing")
        server.wait_until_back("worker", 0, server.signal("worker", 0, signal.SIGKILL))
        check.expect(tokens() == expected, "Blocks from the store changed the output")
        check.expect(server.metric("vllm:external_prefix_cache_hits_total"), "Nothing came from the store")


def split(check: Check) -> None:
    if not check.rehearsal and torch.cuda.device_count() < 2:
        check.skip("Splitting a model needs two GPUs")
        return
    model = check.model("1B")
    expected = torch.tensor([scores[0].top_logprobs[0] for _, scores in check.generate(model)])
    for flag in ["-tp"] if check.rehearsal else ["-tp", "-pp"]:
        with check.server(model, flag, "2", *SMALL_FLAGS) as server:
            choices = server.complete(prompt=check.prompts(), temperature=0, logprobs=0, ignore_eos=True)["choices"]
        found = torch.tensor([choice["logprobs"]["token_logprobs"][0] for choice in choices])
        error = (found - expected).abs().max().item()
        check.figure(f"Worst logprob difference with {flag} 2", error)
        check.expect(error < 0.1, f"With {flag} 2, a logprob differs by {error:.3f}")


def _chat_of(words: int) -> Messages:
    question = " ".join(random.Random(words).choices(WORDS, k=words))
    return [{"role": "system", "content": "study book"}, {"role": "user", "content": question}]


def _greedy(server: LiveServer, messages: Messages, length: int) -> Iterator[dict[str, Any]]:
    return server.stream(messages=messages, temperature=0, max_tokens=length, **EXACT_LENGTH)


def _time_the_return(check: Check, server: LiveServer, killed_pid: int) -> None:
    started = time.monotonic()
    server.wait_until_back("worker", 0, killed_pid)
    check.figure("A killed worker serves again after", time.monotonic() - started, "s")
