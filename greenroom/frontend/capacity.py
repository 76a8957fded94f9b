"""How much memory is left for the KV cache, and so how many tokens a rank holds and how many ranks there can be."""

import msgspec
import torch

from greenroom.actors.machine import available_memory, read_topology
from greenroom.actors.placement import plan_placement
from greenroom.config import MAX_RANKS, EngineConfig
from greenroom.engine.sizing import size_groups
from greenroom.errors import ConfigError
from greenroom.kernels.choice import choose_kernels
from greenroom.logs import log
from greenroom.messages import CacheGroup, ModelInfo
from greenroom.models.builder import Builder
from greenroom.runner.start import start_runner

GIB = 1 << 30
RANK_BYTES, OTHER_BYTES = GIB // 4, GIB // 4  # what a rank's processes, and all the others, take as they run
CACHE_SHARE = 0.5


def fit_cache(config: EngineConfig, info: ModelInfo, build: Builder) -> None:
    """Set `info`'s cache groups and most ranks, and lower its length to what they hold."""
    room = 0 if info.gpus else _host_room(config, build.weight_bytes)
    memory = _gpu_cache_memory(config, info, build) if info.gpus else _host_cache_memory(config, room)
    most_tokens = 1 << 26 if config.kv_cache_memory_bytes else max(128, config.max_num_seqs) * info.max_len
    block_bytes = build.block_bytes()
    info.cache_groups, tokens = size_groups(config, build.windows, block_bytes, memory, most_tokens)
    if tokens < info.max_len:
        if tokens == 0 or (config.max_model_len or 0) > 0:
            by_share = info.gpus and not config.kv_cache_memory_bytes
            raise ConfigError(
                f"A rank's KV cache of {memory / GIB:.3g} GiB holds {tokens} tokens, but a request may have "
                f"{info.max_len}. Lower --max-model-len, or raise "
                + ("--gpu-memory-utilization" if by_share else "--kv-cache-memory-bytes")
            )
        log.warning("Requests are limited to %d tokens, not %d: the KV cache holds no more", tokens, info.max_len)
        info.max_len = tokens
    cache_bytes = sum(group.blocks * size for group, size in zip(info.cache_groups, block_bytes, strict=True))
    most_ranks = len(info.gpus) or max(config.data_parallel_size, room // (RANK_BYTES + cache_bytes))
    info.max_ranks = min(MAX_RANKS, most_ranks)
    log.info(
        "%s: %.2f GiB of %s weights; per rank, a KV cache of %.2f GiB for %d tokens",
        config.model, build.weight_bytes / GIB, info.dtype, cache_bytes / GIB, tokens,
    )  # fmt: skip


def _host_room(config: EngineConfig, weight_bytes: int) -> int:
    """The memory that is left beside the weights, which have one copy on each NUMA node in use."""
    topology = read_topology()
    nodes = len({placement.node for placement in plan_placement(topology, config.data_parallel_size)})
    available = available_memory() * (nodes if config.numa_bind else len(topology.nodes)) // len(topology.nodes)
    if available < nodes * weight_bytes:
        raise ConfigError(
            f"The weights need {nodes * weight_bytes / GIB:.2f} GiB, and {available / GIB:.2f} GiB is available"
        )
    return available - nodes * weight_bytes - OTHER_BYTES


def _host_cache_memory(config: EngineConfig, room: int) -> int:
    most = max(0, room // config.data_parallel_size - RANK_BYTES)
    if not most or (config.kv_cache_memory_bytes or 0) > most:
        raise ConfigError(
            f"The memory leaves each of {config.data_parallel_size} ranks {most / GIB:.2f} GiB for its KV cache. "
            "Lower --kv-cache-memory-bytes or --data-parallel-size"
        )
    return config.kv_cache_memory_bytes or int(most * CACHE_SHARE)


def _gpu_cache_memory(config: EngineConfig, info: ModelInfo, build: Builder) -> int:
    if config.kv_cache_memory_bytes:
        return config.kv_cache_memory_bytes
    allowances = []
    for gpu in info.gpus[: config.data_parallel_size]:
        free, total = torch.cuda.mem_get_info(gpu.device)
        allowances.append(int(total * config.gpu_memory_utilization))
        if free < allowances[-1]:
            raise ConfigError(
                f"{gpu.device} has {free / GIB:.1f} of {total / GIB:.1f} GiB free. Stop what else is using it, or "
                f"lower --gpu-memory-utilization to {int(100 * free / total) / 100}"
            )
    if build.weight_bytes > min(allowances):
        raise ConfigError(
            f"The weights need {build.weight_bytes / GIB:.1f} GiB, and --gpu-memory-utilization allows "
            f"{min(allowances) / GIB:.1f} GiB"
        )
    return max(0, min(allowances) - _profile(config, info, build.windows))


def _profile(config: EngineConfig, info: ModelInfo, windows: list[int]) -> int:
    """What a worker takes besides its cache, at its largest step. The workers find the kernels compiled."""
    device = info.gpus[0].device
    before, _ = torch.cuda.mem_get_info(device)
    bare = msgspec.structs.replace(info, cache_groups=[CacheGroup(window, 1) for window in windows])
    with torch.inference_mode():
        runner = start_runner(config, bare, choose_kernels(config, info.dtype, device), None)
    after, _ = torch.cuda.mem_get_info(device)
    del runner  # only now
    return before - after
