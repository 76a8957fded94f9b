"""Steps as CUDA graphs."""

from collections.abc import Callable

import torch
from torch import Tensor

from greenroom.kernels.gpu.launch import ceil_div, power_of_two


def bucket(tokens: int) -> int:
    """1, 2, 4, multiples of 8 up to 64, and then four sizes for each doubling."""
    step = max(min(8, power_of_two(tokens)), power_of_two(tokens) // 8)
    return ceil_div(tokens, step) * step


class Graphs:
    """They share their memory, so one's result lasts only until another runs."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        def replay() -> Tensor:
            graph.replay()
            return result

        # A capture may not load kernels, or give cuBLAS its workspace for this stream. A plain run does both.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step()
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            result = step()
        return replay
