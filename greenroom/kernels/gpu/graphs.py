"""Steps as CUDA graphs. Each is compared with an eager step, and after one failure all steps run eagerly."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from greenroom.kernels.gpu.launch import ceil_div, power_of_two
from greenroom.kernels.interface import Step, Workers, is_out_of_memory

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
        try:
            # After a failed capture, torch's context leaves the capturing stream current. The outer one restores ours.
            with torch.cuda.stream(self._stream), capture:
                result = step()
        except Exception:
            # torch 2.11 also leaves its allocator capturing, and that then never frees memory to try again.
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
            raise
        return replay


class Graphs:
    def __init__(self, recorder: CudaRecorder) -> None:
        self._recorder = recorder
        self.enabled = True  # the same on all workers: NCCL lets a collective be captured only by all of them
        self.on_failure: Callable[[str], None] = lambda reason: None

    def capture(self, step: Step, probe: Callable[[], None], workers: Workers) -> Step:
        if not self.enabled:
            return step
        self._recorder.rehearse(step)
        # NCCL's watchdog thread polls the events of earlier collectives, which is an error once their stream captures.
        workers.finish_collectives()
        replay, failure = self._record(step)
        self._disable_if_any_failed(failure, workers)
        if not self.enabled:
            return step
        probe()
        replayed = replay().clone()
        probe()
        failure = "a graph's result differs from an eager step's" if _differ(replayed, step()) else ""
        self._disable_if_any_failed(failure, workers)
        return lambda: replay() if self.enabled else step()

    def _record(self, step: Step) -> tuple[Step, str]:
        """The graph, or else what went wrong."""
        try:
            return self._recorder.record(step), ""
        except Exception as error:
            cause = error.__context__ or error  # ending a broken capture raises an error of its own
            if is_out_of_memory(cause) or is_out_of_memory(error):
                raise
            first_line = str(cause).partition("\n")[0]
            return step, f"capturing a graph failed ({first_line})"

    def _disable_if_any_failed(self, own_failure: str, workers: Workers) -> None:
        if failures := [failure for failure in workers.exchange(own_failure.encode()) if failure]:
            self.enabled = False
            self.on_failure(failures[0].decode())


def _differ(replayed: Tensor, eager: Tensor) -> bool:
    if replayed.is_meta:  # it has no values
        return False
    # A model may overflow with no fault of the graph's, so what is not finite in both is alike.
    replayed, eager = (one.float().nan_to_num(1e9, 1e9, 1e9) for one in (replayed, eager))
    return bool(((replayed - eager).norm(dim=1) > _MOST_ERROR * eager.norm(dim=1)).any())


def graphs_on(device: torch.device) -> Graphs | None:
    return Graphs(CudaRecorder()) if device.type == "cuda" else None
