"""A model's forward passes: as graphs for decoding steps and small mixed ones, and kernel by kernel for the rest."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from greenroom.config import EngineConfig
from greenroom.kernels.interface import Batch, Kernels, Prompt, Step
from greenroom.models.model import Model
from greenroom.models.team import Team
from greenroom.runner.inputs import InputBuffer, Inputs, Rows
from greenroom.runner.slots import Slots

NO_ROWS = Rows(*[np.zeros(0, np.int32)] * 4)
MOST_GRAPH_TOKENS = 512  # past this, launching the kernels one by one costs little
LEAST_MIXED_GRAPH_TOKENS = 16
MOST_GRAPH_PROMPTS = 8  # each makes attention's grid larger, whether or not a step has it
PROBE_TOKENS = 12  # enough to count as a prompt, and all within one block


class Load(NamedTuple):
    """One rank's step."""

    tokens: int
    prefills: bool
    prompts: int = 0  # sequences with several tokens, drafts included

    @classmethod
    def of(cls, counts: np.ndarray, yields: np.ndarray) -> Self:
        tokens = int(counts.sum())
        if tokens == len(counts):
            return cls(tokens, False)
        prefills = bool((counts > np.maximum(yields, 1)).any())
        return cls(tokens, prefills, prompts=int(np.count_nonzero(counts > 1)))


class GraphKey(NamedTuple):
    """A graph has as many sequences as tokens. In a mixed one, some have several tokens and others none."""

    tokens: int
    mixed: bool
    adapted: bool


class Pass(NamedTuple):
    """One whose inputs are on the device."""

    inputs: Inputs | None  # None for a graph
    tokens: int  # padding included
    adapted: bool
    graph: GraphKey | None = None
    uncached: Sequence[Prompt] = ()


class Passes:
    def __init__(
        self, config: EngineConfig, kernels: Kernels, team: Team, slots: Slots, model: Model, replayed: bool
    ) -> None:
        self._kernels, self._team, self._slots, self._model = kernels, team, slots, model
        eager = config.enforce_eager or config.profile_steps or not (replayed and model.replayable)
        self._decoding_limit = 0 if eager else min(config.max_num_seqs, MOST_GRAPH_TOKENS)
        self._mixed_limit = 0 if eager else min(config.max_num_batched_tokens, kernels.mixed_graph_tokens)
        sequences = max([config.max_num_seqs, *(key.tokens for key in self._graph_keys(False))])
        tokens = max(config.max_num_batched_tokens, sequences)
        self._buffer = InputBuffer(tokens, sequences, slots.spare, kernels.device)
        if not team.stages.first:
            self._stream = torch.zeros(tokens, model.width, device=kernels.device)
        self._graphs: dict[GraphKey, Step] = {}

    def capture_all(self) -> None:
        """The largest come first, so that the rest fit in their memory."""
        for key in sorted(self._graph_keys(bool(self._model.adapters)), reverse=True):
            self._team.step_tokens[:] = [key.tokens] * self._team.ranks.size
            self._capture(key)

    def prepare(
        self, rows: Rows, loads: list[Load], adapted: bool, *others: list[np.ndarray], uncached: Collection[int] = ()
    ) -> tuple[Pass, list[Tensor]]:
        """`loads` are those of the ranks that step together; an idle one runs padding. `others` go up in one copy.

        `uncached` are slots that have nothing computed yet.
        """
        team = self._team
        key = self._graph_for(loads, adapted)
        team.step_tokens[:] = (key.tokens if key else max(1, load.tokens) for load in loads)
        tokens = team.step_tokens[team.ranks.index]
        padding = tokens - loads[team.ranks.index].tokens
        if key is None:
            uploaded = self._buffer.upload(rows, padding, *others)
            inputs = self._buffer.view(tokens, len(rows.slots) + padding)
            return Pass(inputs, tokens, adapted, uncached=rows.prompts_of(uncached)), uploaded
        if key not in self._graphs:
            self._capture(key)
        uploaded = self._buffer.upload(rows if key.mixed else rows.apart(), padding, *others, sequences=tokens)
        return Pass(None, tokens, adapted, key), uploaded

    def run(self, prepared: Pass, picked: Tensor | None = None) -> Tensor:
        """The last stage's result is the hidden states of the `picked` rows, or of all."""
        stages = self._team.stages
        if not stages.first:
            stages.take_over(self._stream[: prepared.tokens])
        # If the model picks the rows itself, it saves the last layer's work on the others.
        model_picks = not prepared.graph and stages.last and self._team.ranks.size == 1
        if prepared.graph:
            hidden = self._graphs[prepared.graph]()
        else:
            assert prepared.inputs
            own_picks = picked if model_picks else None
            hidden = self._run_model(prepared.inputs, prepared.adapted, own_picks, prepared.uncached)
        if not stages.last:
            stages.pass_on(hidden)
        return hidden if model_picks or picked is None else hidden.index_select(0, picked)

    def _graph_for(self, loads: list[Load], adapted: bool) -> GraphKey | None:
        tokens = max(load.tokens for load in loads)
        if tokens <= self._decoding_limit and not any(load.prefills for load in loads):
            return self._key(tokens, False, adapted)
        if tokens <= self._mixed_limit and all(load.prompts <= MOST_GRAPH_PROMPTS for load in loads):
            return self._key(tokens, True, adapted)
        return None

    def _graph_keys(self, adapted: bool) -> set[GraphKey]:
        limits = {False: self._decoding_limit, True: self._mixed_limit}
        return {self._key(tokens, mixed, adapted) for mixed in limits for tokens in range(1, limits[mixed] + 1)}

    def _key(self, tokens: int, mixed: bool, adapted: bool) -> GraphKey:
        least = LEAST_MIXED_GRAPH_TOKENS if mixed else 1
        return GraphKey(self._kernels.graph_size(max(least, tokens)), mixed, adapted)

    def _capture(self, key: GraphKey) -> None:
        self._buffer.upload(NO_ROWS, key.tokens)  # all padding, so that running it changes nothing
        inputs = self._buffer.view(key.tokens, key.tokens)
        step = partial(self._run_model, inputs, key.adapted, most_prompts=MOST_GRAPH_PROMPTS if key.mixed else 0)
        self._graphs[key] = self._kernels.capture(step, partial(self._upload_probe, key))

    def _upload_probe(self, key: GraphKey) -> None:
        """Inputs that differ from padding, and change nothing either: further tokens of the padding's own sequence."""
        spare_tokens = self._slots.sequences.tokens[self._slots.spare]
        count = min(PROBE_TOKENS if key.mixed else 1, len(spare_tokens) - 1)
        # Each graph gets another token than the last, or one that stored no keys would find the right ones there.
        spare_tokens[1 : 1 + count].fill_(1 + len(self._graphs) % 2)
        rows = Rows(*(np.array([field]) for field in (self._slots.spare, 1, count, 0)))
        self._buffer.upload(rows, key.tokens - count, sequences=key.tokens)
        if not self._team.stages.first:  # each run overwrites it
            self._stream[: key.tokens] = torch.arange(self._model.width, device=self._kernels.device).sin()

    def _run_model(
        self,
        inputs: Inputs,
        adapted: bool,
        picked: Tensor | None = None,
        uncached: Sequence[Prompt] = (),
        most_prompts: int = 0,
    ) -> Tensor:
        state, first = self._slots, self._team.stages.first
        positions = state.computed.index_select(0, inputs.token_slots).add_(inputs.offsets)
        given = state.sequences.tokens[inputs.token_slots, positions] if first else self._stream[: len(positions)]
        state.computed.index_add_(0, inputs.slots, inputs.counts)
        if adapters := self._model.adapters:
            adapters.choose(state.adapters.index_select(0, inputs.token_slots) - 1 if adapted else None)
        batches = [
            Batch(positions, inputs.token_slots, inputs.starts, table, uncached, most_prompts)
            for table in state.block_tables
        ]
        return self._model.hidden_states(given, batches, picked)
