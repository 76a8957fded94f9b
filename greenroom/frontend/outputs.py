"""What `LLM` returns. The names are vLLM's."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from greenroom.frontend.generation import Delta
from greenroom.frontend.tokenizer import Tokenizer
from greenroom.messages import FinishReason, Logprobs


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass(slots=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None  # for each position: the chosen token, then the likeliest
    finish_reason: FinishReason | None
    stop_reason: str | int | None

    @classmethod
    def of(cls, delta: Delta, tokenizer: Tokenizer) -> "CompletionOutput":
        total = logprobs = None
        if delta.scored is not None:
            total = sum(scored.logprobs.logprob for scored in delta.scored)
            logprobs = [alternatives(scored.token, scored.logprobs, tokenizer) for scored in delta.scored]
        return cls(delta.index, delta.text, delta.tokens, total, logprobs, delta.finish_reason, delta.stop_reason)


@dataclass(slots=True)
class RequestMetrics:
    """Readings of `time.monotonic`."""

    arrival_time: float
    first_token_time: float
    finished_time: float


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    metrics: RequestMetrics
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    finished: bool = True


@dataclass(slots=True)
class PoolingOutput:
    """`data` also goes by the name that fits its task."""

    data: list[float]

    @property
    def embedding(self) -> list[float]:
        return self.data

    probs = embedding

    @property
    def score(self) -> float:
        return self.data[0]


@dataclass(slots=True)
class PoolingRequestOutput:
    request_id: str
    outputs: PoolingOutput
    prompt_token_ids: list[int]
    finished: bool = True


def prompt_logprobs_of(delta: Delta, tokenizer: Tokenizer) -> list[dict[int, Logprob] | None] | None:
    entries = prompt_logprobs_in(delta, tokenizer)
    return None if entries is None else list(entries)


def prompt_logprobs_in(delta: Delta, tokenizer: Tokenizer) -> Iterator[dict[int, Logprob] | None] | None:
    """One entry for each token of the prompt, made as it is asked for. The first token has none."""
    if not delta.extra or delta.extra.prompt_logprobs is None:
        return None
    scored = zip(delta.prompt.tokens[1:], delta.extra.prompt_logprobs, strict=True)
    return itertools.chain([None], (alternatives(token, scores, tokenizer) for token, scores in scored))


def alternatives(token: int, scores: Logprobs, tokenizer: Tokenizer) -> dict[int, Logprob]:
    entries = {token: Logprob(scores.logprob, scores.rank, tokenizer.token_text(token))}
    for rank, (other, logprob) in enumerate(zip(scores.top_ids, scores.top_logprobs, strict=True), 1):
        entries.setdefault(other, Logprob(logprob, rank, tokenizer.token_text(other)))
    return entries
