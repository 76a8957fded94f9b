"""A run's records, as text. What matters most comes last, where a terminal still shows it."""

import io
from collections import defaultdict

from rich.console import Console
from rich.table import Column, Table

from tools.gpu_check.records import AnyRecord, Figure, KernelTime, Note, Outcome, Rate, Run

TARGETS = {"1B, one stream": 750, "8B, one stream": 175, "8B, prefill": 38000, "8B, decode in a crowd": 12000}
MOST_KERNELS = 8  # figures.jsonl has all
MOST_CHARACTERS = 400  # of a note


def outcomes_of(records: list[AnyRecord]) -> dict[str, Outcome]:
    """Each part's latest."""
    outcomes = {}
    for record in records:
        if isinstance(record, Run):
            outcomes |= {name: Outcome(name, "not run") for name in ["machine", *record.parts]}
        elif isinstance(record, Outcome):
            outcomes[record.part] = record
    return outcomes


def shortfall(records: list[AnyRecord]) -> str:
    """The parts that did not pass, as a next run would name them. Empty if there are none."""
    outcomes = outcomes_of(records)
    lines = []
    for heading, statuses in {"Failed": ("failed", "timed out"), "Still to run": ("cut short", "not run")}.items():
        if names := [name for name, outcome in outcomes.items() if outcome.status in statuses]:
            lines.append(f"{heading}: {' '.join(names)}")
    return "\n".join(lines)


def render(records: list[AnyRecord]) -> str:
    text = io.StringIO()
    console = Console(file=text, width=120, markup=False, emoji=False)
    for table in _kernel_tables([record for record in records if isinstance(record, KernelTime)]):
        console.print(table, "")
    for name, outcome in outcomes_of(records).items():
        console.print(f"{name}: {outcome.status}" + (f" after {outcome.seconds:.0f} s" if outcome.seconds else ""))
        lines = [_line(record) for record in records if record.part == name and isinstance(record, Figure | Note)]
        for line in dict.fromkeys(lines):  # a part that ran twice says some things twice
            console.print(f"  {line}", soft_wrap=True)
    console.print("", _rate_table([record for record in records if isinstance(record, Rate)]))
    if any(isinstance(record, Run) and record.rehearsal for record in records):
        console.print("A rehearsal: no figure is a GPU's")
    return "".join(f"{line.rstrip()}\n" for line in text.getvalue().splitlines())


def _line(record: Figure | Note) -> str:
    if isinstance(record, Figure):
        value = f"{record.value:,.0f}" if record.value >= 1000 else f"{record.value:.4g}"
        return f"{record.name}: {value} {record.unit}"
    text = " ".join(record.text.split())
    if len(text) > MOST_CHARACTERS:  # a server's log gives the cause at its end
        text = f"{text[: MOST_CHARACTERS // 4]} ... {text[-3 * MOST_CHARACTERS // 4 :]}"
    return text if record.kind == "fact" else f"{record.kind.upper()}: {text}"


def _rate_table(rates: list[Rate]) -> Table:
    rows: dict[str, dict[str, float]] = {work: {"target": target} for work, target in TARGETS.items()}
    for rate in rates:
        rows.setdefault(rate.work, {})[rate.column] = rate.tokens_per_s
    headings = {
        "ours": "Ours",
        "target": "H100 target",
        "limit": "This card's limit",
        "transformers": "transformers",
        "invariant": "--batch-invariant",
    }
    table = Table("Tokens/s", *(Column(heading, justify="right") for heading in headings.values()), box=None)
    for work, row in rows.items():
        cells = {column: f"{value:,.0f}" for column, value in row.items()}
        if "ours" in row and "invariant" in row:
            cells["invariant"] += f" ({row['invariant'] / row['ours'] - 1:+.0%})"
        if row.keys() != {"limit"}:
            table.add_row(work, *(cells.get(column, "") for column in headings))
    return table


def _kernel_tables(times: list[KernelTime]) -> list[Table]:
    by_work = defaultdict(list)
    for time in times:
        by_work[time.work].append(time)
    tables = []
    for work, kernels in by_work.items():
        total = sum(kernel.microseconds for kernel in kernels)
        names = Column(f"{work}: {total:,.0f} us of kernels a step", no_wrap=True, width=70)
        table = Table(names, *(Column(heading, justify="right") for heading in ("us", "Share", "Launches")), box=None)
        for one in sorted(kernels, key=lambda kernel: -kernel.microseconds)[:MOST_KERNELS]:
            table.add_row(
                one.kernel, f"{one.microseconds:,.0f}", f"{one.microseconds / total:.0%}", f"{one.launches:g}"
            )
        tables.append(table)
    return tables
