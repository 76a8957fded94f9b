"""The test suite's Triton cases, which run on a GPU where there is one."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from tools.gpu_check.check import Check
from tools.gpu_check.schedule import ROOT


def kernel_tests(check: Check) -> None:
    files = [ROOT / "tests/models/test_families.py", *sorted(ROOT.glob("tests/kernels/test_*.py"))]
    files = [file for file in files if "compile" not in file.name]  # those only compile, for cards that are not here
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:  # most of the time goes into compiling
        passed = sum(pool.map(partial(_run_file, check), files))
    check.expect(passed, "No test passed")


def _run_file(check: Check, file: Path) -> int:
    """Returns how many tests passed. Each test's result is logged as it comes, since the deadline may end the file."""
    command = [sys.executable, "-m", "pytest", file, "-k", "triton", "--verbose", "--tb=short"]
    command += ["-p", "no:cacheprovider"]
    command += ["-W", "ignore::pytest.PytestConfigWarning"]  # the deadline takes the place of pytest-timeout
    command += ["--confcutdir", file.parent]  # the suite's own conftest.py is for models from the hub
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # a machine's plugins may not suit our pytest
    passed = 0
    line = ""
    with subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout or ():
            sys.stdout.write(f"{file.stem}: {line}")
            passed += " PASSED" in line
    if process.returncode != pytest.ExitCode.NO_TESTS_COLLECTED:
        summary = line.strip().strip("= ")
        check.expect(process.returncode == pytest.ExitCode.OK, f"{file.name}: {summary}")
        check.figure(file.name, passed, "passed")
    return passed
