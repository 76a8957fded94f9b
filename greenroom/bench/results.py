"""A run's figures, as data, a table and a plot."""

import itertools
from collections import Counter

import msgspec
import numpy as np
from rich.table import Table
from rich.text import Text

from greenroom.bench.client import Trace


class Latency(msgspec.Struct):
    p50: float
    p90: float
    p99: float

    @classmethod
    def of(cls, seconds: list[float]) -> "Latency | None":
        return cls(*(1000 * np.percentile(seconds, [50, 90, 99])).round(2).tolist()) if seconds else None

    def __str__(self) -> str:
        return " / ".join(f"{value:.{int(value < 100)}f}" for value in msgspec.structs.astuple(self))


class Run(msgspec.Struct):
    """Failed requests count only in `errors`."""

    url: str
    model: str
    load: str
    seconds: float
    requests: int
    errors: dict[str, int]
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    output_tokens_per_s: float
    first_token_ms: Latency | None
    per_token_ms: Latency | None  # each request's mean, after its first token
    longest_gap_ms: float


def summarize(url: str, model: str, load: str, traces: list[Trace], seconds: float) -> Run:
    good = [(trace, trace.usage) for trace in traces if trace.usage and not trace.error]
    details = [usage.prompt_tokens_details for _, usage in good if usage.prompt_tokens_details]
    output = sum(usage.completion_tokens for _, usage in good)
    spans = [(trace.arrivals[-1] - trace.arrivals[0], usage.completion_tokens - 1) for trace, usage in good]
    gaps = (later - earlier for trace, _ in good for earlier, later in itertools.pairwise(trace.arrivals))
    return Run(
        url=url,
        model=model,
        load=load,
        seconds=round(seconds, 3),
        requests=len(good),
        errors=dict(Counter(trace.error for trace in traces if trace.error)),
        prompt_tokens=sum(usage.prompt_tokens for _, usage in good),
        cached_tokens=sum(one.cached_tokens or 0 for one in details),
        output_tokens=output,
        output_tokens_per_s=round(output / seconds, 2),
        first_token_ms=Latency.of([trace.arrivals[0] - trace.sent for trace, _ in good]),
        per_token_ms=Latency.of([span / tokens for span, tokens in spans if tokens > 0]),
        longest_gap_ms=round(1000 * max(gaps, default=0), 1),
    )


def tabulate(url: str, runs: list[Run]) -> Table:
    table = Table("Load", title=Text(url), caption="Times are p50 / p90 / p99", box=None, pad_edge=False)
    for heading in ("Done", "Failed", "Cached", "Tokens/s", "First token, ms", "Per token, ms"):
        table.add_column(heading, justify="right")
    for run in runs:
        cells = (
            run.requests,
            sum(run.errors.values()),
            f"{run.cached_tokens / max(1, run.prompt_tokens):.0%}",
            f"{run.output_tokens_per_s:,.1f}",
        )
        table.add_row(Text(run.load), *map(str, (*cells, run.first_token_ms or "-", run.per_token_ms or "-")))
    return table


def plot(sweeps: list[tuple[str, list[Run]]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.5), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2), ("first_token_ms", "per_token_ms"), strict=True):
        for label, runs in sweeps:
            points = [(run, latency) for run in runs if (latency := getattr(run, name))]
            rates, medians = [run.output_tokens_per_s for run, _ in points], [latency.p50 for _, latency in points]
            (line,) = axes.plot(rates, medians, marker="o", label=label.replace("$", r"\$"))
            axes.fill_between(
                rates, medians, [latency.p99 for _, latency in points], color=line.get_color(), alpha=0.15
            )
            for run, latency in points:
                place = run.output_tokens_per_s, latency.p50
                axes.annotate(run.load, place, (4, -10), textcoords="offset points", size=8, parse_math=False)
        title = name.removesuffix("_ms").replace("_", " ").capitalize()
        axes.set(
            title=title, xlabel="Output tokens/s", ylabel="ms: median, shaded to p99", xlim=(0, None), ylim=(0, None)
        )
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.savefig(path)
