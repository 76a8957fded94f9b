"""The workers that share a model: which part each one keeps, and how they put their results together."""

import contextlib
import os
from collections.abc import Callable
from datetime import timedelta
from functools import reduce
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

from greenroom.config import EngineConfig
from greenroom.errors import ConfigError, PeerGoneError
from greenroom.kernels.interface import Kernels, Workers
from greenroom.messages import Seat


class Peers:
    """The workers that differ from this one along one axis.

    Until they are connected nothing is exchanged, and results have only the right shapes: enough to size a model.
    """

    def __init__(self, kernels: Kernels, index: int, size: int, flag: str, in_order: bool) -> None:
        self._kernels, self.index, self.size, self._flag, self._in_order = kernels, index, size, flag, in_order
        self.first, self.last = index == 0, index == size - 1
        self.group: Any = None

    def shares(self, total: int, what: str, granule: int = 1) -> list[range]:
        """Nearly equal runs, which start at multiples of `granule`, or of as large a fraction of it as there can be."""
        if total < self.size:
            raise ConfigError(f"{self._flag} {self.size} is too many for the model's {total} {what}")
        while total % granule or total // granule < self.size:
            granule //= 2
        ends = [total // granule * index // self.size * granule for index in range(self.size + 1)]
        return list(map(range, ends, ends[1:]))

    def share(self, total: int, what: str, granule: int = 1) -> range:
        return self.shares(total, what, granule)[self.index]

    def sum(self, x: Tensor) -> Tensor:
        """`x` may be overwritten."""
        if self.size == 1:
            return x
        if x.is_cpu or (self._in_order and self.size > 2):  # a ring's order of terms depends on a row's place
            return reduce(torch.Tensor.add_, self.gather(x))
        self._exchange(lambda: distributed.all_reduce(x, group=self.group))
        return x

    def gather(self, x: Tensor) -> list[Tensor]:
        """Each peer's `x`, which may be this very one."""

        def swap() -> None:
            others = [index for index in range(self.size) if index != self.index]
            transfers = [self.group.recv([pieces[index]], index, 0) for index in others]
            for transfer in transfers + [self.group.send([x], index, 0) for index in others]:
                transfer.wait()

        if not self.group:
            return [x.clone() for _ in range(self.size)]
        pieces = [x if index == self.index and x.is_cpu else torch.empty_like(x) for index in range(self.size)]
        # gloo's own collectives go through a further thread, and take three times as long.
        self._exchange(swap if x.is_cpu else lambda: distributed.all_gather(pieces, x, group=self.group))
        return pieces

    def join(self, x: Tensor, sizes: list[int], dimension: int) -> Tensor:
        """The peers' matrices end to end."""
        if self.size == 1:
            return x
        if lack := max(sizes) - sizes[self.index]:
            x = functional.pad(x, (0, lack) if dimension else (0, 0, 0, lack))
        pieces = [piece.narrow(dimension, 0, size) for piece, size in zip(self.gather(x), sizes, strict=True)]
        return torch.cat(pieces, dimension)

    def follow_first(self, x: Tensor) -> None:
        self._exchange(lambda: distributed.broadcast(x, group=self.group, group_src=0))

    def pass_on(self, x: Tensor) -> None:
        self._exchange(lambda: distributed.send(x, group=self.group, group_dst=self.index + 1))

    def take_over(self, x: Tensor) -> None:
        self._exchange(lambda: distributed.recv(x, group=self.group, group_src=self.index - 1))

    def _exchange(self, call: Callable[[], Any]) -> None:
        def exchange() -> None:
            try:
                call()
            except RuntimeError as error:
                if "by peer" in str(error) or "Broken pipe" in str(error):  # gloo has no error type of its own
                    raise PeerGoneError("another worker has exited") from error
                raise

        if self.group:
            self._kernels.interpose(exchange)


class ConnectedWorkers(Workers):
    def __init__(self, everyone: Peers, nccl_groups: list[Any]) -> None:
        self._everyone = everyone
        self._nccl_groups = nccl_groups

    def exchange(self, own: bytes) -> list[bytes]:
        sizes = [int(size) for size in self._everyone.gather(torch.tensor([len(own)]))]
        padded = torch.tensor(list(own.ljust(1 + max(sizes))), dtype=torch.uint8)
        pieces = self._everyone.gather(padded)
        return [bytes(piece[:size].tolist()) for piece, size in zip(pieces, sizes, strict=True)]

    def finish_collectives(self) -> None:
        for group in self._nccl_groups:
            group._wait_for_pending_works()


class Team:
    """One worker's view. Without a seat, it has the whole model to itself."""

    def __init__(self, config: EngineConfig, kernels: Kernels, seat: Seat | None) -> None:
        def axis(index: int, size: int, flag: str) -> Peers:
            return Peers(kernels, index, size if seat else 1, flag, config.batch_invariant)

        self._config = config
        self._kernels = kernels
        self._on_gpu = kernels.device.type == "cuda"
        own = seat or Seat(0, 0, 0)
        self.ranks = axis(own.rank, config.ranks_in_step, "--data-parallel-size")
        self.stages = axis(own.stage, config.pipeline_parallel_size, "--pipeline-parallel-size")
        self.tensor = axis(own.shard, config.tensor_parallel_size, "--tensor-parallel-size")
        self.experts = None
        if config.enable_expert_parallel:
            place, size = own.rank * self.tensor.size + own.shard, self.ranks.size * self.tensor.size
            self.experts = axis(place, size, "--enable-expert-parallel over")
        self.samples = self.stages.last and self.tensor.first
        self.step_tokens = [0] * self.ranks.size  # each rank's, in the step that is running

    def connect(self, meeting_file: str) -> None:
        """Waits for all the others. The supervisor, not a timeout here, deals with those that never come."""
        axes = self.ranks, self.stages, self.tensor
        numbers = torch.arange(self.ranks.size * self.stages.size * self.tensor.size).view([one.size for one in axes])
        if numbers.numel() == 1:
            return
        own, patience = int(numbers[*(one.index for one in axes)]), timedelta(days=365)
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")  # their ports ask for no key
        store = distributed.FileStore(meeting_file)
        store.set_timeout(patience)
        backend = "cpu:gloo,cuda:nccl" if self._on_gpu else "gloo"
        # gloo's threads inherit this. If they preempt the thread that holds their lock, they spin for milliseconds.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        distributed.init_process_group(backend, store=store, rank=own, world_size=numbers.numel(), timeout=patience)
        if self.experts and self.ranks.size > 1:
            self.experts.group = distributed.group.WORLD
        for dimension, peers in enumerate(axes):
            if peers.size > 1:
                lines = numbers.movedim(dimension, -1).reshape(-1, peers.size).tolist()
                peers.group, _ = distributed.new_subgroups_by_enumeration(lines, patience)
        everyone = Peers(self._kernels, own, numbers.numel(), "", in_order=False)
        everyone.group = distributed.group.WORLD
        groups = [peers.group for peers in (*axes, self.experts) if peers and peers.group]
        self._kernels.workers = ConnectedWorkers(everyone, nccl_groups=groups if self._on_gpu else [])
