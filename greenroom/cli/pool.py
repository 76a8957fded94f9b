"""Names the actors' entry points, and runs a supervisor with them."""

import os
import sys
import tempfile
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

import uvloop
from setproctitle import setproctitle

from greenroom.actors.run_directory import run_directory
from greenroom.actors.supervisor import Supervisor
from greenroom.actors.units import Door
from greenroom.config import EngineConfig, ServerConfig
from greenroom.errors import GreenroomError
from greenroom.logs import start_logging
from greenroom.messages import Role

ENTRIES: dict[Role, str] = {
    "inspector": "greenroom.inspection.inspector:Inspector",
    "api": "greenroom.http.listener:Listener",
    "coordinator": "greenroom.actors.coordinator:Coordinator",
    "engine": "greenroom.actors.core:EngineCore",
    "placer": "greenroom.actors.placer:Placer",
    "worker": "greenroom.actors.worker:Worker",
}


def run_pool(
    config: EngineConfig,
    doors: list[Door],
    run: Callable[[Supervisor, str], Coroutine[Any, Any, None]],
    report: Callable[[GreenroomError], None],
) -> NoReturn:
    """Call `run` with a supervisor and its directory, `report` if it fails, and exit."""

    async def supervise(directory: str) -> None:
        await run(Supervisor(config, directory, ENTRIES, "greenroom.cli.preload", doors), directory)

    setproctitle("greenroom: supervisor")  # which also takes keys off the command line
    start_logging("supervisor", config.log_level)
    status = 0
    socket = config.uds if doors and isinstance(config, ServerConfig) else None
    try:
        with run_directory(socket) as directory:
            tempfile.tempdir = directory  # the fork server's socket goes there too
            uvloop.run(supervise(directory))
    except GreenroomError as error:
        report(error)
        status = 1
    sys.stdout.flush()
    os._exit(status)  # multiprocessing's exit handlers would look for the helpers and files that are already gone
