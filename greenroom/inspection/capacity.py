"""How much memory is left for the KV cache, and so how many tokens a rank holds and how many ranks there can be."""

import itertools

import msgspec
import torch

from greenroom.actors.machine import available_memory, read_topology
from greenroom.actors.placement import plan_placement, seats_of
from greenroom.config import MAX_RANKS, EngineConfig
from greenroom.engine.sizing import size_groups
from greenroom.errors import ConfigError
from greenroom.kernels.choice import choose_kernels
from greenroom.logs import log
from greenroom.messages import CacheGroup, ModelInfo, Seat
from greenroom.models.builder import Builder
from greenroom.models.loading import declare_share
from greenroom.models.team import Team
from greenroom.runner.start import start_runner
from greenroom.stores.host import slots_in
from greenroom.stores.mooncake import read_settings

GIB = 1 << 30
WORKER_BYTES, OTHER_BYTES = GIB // 4, GIB // 4  # what a worker and its core, and all the others, take as they run
NCCL_BYTES = GIB  # an allowance for its buffers, which a profiling run on one device cannot see
CACHE_SHARE = 0.5


def fit_cache(config: EngineConfig, info: ModelInfo, builds: list[Builder]) -> None:
    """Set `info`'s cache groups and most ranks, and lower its length to what they hold.

    `builds` are those of the whole model, and of its draft if it has one.
    """
    build, windows = builds[0], list(dict.fromkeys(window for one in builds for window in one.windows))
    info.cache_groups = [CacheGroup(window, 1) for window in windows]
    shares = {seat: _shares(config, info, builds, seat) for seat in seats_of(config)}
    weight_bytes = {seat: sum(share.weight_bytes for share in own) for seat, own in shares.items()}
    store_bytes = _store_bytes(config)
    adapter_bytes = {seat: sum(share.adapters.bytes for share in own) for seat, own in shares.items()}
    worker_bytes = WORKER_BYTES + max(adapter_bytes.values())
    if info.gpus:
        room, memory = 0, _gpu_cache_memory(config, info, weight_bytes)
    else:
        room = _host_room(config, {seat: weight_bytes[seat] - adapter_bytes[seat] for seat in shares}) - store_bytes
        memory = _host_cache_memory(config, room, worker_bytes)
    most_tokens = 1 << 26 if config.kv_cache_memory_bytes else max(128, config.max_num_seqs) * info.max_len
    block_bytes = [max(sum(_block_bytes(one, window) for one in own) for own in shares.values()) for window in windows]
    if (size := config.kv_offloading_size) and not slots_in(
        config.host_store_bytes, config.workers_per_rank, block_bytes
    ):
        raise ConfigError(f"--kv-offloading-size {size:g} is in GiB, and too small for one block")
    info.cache_groups, tokens = size_groups(config, windows, block_bytes, memory, most_tokens)
    if tokens < info.max_len:
        if tokens == 0 or (config.max_model_len or 0) > 0:
            by_share = info.gpus and not config.kv_cache_memory_bytes
            raise ConfigError(
                f"A worker's KV cache of {memory / GIB:.3g} GiB holds {tokens} tokens, but a request may have "
                f"{info.max_len}. Lower --max-model-len, or raise "
                + ("--gpu-memory-utilization" if by_share else "--kv-cache-memory-bytes")
            )
        log.warning("Requests are limited to %d tokens, not %d: the KV cache holds no more", tokens, info.max_len)
        info.max_len = tokens
    cache_bytes = sum(group.blocks * size for group, size in zip(info.cache_groups, block_bytes, strict=True))
    most_workers = len(info.gpus) or room // (worker_bytes + cache_bytes)
    info.max_ranks = min(MAX_RANKS, max(len(config.local_ranks), most_workers // config.workers_per_rank))
    log.info(
        "%s: %.2f GiB of %s weights; per worker, a KV cache of %.2f GiB for %d tokens",
        config.model, build.weight_bytes / GIB, build.planner.name or info.dtype, cache_bytes / GIB, tokens,
    )  # fmt: skip


def _shares(config: EngineConfig, info: ModelInfo, builds: list[Builder], seat: Seat) -> list[Builder]:
    if len(seats_of(config)) == 1:
        return builds
    models, kernels = [(config, info), *([(config.of_draft, info.draft)] if info.draft else [])], builds[0].kernels
    return [
        declare_share(own, msgspec.structs.replace(model, max_len=1), kernels, Team(own, kernels, seat))[0]
        for own, model in models
    ]


def _block_bytes(build: Builder, window: int) -> int:
    return dict(zip(build.windows, build.block_bytes(), strict=True)).get(window, 0)


def _store_bytes(config: EngineConfig) -> int:
    """The host memory that KV stores take, as they fill."""
    lent = read_settings(config.kv_transfer_config).lent_bytes if config.kv_transfer_config else 0
    size = config.host_store_bytes + lent * len(config.local_ranks) * config.workers_per_rank
    if size > (available := available_memory()):
        raise ConfigError(
            f"--kv-offloading-size and each worker's global_segment_size come to {size / GIB:.2f} GiB, and "
            f"{available / GIB:.2f} GiB is available"
        )
    return size


def _host_room(config: EngineConfig, weight_bytes: dict[Seat, int]) -> int:
    """The memory that is left beside the weights, which have one copy on each NUMA node in use."""
    topology = read_topology()
    placements = plan_placement(topology, len(config.local_ranks) * config.workers_per_rank)
    copies = {(placement.node, seat) for placement, seat in zip(placements, itertools.cycle(weight_bytes))}
    nodes, needed = len({node for node, _ in copies}), sum(weight_bytes[seat] for _, seat in copies)
    available = available_memory() * (nodes if config.numa_bind else len(topology.nodes)) // len(topology.nodes)
    if available < needed:
        raise ConfigError(f"The weights need {needed / GIB:.2f} GiB, and {available / GIB:.2f} GiB is available")
    return available - needed - OTHER_BYTES


def _host_cache_memory(config: EngineConfig, room: int, worker_bytes: int) -> int:
    workers = len(config.local_ranks) * config.workers_per_rank
    most = max(0, room // workers - worker_bytes)
    if not most or (config.kv_cache_memory_bytes or 0) > most:
        raise ConfigError(
            f"The memory leaves each of {workers} workers {most / GIB:.2f} GiB for its KV cache. "
            "Lower --kv-cache-memory-bytes or --data-parallel-size"
            + ", or the KV store's size" * config.has_store
            + ", or --max-loras or --max-lora-rank" * bool(config.adapter_slots)
        )
    return config.kv_cache_memory_bytes or int(most * CACHE_SHARE)


def _gpu_cache_memory(config: EngineConfig, info: ModelInfo, weight_bytes: dict[Seat, int]) -> int:
    if config.kv_cache_memory_bytes:
        return config.kv_cache_memory_bytes
    allowances = []
    for gpu in info.gpus[: len(config.local_ranks) * config.workers_per_rank]:
        free, total = torch.cuda.mem_get_info(gpu.device)
        allowances.append(int(total * config.gpu_memory_utilization))
        if free < allowances[-1]:
            raise ConfigError(
                f"{gpu.device} has {free / GIB:.1f} of {total / GIB:.1f} GiB free. Stop what else is using it, or "
                f"lower --gpu-memory-utilization to {int(100 * free / total) / 100}"
            )
    if (largest := max(weight_bytes.values())) > min(allowances):
        raise ConfigError(
            f"The weights need {largest / GIB:.1f} GiB, and --gpu-memory-utilization allows "
            f"{min(allowances) / GIB:.1f} GiB; --tensor-parallel-size splits them"
        )
    sampler = Seat(0, config.pipeline_parallel_size - 1, 0)  # it has the logits, and so the largest activations
    taken = _profile(config, info, sampler) - weight_bytes[sampler] + largest
    return max(0, min(allowances) - taken - (NCCL_BYTES if len(weight_bytes) > 1 else 0))


def _profile(config: EngineConfig, info: ModelInfo, seat: Seat) -> int:
    """What a worker takes besides its cache, at its largest step. The workers find the kernels compiled."""
    device = info.gpus[0].device
    before, _ = torch.cuda.mem_get_info(device)
    with torch.inference_mode():
        kernels = choose_kernels(config, info.dtype, device)
        # The workers read the self-check's verdict, and report it.
        runner = start_runner(config, info, kernels, Team(config, kernels, seat), None, log.debug)
    after, _ = torch.cuda.mem_get_info(device)
    del runner  # only now
    return before - after
