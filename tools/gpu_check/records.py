"""The output folder. All is appended as it happens, so a run that is killed keeps what it had found."""

import json
from pathlib import Path
from typing import Literal

import msgspec
from triton import knobs

Column = Literal["ours", "limit", "transformers", "invariant"]
Status = Literal["passed", "skipped", "failed", "timed out", "cut short", "not run"]


class Record(msgspec.Struct, tag=str.lower):
    part: str


class Run(Record):
    """The first record of a run."""

    parts: list[str]
    rehearsal: bool


class Rate(Record):
    """A cell of the main table."""

    work: str
    column: Column
    tokens_per_s: float


class Figure(Record):
    name: str
    value: float
    unit: str


class KernelTime(Record):
    """For one step."""

    work: str
    kernel: str
    microseconds: float
    launches: float


class Note(Record):
    """A problem fails its part, and a warning does not."""

    kind: Literal["fact", "warning", "problem", "skip"]
    text: str


class Outcome(Record):
    """A part is cut short until a later record says otherwise."""

    status: Status
    seconds: float | None = None


AnyRecord = Run | Rate | Figure | KernelTime | Note | Outcome


class Output:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.figures = folder / "figures.jsonl"
        self.part_log = folder / "parts.log"
        self.server_log = folder / "servers.log"
        self.verdicts = folder / "verdicts.json"
        self.report = folder / "report.txt"

    def add(self, record: Record) -> None:
        with self.figures.open("ab") as file:
            file.write(msgspec.json.encode(record) + b"\n")

    def last_run(self) -> list[AnyRecord]:
        if not self.figures.exists():
            return []
        records = msgspec.json.Decoder(AnyRecord).decode_lines(self.figures.read_bytes())
        starts = [index for index, record in enumerate(records) if isinstance(record, Run)]
        return records[starts[-1] :] if starts else []

    def copy_verdicts(self) -> None:
        """What the first starts' self-checks and tuning have cached, by the name of its file."""
        verdicts = {}
        cache = Path(knobs.cache.dir) / "greenroom"
        for path in sorted(cache.rglob("*.json")):
            text = path.read_text()
            name = str(path.relative_to(cache))
            try:
                verdicts[name] = json.loads(text)
            except ValueError:  # its writer was killed
                verdicts[name] = text
        self.verdicts.write_text(json.dumps(verdicts, indent=1))


def start_section(log: Path, title: str) -> int:
    """Returns where in the log the section's text starts."""
    with log.open("ab") as file:
        file.write(f"\n===== {title}\n".encode())
        return file.tell()
