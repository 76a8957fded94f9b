"""Runs plans on one device. Nothing here waits for the device, so a step can be queued behind the one before."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from greenroom.config import EngineConfig
from greenroom.kernels.interface import Batch, Draws, Kernels
from greenroom.messages import ModelInfo, Plan
from greenroom.models.llama import Llama
from greenroom.runner.inputs import InputBuffer, Inputs
from greenroom.runner.sampler import Sampled, Sampler
from greenroom.runner.slots import Slots, int32s

NOTHING = np.zeros(0, np.int32)
MOST_GRAPH_TOKENS = 512  # past this, launching the kernels one by one costs little


class Forwarded(NamedTuple):
    """A step between its forward pass and its sampling."""

    logits: Tensor | None
    draws: Draws
    host_slots: list[int]


class Runner:
    def __init__(self, config: EngineConfig, info: ModelInfo, kernels: Kernels, model: Llama) -> None:
        self._config, self._kernels, self._model = config, kernels, model
        self._slots = Slots(config, info, kernels.device)
        eager = config.enforce_eager or config.profile_steps
        self._graph_limit = 0 if eager else min(config.max_num_seqs, MOST_GRAPH_TOKENS)
        sequences = max(config.max_num_seqs, kernels.graph_size(max(1, self._graph_limit)))
        tokens = max(config.max_num_batched_tokens, sequences)
        self._buffer = InputBuffer(tokens, sequences, self._slots.spare, kernels.device)
        self._sampler = Sampler(kernels, self._slots.sequences)
        self._graphs: dict[int, Callable[[], Tensor]] = {}

    def forward(self, plan: Plan) -> Forwarded:
        for admission in plan.admissions:
            self._sampler.admit(admission)
        slots, counts, yields = int32s(plan.entries, 3)
        ends, sampled = counts.cumsum(), yields > 0
        graphed = ends[-1] == len(slots) <= self._graph_limit
        size = self._kernels.graph_size(len(slots)) if graphed else len(slots)
        graph = self._graph(size) if graphed else None
        sampled_slots, changes = slots[sampled], self._slots.changes(plan.admissions, plan.blocks)
        places, values, draw_slots, rows = self._buffer.upload(
            slots, counts, size - len(slots), *changes, [sampled_slots], [ends[sampled] - 1]
        )
        if changes[0]:
            self._slots.words.index_put_([places], values)
        hidden = graph() if graph else self._run_model(self._buffer.view(ends[-1], size))
        logits = self._model.logits(hidden.index_select(0, rows)) if len(sampled_slots) else None
        draws = Draws(draw_slots, self._slots.computed.index_select(0, draw_slots))
        return Forwarded(logits, draws, sampled_slots.tolist())

    def sample(self, step: Forwarded) -> Sampled:
        if step.logits is None:
            return Sampled(step.draws.slots, None, {}, self._kernels.device)
        tokens, sampled = self._sampler.sample(step.logits, step.draws, step.host_slots)
        self._slots.append(step.draws, tokens)
        return sampled

    def graph_sizes(self) -> list[int]:
        return sorted({self._kernels.graph_size(tokens + 1) for tokens in range(self._graph_limit)})

    def _graph(self, size: int) -> Callable[[], Tensor]:
        if size not in self._graphs:
            self._buffer.upload(NOTHING, NOTHING, size)  # all padding, so that running it changes nothing
            inputs = self._buffer.view(size, size)
            self._graphs[size] = self._kernels.capture(lambda: self._run_model(inputs))
        return self._graphs[size]

    def _run_model(self, inputs: Inputs) -> Tensor:
        state = self._slots
        positions = state.computed.index_select(0, inputs.token_slots).add_(inputs.offsets)
        ids = state.sequences.tokens[inputs.token_slots, positions]
        state.computed.index_add_(0, inputs.slots, inputs.counts)
        batches = [Batch(positions, inputs.token_slots, inputs.starts, table) for table in state.block_tables]
        return self._model.hidden_states(ids, batches)
