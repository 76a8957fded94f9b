"""For models that give one vector for a prompt."""

import numpy as np
import torch
from torch import Tensor

from greenroom.messages import Extra, Pooling, PoolingMode, Result
from greenroom.runner.copies import Download
from greenroom.runner.inputs import places_within


def passing_blocks(slots: np.ndarray, counts: np.ndarray, block_size: int) -> bytes:
    """Block table entries for sequences that are whole in this step, and that the scheduler gives none."""
    blocks = -(-counts // block_size)
    numbers, indices = np.arange(blocks.sum()), places_within(blocks)
    return np.stack([0 * numbers, slots.repeat(blocks), indices, 1 + numbers], axis=1).astype(np.int32).tobytes()


def pool(pooling: Pooling, hidden: Tensor, starts: Tensor, last_rows: Tensor) -> Tensor:
    """`starts` has each sequence's first row, and then the number of rows."""
    vectors = [
        hidden.index_select(0, last_rows) if mode == "lasttoken" else _reduce(mode, pooling, hidden, starts)
        for mode in pooling.modes
    ]
    return torch.cat([vector.float() for vector in vectors], dim=1) if len(vectors) > 1 else vectors[0]


def _reduce(mode: PoolingMode, pooling: Pooling, hidden: Tensor, starts: Tensor) -> Tensor:
    def over_kept_rows(values: Tensor, reduction: str) -> Tensor:
        return torch.segment_reduce(values, reduction, offsets=bounds, unsafe=True)[1::2]

    ends = starts[1:]
    firsts = torch.minimum(starts[:-1] + pooling.skipped_tokens, ends - 1)
    if mode == "cls":
        return hidden.index_select(0, firsts)
    # Each sequence is two segments: its skipped rows, and then its kept ones.
    bounds = torch.cat([starts[:1], torch.stack([firsts, ends], dim=1).flatten()])
    if mode == "weightedmean":
        rows = torch.arange(len(hidden), dtype=starts.dtype, device=starts.device)
        sequences = torch.searchsorted(ends, rows, right=True)
        weights = (rows + 1 - starts.index_select(0, sequences)).float()[:, None]  # positions, counted from 1
        return over_kept_rows(hidden.float() * weights, "sum") / over_kept_rows(weights, "sum")
    if mode == "mean_sqrt_len_tokens":
        return over_kept_rows(hidden.float(), "sum") / (ends - firsts).float().sqrt()[:, None]
    return over_kept_rows(hidden.float(), mode)


class Pooled(Download):
    def result(self) -> Result:
        """A sequence ends with one token that means nothing."""
        (vectors,) = self.wait()
        extras = {row: Extra(vector=vector.tobytes()) for row, vector in enumerate(vectors.numpy())}
        return Result([[0]] * len(extras), {}, extras=extras)
