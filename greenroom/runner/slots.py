"""Each running sequence's state, on the device, where the next step can read it without the host's help."""

import numpy as np
import torch
from torch import Tensor

from greenroom.config import EngineConfig
from greenroom.kernels.interface import Sequences
from greenroom.messages import Admission, ModelInfo


def int32s(data: bytes, columns: int) -> np.ndarray:
    """A flat array of records, as one row per field."""
    return np.frombuffer(data, np.int32).reshape(-1, columns).T.copy()


class Slots:
    def __init__(self, config: EngineConfig, info: ModelInfo, device: torch.device) -> None:
        count, blocks = config.max_num_seqs, -(-info.max_len // config.block_size)
        self._device, self._vocab_size = device, info.vocab_size
        self._integers = torch.zeros(4, count, dtype=torch.int32, device=device)
        self._floats = torch.zeros(6, count, dtype=torch.float32, device=device)
        self.computed, length, prompt_length, top_k = self._integers
        tokens = torch.empty(count, info.max_len, dtype=torch.int32, device=device)
        seed = torch.zeros(count, dtype=torch.int64, device=device)
        self.sequences = Sequences(tokens, length, prompt_length, seed, top_k, *self._floats)
        self.block_tables = torch.zeros(len(info.cache_groups), count, blocks, dtype=torch.int32, device=device)

    def admit(self, admission: Admission) -> None:
        slot, params, (tokens,) = admission.slot, admission.params, int32s(admission.tokens, 1)
        top_k = params.top_k if 0 < params.top_k < self._vocab_size else 0
        self.sequences.tokens[slot, : len(tokens)] = torch.from_numpy(tokens)
        self.sequences.seed[slot] = admission.seed
        self._integers[:, slot] = torch.tensor([admission.computed, len(tokens), admission.prompt_length, top_k])
        top_p = max(params.top_p, 1e-30)  # it must stay positive as a float32
        penalties = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
        self._floats[:, slot] = torch.tensor([params.temperature, top_p, params.min_p, *penalties])

    def set_blocks(self, changes: bytes) -> None:
        if changes:
            groups, slots, indices, blocks = torch.from_numpy(int32s(changes, 4)).to(self._device)
            self.block_tables[groups, slots, indices] = blocks

    def append(self, slots: Tensor, tokens: Tensor) -> None:
        lengths = self.sequences.length.index_select(0, slots)
        self.sequences.tokens[slots, lengths] = tokens
        self.sequences.length[slots] = lengths + 1
