"""Fills a folder with the wheels that `tools.gpu_check` needs on a GPU machine with no network.

python -m tools.gpu_bundle

That machine has x86-64 Linux, Python 3.12, pip, torch, transformers and numba. The other dependencies in
pyproject.toml travel with all that they need, at the versions that are installed here, which are the tested ones.
"""

import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
FOLDER = ".whl"
PYTHON = "3.12"
# Each of these is too large to carry, or has a version that the machine's torch or transformers dictates.
ON_THE_MACHINE = {"torch", "transformers", "numba", "numpy", "huggingface-hub", "safetensors", "tokenizers"}
FOR_THE_KERNEL_TESTS = ["pytest"]
# pip takes each glibc version literally. llguidance's wheels need the latest of these.
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 32))]
MOST_BYTES = 48 << 20  # so that the wheels and the source together stay well under 64 MiB
# The check runs the checkout's code, so an edit needs no new bundle. Our wheel gives the metadata and the `greenroom`
# command. The limit leaves time for the report within ten minutes.
COMMAND = (
    f"python3 -m pip install -q --no-index --no-deps --upgrade --target /tmp/greenroom-site {FOLDER}/*.whl && "
    "PYTHONPATH=/tmp/greenroom-site python3 -m tools.gpu_check --seconds 540"
)


def versions_to_carry(requirements: list[str]) -> dict[str, str]:
    """The packages that these requirements lead to, short of those on the machine."""
    versions: dict[str, str] = {}
    visited = set()

    def visit(lines: list[str], extra: str) -> None:
        machine = {"python_version": PYTHON, "python_full_version": f"{PYTHON}.0", "extra": extra}
        for requirement in map(Requirement, lines):
            name = canonicalize_name(requirement.name)
            if name in ON_THE_MACHINE or (requirement.marker and not requirement.marker.evaluate(machine)):
                continue
            versions[name] = metadata.version(name)
            for wanted in {"", *requirement.extras}:
                if (name, wanted) not in visited:
                    visited.add((name, wanted))
                    visit(metadata.requires(name) or [], wanted)

    visit(requirements, "")
    return versions


def main() -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    try:
        versions = versions_to_carry(project["dependencies"] + FOR_THE_KERNEL_TESTS)
    except metadata.PackageNotFoundError as error:
        sys.exit(f"{error.name} is not installed here, so its version is unknown; run `make install`")

    folder = ROOT / FOLDER
    shutil.rmtree(folder, ignore_errors=True)  # two versions of one package would stop the install
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check", "--dest", folder]
    download += ["--no-deps", "--only-binary=:all:", "--python-version", PYTHON, "--implementation", "cp"]
    download += [f"--platform={platform}" for platform in PLATFORMS]
    subprocess.run([*download, *(f"{name}=={version}" for name, version in versions.items())], check=True)

    sizes = {wheel.name: wheel.stat().st_size for wheel in folder.iterdir()}
    summary = f"{FOLDER}/ holds {len(sizes)} wheels, {sum(sizes.values()) / 2**20:.1f} MiB"
    if sum(sizes.values()) > MOST_BYTES:
        sys.exit(f"{summary}, which is over {MOST_BYTES >> 20} MiB. The largest is {max(sizes, key=sizes.__getitem__)}")
    print(f"{summary}. Copy the checkout with it to the GPU machine, and run there:\n\n{COMMAND}")


if __name__ == "__main__":
    main()
