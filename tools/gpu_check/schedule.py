"""Runs the parts one after the other, and judges each by how it ended, what it recorded and what was logged."""

import os
import pkgutil
import re
import sys
import tempfile
import time
import traceback
from pathlib import Path

from greenroom.actors.process import CHILD_ENVIRONMENT
from greenroom.logs import start_logging
from tools.gpu_check.isolation import Isolator
from tools.gpu_check.parts import MACHINE, PARTS, Part
from tools.gpu_check.records import Note, Outcome, Output, Run, Status, start_section
from tools.gpu_check.report import render

ROOT = Path(__file__).parents[2]
PRELOAD = ["tools.gpu_check.check", "transformers.models.llama.modeling_llama"]
LEAST_SECONDS = 10  # with less left, no part would get as far as a figure
REHEARSAL_PATIENCE = 4  # a rehearsal may have two cores, and share them
# Greenroom's log lines, and Python's warnings.
WARNING = re.compile(r" (?:WARNING|ERROR) \[[^]]*\] (.*)|: (\w*Warning: .*)")
FIRST_START = re.compile(r" INFO \[[^]]*\] ((?:Checked|Tuned) .*)")  # how long the self-check and the tuning took


def run_parts(names: list[str], output: Output, rehearsal: bool, seconds: float) -> None:
    end = time.monotonic() + seconds
    output.folder.mkdir(parents=True, exist_ok=True)
    output.add(Run("", names, rehearsal))
    _prepare_environment(rehearsal)
    isolator = Isolator(PRELOAD)
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as models:

        def run(name: str, part: Part) -> Status:
            allowed = part.seconds * (REHEARSAL_PATIENCE if rehearsal else 1)
            left = end - time.monotonic()
            try:
                return _run_part(isolator, name, part, output, Path(models), rehearsal, allowed, left)
            finally:
                output.copy_verdicts()
                output.report.write_text(render(output.last_run()))

        if run("machine", MACHINE) != "passed":
            isolator.start_method = "spawn"  # an import may have started CUDA, which does not survive a fork
            if run("machine", MACHINE) != "passed":
                return
        for name in names:
            if end - time.monotonic() >= LEAST_SECONDS:
                run(name, PARTS[name])


def _prepare_environment(rehearsal: bool) -> None:
    os.environ.update(CHILD_ENVIRONMENT, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", PYTHONUNBUFFERED="1")
    # A server's processes ignore the working directory, and would import an installed copy of the package.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    if rehearsal:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _run_part(
    isolator: Isolator,
    name: str,
    part: Part,
    output: Output,
    models: Path,
    rehearsal: bool,
    allowed: float,
    left: float,
) -> Status:
    """`allowed` is the part's own limit in seconds, and `left` the whole run's."""
    output.add(Outcome(name, "cut short"))
    first_record = len(output.last_run())
    log_starts = {log: start_section(log, name) for log in (output.part_log, output.server_log)}
    started = time.monotonic()
    code = isolator.call(_enter, (name, part, output, models, rehearsal), output.part_log, min(allowed, left))
    seconds = time.monotonic() - started

    for log, start in log_starts.items():
        for note in notes_from_log(name, log.read_bytes()[start:].decode(errors="replace")):
            output.add(note)
    if code:
        cause = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        output.add(Note(name, "problem", f"Its process {cause}; see {output.part_log.name}"))
    kinds = {record.kind for record in output.last_run()[first_record:] if isinstance(record, Note)}
    status: Status
    if "problem" in kinds:
        status = "failed"
    elif code is None:
        status = "timed out" if allowed <= left else "cut short"
    else:
        status = "skipped" if "skip" in kinds else "passed"
    output.add(Outcome(name, status, round(seconds, 1)))
    print(f"{name}: {status} after {seconds:.0f} s", flush=True)
    return status


def notes_from_log(part: str, text: str) -> list[Note]:
    """A server that fell back still answers, but what was measured is then not what was meant to run."""
    notes = [Note(part, "fact", message) for message in FIRST_START.findall(text)]
    for message in dict.fromkeys(logged or warned for logged, warned in WARNING.findall(text)):
        notes.append(Note(part, "problem" if "Self-check:" in message else "warning", message))
    return notes


def _enter(name: str, part: Part, output: Output, models: Path, rehearsal: bool) -> None:
    """In the part's own process."""
    start_logging(name, "info")
    try:
        from tools.gpu_check.check import Check  # it imports torch

        pkgutil.resolve_name(part.function)(Check(name, output, models, rehearsal), *part.arguments)
    except Exception as error:
        traceback.print_exc()
        output.add(Note(name, "problem", f"{type(error).__name__}: {error}"))
    sys.stdout.flush()
    os._exit(0)  # a failed part may have left threads that wait for a server
