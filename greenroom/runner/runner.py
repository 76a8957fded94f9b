"""Runs plans on one device. Nothing here waits for the device, so a step can be queued behind the one before."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from greenroom.config import EngineConfig
from greenroom.kernels.interface import Batch, Draws, Kernels
from greenroom.messages import ModelInfo, Plan
from greenroom.models.model import Model
from greenroom.runner.inputs import InputBuffer, Inputs
from greenroom.runner.pooler import Pooled, passing_blocks, pool
from greenroom.runner.sampler import Sampled, Sampler
from greenroom.runner.scores import PromptScorer
from greenroom.runner.slots import Slots, int32s

NOTHING = np.zeros(0, np.int32)
MOST_GRAPH_TOKENS = 512  # past this, launching the kernels one by one costs little


class Forwarded(NamedTuple):
    """A step between its forward pass and its sampling."""

    logits: Tensor | None
    draws: Draws
    host_slots: list[int]
    masked: bool  # the earlier steps' results must be taken before it is sampled


class Runner:
    def __init__(self, config: EngineConfig, info: ModelInfo, kernels: Kernels, model: Model) -> None:
        self._config, self._info, self._kernels, self._model = config, info, kernels, model
        self._slots = Slots(config, info, kernels.device)
        eager = config.enforce_eager or config.profile_steps or info.pooling
        self._graph_limit = 0 if eager else min(config.max_num_seqs, MOST_GRAPH_TOKENS)
        sequences = max(config.max_num_seqs, kernels.graph_size(max(1, self._graph_limit)))
        tokens = max(config.max_num_batched_tokens, sequences)
        self._buffer = InputBuffer(tokens, sequences, self._slots.spare, kernels.device)
        self._scorer = PromptScorer(kernels, model, self._slots.sequences.tokens, config.max_num_seqs)
        self._sampler = Sampler(kernels, info, self._slots, self._scorer.open)
        self._graphs: dict[int, Callable[[], Tensor]] = {}

    def forward(self, plan: Plan) -> Forwarded:
        for admission in plan.admissions:
            self._sampler.admit(admission)
            self._scorer.admit(admission)
        slots, counts, yields = int32s(plan.entries, 3)
        ends, sampled = counts.cumsum(), yields > 0
        graphed = ends[-1] == len(slots) <= self._graph_limit
        size = self._kernels.graph_size(len(slots)) if graphed else len(slots)
        if graphed and size not in self._graphs:
            self._capture(size)
        blocks = plan.blocks if self._info.cache_groups else passing_blocks(slots, counts, self._config.block_size)
        sampled_slots, changes = slots[sampled], self._slots.changes(plan.admissions, blocks)
        places, values, draw_slots, rows = self._buffer.upload(
            slots, counts, size - len(slots), *changes, [sampled_slots], [ends[sampled] - 1]
        )
        if changes[0]:
            self._slots.words.index_put_([places], values)
        pooling, inputs = self._info.pooling, None if graphed else self._buffer.view(ends[-1], size)
        if inputs and not (self._scorer.open or pooling):
            hidden = self._run_model(inputs, rows)
        else:
            hidden = self._run_model(inputs) if inputs else self._graphs[size]()
            if self._scorer.open:
                self._scorer.score(hidden, slots, counts)
            hidden = pool(pooling, hidden, inputs.starts, rows) if pooling and inputs else hidden.index_select(0, rows)
        host_slots = sampled_slots.tolist()
        logits = self._model.head(hidden) if host_slots else None
        draws = Draws(draw_slots, self._slots.computed.index_select(0, draw_slots))
        return Forwarded(logits, draws, host_slots, self._sampler.has_masks(host_slots))

    def sample(self, step: Forwarded) -> Sampled | Pooled:
        if step.logits is None:
            return Sampled([step.draws.slots], self._kernels.device, {}, [])
        if self._info.pooling:
            return Pooled([step.logits], self._kernels.device)
        return self._sampler.sample(step.logits, step.draws, step.host_slots)

    def graph_sizes(self) -> list[int]:
        return sorted({self._kernels.graph_size(tokens + 1) for tokens in range(self._graph_limit)})

    def _capture(self, size: int) -> None:
        self._buffer.upload(NOTHING, NOTHING, size)  # all padding, so that running it changes nothing
        inputs = self._buffer.view(size, size)
        self._graphs[size] = self._kernels.capture(lambda: self._run_model(inputs))

    def _run_model(self, inputs: Inputs, rows: Tensor | None = None) -> Tensor:
        state = self._slots
        positions = state.computed.index_select(0, inputs.token_slots).add_(inputs.offsets)
        ids = state.sequences.tokens[inputs.token_slots, positions]
        state.computed.index_add_(0, inputs.slots, inputs.counts)
        batches = [Batch(positions, inputs.token_slots, inputs.starts, table) for table in state.block_tables]
        return self._model.hidden_states(ids, batches, rows)
