"""What the self-check found, kept beside Triton's compiled kernels."""

import contextlib
import fcntl
import hashlib
from collections.abc import Iterator
from pathlib import Path

import msgspec
import torch
import triton

from greenroom.errors import ConfigError
from greenroom.kernels.self_check.tuning import Tuned


class Verdict(msgspec.Struct):
    card: str
    complete: bool = False  # if not, the check ended with its process, and the next start goes on with it
    running: str = ""  # the title of the case that was begun last, until the check ends
    attempts: int = 0  # at that case, all of which ended with the process
    wrong: dict[str, str] = {}  # by kernel, what was seen
    unchecked: dict[str, str] = {}  # by a case's title, why it could not be run. Each start tries it again
    tunings_begun: int = 0
    tuned: dict[str, Tuned] | None = None  # by decision, once a tuning has ended
    tuning_failure: str = ""


class VerdictFile:
    """Its name covers all that the verdict depends on: the card, the libraries, our kernels' source, and `facts`."""

    def __init__(self, card: str, facts: object) -> None:
        digest = hashlib.sha256(repr((card, torch.__version__, triton.__version__, facts)).encode())
        for source in sorted(Path(__file__).parents[1].rglob("*.py")):
            digest.update(source.read_bytes())
        self._card = card
        self.folder = Path(triton.knobs.cache.dir, "greenroom")
        self._path = self.folder / f"{digest.hexdigest()[:32]}.json"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Workers with the same card and shapes wait for the first, and so all get the same ways."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = self._path.with_suffix(".lock").open("a")
        except OSError as error:
            raise ConfigError(f"Triton needs a folder that it can write to; set TRITON_CACHE_DIR ({error})") from None
        with lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def read(self) -> Verdict:
        """A file that is missing, or was cut short by a kill, is no verdict."""
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=Verdict)
        except (FileNotFoundError, msgspec.DecodeError):
            return Verdict(self._card)

    def write(self, verdict: Verdict) -> None:
        self._path.write_bytes(msgspec.json.format(msgspec.json.encode(verdict)))
