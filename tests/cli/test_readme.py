"""The README's examples as they stand, but for a smaller model and a free port; and the manual's links."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.models_for_tests import SMOL
from tools.live_server import COMMAND, LiveServer, wait_for

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text().replace("HuggingFaceTB/SmolLM2-360M-Instruct", SMOL)


def examples(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def test_the_examples_work():
    serve, demonstration = examples("sh")
    with LiveServer(*shlex.split(serve)[2:], "--override-generation-config", '{"max_new_tokens": 40}') as server:
        pointed = f'greenroom() {{ {shlex.join(COMMAND)} "$@" --url {server.url}; }}\n'
        done = subprocess.run(["bash", "-ec", pointed + demonstration], capture_output=True, text=True)
        assert done.returncode == 0 and not done.stderr and done.stdout.partition("The server is")[0].strip()
        wait_for(lambda: all(server.actors()["worker", rank]["restarts"] == 1 for rank in (0, 1)))
        for code in examples("python"):
            code = code.replace("http://127.0.0.1:8000", server.url)
            assert subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, check=True).stdout.strip()


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists()
        headings = re.findall("^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in (re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)
