"""`greenroom`, with workers that misbehave on certain seeds, or while the file named by BROKEN_RANKS lists them.

STALLS may name a JSON file of the seconds for which actors stall as they start: {"worker-0": 8, "download": 3}.
"""

import ctypes
import itertools
import json
import os
import resource
import time
from array import array
from pathlib import Path

from greenroom.cli import pool
from greenroom.cli.main import main

ABORT, RAISE, SLOW, HANG, RAISE_IN_DECODE = 661, 662, 663, 664, 665
PACED = 666  # so that a stream is sure to be running when something befalls it


def stall_seconds(what):
    path = os.environ.get("STALLS")
    return json.loads(Path(path).read_text()).get(what, 0) if path else 0


def hold_the_gil(context):
    """As torch does while CUDA starts: the process uses no CPU, and none of its other threads can run."""
    ctypes.PyDLL(None).sleep(stall_seconds(context.name.partition(".")[0]))


def inspector(context):
    from greenroom.inspection import inspector

    def inspect_model(*arguments, inspect_model=inspector.inspect_model):
        time.sleep(stall_seconds("download"))
        hold_the_gil(context)
        return inspect_model(*arguments)

    def fit_cache(*arguments, fit_cache=inspector.fit_cache):
        time.sleep(stall_seconds("kernel"))  # waiting for a GPU lets heartbeats go on
        return fit_cache(*arguments)

    inspector.inspect_model = inspect_model
    inspector.fit_cache = fit_cache
    return inspector.Inspector(context)


def worker(context, **arguments):
    from greenroom.actors.worker import Worker
    from greenroom.models.team import Team
    from greenroom.runner.copies import Download
    from greenroom.runner.runner import Runner

    def forward(runner, plan, loads=None, forward=Runner.forward):
        seeds = {admission.seed for admission in plan.admissions}
        if ABORT in seeds:
            os.abort()
        seed_of.update((admission.slot, admission.seed) for admission in plan.admissions)
        decoding = set(array("i", plan.entries)[::3]) - {admission.slot for admission in plan.admissions}
        if RAISE in seeds or RAISE_IN_DECODE in map(seed_of.get, decoding):
            time.sleep(0 if RAISE in seeds else 1)  # for its first token to reach the API server
            raise ArithmeticError("a bad step")
        time.sleep(1000 if HANG in seeds else 7 if SLOW in seeds else 0)
        time.sleep(0.01 * (PACED in map(seed_of.get, decoding)))
        return forward(runner, plan, loads)

    def connect(team, *arguments, connect=Team.connect):
        hold_the_gil(context)
        connect(team, *arguments)

    if str(context.index) in Path(os.environ["BROKEN_RANKS"]).read_text():
        raise OSError("the device fell off the bus")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    Runner.forward, seed_of, polls = forward, {}, itertools.count()
    Team.connect = connect
    Download.done = property(lambda _: next(polls) % 20 == 0)  # as on a GPU, so that steps queue
    return Worker(context, **arguments)


if __name__ == "__main__":
    pool.ENTRIES["worker"] = "tests.actors.faulty_server:worker"
    pool.ENTRIES["inspector"] = "tests.actors.faulty_server:inspector"
    main()
