"""What is removed when a server is killed, and what is not."""

import subprocess
import sys
from pathlib import Path

from greenroom.actors.run_directory import run_directory
from tools.live_server import wait_for

OWNER = """
import sys
from greenroom.actors.run_directory import run_directory

with run_directory(sys.argv[1]) as directory:
    print(directory, flush=True)
    sys.stdin.read()
"""


def test_a_kill_removes_the_directory_and_the_socket_and_nothing_else(tmp_path):
    socket, neighbour = tmp_path / "a *", tmp_path / "a"
    socket.touch()
    neighbour.touch()
    command = sys.executable, "-c", OWNER, socket
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as owner:
        directory = Path(owner.stdout.readline().strip())
        (directory / "link").symlink_to(tmp_path)
        owner.kill()
    wait_for(lambda: not directory.exists())
    assert list(tmp_path.iterdir()) == [neighbour]


def test_no_shell_is_needed(monkeypatch, tmp_path):
    monkeypatch.setattr("greenroom.actors.run_directory.SHELL", str(tmp_path / "sh"))
    with run_directory() as directory:
        assert Path(directory).is_dir()
    assert not Path(directory).exists()
