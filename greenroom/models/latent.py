"""Latent attention, whose cache has one short vector for each token, from which every head's key and value follow."""

from typing import NamedTuple

import torch
from torch import Tensor

from greenroom.kernels.interface import Batch, Heads
from greenroom.models.builder import Builder
from greenroom.models.layers import Norm, elements_of
from greenroom.models.parts import Part
from greenroom.models.rotary import turning_rows


class Bottleneck(NamedTuple):
    down: Part
    norm: Norm


class LatentAttention:
    """Keys and values are never formed. A head's key projection is applied to its query instead, and its value
    projection to its result, so that all heads attend to the cached vector: a key's rotary part, then the latent.

    Workers split the heads, and each has the whole cache.
    """

    def __init__(
        self,
        build: Builder,
        whole: Heads,
        interleaved: bool,
        for_queries: Bottleneck | None,
        queries: Part,
        for_cache: Bottleneck,
        keys_and_values: Part,
        out: Part,
    ) -> None:
        """`whole` is the attention that this stands for. There, and in `for_cache`, a rotary part comes last."""
        self._kernels, self._peers = build.kernels, build.team.tensor
        own, rank = self._peers.share(whole.heads, "attention heads"), len(keys_and_values.columns)
        self._rotary = rotary = len(for_cache.down.rows) - rank
        plain, value_size = whole.head_size - rotary, len(out.columns) // whole.heads
        starts = [head * whole.head_size for head in own]

        self._for_queries = for_queries and (build.layer(for_queries.down), for_queries.norm)
        self._plain_queries = build.layer(queries.take([start + row for start in starts for row in range(plain)]))
        turning = turning_rows([start + plain for start in starts], rotary, interleaved)
        self._rotary_queries = build.layer(queries.take(turning))
        self._latent, self._norm = build.layer(for_cache.down.take(range(rank))), for_cache.norm
        self._rotary_key = build.layer(for_cache.down.take(turning_rows([rank], rotary, interleaved)))

        halves = keys_and_values.split(*[plain, value_size] * whole.heads)
        self._keys = build.matrices([[halves[2 * head].flipped()] for head in own])
        self._values = build.matrices([[halves[2 * head + 1]] for head in own])
        self._out = build.layer(out.take(columns=elements_of(own, value_size)))
        self._numbers = torch.arange(len(own), dtype=torch.int32, device=build.kernels.device)
        self.heads = Heads(len(own), 1, rotary + rank, whole.scale, latent=True, rotations=whole.rotations)
        self._group = build.cache(self.heads)

    def __call__(self, x: Tensor, batches: list[Batch]) -> Tensor:
        def by_head(of_queries: Tensor, of_key: Tensor) -> Tensor:
            return torch.cat([of_queries.view(tokens, count, -1), of_key[:, None]], 1)

        kernels, batch, tokens, count = self._kernels, batches[self._group], len(x), self.heads.heads
        groups = kernels.group(self._numbers.repeat(tokens, 1), count)  # a head is an expert that every token picks
        source = x
        if self._for_queries:
            down, norm = self._for_queries
            source = norm(down(x))
        plain = self._plain_queries(source).view(tokens * count, -1)
        rotary = by_head(self._rotary_queries(source), self._rotary_key(x))
        latent = by_head(kernels.grouped_linear(plain, self._keys, groups), self._norm(self._latent(x)))
        queries = kernels.rotate_and_store(torch.cat([rotary, latent], 2).flatten(1), self.heads, batch)
        mixed = kernels.attend(queries, self.heads, batch).view(tokens * count, -1)[:, self._rotary :].contiguous()
        values = kernels.grouped_linear(mixed, self._values, groups)
        return self._peers.sum(self._out(values.view(tokens, -1)))
