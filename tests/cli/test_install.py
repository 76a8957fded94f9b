import os
import subprocess
import sys
from pathlib import Path

from tools.live_server import LiveServer

ROOT = Path(__file__).parents[2]


def test_a_built_wheel_serves_outside_the_checkout(tiny_model, tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    (wheel,), site = tmp_path.glob("*.whl"), tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "-t", site, wheel], check=True)
    (tmp_path / "numba.py").write_text("raise SystemExit('the working directory must not be imported from')")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    with LiveServer(tiny_model, command=[str(site / "bin/greenroom")], **options) as server:
        assert server.complete(prompt="Hi", ignore_eos=True)["usage"]["completion_tokens"] == 16
    assert list(site.glob("greenroom/kernels/cpu/__pycache__/*.nbc"))  # so it was the installed copy that ran
