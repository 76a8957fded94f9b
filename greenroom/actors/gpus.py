"""Finds the GPUs. This touches them, so neither the supervisor nor the fork server may call it."""

import os
import shutil
from pathlib import Path
from typing import Any

import torch

from greenroom.config import EngineConfig
from greenroom.errors import ConfigError
from greenroom.messages import Gpu

LEAST_CAPABILITY = 8  # Triton's, and the first with bfloat16


def find_gpus(config: EngineConfig, root: Path = Path("/")) -> list[Gpu]:
    """Those that workers may use, in order. They are numbered as CUDA_VISIBLE_DEVICES leaves them."""
    if not config.local_ranks:
        return []
    count = torch.cuda.device_count() if config.kernels in ("auto", "triton") else 0
    indices = list(range(count)) if config.device_ids is None else config.device_ids
    if len(set(indices)) < len(indices) or max(indices, default=-1) >= count:
        raise ConfigError(f"--device-ids must name different GPUs among the {count} that these kernels can see")
    if not indices and config.kernels == "triton" and os.environ.get("TRITON_INTERPRET") != "1":
        raise ConfigError("--kernels triton needs a GPU, and torch sees none")
    if not indices and config.kv_cache_dtype != "auto" and config.kernels in ("auto", "cpu"):
        raise ConfigError(f"--kv-cache-dtype {config.kv_cache_dtype} needs a GPU")
    if 0 < len(indices) < (needed := len(config.local_ranks) * config.workers_per_rank):
        split = f" with {config.workers_per_rank} workers in a rank" if config.workers_per_rank > 1 else ""
        raise ConfigError(f"--data-parallel-size{split} needs {needed} GPUs, and there are {len(indices)}")
    if indices and not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise ConfigError("On a GPU, Triton needs a C compiler and Python's headers; install gcc, or set CC")
    return [_describe(index, root) for index in indices]


def _describe(index: int, root: Path) -> Gpu:
    card: Any = torch.cuda.get_device_properties(index)
    if card.major < LEAST_CAPABILITY:
        raise ConfigError(f"GPU {index} ({card.name}) is too old; leave it out with --device-ids, or use --kernels cpu")
    address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
    node = root / "sys/bus/pci/devices" / address / "numa_node"
    return Gpu(f"cuda:{index}", int(node.read_text()) if node.exists() else -1)
