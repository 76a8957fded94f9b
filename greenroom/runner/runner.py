"""Runs plans on one device."""

import time
from array import array
from typing import NamedTuple

from torch import Tensor

from greenroom.config import EngineConfig
from greenroom.kernels.interface import Batch, Kernels
from greenroom.messages import Admission, ModelInfo, Plan, Result
from greenroom.models.llama import Llama
from greenroom.runner.inputs import InputBuffer, Inputs
from greenroom.runner.sampler import Sampler
from greenroom.runner.slots import Slots, int32s
from greenroom.sampling import SamplingParams


class Forwarded(NamedTuple):
    """A step between its forward pass and its sampling."""

    started: float
    logits: Tensor | None
    slots: Tensor
    host_slots: list[int]


class Runner:
    def __init__(self, config: EngineConfig, info: ModelInfo, kernels: Kernels, model: Llama) -> None:
        self._model = model
        self._slots = Slots(config, info, kernels.device)
        self._buffer = InputBuffer(config.max_num_batched_tokens, config.max_num_seqs, kernels.device)
        self._sampler = Sampler(kernels, self._slots.sequences)

    def forward(self, plan: Plan) -> Forwarded:
        started = time.perf_counter()
        for admission in plan.admissions:
            self._slots.admit(admission)
            self._sampler.admit(admission)
        self._slots.set_blocks(plan.blocks)
        slots, counts, yields = int32s(plan.entries, 3)
        sampled = yields > 0
        inputs = self._buffer.upload(slots, counts, sampled)
        return Forwarded(started, self._run_model(inputs), inputs.sampled_slots, slots[sampled].tolist())

    def sample(self, step: Forwarded) -> Result:
        if step.logits is None:
            return Result([], {}, time.perf_counter() - step.started)
        tokens, logprobs = self._sampler.sample(step.logits, step.slots, step.host_slots)
        self._slots.append(step.slots, tokens)
        return Result(tokens[:, None].tolist(), logprobs, time.perf_counter() - step.started)

    def warm_up(self) -> None:
        """Call every kernel once. The block tables are still empty, so only the null block is written."""
        params = SamplingParams(top_p=0.9, repetition_penalty=1.1, logprobs=1)
        admission = Admission(0, 0, False, array("i", [0]).tobytes(), 1, 0, 0, params, [])
        self.sample(self.forward(Plan([admission], b"", array("i", [0, 1, 1]).tobytes())))

    def _run_model(self, inputs: Inputs) -> Tensor | None:
        """Reads no value on the host."""
        state = self._slots
        positions = state.computed.index_select(0, inputs.token_slots) + inputs.offsets
        ids = state.sequences.tokens[inputs.token_slots, positions]
        state.computed.index_add_(0, inputs.slots, inputs.counts)
        batches = [Batch(positions, inputs.token_slots, inputs.starts, table) for table in state.block_tables]
        hidden = self._model.hidden_states(ids, batches)
        return self._model.logits(hidden.index_select(0, inputs.sampled_rows)) if len(inputs.sampled_rows) else None
