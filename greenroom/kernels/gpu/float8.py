"""float8_e4m3fn, held as bytes: Triton has no such type before sm_89, and gfx942's hardware has another kind."""

import triton
import triton.language as tl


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
