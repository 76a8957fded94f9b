"""For models that give one vector for a prompt."""

import numpy as np
import torch
from torch import Tensor

from greenroom.messages import Extra, Pooling, Result
from greenroom.runner.copies import Download
from greenroom.runner.inputs import places_within


def passing_blocks(slots: np.ndarray, counts: np.ndarray, block_size: int) -> bytes:
    """Block table entries for sequences that are whole in this step, and that the scheduler gives none."""
    blocks = -(-counts // block_size)
    numbers, indices = np.arange(blocks.sum()), places_within(blocks)
    return np.stack([0 * numbers, slots.repeat(blocks), indices, 1 + numbers], axis=1).astype(np.int32).tobytes()


def pool(pooling: Pooling, hidden: Tensor, starts: Tensor, last_rows: Tensor) -> Tensor:
    if pooling.kind == "mean":
        return torch.segment_reduce(hidden.float(), "mean", offsets=starts, unsafe=True)
    return hidden.index_select(0, starts[:-1] if pooling.kind == "cls" else last_rows)


class Pooled(Download):
    def result(self) -> Result:
        """A sequence ends with one token that means nothing."""
        (vectors,) = self.wait()
        extras = {row: Extra(vector=vector.tobytes()) for row, vector in enumerate(vectors.numpy())}
        return Result([[0]] * len(extras), {}, extras=extras)
