"""Runs plans on one device. Nothing here waits for the device, so a step can be queued behind the one before."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from greenroom.config import EngineConfig
from greenroom.kernels.interface import Draws, Kernels
from greenroom.messages import ModelInfo, Plan
from greenroom.models.model import Model
from greenroom.models.team import Team
from greenroom.runner.copies import upload
from greenroom.runner.drafter import Drafter
from greenroom.runner.inputs import Rows, places_within
from greenroom.runner.passes import Load, Passes
from greenroom.runner.pooler import Pooled, passing_blocks, pool
from greenroom.runner.sampler import Sampled, Sampler
from greenroom.runner.scores import PromptScorer
from greenroom.runner.slots import Slots, int32s


class Forwarded(NamedTuple):
    """A step between its forward pass and its sampling."""

    logits: Tensor | None
    draws: Draws
    host_slots: list[int]  # by row of logits
    masked: bool  # the earlier steps' results must be taken before it is sampled


class Runner:
    def __init__(
        self, config: EngineConfig, info: ModelInfo, kernels: Kernels, team: Team, model: Model, draft: Model | None
    ) -> None:
        self._config, self._info, self._kernels, self._team, self._model = config, info, kernels, team, model
        self._slots = slots = Slots(config, info, kernels.device)
        self._passes = Passes(config, kernels, team, slots, model, replayed=not info.pooling)
        self._draft_passes = draft and Passes(config, kernels, team, slots, draft, replayed=True)
        self._drafter = draft and self._draft_passes and Drafter(kernels, slots, draft, self._draft_passes)
        self._scorer = PromptScorer(kernels, model, slots.sequences.tokens, config.max_num_seqs)
        self._sampler = Sampler(kernels, info, slots, self._scorer.open)
        # Each cache group's layers.
        self.caches = [
            [layer for one in (model, draft) if one for layer in one.caches[group]]
            for group in range(len(info.cache_groups))
        ]
        self._adapted = np.zeros(config.max_num_seqs, bool)

    def capture_graphs(self) -> None:
        """All of them now, rather than each when a step first needs it."""
        self._passes.capture_all()
        if self._draft_passes:
            self._draft_passes.capture_all()

    def forward(self, plan: Plan, loads: list[Load] | None = None) -> Forwarded:
        """`loads` are those of the ranks that step together, if they differ."""
        team, pooling = self._team, self._info.pooling
        self._admit(plan)
        slots, counts, yields = int32s(plan.entries, 3)
        blocks = plan.blocks if self._info.cache_groups else passing_blocks(slots, counts, self._config.block_size)
        changes = self._slots.changes(plan, blocks)
        if self._drafter:
            if changes[0]:
                self._slots.change(
                    *(upload(np.concatenate(own, dtype=np.int32), self._kernels.device) for own in changes)
                )
            self._drafter.draft(slots, counts, yields)
            changes = [], []
        sampled_slots, from_end = slots.repeat(yields), yields.repeat(yields) - 1 - places_within(yields)
        prepared, (places, values, draw_slots, behind, rows) = self._passes.prepare(
            Rows(slots, 0 * slots, counts, counts),
            loads or [Load.of(counts, yields)] * team.ranks.size,
            self._is_adapted(slots),
            *changes, [sampled_slots], [from_end], [counts.cumsum().repeat(yields) - 1 - from_end],
            uncached={admission.slot for admission in plan.admissions if not admission.computed},
        )  # fmt: skip
        if changes[0]:
            self._slots.change(places, values)
        wants_all = self._scorer.busy or pooling
        hidden = self._passes.run(prepared, None if wants_all else rows)
        host_slots = sampled_slots.tolist() if team.stages.last else []
        if wants_all and team.stages.last:
            self._scorer.score(hidden, slots, counts)
            inputs = prepared.inputs
            hidden = pool(pooling, hidden, inputs.starts, rows) if pooling and inputs else hidden.index_select(0, rows)
        logits = self._model.head(hidden) if host_slots else None
        draws = Draws(draw_slots, self._slots.computed.index_select(0, draw_slots).sub_(behind))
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
        return sampled or Sampled([step.draws.slots[:0]], device, [], {}, set())

    def _admit(self, plan: Plan) -> None:
        for admission in plan.admissions:
            if self._model.adapters and admission.adapter:
                self._model.adapters.load(admission.adapter_slot, f"{self._info.adapter_folder}/{admission.adapter}")
            self._adapted[admission.slot] = bool(admission.adapter)
            if self._team.stages.last:
                self._scorer.admit(admission)
            if self._team.samples:
                self._sampler.admit(admission)

    def _is_adapted(self, slots: np.ndarray) -> bool:
        """On a GPU all graphs are captured at the start, so there is one kind."""
        on_gpu = self._kernels.device.type != "cpu"
        return bool(self._model.adapters) and (on_gpu or bool(self._adapted[slots].any()))

    def _share_draws(self, draws: Draws) -> None:
        tokens, computed = self._slots.sequences.tokens, self._slots.computed
        news = torch.stack([tokens[draws], computed[draws.slots]])
        self._team.tensor.follow_first(news)
        tokens[draws], computed[draws.slots] = news
