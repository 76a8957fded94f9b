"""A name for all that a block's bytes depend on, besides its hash, which covers tokens, tenant, salt and adapter."""

import hashlib
from pathlib import Path

from torch import Tensor

from greenroom.config import EngineConfig
from greenroom.kernels.cpu import CpuKernels, target
from greenroom.kernels.interface import Kernels
from greenroom.messages import ModelInfo, Seat
from greenroom.models.loading import read_config

# Of `ModelInfo.identity`. Whatever is not listed here counts.
HARMLESS = (
    "tokenizer", "set of adapters", "--data-parallel-size", "--max-logprobs", "--prefill-ranks",
    "--enable-chunked-prefill",
)  # fmt: skip


def namespace_of(
    config: EngineConfig, info: ModelInfo, kernels: Kernels, seat: Seat, caches: list[list[Tensor]]
) -> str:
    models = [_describe(model, info.max_len) for model in (info, info.draft) if model]
    split = config.tensor_parallel_size, config.pipeline_parallel_size, seat.stage, seat.shard
    experts = config.enable_expert_parallel, config.ranks_in_step  # they set the order of a sum
    processor = isinstance(kernels, CpuKernels) and (target.LANES, target.HAS_FMA, target.HAS_BFLOAT16_DOT)
    layout = [[(layer.dtype, *layer.shape[1:]) for layer in layers] for layers in caches]
    windows = [group.window for group in info.cache_groups]
    facts = models, split, experts, type(kernels).__name__, kernels.device.type, processor, layout, windows
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _describe(model: ModelInfo, max_len: int) -> object:
    assert model.identity
    rope = getattr(read_config(Path(model.folder)), "rope_parameters", None)
    rope_length = max_len if "longrope" in str(rope) else 0
    return sorted(item for item in model.identity.items() if item[0] not in HARMLESS), rope_length
