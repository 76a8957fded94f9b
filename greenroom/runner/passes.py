"""A model's forward passes: as graphs for steps that only decode, and kernel by kernel for the rest."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from greenroom.config import EngineConfig
from greenroom.kernels.interface import Batch, Kernels
from greenroom.models.model import Model
from greenroom.models.team import Team
from greenroom.runner.inputs import InputBuffer, Inputs, Rows
from greenroom.runner.slots import Slots

NO_ROWS = Rows(*[np.zeros(0, np.int32)] * 4)
MOST_GRAPH_TOKENS = 512  # past this, launching the kernels one by one costs little


class Load(NamedTuple):
    """One rank's step."""

    tokens: int
    prefills: bool

    @classmethod
    def of(cls, counts: np.ndarray, yields: np.ndarray) -> Self:
        return cls(int(counts.sum()), bool((counts > np.maximum(yields, 1)).any()))


class Pass(NamedTuple):
    """One whose inputs are on the device."""

    inputs: Inputs | None  # None for a graph
    tokens: int  # padding included
    adapted: bool


class Passes:
    def __init__(
        self, config: EngineConfig, kernels: Kernels, team: Team, slots: Slots, model: Model, replayed: bool
    ) -> None:
        self._kernels, self._team, self._slots, self._model = kernels, team, slots, model
        eager = config.enforce_eager or config.profile_steps or not (replayed and model.replayable)
        self._graph_limit = 0 if eager else min(config.max_num_seqs, MOST_GRAPH_TOKENS)
        sequences = max(config.max_num_seqs, kernels.graph_size(max(1, self._graph_limit)))
        tokens = max(config.max_num_batched_tokens, sequences)
        self._buffer = InputBuffer(tokens, sequences, slots.spare, kernels.device)
        if not team.stages.first:
            self._stream = torch.zeros(tokens, model.width, device=kernels.device)
        self._graphs: dict[tuple[int, bool], Callable[[], Tensor]] = {}

    def graph_sizes(self) -> list[int]:
        return sorted({self._kernels.graph_size(tokens + 1) for tokens in range(self._graph_limit)})

    def prepare(
        self, rows: Rows, loads: list[Load], adapted: bool, *others: list[np.ndarray]
    ) -> tuple[Pass, list[Tensor]]:
        """`loads` are those of the ranks that step together; an idle one runs padding. `others` go up in one copy."""
        team, most = self._team, max(load.tokens for load in loads)
        graphed = most <= self._graph_limit and not any(load.prefills for load in loads)
        team.step_tokens[:] = (self._kernels.graph_size(most) if graphed else max(1, load.tokens) for load in loads)
        tokens = team.step_tokens[team.ranks.index]
        if graphed and (tokens, adapted) not in self._graphs:
            self._capture(tokens, adapted)
        padding = tokens - loads[team.ranks.index].tokens
        uploaded = self._buffer.upload(rows.apart() if graphed else rows, padding, *others)
        return Pass(
            None if graphed else self._buffer.view(tokens, len(rows.slots) + padding), tokens, adapted
        ), uploaded

    def run(self, prepared: Pass, picked: Tensor | None = None) -> Tensor:
        """The last stage's result is the hidden states of the `picked` rows, or of all."""
        (inputs, tokens, adapted), stages = prepared, self._team.stages
        if not stages.first:
            stages.take_over(self._stream[:tokens])
        early = inputs and stages.last and self._team.ranks.size == 1  # the model can save work
        hidden = (
            self._run_model(inputs, adapted, picked if early else None) if inputs else self._graphs[tokens, adapted]()
        )
        if not stages.last:
            stages.pass_on(hidden)
        return hidden if early or picked is None else hidden.index_select(0, picked)

    def _capture(self, size: int, adapted: bool) -> None:
        self._buffer.upload(NO_ROWS, size)  # all padding, so that running it changes nothing
        inputs = self._buffer.view(size, size)
        self._graphs[size, adapted] = self._kernels.capture(lambda: self._run_model(inputs, adapted))

    def _run_model(self, inputs: Inputs, adapted: bool, picked: Tensor | None = None) -> Tensor:
        state, first = self._slots, self._team.stages.first
        positions = state.computed.index_select(0, inputs.token_slots).add_(inputs.offsets)
        given = state.sequences.tokens[inputs.token_slots, positions] if first else self._stream[: len(positions)]
        state.computed.index_add_(0, inputs.slots, inputs.counts)
        if adapters := self._model.adapters:
            adapters.choose(state.adapters.index_select(0, inputs.token_slots) - 1 if adapted else None)
        batches = [Batch(positions, inputs.token_slots, inputs.starts, table) for table in state.block_tables]
        return self._model.hidden_states(given, batches, picked)
