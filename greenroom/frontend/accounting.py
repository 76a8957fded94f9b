"""Turns what happens to choices into metrics."""

from greenroom.actors import board as metrics
from greenroom.actors.event_log import Event
from greenroom.frontend.generation import Choice


def count_tokens(cells: "memoryview[float]", choice: Choice, before: int, now: float) -> None:
    """For one step's output, which under speculation may be several tokens. The choice had `before` until then."""
    new_tokens = len(choice.tokens) - before
    cells[metrics.OUTPUT_TOKENS.cell] += new_tokens
    if before:
        metrics.TOKEN_GAP.observe(cells, now - choice.last_token_at)  # once a step, as in vLLM
        cells[metrics.DECODE_TOKENS.cell] += new_tokens
    else:
        choice.first_token_at = now
        metrics.FIRST_TOKEN.observe(cells, now - choice.generation.arrived_at)
        # As in vLLM's metrics, and unlike in `usage`, a prompt counts for each of its `n` choices.
        metrics.PROMPT_TOKENS.observe(cells, len(choice.prompt.tokens))
        metrics.CACHE_QUERIES.observe(cells, len(choice.prompt.tokens))
        metrics.CACHE_HITS.observe(cells, choice.cached_tokens)
    choice.last_token_at = now


def count_ending(cells: "memoryview[float]", choice: Choice, reason: str) -> None:
    metrics.ENDINGS[reason].observe(cells, 1)
    if choice.finish_reason:
        arrived, admitted = choice.generation.arrived_at, choice.admitted_at
        first, last = choice.first_token_at, choice.last_token_at
        metrics.TOTAL_TIME.observe(cells, last - arrived)
        metrics.QUEUE_TIME.observe(cells, admitted - arrived)
        metrics.PREFILL_TIME.observe(cells, first - admitted)
        metrics.DECODE_TIME.observe(cells, last - first)
        metrics.INFERENCE_TIME.observe(cells, last - admitted)
        metrics.MEAN_TOKEN_GAP.observe(cells, (last - first) / max(1, len(choice.tokens) - 1))
        metrics.PROMPT_LENGTH.observe(cells, len(choice.prompt.tokens))
        metrics.OUTPUT_LENGTH.observe(cells, len(choice.tokens))


def count_failover(board: metrics.Board, row: int, rank: int, sequences: int) -> None:
    """The front end in this row of the board has lost a rank, with so many sequences on it."""
    if sequences:
        metrics.FAILOVERS.observe(board.cells(row, rank), sequences)
        board.events.add(row, Event("failover", role="engine", rank=rank, sequences=sequences))
