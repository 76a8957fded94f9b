"""The ways to do attention: its tiles, and the number of lanes that a decoding sequence's keys are split into.

A tile's columns are keys, and its depth is the padded head size. Under batch invariance each decision has only one
way, so nothing is tuned.
"""

from functools import cache
from typing import NamedTuple

from greenroom.kernels.gpu.choices import Decision, decision_among
from greenroom.kernels.gpu.launch import ceil_div, power_of_two
from greenroom.kernels.gpu.target import Target, Tile

_MOST_LANES = 32
_PROGRAMS_PER_PROCESSOR = 4


class AttentionShape(NamedTuple):
    """What the best way depends on, besides the step."""

    target: Target
    heads: int
    kv_heads: int
    head_size: int
    window: int
    itemsize: int  # of the queries
    invariant: bool

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def title(self) -> str:
        window = f", window {self.window}" if self.window else ""
        return f"attention of {self.heads}/{self.kv_heads} heads of {self.head_size}{window}"

    def programs_per_token(self, tile: Tile) -> int:
        return self.kv_heads * ceil_div(self.group, tile.rows)


def head_parts(head_size: int) -> tuple[int, int]:
    """Tiles are powers of two, so a head is two of them: 576 is 512 and 64, rather than most of 1,024."""
    front = max(16, power_of_two(head_size + 1) // 2)
    back = max(16, power_of_two(head_size - front)) if head_size > front else 0
    return (front, back) if back < front else (2 * front, 0)


@cache
def prompt_tiles(shape: AttentionShape) -> Decision:
    rows, keys, warps = _usual_sizes(shape)
    name = f"{shape.title}: tile for prompts"
    if shape.invariant:
        return Decision(f"{name}, invariant", (_tile(shape, rows, keys, warps),))
    others = [_tile(shape, rows, 2 * keys, warps), _tile(shape, max(16, rows // 2), keys, 4)]
    return decision_among(name, _tile(shape, rows, keys, warps), others)


@cache
def decoding_tiles(shape: AttentionShape, sequences: int) -> Decision:
    """`sequences` is a power of two. All the ways have the same rows."""
    if shape.invariant:  # one compiled kernel serves every step
        return prompt_tiles(shape)
    rows, keys, warps = _usual_sizes(shape)
    if shape.group < rows:
        rows = max(16, power_of_two(shape.group))
        warps = warps if sum(head_parts(shape.head_size)) > 256 else 4
    others = [_tile(shape, rows, 2 * keys, warps), _tile(shape, rows, max(16, keys // 2), warps)]
    return decision_among(f"{shape.title}: tile for {sequences} sequences", _tile(shape, rows, keys, warps), others)


@cache
def decoding_lanes(shape: AttentionShape, sequences: int) -> Decision:
    """`sequences` is a power of two. The ways stay near the default, since they are timed at one context length."""
    name = f"{shape.title}: lanes for {sequences} sequences"
    programs = sequences * shape.programs_per_token(decoding_tiles(shape, sequences).ways[0])
    if shape.invariant:
        return Decision(f"{name}, invariant", (fixed_lanes(shape) if programs < shape.target.processors else 1,))
    lanes = min(_MOST_LANES, ceil_div(_PROGRAMS_PER_PROCESSOR * shape.target.processors, programs))
    return decision_among(name, lanes, [ceil_div(lanes, 2), min(_MOST_LANES, 2 * lanes)])


@cache
def fixed_lanes(shape: AttentionShape) -> int:
    """Under batch invariance, as many as it takes for one sequence to occupy the device. Otherwise 0."""
    if not shape.invariant:
        return 0
    programs = shape.programs_per_token(prompt_tiles(shape).ways[0])
    return min(_MOST_LANES, max(1, shape.target.processors // programs))


def _usual_sizes(shape: AttentionShape) -> tuple[int, int, int]:
    """A prompt's rows, keys and warps.

    Registers set the limits. Invariance keeps two sums in them, and all but sm_90 keep the queries there too.
    """
    depth = sum(head_parts(shape.head_size))
    spare_registers = shape.target.capability == 90
    if shape.target.backend == "interpreter" or (shape.itemsize == 2 and depth <= (128 if spare_registers else 64)):
        return (64, 64, 4) if shape.invariant else (128, 64, 8)
    if shape.itemsize == 2 and depth <= 128:
        return (64, 32, 4) if shape.invariant else (128, 64, 8)
    if shape.itemsize == 2 and depth <= 256:
        return 16 if shape.invariant else 64 if spare_registers else 32, 32, 4
    head_bytes = depth * shape.itemsize
    return 16, 32 if head_bytes <= 1152 else 16, 8 if head_bytes > 512 else 4


def _tile(shape: AttentionShape, rows: int, keys: int, warps: int) -> Tile:
    depth = sum(head_parts(shape.head_size))
    if shape.target.backend == "hip":
        return Tile(rows, keys, depth, 4, 1)
    # The block table's entries take up half of the stages, so five keep two tiles on their way, and three keep one.
    head_bytes = depth * shape.itemsize
    roomy = (3 * 2 * keys + 2 * rows) * head_bytes <= shape.target.shared_bytes
    tight = (2 * keys + 2 * rows) * head_bytes > shape.target.shared_bytes
    return Tile(rows, keys, depth, warps, 5 if roomy else 1 if tight else 3)
