"""Picks the kernel implementation."""

from greenroom.config import EngineConfig
from greenroom.kernels.cpu import CpuKernels
from greenroom.kernels.interface import Kernels
from greenroom.kernels.reference import ReferenceKernels


def choose_kernels(config: EngineConfig, threads: int) -> Kernels:
    return CpuKernels(threads) if config.kernels == "cpu" else ReferenceKernels()
