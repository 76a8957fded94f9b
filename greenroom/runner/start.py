"""From a device to a runner that is ready."""

import re

import msgspec
import torch

from greenroom.config import EngineConfig
from greenroom.errors import ConfigError
from greenroom.kernels.interface import Kernels
from greenroom.messages import ModelInfo
from greenroom.models.loading import load_model
from greenroom.models.team import Team
from greenroom.runner.runner import Runner
from greenroom.runner.warm_up import warm_up
from greenroom.shm.segment import Descriptor

SMALLER = "--max-num-batched-tokens, --max-num-seqs or --max-model-len"


def start_runner(
    config: EngineConfig, info: ModelInfo, kernels: Kernels, team: Team, weights: Descriptor | None
) -> Runner:
    on_gpu = kernels.device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(kernels.device)
    try:
        model, draft = load_model(config, info, kernels, team, None if on_gpu else weights), None
        if info.draft:
            sized = msgspec.structs.replace(info.draft, max_len=info.max_len, cache_groups=info.cache_groups)
            draft = load_model(config.of_draft, sized, kernels, team, None)
        runner = Runner(config, info, kernels, team, model, draft)
        warm_up(runner, config, info.max_len, every_shape=on_gpu)
    except RuntimeError as error:  # cuBLAS, graphs and loading a kernel each have their own way to say it
        if not (isinstance(error, torch.OutOfMemoryError) or re.search("out of memory|ALLOC_FAILED", str(error))):
            raise
        cache = "--kv-cache-memory-bytes" if config.kv_cache_memory_bytes else "--gpu-memory-utilization"
        flags = f"{cache}, {SMALLER}" if any(group.blocks > 1 for group in info.cache_groups) else SMALLER
        raise ConfigError(f"{kernels.device} ran out of memory while starting; lower {flags}") from None
    return runner
