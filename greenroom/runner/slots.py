"""Each running sequence's state, on the device, where the next step can read it without the host's help."""

from typing import Any

import numpy as np
import torch

from greenroom.config import EngineConfig
from greenroom.errors import ConfigError
from greenroom.kernels.interface import Sequences
from greenroom.messages import ModelInfo, Plan

INTEGERS, FLOATS = 4, 6


def int32s(data: bytes, columns: int) -> np.ndarray:
    """A flat array of records, as one row per field."""
    return np.frombuffer(data, np.int32).reshape(-1, columns).T


class Slots:
    """It is all one array of words, so that any change is a list of places and values."""

    def __init__(self, config: EngineConfig, info: ModelInfo, device: torch.device) -> None:
        self.spare = config.max_num_seqs  # for padding: it stays at position 0, and its table leads to the null block
        self._count, self._blocks = self.spare + 1, -(-info.max_len // config.block_size)
        self._vocab_size, self._max_len = info.vocab_size, info.max_len
        groups = len(info.cache_groups) or 1
        widths = 2, INTEGERS, FLOATS, groups * self._blocks, info.max_len
        _, self._scalars_at, _, self._tables_at, self._tokens_at, size = np.cumsum([0, *widths]) * self._count
        if size >= 2**31:
            raise ConfigError("--max-num-seqs times --max-model-len must be under two billion; lower one of them")
        self.words = torch.from_numpy(np.zeros(size, np.int32)).to(device)  # numpy's pages are taken only when used
        seed, integers, floats, tables, tokens = self.words.split([width * self._count for width in widths])
        self.computed, prompt_length, top_k, self.adapters = integers.view(INTEGERS, -1)  # slots from 1; 0 is none
        self.block_tables = tables.view(groups, self._count, self._blocks).unbind()
        self.sequences = Sequences(
            tokens.view(self._count, -1), prompt_length, seed.view(torch.int64), top_k,
            *floats.view(torch.float32).view(FLOATS, -1),
        )  # fmt: skip

    def changes(self, plan: Plan, blocks: bytes) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Places in `words`, and their new values, in pieces."""
        places, values = list[np.ndarray](), list[np.ndarray]()
        for admission in plan.admissions:
            slot, params, (tokens,) = admission.slot, admission.params, int32s(admission.tokens, 1)
            top_k = params.top_k if 0 < params.top_k < self._vocab_size else 0
            top_p = max(params.top_p, 1e-30)  # it must stay positive as a float32
            penalties = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
            places += (
                np.arange(2 * slot, 2 * slot + 2),
                np.arange(self._scalars_at + slot, self._tables_at, self._count),
                np.arange(len(tokens)) + self.token_place(slot),
            )
            values += (
                np.array([admission.seed], np.int64).view(np.int32),
                np.array([admission.computed, admission.prompt_length, top_k, admission.adapter_slot + 1], np.int32),
                np.array([params.temperature, top_p, params.min_p, *penalties], np.float32).view(np.int32),
                tokens,
            )
        if blocks:
            groups, slots, indices, numbers = int32s(blocks, 4)
            places.append(self._tables_at + (groups * self._count + slots) * self._blocks + indices)
            values.append(numbers)
        if plan.computed:
            slots, counts = int32s(plan.computed, 2)
            places.append(self._scalars_at + slots)
            values.append(counts)
        if plan.tokens:
            slots, positions, tokens = int32s(plan.tokens, 3)
            places.append(self.token_place(slots) + positions)
            values.append(tokens)
        return places, values

    def change(self, places: torch.Tensor, values: torch.Tensor) -> None:
        self.words.index_put_([places], values)

    def token_place(self, slot: Any) -> Any:
        return self._tokens_at + slot * self._max_len
