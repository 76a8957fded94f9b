"""Linear layers and embeddings, on weights packed as [panel, step, column, pairing], or quantized as in `strip`."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from greenroom.kernels.cpu import target
from greenroom.kernels.cpu.compiler import Kernel, inlined
from greenroom.kernels.cpu.instructions import Floats, Ints, Operands, Stored, Vector, cast_like, is_given, pairing
from greenroom.kernels.cpu.target import LANES, PANEL, TILE_ROWS
from greenroom.kernels.cpu.tile import (
    CHUNK,
    Walk,
    is_quantized,
    multiply_in_turn,
    one_run,
    share,
    stage_row,
    step_size,
    steps_in_chunk,
)
from greenroom.kernels.cpu.vector import (
    LOG2_E,
    exp2,
    load,
    load_up_to,
    maximum,
    minimum,
    multiply_add,
    splat,
    store,
    store_up_to,
    where,
)

PLAIN, SILU, GELU, GELU_TANH, CLAMPED_SILU = range(5)
# A task takes one panel through this many rows at most, whose operands stay cached for the next panel.
BLOCK_ROWS = 192
SCRATCH = (BLOCK_ROWS + CHUNK) * PANEL  # sums, and a chunk of widened weights
_LOOKAHEAD = 2048  # elements, for a tile that has its weights to itself
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


def pack(weight: Tensor, gated: bool) -> Tensor:
    """If `gated`, a panel is a vector of gate columns and the vector of up columns that they multiply."""
    if weight.dim() == 3:
        return torch.stack([pack(expert, gated) for expert in weight])
    parts, pair = 2 if gated else 1, target.pairing(weight.dtype)
    columns = PANEL // parts
    weight = weight.unflatten(0, (parts, -1))
    padding = (0, -weight.shape[2] % pair, 0, -weight.shape[1] % columns)
    weight = functional.pad(weight, padding) if any(padding) else weight.contiguous()
    words = weight.view(torch.int32) if pair == 2 else weight  # moving pairs whole is several times as fast
    panels = words.unflatten(1, (-1, columns)).permute(1, 3, 0, 2).clone(memory_format=torch.contiguous_format)
    return panels.view(-1).view(weight.dtype).view(len(panels), -1, PANEL, pair)


def panel_bytes(inputs: int, dtype: torch.dtype) -> int:
    padding = -inputs % target.pairing(dtype)
    return PANEL * (inputs + padding) * dtype.itemsize


@Kernel
def embed(token: int, scratch: Floats, out: Floats, ids: Ints, weights: Stored, width: int) -> None:
    pair, gathered = pairing(weights), cast_like(scratch, weights)
    panel, column = divmod(ids[token], PANEL)
    source = weights + (panel * -(-width // pair) * PANEL + column) * pair
    for at in range(width):
        gathered[at] = source[at // pair * PANEL * pair + at % pair]
    for at in range(0, width, LANES):
        store_up_to(out + token * width + at, width - at, load(gathered + at))


@Kernel
def group(_: int, scratch: Floats, order: Ints, starts: Ints, choices: Ints, pairs: int, experts: int) -> None:
    """A counting sort."""
    places = cast_like(scratch, starts)
    for expert in range(experts + 1):
        places[expert] = 0
    for pair in range(pairs):
        places[choices[pair] if 0 <= choices[pair] < experts else experts] += 1
    starts[0] = 0
    for expert in range(experts + 1):
        starts[expert + 1], places[expert] = starts[expert] + places[expert], starts[expert]
    for pair in range(pairs):
        expert = choices[pair] if 0 <= choices[pair] < experts else experts
        order[places[expert]] = pair
        places[expert] += 1


@Kernel
def mix(token: int, _: Floats, out: Floats, pairs: Floats, weights: Floats, choices: int, width: int) -> None:
    for at in range(0, width, LANES):
        total = splat(0.0)
        for pair in range(token * choices, (token + 1) * choices):
            total = multiply_add(load_up_to(pairs + pair * width + at, width - at, 0.0), weights[pair], total)
        store_up_to(out + token * width + at, width - at, total)


@Kernel
def stage(row: int, _: Floats, operands: Operands, x: Floats, rows: int, width: int, order: Ints, repeats: int) -> None:
    stage_row(x + (order[row] // repeats if is_given(order) else row) * width, width, operands, row, rows)


@inlined
def _gelu(x: Vector) -> Vector:
    """By the error function of Abramowitz and Stegun, 7.1.26, which is within 2e-7."""
    t = splat(1.0) / (maximum(x, x * -1.0) * (0.3275911 / math.sqrt(2)) + 1.0)
    series = (((t * 1.061405429 - 1.453152027) * t + 1.421413741) * t - 0.284496736) * t + 0.254829592
    tail = series * t * exp2(x * x * (-LOG2_E / 2)) * 0.5
    return x * where(x > 0.0, splat(1.0) - tail, tail)


@inlined
def _activate(x: Vector, activation: int) -> Vector:
    if activation == PLAIN:
        return x
    if activation == GELU:
        return _gelu(x)
    inner = x  # the others are x * sigmoid(something)
    if activation == GELU_TANH:
        inner = (x * x * 0.044715 + 1.0) * x * _GELU_SLOPE
    elif activation == CLAMPED_SILU:
        x = minimum(x, 7.0)
        inner = x * 1.702
    return x / (exp2(inner * -LOG2_E) + 1.0)


@inlined
def _add_panel(sums: Floats, terms: Floats, panel: int, width: int, gated: int) -> None:
    for half in range(2):
        column = panel * LANES if gated else panel * PANEL + half * LANES
        own = load_up_to(terms + gated * half * width + column, width - column, 0.0)
        store(sums + half * LANES, load(sums + half * LANES) + own)


@inlined
def _finish_row(out: Floats, sums: Floats, panel: int, width: int, activation: int, gated: int) -> None:
    for half in range(2 - gated):
        column = panel * LANES if gated else panel * PANEL + half * LANES
        result = _activate(load(sums + half * LANES), activation)
        if gated:
            up = load(sums + LANES)
            result *= minimum(maximum(up, -7.0), 7.0) + 1.0 if activation == CLAMPED_SILU else up
        store_up_to(out + column, width - column, result)


@inlined
def _find_block(block: int, rows: int, starts: Ints, experts: int) -> tuple[int, int, int]:
    """A block's expert, first row and row count, which may be 0."""
    for expert in range(experts + 1):
        start, count = (starts[expert], starts[expert + 1] - starts[expert]) if is_given(starts) else (0, rows)
        blocks = -(-count // BLOCK_ROWS)
        if block < blocks:
            first, size = share(count, blocks, block)
            return expert, start + first, size
        block -= blocks
    return 0, 0, 0


@Kernel
def multiply(
    task: int,
    sums: Floats,
    out: Floats,
    operands: Operands,
    weights: Stored,
    bias: Floats,
    addend: Floats,
    rows: int,
    width: int,
    panels: int,
    steps: int,
    activation: int,
    gated: int,
    order: Ints,
    starts: Ints,
    experts: int,
) -> None:
    """One task is one panel for one block of rows. `width` is that of `out`. A lone matrix has no `order`."""
    block, panel = divmod(task, panels)
    expert, first_row, block_rows = _find_block(block, rows, starts, experts)
    if expert == experts or block_rows == 0:
        for row in range(first_row, first_row + block_rows):
            store(sums, 0.0)
            store(sums + LANES, 0.0)
            _finish_row(out + order[row] * width, sums, panel, width, PLAIN, gated)
        return
    tiles, pair, outputs = -(-block_rows // TILE_ROWS), pairing(weights), width << gated
    stride, span, spare = step_size(weights), steps_in_chunk(weights), sums + BLOCK_ROWS * PANEL
    weights += (expert * panels + panel) * (steps * stride + is_quantized(weights) * 4 * PANEL)
    for first_step in range(0, steps, span):
        chunk, chunk_steps = weights + first_step * stride, min(span, steps - first_step)
        walk = Walk(chunk, one_run(), stride, LANES * pair)
        # The tiles take turns to prefetch the next chunk, so that memory is busy all the time they compute.
        upcoming, pace = chunk + (span * stride if tiles > 1 else _LOOKAHEAD), -(-stride // tiles)
        for tile in range(tiles):
            top, height = share(block_rows, tiles, tile)
            own = operands + (first_step // span * rows + first_row + top) * CHUNK * pair
            ahead = Walk(upcoming + tile * chunk_steps * pace, one_run(), pace, LANES * pair)
            multiply_in_turn(
                tile, tiles, spare, sums + top * PANEL, first_step > 0, own, height, chunk_steps, walk, ahead
            )
            for row in range(top, top + height if first_step + span >= steps else top):
                place = order[first_row + row] if is_given(order) else first_row + row
                for at in range(0, PANEL * is_quantized(weights), LANES):
                    row_scales = cast_like(weights + steps * stride, sums)
                    store(sums + row * PANEL + at, load(sums + row * PANEL + at) * load(row_scales + at))
                if is_given(bias):
                    _add_panel(sums + row * PANEL, bias + expert * outputs, panel, width, gated)
                if is_given(addend):
                    _add_panel(sums + row * PANEL, addend + place * outputs, panel, width, gated)
                _finish_row(out + place * width, sums + row * PANEL, panel, width, activation, gated)
