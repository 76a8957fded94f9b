"""Runs plans on one device. Nothing here waits for the device, so a step can be queued behind the one before."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from greenroom.config import EngineConfig
from greenroom.kernels.interface import Batch, Draws, Kernels
from greenroom.messages import ModelInfo, Plan
from greenroom.models.model import Model
from greenroom.models.team import Team
from greenroom.runner.inputs import InputBuffer, Inputs
from greenroom.runner.pooler import Pooled, passing_blocks, pool
from greenroom.runner.sampler import Sampled, Sampler
from greenroom.runner.scores import PromptScorer
from greenroom.runner.slots import Slots, int32s

NOTHING = np.zeros(0, np.int32)
MOST_GRAPH_TOKENS = 512  # past this, launching the kernels one by one costs little


class Load(NamedTuple):
    tokens: int
    sequences: int


class Forwarded(NamedTuple):
    """A step between its forward pass and its sampling."""

    logits: Tensor | None
    draws: Draws
    host_slots: list[int]
    masked: bool  # the earlier steps' results must be taken before it is sampled


class Runner:
    def __init__(self, config: EngineConfig, info: ModelInfo, kernels: Kernels, team: Team, model: Model) -> None:
        self._config, self._info, self._kernels, self._team, self._model = config, info, kernels, team, model
        self._slots = Slots(config, info, kernels.device)
        eager = config.enforce_eager or config.profile_steps or info.pooling or not model.replayable
        self._graph_limit = 0 if eager else min(config.max_num_seqs, MOST_GRAPH_TOKENS)
        sequences = max(config.max_num_seqs, kernels.graph_size(max(1, self._graph_limit)))
        tokens = max(config.max_num_batched_tokens, sequences)
        self._buffer = InputBuffer(tokens, sequences, self._slots.spare, kernels.device)
        if not team.stages.first:
            self._stream = torch.zeros(tokens, model.width, device=kernels.device)
        self._scorer = PromptScorer(kernels, model, self._slots.sequences.tokens, config.max_num_seqs)
        self._sampler = Sampler(kernels, info, self._slots, self._scorer.open)
        self._graphs: dict[int, Callable[[], Tensor]] = {}

    def forward(self, plan: Plan, loads: list[Load] | None = None) -> Forwarded:
        """`loads` are those of the ranks that step together, if they differ. An idle one runs padding alone."""
        team, pooling = self._team, self._info.pooling
        for admission in plan.admissions if team.stages.last else ():
            self._scorer.admit(admission)
            if team.samples:
                self._sampler.admit(admission)
        slots, counts, yields = int32s(plan.entries, 3)
        tokens, sampled = int(counts.sum()), yields > 0
        graph, padding = self._shape(loads or [Load(tokens, len(slots))] * team.ranks.size)
        blocks = plan.blocks if self._info.cache_groups else passing_blocks(slots, counts, self._config.block_size)
        sampled_slots, changes = slots[sampled], self._slots.changes(plan, blocks)
        places, values, draw_slots, rows = self._buffer.upload(
            slots, counts, padding, *changes, [sampled_slots], [counts.cumsum()[sampled] - 1]
        )
        if changes[0]:
            self._slots.words.index_put_([places], values)
        if not team.stages.first:
            team.stages.take_over(self._stream[: tokens + padding])
        inputs = None if graph else self._buffer.view(tokens + padding, len(slots) + padding)
        picks_rows = inputs and team.stages.last and team.ranks.size == 1 and not (self._scorer.busy or pooling)
        hidden = self._run_model(inputs, rows if picks_rows else None) if inputs else self._graphs[tokens + padding]()
        host_slots = sampled_slots.tolist()
        if not team.stages.last:
            team.stages.pass_on(hidden)
            host_slots = []
        elif not picks_rows:
            if self._scorer.open:
                self._scorer.score(hidden, slots, counts)
            hidden = pool(pooling, hidden, inputs.starts, rows) if pooling and inputs else hidden.index_select(0, rows)
        logits = self._model.head(hidden) if host_slots else None
        draws = Draws(draw_slots, self._slots.computed.index_select(0, draw_slots))
        return Forwarded(logits, draws, host_slots, self._sampler.has_masks(host_slots))

    def sample(self, step: Forwarded) -> Sampled | Pooled:
        """Only the result of the worker that samples means anything."""
        team, device, sampled = self._team, self._kernels.device, None
        if step.logits is not None:
            if self._info.pooling:
                return Pooled([step.logits], device)
            if team.samples:
                sampled = self._sampler.sample(step.logits, step.draws, step.host_slots)
            if team.tensor.size > 1 and team.stages.size == 1:  # in a pipeline, the next plan tells
                self._share_draws(step.draws)
        return sampled or Sampled([step.draws.slots], device, {}, [])

    def _share_draws(self, draws: Draws) -> None:
        tokens, computed = self._slots.sequences.tokens, self._slots.computed
        news = torch.stack([tokens[draws], computed[draws.slots]])
        self._team.tensor.follow_first(news)
        tokens[draws], computed[draws.slots] = news

    def _shape(self, loads: list[Load]) -> tuple[bool, int]:
        """Whether the step is a graph, which is then ready, and how many tokens of padding it has."""
        team, most = self._team, max(load.sequences for load in loads)
        graph = most <= self._graph_limit and all(load.tokens == load.sequences for load in loads)
        size = self._kernels.graph_size(most)
        team.step_tokens[:] = (size if graph else max(1, load.tokens) for load in loads)
        if graph and size not in self._graphs:
            self._capture(size)
        return graph, team.step_tokens[team.ranks.index] - loads[team.ranks.index].tokens

    def graph_sizes(self) -> list[int]:
        return sorted({self._kernels.graph_size(tokens + 1) for tokens in range(self._graph_limit)})

    def _capture(self, size: int) -> None:
        self._buffer.upload(NOTHING, NOTHING, size)  # all padding, so that running it changes nothing
        inputs = self._buffer.view(size, size)
        self._graphs[size] = self._kernels.capture(lambda: self._run_model(inputs))

    def _run_model(self, inputs: Inputs, rows: Tensor | None = None) -> Tensor:
        state = self._slots
        positions = state.computed.index_select(0, inputs.token_slots).add_(inputs.offsets)
        first = self._team.stages.first
        given = state.sequences.tokens[inputs.token_slots, positions] if first else self._stream[: len(positions)]
        state.computed.index_add_(0, inputs.slots, inputs.counts)
        batches = [Batch(positions, inputs.token_slots, inputs.starts, table) for table in state.block_tables]
        return self._model.hidden_states(given, batches, rows)
