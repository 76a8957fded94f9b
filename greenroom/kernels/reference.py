"""The kernels in plain torch: slow, short and obvious. They define the right answer for the other back ends."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from greenroom.kernels.interface import Activation, Batch, Kernels, Matrix, Scores, Sequences

WORD = 0xFFFFFFFF


def _mix(word: Tensor) -> Tensor:
    """A 32-bit bijection in which every input bit reaches every output bit (MurmurHash3's final step)."""
    word = ((word ^ word >> 16) * 0x85EBCA6B) & WORD
    word = ((word ^ word >> 13) * 0xC2B2AE35) & WORD
    return word ^ word >> 16


def gumbel_noise(seed: Tensor, position: Tensor, ids: Tensor) -> Tensor:
    """A pure function of its int64 arguments, so that a draw does not depend on where or when it is made."""
    inner = _mix(_mix((seed & WORD) ^ 0x9E3779B9) ^ position)
    outer = _mix(_mix((seed >> 32 & WORD) ^ 0x7F4A7C15) ^ _mix(position) ^ (seed & WORD))
    uniform = (_mix(_mix(ids ^ inner) ^ outer).double() + 0.5) / 2**32
    # Small values win, since that is where a float32 implementation has its precision.
    return -torch.log(-torch.log1p(-uniform))


class ReferenceKernels(Kernels):
    def pack(self, weight: Tensor, gated: bool = False) -> Tensor:
        return weight

    def embed(self, ids: Tensor, matrix: Matrix) -> Tensor:
        return matrix.packed[ids].float()

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return functional.linear(x, matrix.packed.float(), matrix.bias)

    def gated_linear(self, x: Tensor, matrix: Matrix, activation: Activation) -> Tensor:
        gate, up = self.linear(x, matrix).chunk(2, dim=-1)
        return up * (functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh"))

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
        if update is not None:
            residual += update
        return functional.rms_norm(residual, weight.shape, weight, epsilon)

    def new_cache(self, blocks: int, block_size: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(blocks, block_size, 2, kv_heads, head_size, dtype=dtype, device=self.device)

    def rotate_and_store(self, qkv: Tensor, rotations: Tensor, cache: Tensor, batch: Batch, heads: int) -> Tensor:
        _, block_size, _, kv_heads, head_size = cache.shape
        queries, keys, values = qkv.unflatten(1, (-1, head_size)).split([heads, kv_heads, kv_heads], dim=1)
        cos, sin = rotations[batch.positions, None].chunk(2, dim=-1)

        def rotate(x: Tensor) -> Tensor:
            low, high = x.chunk(2, dim=-1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

        blocks = batch.block_table[batch.slots, batch.positions // block_size]
        cache[blocks, batch.positions % block_size] = torch.stack([rotate(keys), values], dim=1).to(cache.dtype)
        return rotate(queries).flatten(1)

    def attend(self, queries: Tensor, cache: Tensor, batch: Batch, heads: int, scale: float, window: int) -> Tensor:
        block_size, outputs = cache.shape[1], []
        for start, end in pairwise(batch.starts.tolist()):
            positions = batch.positions[start:end, None]
            first = max(0, int(positions[0]) - window + 1) if window else 0
            context = torch.arange(first, int(positions[-1]) + 1, device=self.device)
            blocks = batch.block_table[batch.slots[start], context // block_size]
            keys, values = cache[blocks, context % block_size].float().permute(1, 2, 0, 3)
            visible = context <= positions
            if window:
                visible &= context > positions - window
            own = queries[start:end].unflatten(1, (heads, -1)).transpose(0, 1)
            mixed = functional.scaled_dot_product_attention(own, keys, values, visible, scale=scale, enable_gqa=True)
            outputs.append(mixed.transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def penalize(self, logits: Tensor, slots: Tensor, sequences: Sequences) -> None:
        for row, slot in zip(logits, slots.tolist(), strict=True):
            tokens = sequences.tokens[slot, : sequences.length[slot]]
            seen, penalty = tokens.unique(), sequences.repetition_penalty[slot]
            row[seen] = torch.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
            counts = tokens[sequences.prompt_length[slot] :].bincount(minlength=len(row))
            row -= sequences.frequency_penalty[slot] * counts + sequences.presence_penalty[slot] * (counts > 0)

    def sample(self, logits: Tensor, slots: Tensor, sequences: Sequences) -> Tensor:
        ids, drawn = torch.arange(logits.shape[1], device=self.device), []
        for row, slot in zip(logits.double(), slots.tolist(), strict=True):
            if sequences.temperature[slot] > 0:
                row = (row - row.max()) / sequences.temperature[slot]
                row[row.exp() < sequences.min_p[slot]] = -torch.inf
                ranked = row.sort(descending=True).values
                if sequences.top_k[slot] > 0:
                    ranked[ranked < ranked[: sequences.top_k[slot]][-1]] = -torch.inf
                if sequences.top_p[slot] < 1:
                    shares = ranked.softmax(0)
                    ranked[shares.cumsum(0) - shares >= sequences.top_p[slot]] = -torch.inf
                row[row < ranked.nan_to_num(neginf=0).min()] = -torch.inf
                row += gumbel_noise(sequences.seed[slot], sequences.length[slot].long(), ids)
            drawn.append(row.argmax())
        return torch.stack(drawn).int()

    def score(self, logits: Tensor, tokens: Tensor, count: int) -> Scores:
        chosen, logprobs = tokens.long()[:, None], logits.log_softmax(-1)
        rank = (logits > logits.gather(1, chosen)).sum(-1) + 1
        top = logits.argsort(dim=-1, descending=True, stable=True)[:, :count]
        return Scores(logprobs.gather(1, chosen)[:, 0], rank.int(), top.int(), logprobs.gather(1, top))
