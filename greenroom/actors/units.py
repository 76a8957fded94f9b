"""The kinds of unit: what each is started with, and what its death leaves to do."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from greenroom.actors.blame import FatalStep, StepRecord
from greenroom.actors.board import Board
from greenroom.actors.process import Death
from greenroom.actors.unit import Host, Unit
from greenroom.messages import ModelInfo, Placement, Role
from greenroom.shm.ring import new_ring
from greenroom.shm.segment import Descriptor

RING_BYTES = 1 << 20


class LoneActor(Unit):
    def __init__(self, host: Host, role: Role, index: int = 0, **arguments: Any) -> None:
        super().__init__(host, f"{role} {index}", index)
        self._arguments = {role: arguments}

    def arguments(self, handed_over: ExitStack) -> dict[Role, dict[str, Any]]:
        return self._arguments


class ApiUnit(LoneActor):
    def __init__(self, host: Host, index: int, model: ModelInfo, board: Board, listener: Descriptor) -> None:
        super().__init__(host, "api", index, model=model, board=board, listener=listener)
        self._board = board

    def after_death(self, death: Death) -> tuple[bool, frozenset[int]]:
        self._board.forget_front_end(self.index)
        return super().after_death(death)


class Rank(Unit):
    def __init__(
        self,
        host: Host,
        index: int,
        model: ModelInfo,
        board: Board,
        weights: Descriptor,
        placement: Placement,
        blame: Callable[[FatalStep, bool], None],
    ) -> None:
        super().__init__(host, f"rank {index}", index)
        self.placement = placement
        self.record = StepRecord.create(host.config.max_num_seqs)
        self._model, self._board, self._weights, self._blame = model, board, weights, blame

    def arguments(self, handed_over: ExitStack) -> dict[Role, dict[str, Any]]:
        self.record.clear()
        plans_out, (plans_in,) = new_ring(1, RING_BYTES, handed_over)
        results_out, (results_in,) = new_ring(1, RING_BYTES, handed_over)
        return {
            "engine": {"model": self._model, "board": self._board, "plans": plans_out, "results": results_in},
            "worker": {
                "model": self._model,
                "weights": self._weights,
                "placement": self.placement,
                "record": self.record.segment,
                "plans": plans_in,
                "results": results_out,
            },
        }

    def after_death(self, death: Death) -> tuple[bool, frozenset[int]]:
        self._board.forget_rank(self.index)
        step, crashed = self.record.read(), death.kind != "killed"
        if step.sequences and death.kind != "done":
            self._blame(step, crashed)
        return crashed and not step.alone, frozenset(step.sequences)
