"""Picks the kernel implementation."""

import torch

from greenroom.config import EngineConfig
from greenroom.kernels.cpu import CpuKernels
from greenroom.kernels.interface import Kernels
from greenroom.kernels.reference import ReferenceKernels


def choose_kernels(config: EngineConfig, dtype: str, device: str = "cpu", threads: int = 1) -> Kernels:
    if config.kernels == "reference":
        return ReferenceKernels(device)
    if config.kernels != "triton" and device == "cpu":
        return CpuKernels(threads)
    from greenroom.kernels.gpu import TritonKernels  # Triton comes only with torch's GPU builds

    return TritonKernels(device, getattr(torch, dtype), config.batch_invariant)
