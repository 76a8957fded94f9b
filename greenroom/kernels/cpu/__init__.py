"""Kernels for x86 and Arm processors, in Numba. Importing them compiles nothing and starts no thread.

They are batch-invariant: every sum runs in an order that only the model's sizes and a token's position decide.
"""

from greenroom.kernels.cpu.kernels import CpuKernels

__all__ = ["CpuKernels"]
