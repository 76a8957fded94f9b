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
    with (site / "greenroom/http/page/index.html").open("a") as page:
        page.write("the installed copy")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    with LiveServer(tiny_model, "--kernels", "reference", command=[str(site / "bin/greenroom")], **options) as server:
        assert server.complete(prompt="Hi", ignore_eos=True)["usage"]["completion_tokens"] == 16
        assert server.open("/ui").read().endswith(b"the installed copy")
    sources = [{path.relative_to(top) for path in top.glob("greenroom/**/*.py")} for top in (site, ROOT)]
    assert sources[0] == sources[1]
