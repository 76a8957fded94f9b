"""From a device to a runner that is ready."""

from collections.abc import Callable

import torch

from greenroom.config import EngineConfig
from greenroom.errors import ConfigError
from greenroom.kernels.interface import Kernels, is_out_of_memory
from greenroom.logs import log
from greenroom.messages import ModelInfo
from greenroom.models.loading import load_models
from greenroom.models.team import Team
from greenroom.runner.runner import Runner
from greenroom.runner.warm_up import warm_up
from greenroom.shm.segment import Descriptor

SMALLER = "--max-num-batched-tokens, --max-num-seqs or --max-model-len"


def start_runner(
    config: EngineConfig,
    info: ModelInfo,
    kernels: Kernels,
    team: Team,
    weights: Descriptor | None,
    warn: Callable[[str], None] = log.warning,
) -> Runner:
    """`warn` is told what the kernels' self-check finds."""
    on_cpu = kernels.device.type == "cpu"
    if kernels.device.type == "cuda":
        torch.cuda.set_device(kernels.device)
    try:
        loaded = load_models(config, info, kernels, team, weights if on_cpu else None)
        if kernels.needs_self_check:
            from greenroom.runner.self_check import check_kernels  # Triton comes only with torch's GPU builds

            check_kernels(config, info, loaded, warn)
        for build, model in loaded:
            model.caches = build.allocate_caches([group.blocks for group in info.cache_groups])
        draft = loaded[1][1] if info.draft else None
        runner = Runner(config, info, kernels, team, loaded[0][1], draft)
        warm_up(runner, config, info, every_shape=not on_cpu)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        cache = "--kv-cache-memory-bytes" if config.kv_cache_memory_bytes else "--gpu-memory-utilization"
        flags = f"{cache}, {SMALLER}" if any(group.blocks > 1 for group in info.cache_groups) else SMALLER
        raise ConfigError(f"{kernels.device} ran out of memory while starting; lower {flags}") from None
    return runner
