"""What `LLM` returns. The names are vLLM's."""

from dataclasses import dataclass

from greenroom.frontend.generation import Delta, Scored
from greenroom.frontend.tokenizer import Tokenizer
from greenroom.messages import FinishReason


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
            logprobs = [_alternatives(scored, tokenizer) for scored in delta.scored]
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
    prompt_logprobs: None = None
    finished: bool = True


def _alternatives(scored: Scored, tokenizer: Tokenizer) -> dict[int, Logprob]:
    token, _, scores = scored
    entries = {token: Logprob(scores.logprob, scores.rank, tokenizer.token_text(token))}
    for rank, (other, logprob) in enumerate(zip(scores.top_ids, scores.top_logprobs, strict=True), 1):
        entries.setdefault(other, Logprob(logprob, rank, tokenizer.token_text(other)))
    return entries
