"""What the processor offers, as Numba sees it: NUMBA_CPU_NAME and NUMBA_CPU_FEATURES apply."""

import platform

import torch
from numba import config
from numba.core.codegen import get_host_cpu_features

from greenroom.kernels.quantized import Coding

Precision = torch.dtype | Coding  # what memory holds

FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


def _has(feature: str) -> bool:
    return f"+{feature}" in FEATURES.split(",")


_ARM = platform.machine() == "aarch64"
HAS_FMA = _ARM or _has("fma")
HAS_FLOAT16 = _ARM or _has("f16c")
HAS_BFLOAT16_DOT = _has("avx512f") and _has("avx512bf16")

# Floats in a vector. With NEON a vector is two registers, of which there are twice as many as with AVX2.
LANES = 16 if _has("avx512f") else 8
PANEL = 2 * LANES
# The width of x86's instructions on 8 and 16-bit integers, where it is a vector's. With 0, LLVM picks the instructions.
INTEGER_BITS = 32 * LANES if _has("avx512bw" if LANES == 16 else "avx2") else 0
# A tile's sums, two vectors a row, take three quarters of the registers.
TILE_ROWS = 12 if _has("avx512f") else 6


def pairing(dtype: Precision) -> int:
    """How many terms of a dot product one instruction adds to a lane. They lie side by side in memory."""
    return 2 if dtype == torch.bfloat16 and HAS_BFLOAT16_DOT else 1


def operand_dtype(dtype: Precision) -> torch.dtype:
    """What activations are rounded to before they multiply weights of `dtype`."""
    return torch.bfloat16 if pairing(dtype) == 2 else torch.float32
