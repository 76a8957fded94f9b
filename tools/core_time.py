"""Times an engine core's own work in a step: planning, taking in the result, and the three messages.

python -m tools.core_time
"""

import statistics
import time
from array import array

from msgspec import msgpack

from greenroom.config import EngineConfig
from greenroom.engine.hashing import extend_hashes
from greenroom.engine.scheduler import Scheduler
from greenroom.messages import Attempt, CacheGroup, Outputs, Result, Submit
from greenroom.sampling import SamplingParams

RUNNING, STEPS = 256, 320


def step_milliseconds(context: int, queued: int) -> float:
    config = EngineConfig(model="none", max_num_seqs=RUNNING)
    scheduler = Scheduler(config, [CacheGroup(0, RUNNING * (context + 4096) // config.block_size)])
    for key in range(RUNNING + queued):
        prompt, hashes = array("i", [key]) * (context if key < RUNNING else 32), []
        extend_hashes(hashes, b"", prompt, config.block_size)
        attempts = [Attempt(key, 1, key, [], False)]
        request = Submit(prompt.tobytes(), b"", hashes, SamplingParams(), 4000, [], 0, key, attempts, request_id=key)
        scheduler.add("api", request)
    seconds, full = [], msgpack.encode(Result([[7]] * RUNNING, {}))
    while len(seconds) < STEPS:
        started = time.perf_counter()
        msgpack.encode(scheduler.plan(2**20, 1.0))
        rows = len(scheduler.in_flight[0].yielding)
        result = msgpack.decode(full, type=Result) if rows == RUNNING else Result([[7]] * rows, {})
        msgpack.encode(Outputs(scheduler.complete(result).get("api", [])))
        seconds += [time.perf_counter() - started] * (rows == RUNNING)
    return 1000 * statistics.mean(seconds[16:])


if __name__ == "__main__":
    for context, queued in ((100, 0), (100, 100_000), (30_000, 0)):
        print(f"{RUNNING} running at {context} tokens, {queued} queued: {step_milliseconds(context, queued):.2f} ms")
