"""A row of logits as spans of neighbouring ids, and floats as integers that keep their order.

Many programs summarize a row's spans. One program then decides from the summaries, and reads again only the spans
that matter.
"""

import triton
import triton.language as tl

from greenroom.kernels.gpu.launch import ceil_div, power_of_two

SPAN = tl.constexpr(128)
SPANS_PER_PROGRAM = tl.constexpr(32)
LARGEST = tl.constexpr(3.4028234663852886e38)
NO_ENTRY = tl.constexpr(-(2**63))


def count_spans(size: int) -> tuple[int, int]:
    """The programs that summarize a row, and the room for their summaries."""
    programs = ceil_div(size, SPAN.value * SPANS_PER_PROGRAM.value)
    return programs, power_of_two(programs) * SPANS_PER_PROGRAM.value


@triton.jit
def load_spans(logits: tl.tensor, spans: tl.tensor, SIZE: tl.constexpr) -> tuple:
    """Their ids, and their logits made finite. NaN, and what is past the row's end, is as low as can be."""
    ids = spans[:, None] * SPAN + tl.arange(0, SPAN)[None, :]
    return ids, finite(tl.load(logits + ids, ids < SIZE, -LARGEST))


@triton.jit
def finite(x: tl.tensor) -> tl.tensor:
    return tl.where(x > -LARGEST, tl.minimum(x, LARGEST), -LARGEST)


@triton.jit
def to_key(x: tl.tensor) -> tl.tensor:
    """Both zeros have one key."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def to_entry(x: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """The highest entry is that of the highest value, and of the lowest id in a tie."""
    return to_key(x).to(tl.int64) << 32 | (0x7FFFFFFF - ids).to(tl.int64)


@triton.jit
def from_entry(entry: tl.tensor) -> tuple:
    key = (entry >> 32).to(tl.int32)
    size = tl.abs(key).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -size, size), 0x7FFFFFFF - entry.to(tl.int32)
