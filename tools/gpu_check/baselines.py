"""Parts that give our speeds something to stand beside: the card's own limits, and transformers."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tools.gpu_check.check import Check
from tools.gpu_check.speed import LONG_PROMPT, SCHEMES
from tools.random_models import config_of, random_model


def ceilings(check: Check) -> None:
    side = check.scaled(8192)
    square = torch.randn(side, side, dtype=torch.bfloat16, device=check.device)
    source, destination = torch.zeros(2, 16 * side * side, dtype=torch.bfloat16, device=check.device)
    bandwidth = 2 * source.nbytes / _seconds(check, lambda: destination.copy_(source), 20)
    check.figure("Copy, read plus written", bandwidth / 1e9, "GB/s")
    flops = 2 * side**3 / _seconds(check, lambda: square @ square.T, check.scaled(48))
    check.figure("bf16 product", flops / 1e12, "TFLOP/s")

    for shape in ("1B", "8B"):
        config = config_of(check.shape(shape))
        layer_weights = random_model(config, "meta").model.num_parameters(exclude_embeddings=True)
        weight_bytes = 2 * (layer_weights + config.vocab_size * config.hidden_size)
        cache_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * check.context
        check.rate(f"{shape}, one stream", bandwidth / weight_bytes, "limit")
        check.rate(f"{shape}, decode in a crowd", bandwidth / (weight_bytes / check.crowd + cache_bytes), "limit")
        for scheme, bits in SCHEMES.items():
            check.rate(f"{shape} {scheme}, one stream", bandwidth / (weight_bytes * bits / 16), "limit")
        for work, length in {"prefill": check.prompt_length, "long prefill": check.scaled(LONG_PROMPT)}.items():
            attention = 2 * config.num_hidden_layers * config.hidden_size * length
            check.rate(f"{shape}, {work}", flops / (2 * layer_weights + attention), "limit")


class Stamps(list[float]):
    """A streamer for `generate`, which hands it the prompts, and then each step's tokens once they are on the host."""

    def put(self, _: Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def transformers(check: Check) -> None:
    def stamps_of(model: Any, rows: int, length: int, tokens: int) -> Stamps:
        ids = torch.randint(3, 500, (rows, length), device=check.device)
        for _ in range(2):  # the first round warms up
            stamps = Stamps()
            model.generate(ids, min_new_tokens=tokens, max_new_tokens=tokens, streamer=stamps)
        return stamps

    def decoding_rate(model: Any, rows: int, length: int) -> float:
        _, first, *later = stamps_of(model, rows, length, 33)
        return rows * len(later) / (later[-1] - first)

    for shape in ("1B", "8B"):
        model = random_model(config_of(check.shape(shape)), check.device)
        check.rate(f"{shape}, one stream", decoding_rate(model, 1, 32), "transformers")
    started, prefilled = stamps_of(model, 4, check.prompt_length, 1)
    check.rate("8B, prefill", 4 * check.prompt_length / (prefilled - started), "transformers")
    rows = check.crowd // 4
    check.note(f"Its crowd is {rows} streams, not {check.crowd}: it prefills them all at once, and more would not fit")
    check.rate("8B, decode in a crowd", decoding_rate(model, rows, check.context), "transformers")


def _seconds(check: Check, work: Callable[[], Any], repeats: int) -> float:
    for _ in range(2):  # the first round warms up
        started = time.perf_counter()
        for _ in range(repeats):
            work()
        getattr(torch, check.device).synchronize()
    return (time.perf_counter() - started) / repeats
