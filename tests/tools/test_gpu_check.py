import subprocess
import sys
from pathlib import Path

from tools.gpu_check import PARTS


def test_the_gpu_check_goes_through_in_rehearsal():
    command = [sys.executable, "-m", "tools.gpu_check", "--rehearse", *PARTS[1:]]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "no figure is a GPU's" in done.stdout and "serves again" in done.stdout
