"""The kernels in plain torch: slow, short and obvious. They define the right answer for the other back ends."""

from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from greenroom.kernels.interface import Batch, Draws, Groups, Heads, Kernels, Matrix, Norm, Scores, Sequences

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


def activate(x: Tensor, matrix: Matrix) -> Tensor:
    x, up = x.chunk(2, dim=-1) if matrix.gated else (x, x.new_ones(1))
    match matrix.activation:
        case "silu":
            x = functional.silu(x)
        case "gelu" | "gelu_tanh":
            x = functional.gelu(x, approximate="tanh" if matrix.activation == "gelu_tanh" else "none")
        case "clamped_silu":
            x, up = functional.silu(1.702 * x.clamp(max=7)) / 1.702, up.clamp(-7, 7) + 1
    return x * up


class ReferenceKernels(Kernels):
    def __init__(self, device: str = "cpu") -> None:
        self.device = torch.device(device)

    def pack(self, weight: Tensor, gated: bool = False) -> Tensor:
        return weight.to(self.device)

    def embed(self, ids: Tensor, matrix: Matrix) -> Tensor:
        return matrix.packed[ids].float()

    def linear(self, x: Tensor, matrix: Matrix, addend: Tensor | None = None) -> Tensor:
        product = functional.linear(matrix.arranged(x), matrix.packed.float(), matrix.bias)
        return activate(product if addend is None else product + addend, matrix)

    def group(self, choices: Tensor, experts: int) -> Groups:
        keys, order = torch.where((choices >= 0) & (choices < experts), choices, experts).flatten().sort(stable=True)
        return Groups(order.int(), torch.searchsorted(keys, torch.arange(experts + 2, device=self.device)).int())

    def grouped_linear(self, x: Tensor, matrix: Matrix, groups: Groups) -> Tensor:
        x, out = matrix.arranged(x, groups), x.new_zeros(len(groups.order), matrix.width)
        for expert, (start, end) in enumerate(pairwise(groups.starts[:-1].tolist())):
            if start == end:
                continue
            pairs = groups.order[start:end]
            bias = None if matrix.bias is None else matrix.bias[expert]
            own = replace(matrix, packed=matrix.packed[expert], bias=bias, permutation=None)
            out[pairs] = self.linear(x[pairs // (len(out) // len(x))], own)
        return out

    def mix(self, pairs: Tensor, weights: Tensor) -> Tensor:
        return (pairs.unflatten(0, weights.shape) * weights[..., None]).sum(1)

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        if update is not None:
            residual += update
        centered = residual - residual.mean(-1, keepdim=True) if norm.centered else residual
        scaled = functional.rms_norm(centered, norm.weight.shape, norm.weight, norm.epsilon)
        return scaled if norm.bias is None else scaled + norm.bias

    def new_cache(self, blocks: int, block_size: int, heads: Heads, dtype: torch.dtype) -> Tensor:
        shape = blocks, block_size, 1 if heads.latent else 2, heads.kv_heads, heads.head_size
        return torch.empty(shape, dtype=dtype, device=self.device)

    def rotate_and_store(self, qkv: Tensor, heads: Heads, batch: Batch) -> Tensor:
        def prepare(x: Tensor, kind: int) -> Tensor:
            if heads.norms is not None:
                x = functional.rms_norm(x, [heads.head_size], heads.norms[kind], heads.epsilon)
            if heads.rotations is None:
                return x
            cos, sin = heads.rotations[batch.positions, None].chunk(2, dim=-1)
            low, high, rest = x.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], dim=-1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)

        cache, each = heads.cache, qkv.unflatten(1, (-1, heads.head_size))
        queries, keys, values = each.tensor_split([heads.heads, heads.heads + heads.kv_heads], dim=1)
        stored = torch.cat([prepare(keys, 1), values], dim=1).unflatten(1, (-1, heads.kv_heads))
        blocks, most = batch.block_table[batch.slots, batch.positions // cache.shape[1]], torch.finfo(cache.dtype).max
        cache[blocks, batch.positions % cache.shape[1]] = stored.clamp(-most, most).to(cache.dtype)
        return prepare(queries, 0).flatten(1).contiguous()

    def attend(self, queries: Tensor, heads: Heads, batch: Batch) -> Tensor:
        block_size, window, outputs = heads.cache.shape[1], heads.window, []
        for start, end in pairwise(batch.starts.tolist()):
            positions = batch.positions[start:end, None]
            first = positions // window * window if heads.chunked else (positions - window + 1).clamp(min=0)
            first = first if window else 0 * first
            context = torch.arange(int(first[0]), int(positions[-1]) + 1, device=self.device)
            stored = heads.cache[batch.block_table[batch.slots[start], context // block_size], context % block_size]
            stored = stored.float().repeat_interleave(heads.heads // heads.kv_heads, dim=2)
            own = queries[start:end].unflatten(1, (heads.heads, -1))
            scores = torch.einsum("thd,chd->htc", own, stored[:, 0]) * heads.scale
            if heads.softcap:
                scores = heads.softcap * torch.tanh(scores / heads.softcap)
            if heads.causal:
                scores = scores.masked_fill((context < first) | (context > positions), -torch.inf)
            if heads.sinks is not None:
                scores = torch.cat([scores, heads.sinks[:, None, None].expand(-1, len(own), 1)], dim=-1)
            shares = scores.softmax(-1)[..., : len(context)]
            outputs.append(torch.einsum("htc,chd->thd", shares, stored[:, -1]).flatten(1))
        return torch.cat(outputs)

    def forbid(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        ids = torch.arange(logits.shape[1], device=self.device)
        logits[rows] = logits[rows].masked_fill(masks[:, ids // 32] >> ids % 32 & 1 == 0, -torch.inf)

    def penalize(self, logits: Tensor, draws: Draws, sequences: Sequences) -> None:
        for row, slot, length in zip(logits, *draws, strict=True):
            tokens = sequences.tokens[slot, :length]
            seen, penalty = tokens.unique(), sequences.repetition_penalty[slot]
            row[seen] = torch.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
            counts = tokens[sequences.prompt_length[slot] :].bincount(minlength=len(row))
            row -= sequences.frequency_penalty[slot] * counts + sequences.presence_penalty[slot] * (counts > 0)

    def sample(self, logits: Tensor, draws: Draws, sequences: Sequences) -> Tensor:
        ids, drawn = torch.arange(logits.shape[1], device=self.device), []
        for row, slot, length in zip(logits.double(), *draws, strict=True):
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
                row += gumbel_noise(sequences.seed[slot], length.long(), ids)
            drawn.append(row.argmax())
        return torch.stack(drawn).int()

    def score(self, logits: Tensor, tokens: Tensor, count: int) -> Scores:
        chosen, logprobs = tokens.long()[:, None], logits.log_softmax(-1)
        rank = (logits > logits.gather(1, chosen)).sum(-1) + 1
        top = logits.argsort(dim=-1, descending=True, stable=True)[:, :count]
        return Scores(logprobs.gather(1, chosen)[:, 0], rank.int(), top.int(), logprobs.gather(1, top))
