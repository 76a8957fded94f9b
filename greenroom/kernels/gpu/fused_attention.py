"""torch's flash attention, for long prompts that have nothing cached before them. Tuning decides where it is used."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from greenroom.kernels.gpu.attention_ways import AttentionShape
from greenroom.kernels.gpu.choices import Decision
from greenroom.kernels.gpu.launch import ceil_div, power_of_two
from greenroom.kernels.interface import Batch, Heads, Prompt

PAGED = "paged"
FUSED = "torch's fused"
LEAST_TOKENS = 512
MOST_TIMED_TOKENS = 8192  # longer prompts go the way that this length does


def can_serve(heads: Heads, length: int, dtype: torch.dtype) -> bool:
    plain = not (heads.latent or heads.softcap) and heads.sinks is None
    supported = dtype.itemsize == 2 and heads.head_size <= 256 and heads.head_size % 8 == 0
    return plain and supported and LEAST_TOKENS <= length <= (heads.window or length)


def ways_for(shape: AttentionShape, length: int) -> Decision:
    return _ways(shape, min(power_of_two(length), MOST_TIMED_TOKENS))


@cache
def _ways(shape: AttentionShape, length: int) -> Decision:
    return Decision(f"{shape.title}: uncached prompt of {length}", (PAGED, FUSED))


def attend(out: Tensor, queries: Tensor, heads: Heads, batch: Batch, prompt: Prompt) -> None:
    """Fill the prompt's rows of `out`. Its keys and values are gathered from the cache."""
    rows = slice(prompt.first_token, prompt.first_token + prompt.length)
    block_count = ceil_div(prompt.length, heads.cache.shape[2])
    blocks = batch.block_table[:, :block_count].index_select(0, batch.slots[rows][:1])[0]
    stored = heads.cache.index_select(0, blocks)  # [blocks, keys' heads and then values', block size, head size]
    stored = stored.transpose(0, 1).flatten(1, 2)[None, :, : prompt.length].to(queries.dtype)
    keys, values = stored.chunk(2, dim=1)
    own_queries = queries[rows].view(1, prompt.length, heads.heads, -1).transpose(1, 2)
    # cuDNN, which torch may prefer, would compile a plan for each new length.
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        result = functional.scaled_dot_product_attention(
            own_queries, keys, values, is_causal=heads.causal, scale=heads.scale, enable_gqa=True
        )
    out[rows].view(prompt.length, heads.heads, -1).copy_(result[0].transpose(0, 1))
