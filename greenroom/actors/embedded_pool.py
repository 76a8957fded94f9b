"""A supervisor in a fresh interpreter, which lives for as long as the process that started it."""

import contextlib
import subprocess
import sys
from multiprocessing import Pipe

import msgspec

from greenroom.config import EngineConfig
from greenroom.errors import ConfigError, GreenroomError
from greenroom.messages import LastWords, Started


class EmbeddedPool:
    def __init__(self, config: EngineConfig, environment: dict[str, str] | None = None) -> None:
        self.pipe, theirs = Pipe()
        with theirs:
            # A fresh interpreter: a fork server's children would import the user's script. Its own session
            # keeps it out of reach of Ctrl-C, which should only interrupt the call in progress.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "greenroom.cli.embedded", str(theirs.fileno()), type(config).__name__],
                stdin=subprocess.DEVNULL,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.pipe.send_bytes(msgspec.msgpack.encode(config))

    def started(self) -> Started:
        if isinstance(answer := self.read(), LastWords):
            raise (ConfigError if answer.kind == "config" else GreenroomError)(answer.reason)
        return answer

    def read(self) -> Started | LastWords:
        try:
            return msgspec.msgpack.decode(self.pipe.recv_bytes(), type=Started | LastWords)
        except (EOFError, OSError):
            return LastWords("The engine has shut down", "crash")

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            self.pipe.send_bytes(b"")
        self._process.wait()
