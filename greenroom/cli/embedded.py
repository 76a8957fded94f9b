"""The supervisor of an `LLM`, of `run-batch`, or of a rank under Ray.

Its arguments are a pipe, which brings the settings and whose next event means stop, and their type.
"""

import asyncio
import contextlib
import sys
from multiprocessing.connection import Connection

import msgspec

from greenroom.actors.supervisor import Supervisor
from greenroom.cli.doors import open_doors
from greenroom.cli.pool import run_pool
from greenroom.config import EngineConfig, ServerConfig
from greenroom.errors import GreenroomError
from greenroom.messages import LastWords, Started


def main(pipe: Connection, kind: type[EngineConfig]) -> None:
    def tell(message: Started | LastWords) -> None:
        with contextlib.suppress(OSError):
            pipe.send_bytes(msgspec.msgpack.encode(message))

    def report(error: GreenroomError) -> None:
        tell(LastWords.of(error))

    async def run(supervisor: Supervisor, directory: str) -> None:
        def stop() -> None:
            loop.remove_reader(pipe.fileno())
            supervisor.stop()

        loop = asyncio.get_running_loop()
        loop.add_reader(pipe.fileno(), stop)
        await supervisor.run(lambda model: tell(Started(directory, model)))

    config = msgspec.msgpack.decode(pipe.recv_bytes(), type=kind)
    run_pool(config, open_doors(config)[0] if isinstance(config, ServerConfig) else [], run, report)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), ServerConfig if sys.argv[2] == ServerConfig.__name__ else EngineConfig)
