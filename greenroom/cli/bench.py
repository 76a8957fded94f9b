"""`greenroom bench`."""

import importlib.util
import os
from pathlib import Path

import msgspec
import rich.progress
import uvloop
from rich.console import Console

from greenroom.actors.machine import allow_most_files
from greenroom.bench.load import run_load
from greenroom.bench.prompts import Job, read_jobs
from greenroom.bench.results import Run, plot, tabulate
from greenroom.bench.settings import BenchSettings
from greenroom.errors import ConfigError, GreenroomError

DEFAULT_URL, DEFAULT_CLIENTS = "http://127.0.0.1:8000", 8


def bench(urls: list[str], settings: BenchSettings) -> None:
    _check(settings)
    recorded = read_jobs(settings) if settings.file else []
    sweeps = [sweep for path in settings.compare or () for sweep in _read_sweeps(Path(path))]
    allow_most_files()
    runs = list[Run]()
    try:
        for url in urls or ([] if sweeps else [DEFAULT_URL]):
            sweeps.append((url, sweep := list[Run]()))
            for level in settings.rate or settings.concurrency or [DEFAULT_CLIENTS]:
                runs.append(_run(settings, url, level, recorded))
                sweep.append(runs[-1])
    finally:  # what was measured before a failure or Ctrl-C is kept
        sweeps = [(label, sweep) for label, sweep in sweeps if sweep]
        for label, sweep in sweeps:
            Console().print(tabulate(label, sweep))
        if settings.json and runs:
            Path(settings.json).write_bytes(msgspec.json.format(msgspec.json.encode(runs)) + b"\n")
        if settings.plot and sweeps:
            plot(sweeps, settings.plot)
    if errors := [error for run in runs for error in run.errors]:
        raise GreenroomError(f"Some requests failed, the first with {errors[0]}")


def _run(settings: BenchSettings, url: str, level: float, recorded: list[Job]) -> Run:
    columns = rich.progress.BarColumn(), rich.progress.MofNCompleteColumn(), rich.progress.TimeElapsedColumn()
    label = rich.progress.TextColumn("{task.description}", markup=False)
    with rich.progress.Progress(label, *columns, console=Console(stderr=True), refresh_per_second=2) as progress:
        bar = progress.add_task(f"{url} at {level:g}", total=None)
        return uvloop.run(
            run_load(settings, url, level, recorded, lambda done, of: progress.update(bar, completed=done, total=of))
        )


def _check(settings: BenchSettings) -> None:
    if settings.rate and settings.concurrency:
        raise ConfigError("Give --concurrency or --rate, not both")
    if settings.plot and Path(settings.plot).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ConfigError("--plot must end in .png, .svg or .pdf")
    if settings.plot and not importlib.util.find_spec("matplotlib"):
        raise ConfigError("--plot needs matplotlib, which the extra `greenroom[plot]` brings")
    for path in map(Path, filter(None, (settings.json, settings.plot))):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ConfigError(f"Cannot write {path}")


def _read_sweeps(path: Path) -> list[tuple[str, list[Run]]]:
    try:
        runs = msgspec.json.decode(path.read_text("utf-8-sig"), type=list[Run])
    except (OSError, ValueError) as error:
        raise ConfigError(f"--compare: cannot read {path}: {error}") from None
    urls = dict.fromkeys(run.url for run in runs)
    return [(f"{path.stem}: {url}", [run for run in runs if run.url == url]) for url in urls]
