"""Linear layers and embeddings, on weights packed as [panel, step, column, pairing]."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from greenroom.kernels.cpu import target
from greenroom.kernels.cpu.compiler import Kernel, inlined
from greenroom.kernels.cpu.instructions import Floats, Ints, Operands, Stored, Vector, cast_like, is_given, pairing
from greenroom.kernels.cpu.target import LANES, TILE_ROWS
from greenroom.kernels.cpu.tile import CHUNK, PANEL, Walk, multiply_tile, one_run, share, stage_row
from greenroom.kernels.cpu.vector import LOG2_E, exp2, load, load_up_to, store_up_to

UNGATED, SILU, GELU_TANH = range(3)
# A task takes one panel through this many rows at most, whose operands stay cached for the next panel.
BLOCK_ROWS = 192
SCRATCH = BLOCK_ROWS * PANEL
_LOOKAHEAD = 2048  # elements, for a tile that has its weights to itself
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


def pack(weight: Tensor, gated: bool) -> Tensor:
    """If `gated`, a panel is a vector of gate columns and the vector of up columns that they multiply."""
    parts, pair = 2 if gated else 1, target.pairing(weight.dtype)
    columns = PANEL // parts
    weight = weight.unflatten(0, (parts, -1))
    padding = (0, -weight.shape[2] % pair, 0, -weight.shape[1] % columns)
    weight = functional.pad(weight, padding) if any(padding) else weight.contiguous()
    words = weight.view(torch.int32) if pair == 2 else weight  # moving pairs whole is several times as fast
    panels = words.unflatten(1, (-1, columns)).permute(1, 3, 0, 2).clone(memory_format=torch.contiguous_format)
    return panels.view(-1).view(weight.dtype).view(len(panels), -1, PANEL, pair)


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
def stage(row: int, scratch: Floats, operands: Operands, x: Floats, rows: int, width: int) -> None:
    stage_row(x + row * width, width, operands, row, rows)


@inlined
def _activate(x: Vector, activation: int) -> Vector:
    """Both activations are x * sigmoid(something)."""
    inner = x if activation == SILU else (x * x * 0.044715 + 1.0) * x * _GELU_SLOPE
    return x / (exp2(inner * -LOG2_E) + 1.0)


@inlined
def _biased(sums: Floats, bias: Floats, column: int, count: int) -> Vector:
    return load(sums) + load_up_to(bias + column, count, 0.0) if is_given(bias) else load(sums)


@inlined
def _finish_row(out: Floats, sums: Floats, bias: Floats, panel: int, width: int, activation: int) -> None:
    if activation == UNGATED:
        for at in range(0, PANEL, LANES):
            column = panel * PANEL + at
            store_up_to(out + column, width - column, _biased(sums + at, bias, column, width - column))
    else:
        column = panel * LANES
        gate = _biased(sums, bias, column, width - column)
        up = _biased(sums + LANES, bias, width + column, width - column)
        store_up_to(out + column, width - column, _activate(gate, activation) * up)


@Kernel
def multiply(
    task: int,
    sums: Floats,
    out: Floats,
    operands: Operands,
    weights: Stored,
    bias: Floats,
    rows: int,
    width: int,
    panels: int,
    steps: int,
    activation: int,
) -> None:
    """One task is one panel for one block of rows. `width` is that of `out`."""
    block, panel = divmod(task, panels)
    first_row, block_rows = share(rows, -(-rows // BLOCK_ROWS), block)
    tiles, pair = -(-block_rows // TILE_ROWS), pairing(weights)
    stride = PANEL * pair
    for first_step in range(0, steps, CHUNK):
        chunk, chunk_steps = weights + (panel * steps + first_step) * stride, min(CHUNK, steps - first_step)
        walk = Walk(chunk, one_run(), stride, LANES * pair)
        # The tiles take turns to prefetch the next chunk, so that memory is busy all the time they compute.
        upcoming, pace = chunk + (CHUNK * stride if tiles > 1 else _LOOKAHEAD), -(-stride // tiles)
        for tile in range(tiles):
            top, height = share(block_rows, tiles, tile)
            own = operands + (first_step * rows + (first_row + top) * CHUNK) * pair
            ahead = Walk(upcoming + tile * chunk_steps * pace, one_run(), pace, LANES * pair)
            multiply_tile(sums + top * PANEL, PANEL, first_step > 0, own, height, 1, chunk_steps, walk, ahead)
            if first_step + CHUNK >= steps:
                for row in range(top, top + height):
                    _finish_row(out + (first_row + row) * width, sums + row * PANEL, bias, panel, width, activation)
