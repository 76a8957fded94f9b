"""`greenroom`, with workers that misbehave on certain seeds, or while the file named by BROKEN_RANKS lists them."""

import os
import resource
import time
from pathlib import Path

from greenroom.cli import pool
from greenroom.cli.main import main

ABORT, RAISE, SLOW, HANG = 661, 662, 663, 664


def worker(context, **arguments):
    from greenroom.actors.worker import Worker
    from greenroom.runner.runner import Runner

    def forward(runner, plan, forward=Runner.forward):
        seeds = {admission.seed for admission in plan.admissions}
        if ABORT in seeds:
            os.abort()
        if RAISE in seeds:
            raise ArithmeticError("a bad step")
        time.sleep(1000 if HANG in seeds else 7 if SLOW in seeds else 0)
        return forward(runner, plan)

    if str(context.index) in Path(os.environ["BROKEN_RANKS"]).read_text():
        raise OSError("the device fell off the bus")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    Runner.forward = forward
    return Worker(context, **arguments)


if __name__ == "__main__":
    pool.ENTRIES["worker"] = "tests.actors.faulty_server:worker"
    main()
