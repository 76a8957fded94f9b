"""Steps as CUDA graphs. Each is compared with an eager step, and after one failure all steps run eagerly."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from greenroom.kernels.gpu.launch import ceil_div, power_of_two
from greenroom.kernels.interface import Step, is_out_of_memory

# Of a row's length. A graph that misses an input or a kernel is off by far more. A smaller difference is possible
# with no fault: NCCL may sum in another order under a graph, and that can change a token's experts.
_MOST_ERROR = 0.25


def bucket(tokens: int) -> int:
    """1, 2, 4, multiples of 8 up to 64, and then four sizes for each doubling."""
    step = max(min(8, power_of_two(tokens)), power_of_two(tokens) // 8)
    return ceil_div(tokens, step) * step


class CudaRecorder:
    """Its graphs share their memory, so one's result lasts only until another runs."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def rehearse(self, step: Step) -> None:
        """A capture may not load kernels, or give cuBLAS its workspace for this stream. A plain run does both."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step()
        torch.cuda.synchronize()

    def record(self, step: Step) -> Step:
        def replay() -> Tensor:
            graph.replay()
            return result

        graph = torch.cuda.CUDAGraph()
        capture = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        # After a failed capture, torch's own context leaves the capturing stream current. The outer one restores ours.
        with torch.cuda.stream(self._stream), capture:
            result = step()
        return replay


class Graphs:
    def __init__(self, recorder: CudaRecorder) -> None:
        self._recorder = recorder
        self.enabled = True
        self.on_failure: Callable[[str], None] = lambda reason: None

    def capture(self, step: Step, probe: Callable[[], None], process_groups: Sequence[Any]) -> Step:
        """Workers that share a model run `step` equally often here, whichever of them fail: it has collectives."""
        if not (self.enabled or process_groups):
            return step
        self._recorder.rehearse(step)
        replay = self._record(step, process_groups) if self.enabled else step
        probe()
        replayed = replay().clone()
        probe()
        eager = step()
        if self.enabled and _differ(replayed, eager):
            self._fail("a graph's result differs from an eager step's")
        return lambda: replay() if self.enabled else step()

    def _record(self, step: Step, process_groups: Sequence[Any]) -> Step:
        # NCCL's watchdog thread polls the events of earlier collectives, which is an error once their stream captures.
        for group in process_groups:
            group._wait_for_pending_works()
        try:
            return self._recorder.record(step)
        except Exception as error:
            cause = error.__context__ or error  # ending a broken capture raises an error of its own
            if is_out_of_memory(cause) or is_out_of_memory(error):
                raise
            first_line = str(cause).partition("\n")[0]
            self._fail(f"capturing a graph failed ({first_line})")
            return step

    def _fail(self, reason: str) -> None:
        self.enabled = False
        self.on_failure(reason)


def _differ(replayed: Tensor, eager: Tensor) -> bool:
    if replayed.is_meta:  # it has no values
        return False
    # A model may overflow with no fault of the graph's, so what is not finite in both is alike.
    replayed, eager = (one.float().nan_to_num(1e9, 1e9, 1e9) for one in (replayed, eager))
    return bool(((replayed - eager).norm(dim=1) > _MOST_ERROR * eager.norm(dim=1)).any())


def graphs_on(device: torch.device) -> Graphs | None:
    return Graphs(CudaRecorder()) if device.type == "cuda" else None
