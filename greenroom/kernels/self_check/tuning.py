"""Times each way of each decision that the cases depend on, and keeps the fastest. It knows nothing of the kernels."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from msgspec import Struct

from greenroom.kernels.gpu import TritonKernels
from greenroom.kernels.gpu.choices import Decision
from greenroom.kernels.interface import is_out_of_memory
from greenroom.kernels.self_check.cases import Case
from greenroom.logs import log

Timer = Callable[[Callable[[], object]], float]

SECONDS = 50.0  # no way is tried after this, which leaves the last one's compilation within the minute
_LEAST_SPEEDUP = 1.03  # less may be noise
_REPEATS = 9
_FILLER_BYTES = 256 << 20  # more than any L2 cache holds
_FILLS = 4


class Tuned(Struct):
    index: int
    way: str  # for a reader of the verdict, as is the speedup over the default
    speedup: float


def time_on_gpu(call: Callable[[], object]) -> float:
    """The device's own time, as in a graph.

    Filling memory before each call empties the L2 cache, as the other layers' weights would. It also keeps the device
    busy while the host launches the call's kernels. Triton's `do_bench` fills too briefly for that.
    """
    call()  # it may compile
    filler = torch.empty(_FILLER_BYTES // 4, dtype=torch.int32, device="cuda")
    spans = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(_REPEATS)]
    for start, end in spans:
        for _ in range(_FILLS):
            filler.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in spans)


def tune(kernels: TritonKernels, cases: list[Case], timer: Timer, seconds: float = SECONDS) -> dict[str, Tuned]:
    """Returns each decision that was timed, and leaves its way chosen. A decision is timed on its first case."""
    choices = kernels.choices
    deadline = time.monotonic() + seconds
    tuned: dict[str, Tuned] = {}
    for number, case in enumerate(cases):
        if time.monotonic() > deadline:
            log.info("Tuning ran out of time, with %d of %d cases left", len(cases) - number, len(cases))
            break
        try:
            call = partial(getattr(kernels, case.kernel), *case.arguments())
            choices.asked.clear()
            call()
            for decision in list(choices.asked.values()):
                if len(decision.ways) > 1 and decision.name not in tuned:
                    tuned[decision.name] = _fastest(kernels, decision, call, timer, deadline)
                    choices.chosen[decision.name] = tuned[decision.name].index
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
    return tuned


def _fastest(
    kernels: TritonKernels, decision: Decision, call: Callable[[], object], timer: Timer, deadline: float
) -> Tuned:
    best = Tuned(0, str(decision.ways[0]), 1.0)
    default_time = timer(call)
    for index, way in enumerate(decision.ways[1:], 1):
        if time.monotonic() > deadline:
            break
        kernels.choices.chosen[decision.name] = index
        try:
            speedup = default_time / timer(call)
        except Exception:  # such as a tile that does not fit this card
            continue
        if speedup > max(best.speedup, _LEAST_SPEEDUP):
            best = Tuned(index, str(way), round(speedup, 3))
    return best
