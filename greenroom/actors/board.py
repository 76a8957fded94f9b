"""Pool-wide numbers, in memory that outlives the actors. Each cell has one writer, so none needs a lock."""

import time
from bisect import bisect_left
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from greenroom.actors.event_log import RING, EventLog
from greenroom.config import MAX_RANKS
from greenroom.shm.segment import Descriptor, map_segment, new_segment

# fmt: off
FIRST_TOKEN_BOUNDS = (.001, .005, .01, .02, .04, .06, .08, .1, .25, .5, .75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160,
                      640, 2560)
TOKEN_BOUNDS = (.01, .025, .05, .075, .1, .15, .2, .3, .4, .5, .75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
REQUEST_BOUNDS = (.3, .5, .8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
# fmt: on
COUNT_BOUNDS = tuple(step * 10**power for power in range(6) for step in (1, 2, 5))


class Metric(NamedTuple):
    kind: Literal["counter", "gauge", "histogram"]
    name: str
    help: str
    cell: int  # a histogram's sum; its buckets follow
    bounds: Sequence[float]
    labels: dict[str, str]

    @property
    def end(self) -> int:
        return self.cell + 1 + (len(self.bounds) + 1 if self.bounds else 0)

    def observe(self, cells: "memoryview[float]", value: float) -> None:
        cells[self.cell] += value
        if self.bounds:
            cells[self.cell + 1 + bisect_left(self.bounds, value)] += 1


METRICS: list[Metric] = []


def _metric(name: str, help: str, bounds: Sequence[float] = (), **labels: str) -> Metric:
    kind: Literal["counter", "gauge", "histogram"]
    kind = "histogram" if bounds else "counter" if name.endswith("_total") else "gauge"
    METRICS.append(Metric(kind, name, help, METRICS[-1].end if METRICS else 0, bounds, labels))
    return METRICS[-1]


RUNNING = _metric("vllm:num_requests_running", "Sequences in the running batch")
WAITING = _metric("vllm:num_requests_waiting", "Sequences in the queue")
CACHE_USAGE = _metric("vllm:kv_cache_usage_perc", "Share of the KV cache in use, from 0 to 1")
PREEMPTIONS = _metric("vllm:num_preemptions_total", "Sequences sent back to the queue")
STEP_TOKENS = _metric("vllm:iteration_tokens_total", "Tokens per step", COUNT_BOUNDS)
DRAFTS = _metric("vllm:spec_decode_num_drafts_total", "Drafts that were checked")
DRAFTED = _metric("vllm:spec_decode_num_draft_tokens_total", "Tokens in them")
ACCEPTED = _metric("vllm:spec_decode_num_accepted_tokens_total", "Those that were right")
STORE_COUNTS = {
    "queries": _metric("vllm:external_prefix_cache_queries_total", "Tokens looked up in the KV stores"),
    "hits": _metric("vllm:external_prefix_cache_hits_total", "Tokens loaded from them"),
    "saved": _metric("greenroom:kv_store_saves_total", "Blocks offered to them", outcome="kept"),
    "dropped": _metric("greenroom:kv_store_saves_total", "Blocks offered to them", outcome="dropped"),
}
PROMPT_TOKENS = _metric("vllm:prompt_tokens_total", "Prompt tokens")
OUTPUT_TOKENS = _metric("vllm:generation_tokens_total", "Generated tokens")
CACHE_QUERIES = _metric("vllm:prefix_cache_queries_total", "Prompt tokens looked up in the prefix cache")
CACHE_HITS = _metric("vllm:prefix_cache_hits_total", "Prompt tokens found in the prefix cache")
ENDINGS = {
    reason: _metric("vllm:request_success_total", "Sequences that ended", finished_reason=reason)
    for reason in ("stop", "length", "abort", "error")
}
FIRST_TOKEN = _metric("vllm:time_to_first_token_seconds", "From arrival to the first token", FIRST_TOKEN_BOUNDS)
TOKEN_GAP = _metric("vllm:inter_token_latency_seconds", "Between a sequence's steps", TOKEN_BOUNDS)
MEAN_TOKEN_GAP = _metric("vllm:request_time_per_output_token_seconds", "A sequence's mean token time", TOKEN_BOUNDS)
TOTAL_TIME = _metric("vllm:e2e_request_latency_seconds", "From arrival to the last token", REQUEST_BOUNDS)
QUEUE_TIME = _metric("vllm:request_queue_time_seconds", "From arrival to the first step", REQUEST_BOUNDS)
PREFILL_TIME = _metric("vllm:request_prefill_time_seconds", "From the first step to the first token", REQUEST_BOUNDS)
DECODE_TIME = _metric("vllm:request_decode_time_seconds", "From the first token to the last", REQUEST_BOUNDS)
INFERENCE_TIME = _metric("vllm:request_inference_time_seconds", "From the first step to the last token", REQUEST_BOUNDS)
PROMPT_LENGTH = _metric("vllm:request_prompt_tokens", "A sequence's prompt length", COUNT_BOUNDS)
OUTPUT_LENGTH = _metric("vllm:request_generation_tokens", "A sequence's output length", COUNT_BOUNDS)
DECODE_TOKENS = _metric("greenroom:decode_tokens_total", "Generated tokens after each sequence's first")
FAILOVERS = _metric("greenroom:failovers_total", "Sequences resubmitted after their rank went away")


class Board:
    """Has a row for each front end. Metrics have one more, the last, in which each core writes its own rank.

    The event log has one more too, which is the supervisor's.
    """

    def __init__(self, segment: Descriptor, front_ends: int) -> None:
        self.segment, self.front_ends = segment, front_ends
        fields = np.frombuffer(map_segment(segment), _layout(front_ends), count=1)
        self._created_at = fields["created_at"]
        self.admitted = fields["admitted"][0]  # requests
        self.in_flight, self.recent = self.loads = fields["loads"][0]  # sequences; see `Router`
        self.metrics = fields["metrics"][0]
        self.events = EventLog(fields["events"][0])

    @classmethod
    def create(cls, front_ends: int) -> "Board":
        board = cls(new_segment("board", _layout(front_ends).itemsize), front_ends)
        board._created_at[0] = time.time()
        return board

    @property
    def created_at(self) -> float:
        """In Unix time. The counters and the events start then."""
        return float(self._created_at[0])

    def __reduce__(self) -> tuple[type["Board"], tuple[Descriptor, int]]:
        return Board, (self.segment, self.front_ends)

    def cells(self, row: int, rank: int) -> "memoryview[float]":
        return self.metrics[row, rank].data

    def has_work(self, ranks: range) -> bool:
        """By this node's front ends, or by the cores, which may serve another's."""
        return bool(self.in_flight[:, ranks].any() or self.metrics[-1, ranks][:, [RUNNING.cell, WAITING.cell]].any())

    def forget_front_end(self, row: int) -> None:
        self.admitted[row] = self.in_flight[row] = 0

    def forget_rank(self, rank: int) -> None:
        self.metrics[-1, rank, [metric.cell for metric in METRICS if metric.kind == "gauge"]] = 0


def _layout(front_ends: int) -> np.dtype:
    return np.dtype(
        [
            ("created_at", float),
            ("admitted", float, (front_ends,)),
            ("loads", float, (2, front_ends, MAX_RANKS)),
            ("metrics", float, (front_ends + 1, MAX_RANKS, METRICS[-1].end)),
            ("events", RING, (front_ends + 1,)),
        ]
    )
