"""A private directory for a server's sockets."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

PREFIX = "greenroom-run-"
LONGEST_PARENT = 40  # a socket's whole path must fit in 107 bytes


@contextlib.contextmanager
def run_directory() -> Iterator[str]:
    parent = Path(tempfile.gettempdir() if len(tempfile.gettempdirb()) <= LONGEST_PARENT else "/tmp")
    for leftover in parent.glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError), _locked(leftover):  # its owner was killed, or it would hold the lock
            shutil.rmtree(leftover)
    fresh = Path(tempfile.mkdtemp(prefix="greenroom-new-", dir=parent))
    with _locked(fresh):  # before it has a name that a sweep would look at
        directory = fresh.rename(parent / (PREFIX + fresh.name.rpartition("-")[2]))
        tempfile.tempdir = str(directory)  # the fork server's socket goes there too
        try:
            yield str(directory)
        finally:
            shutil.rmtree(directory, ignore_errors=True)


@contextlib.contextmanager
def _locked(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
