"""Kernels for NVIDIA and AMD GPUs, in Triton. Importing them touches no device and starts no thread.

On the device "cpu" they run in Triton's interpreter: slowly, and not in bfloat16, which it cannot multiply.
"""

from greenroom.kernels.gpu.kernels import TritonKernels

__all__ = ["TritonKernels"]
