import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import torch

from tools.gpu_check.accuracy import load_oracles
from tools.gpu_check.parts import PARTS
from tools.gpu_check.records import Figure, KernelTime, Output, Rate
from tools.gpu_check.report import TARGETS, outcomes_of
from tools.gpu_check.serving import agreement
from tools.live_server import is_running, wait_for
from tools.random_models import write_model

ROOT = Path(__file__).parents[2]
FAULTY = "tests.tools.faulty_parts"


def command(module, folder, *arguments):
    return [sys.executable, "-m", module, "--out", folder, *arguments]


def run(module, folder, *arguments, **options):
    return subprocess.run(command(module, folder, *arguments), cwd=ROOT, capture_output=True, text=True, **options)


def statuses(output):
    return {name: outcome.status for name, outcome in outcomes_of(output.last_run()).items()}


def figures(output):
    return {record.name: record.value for record in output.last_run() if isinstance(record, Figure)}


def has_ended(pid):
    try:
        return not is_running(psutil.Process(int(pid)))
    except psutil.NoSuchProcess:
        return True


def test_a_part_that_goes_wrong_loses_nothing_and_stops_no_other(tmp_path):
    output = Output(tmp_path / "out")
    expected = {
        "hang": "timed out",
        "crash": "failed",
        "raise_error": "failed",
        "fall_back": "failed",
        "succeed": "passed",
    }
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path / "triton")}
    done = run(FAULTY, output.folder, "--rehearse", *expected, env=environment)

    assert statuses(output) == {"machine": "passed"} | expected, done.stdout + done.stderr
    assert done.returncode == 1
    assert done.stderr.endswith("Failed: hang crash raise_error fall_back\n")
    assert figures(output)["before the crash"] == 7
    assert has_ended(figures(output)["child"])
    assert json.loads(output.verdicts.read_text()) == {"card.json": {"wrong": {"norm": "planted"}}}
    log = output.part_log.read_text()
    assert "in hang" in log and "in crash" in log and "in raise_error" in log  # each one's stack
    report = output.report.read_text()
    assert report in done.stdout
    assert "killed by signal 6" in report
    assert "PROBLEM: RuntimeError: a planted error" in report
    assert "PROBLEM: Self-check: the Triton kernel norm failed" in report
    assert "WARNING: a harmless warning" in report


def test_a_killed_run_keeps_its_figures_and_leaves_no_process(tmp_path):
    output = Output(tmp_path / "out")
    arguments = command(FAULTY, output.folder, "--rehearse", "succeed", "wait", "crash")
    with subprocess.Popen(arguments, cwd=ROOT, env=os.environ | {"TMPDIR": str(tmp_path)}) as process:
        wait_for(lambda: "child" in figures(output) or process.poll() is not None)
        process.kill()
    wait_for(lambda: has_ended(figures(output)["child"]))

    done = run("tools.gpu_check", output.folder, "--report")
    assert statuses(output) == {"machine": "passed", "succeed": "passed", "wait": "cut short", "crash": "not run"}
    assert "123" in done.stdout
    assert (done.returncode, done.stderr) == (1, "Still to run: wait crash\n")


def test_a_reply_with_one_wrong_token_does_not_agree_with_transformers(tmp_path):
    write_model(tmp_path, "toy", "cpu")
    oracles = load_oracles(tmp_path, "cpu")
    prompt = [5, 60, 7]
    reply = oracles[0].generate(torch.tensor([prompt]), max_new_tokens=8)[0, len(prompt) :].tolist()
    assert agreement(oracles, prompt, reply) == (8, 0, 0)

    reply[-1] += 1
    assert agreement(oracles, prompt, reply) == (7, 0, 1)


def test_the_check_goes_through_in_rehearsal(tmp_path):
    # The kernel tests are in this suite already, and these two parts are `speed` with the models of two others.
    parts = [name for name in PARTS if name not in ("kernels", "experts", "latent")]
    done = run("tools.gpu_check", tmp_path, "--rehearse", *parts)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "no figure is a GPU's" in done.stdout

    output = Output(tmp_path)
    records = output.last_run()
    assert set(statuses(output).values()) == {"passed"}
    assert "A killed worker serves again after" in figures(output)
    measured = {record.work for record in records if isinstance(record, Rate) and record.column == "ours"}
    assert measured >= {*TARGETS, "8B, long prefill"}
    profiled = {record.part for record in records if isinstance(record, KernelTime)}
    assert profiled == {"kernel_times", "experts_times", "latent_times"}
