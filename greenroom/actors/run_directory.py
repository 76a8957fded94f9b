"""A private directory for a server's sockets and stored responses, which goes however the server ends."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

PREFIX = "greenroom-run-"
LONGEST_PARENT = 40  # a socket's whole path must fit in 107 bytes
SHELL = "/bin/sh"
# It waits for the end of its input, which comes when its parent dies. It tries twice, since actors may still be
# writing as they die. The paths are in its environment, so that `pkill -f greenroom` spares it.
JANITOR = """
trap '' HUP INT TERM
read -r _
rm -f -- "$SOCKET"
rm -rf -- "$FOLDER" || { sleep 1; rm -rf -- "$FOLDER"; }
"""


@contextlib.contextmanager
def run_directory(socket: str | None = None) -> Iterator[str]:
    """`socket` is the path of one elsewhere, which is removed with the directory."""
    parent = Path(tempfile.gettempdir() if len(tempfile.gettempdirb()) <= LONGEST_PARENT else "/tmp")
    for leftover in parent.glob(f"{PREFIX}*"):  # from a server that was killed together with its janitor
        with contextlib.suppress(OSError), _locked(leftover):  # a living one holds the lock
            shutil.rmtree(leftover)
    fresh = Path(tempfile.mkdtemp(prefix="greenroom-new-", dir=parent))
    with _locked(fresh):  # before it has a name that a sweep would look at
        directory = fresh.rename(parent / (PREFIX + fresh.name.rpartition("-")[2]))
        with _janitor(directory, socket):
            try:
                yield str(directory)
            finally:
                if socket:
                    Path(socket).unlink(missing_ok=True)
                shutil.rmtree(directory, ignore_errors=True)


@contextlib.contextmanager
def _janitor(directory: Path, socket: str | None) -> Iterator[None]:
    """A shell that cleans up if this process is killed. In its own session, it outlives a kill of the whole group."""
    environment = {"PATH": os.environ.get("PATH", os.defpath), "FOLDER": str(directory), "SOCKET": socket or ""}
    command = SHELL, "-c", JANITOR
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(FileNotFoundError):  # in an image without a shell, the next start's sweep must do
            janitor = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, start_new_session=True)
            stack.enter_context(janitor)
            stack.callback(janitor.kill)
        yield


@contextlib.contextmanager
def _locked(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
