"""The kinds of unit: what each is started with, and what its death leaves to do."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple

from greenroom.actors.blame import FatalStep, StepRecord
from greenroom.actors.board import Board
from greenroom.actors.placement import seats_of
from greenroom.actors.process import Death
from greenroom.actors.unit import Host, Post, Unit
from greenroom.messages import ModelInfo, Placement, Role, Seat
from greenroom.shm.ring import Link, new_ring
from greenroom.shm.segment import Descriptor, new_segment
from greenroom.stores.interface import StoreLinks

RING_BYTES = 1 << 20


class LoneActor(Unit):
    def __init__(self, host: Host, role: Role, index: int = 0, **arguments: Any) -> None:
        super().__init__(host, f"{role} {index}", index)
        self.post = Post(role, index, arguments)

    def posts(self, handed_over: ExitStack) -> list[Post]:
        return [self.post]


class Door(NamedTuple):
    """What one API server serves."""

    listener: Descriptor
    ranks: range | None = None  # its own, if not all
    probes_only: bool = False


class ApiUnit(LoneActor):
    def __init__(self, host: Host, index: int, model: ModelInfo, board: Board, door: Door) -> None:
        super().__init__(host, "api", index, model=model, board=board, door=door)
        self._board = board

    def after_death(self, culprit: Post | None, death: Death) -> tuple[bool, frozenset[int]]:
        self._board.forget_front_end(self.index)
        return super().after_death(culprit, death)


def hold_weight_files(model: ModelInfo) -> None:
    """Keep them open for the supervisor's life, so that a worker can load them after others have taken their names."""
    for file in (*model.weight_files, *(model.draft.weight_files if model.draft else ())):
        if not file.held:
            with suppress(OSError):  # the worker that needs the file says what is wrong with it
                file.held = f"/proc/{os.getpid()}/fd/{os.open(file.path, os.O_RDONLY)}"


class Rank(Unit):
    """A rank's core and workers, or those of all the ranks that share experts."""

    def __init__(
        self,
        host: Host,
        index: int,
        model: ModelInfo,
        board: Board,
        weights: Mapping[tuple[int, Seat], Descriptor],
        store: Descriptor | None,
        blame: Callable[[FatalStep, bool], None],
    ) -> None:
        """`weights` are by NUMA node and seat. `store` is the host's memory for KV blocks."""
        hold_weight_files(model)
        self._store = store
        self.indices = range(index, index + host.config.ranks_in_step)
        super().__init__(host, f"rank {index}" if len(self.indices) == 1 else "the group of ranks", index)
        self.placements: list[Placement] = []  # by worker
        self._records = [StepRecord.create(host.config.max_num_seqs) for _ in seats_of(host.config)]
        self._model, self._board, self._weights, self._blame = model, board, weights, blame

    def posts(self, handed_over: ExitStack) -> list[Post]:
        config, posts = self.host.config, []
        meeting = handed_over.enter_context(closing(new_segment("meeting")))
        workers = zip(seats_of(config), self.placements, self._records, strict=True)
        for rank in self.indices:
            plans_out, plans_in = new_ring(config.workers_per_rank, RING_BYTES, handed_over)
            results_out, (results_in,) = new_ring(1, RING_BYTES, handed_over)
            engine = {"model": self._model, "board": self._board, "plans": plans_out, "results": results_in}
            transfers, answers, stores = self._store_links(handed_over)
            posts.append(Post("engine", rank, engine | {"transfers": transfers, "answers": answers}))
            for place, plans in enumerate(plans_in):
                seat, placement, record = next(workers)
                record.clear()
                worker = {
                    "model": self._model,
                    "seat": seat,
                    "meeting": meeting,
                    "life": self.restarts,
                    "weights": self._weights[placement.node, seat],
                    "placement": placement,
                    "record": record.segment,
                    "plans": plans,
                    "results": results_out if place == len(plans_in) - config.tensor_parallel_size else [],
                    "store": stores[place] if stores else None,
                }
                posts.append(Post("worker", rank, worker, place if len(plans_in) > 1 else None))
        return posts

    def _store_links(self, handed_over: ExitStack) -> tuple[list[Link], list[Link], list[StoreLinks]]:
        """A core's links to and from its workers, and each worker's."""
        if not self.host.config.has_store:
            return [], [], []
        out, incoming = new_ring(self.host.config.workers_per_rank, RING_BYTES, handed_over)
        back = [new_ring(1, RING_BYTES // 16, handed_over) for _ in incoming]
        workers = [StoreLinks(link, answers, self._store) for link, (answers, _) in zip(incoming, back, strict=True)]
        return out, [link for _, (link,) in back], workers

    def number_of(self, post: Post) -> int:
        """That of a worker within this unit. A core has its first worker's."""
        return (post.rank - self.index) * self.host.config.workers_per_rank + (post.place or 0)

    def after_death(self, culprit: Post | None, death: Death) -> tuple[bool, frozenset[int]]:
        for rank in self.indices:
            self._board.forget_rank(rank)
        # Workers wait for one another, so the first to die need not be the one with the cause.
        steps = [record.read() for record in (self._records[self.number_of(culprit) if culprit else 0], *self._records)]
        everything = FatalStep(list({key for step in steps for key in step.sequences}), alone=False)
        step, crashed = next((step for step in steps if step.alone), everything), death.kind != "killed"
        if step.sequences and death.kind != "done":
            self._blame(step, crashed)
        return crashed and not step.alone, frozenset(step.sequences)

    def close(self) -> None:
        self._board.forget_rank(self.index)
        for record in self._records:
            record.segment.close()
