"""float8_e4m3fn, held as bytes: Triton has no such type before sm_89, and gfx942's hardware has another kind."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from greenroom.kernels.gpu.launch import kernel, power_of_two

MINUS_ZERO = tl.constexpr(0x80)  # NaN in gfx942's kind, e4m3fnuz. There every other code has half of its value.
_MOST_COLUMNS = 8192


@triton.jit
def encode(x: tl.tensor) -> tl.tensor:
    """Round float32 to the nearest, ties to even, saturating at 448."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3)
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # the sum's last place is the format's least step
    code = tl.where(x != x, 0x7F, tl.where(size < 0.015625, subnormal, normal))
    return (code | x.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.uint8)


@triton.jit
def decode(code: tl.tensor, IN_HARDWARE: tl.constexpr) -> tl.tensor:
    """To float16. Without the hardware's help, NaN comes back as 480."""
    if IN_HARDWARE:
        x = code.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        wide = code.to(tl.uint16)
        # The sign moves up one more place than the rest, and the exponents' biases differ by 8.
        x = ((wide + (wide & 0x80)) << 7).to(tl.float16, bitcast=True) * 256.0
    return x


@kernel("codes", "x")
def _quantize_rows(
    codes: tl.tensor, scales: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, COLUMNS)
    peaks = tl.full((COLUMNS,), 1e-30, tl.float32)
    for at in range(0, WIDTH, COLUMNS):
        part = tl.load(x + row + at + columns, at + columns < WIDTH, 0.0).to(tl.float32)
        peaks = tl.maximum(peaks, tl.where(part != part, float("inf"), tl.abs(part)))
    peak = tl.max(peaks)
    tl.store(scales + tl.program_id(0), tl.where(peak < float("inf"), peak / 448.0, float("nan")))
    factor = tl.div_rn(448.0, peak)
    for at in range(0, WIDTH, COLUMNS):
        code = encode(tl.load(x + row + at + columns, at + columns < WIDTH).to(tl.float32) * factor)
        tl.store(codes + row + at + columns, tl.where(code == MINUS_ZERO, 0, code), at + columns < WIDTH)


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Codes, none of them minus zero, and each row's scale, which is NaN unless the whole row is finite."""
    (rows, width), codes = x.shape, torch.empty_like(x, dtype=torch.uint8)
    scales, columns = x.new_empty(rows, dtype=torch.float32), min(_MOST_COLUMNS, power_of_two(width))
    _quantize_rows((rows,), codes, scales, x, width, columns, num_warps=max(1, columns // 512))
    return codes, scales
