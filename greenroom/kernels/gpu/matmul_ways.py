"""The ways to do a matrix product: cuBLAS, or our own kernel with one of these tiles."""

from functools import cache

from greenroom.kernels.gpu.choices import Decision, decision_among
from greenroom.kernels.gpu.launch import ceil_div
from greenroom.kernels.gpu.target import Target, Tile
from greenroom.kernels.gpu.weights import Layout

CUBLAS = "cuBLAS"  # quantized weights are widened for it first

# For 16-bit weights, best first. Narrow tiles are deep, to keep enough bytes on their way from memory.
TILES = (
    Tile(128, 256, 64, 8, 4),
    Tile(128, 128, 64, 8, 5),
    Tile(128, 64, 64, 4, 6),
    Tile(64, 64, 128, 4, 3),
    Tile(64, 32, 128, 4, 4),
    Tile(16, 64, 128, 4, 4),
    Tile(16, 32, 256, 4, 5),
    Tile(16, 16, 256, 2, 5),
)
# For quantized weights, which pass through registers on their way to 16 bits.
WIDENING_TILES = (
    Tile(128, 128, 64, 8, 4),
    Tile(128, 64, 64, 4, 4),
    Tile(64, 64, 128, 4, 4),
    Tile(64, 32, 128, 4, 4),
    Tile(16, 64, 128, 4, 5),
    Tile(16, 32, 256, 4, 6),
    Tile(16, 16, 256, 2, 6),
)
# For the FP8 units. An H100 has them only for 64 rows and more. The depth decides a sum's bits, so there is only one.
FLOAT8_TILES = (Tile(128, 128, 128, 8, 4), Tile(64, 64, 128, 4, 6), Tile(64, 32, 128, 4, 8))
# Without tensor cores, larger tiles run out of registers.
FLOAT32_TILES = (Tile(64, 64, 16, 4, 3), Tile(16, 32, 32, 4, 4))
# The interpreter's order of summing follows the tile's shape, and its time the number of programs.
_INTERPRETER_TILE = Tile(64, 256, 256, 4, 1)

_BUSY_EXPERTS = 8  # how many to count on, since only the device knows
_MOST_ROWS_AGAINST_CUBLAS = 64  # beyond this, our tiles are not worth the tuning's time for unquantized weights
_LEAST_ROWS_TO_WIDEN = 256  # with fewer, writing the widened weights takes longer than the product
_MOST_WIDENED_WEIGHTS = 1 << 28  # their copy takes memory from the KV cache


@cache
def product_ways(
    target: Target, layout: Layout, itemsize: int, rows: int, experts: int, cublas: bool, invariant: bool
) -> Decision:
    """`itemsize` is that of the activations. `rows` is a power of two, for each expert; a dense product has 0 experts.

    Under batch invariance there is only one way, so nothing is tuned.
    """
    weights = " ".join(str(one) for one in (layout.kind, layout.bits, layout.group or "", layout.scale_type) if one)
    name = f"product of {rows} rows by {experts or 1} x {layout.outputs} x {layout.inputs}, {weights}"
    name += ", grouped" if experts else ""
    tiles = _tiles_that_fit(target, itemsize, layout.bits, invariant)
    default = _default_tile(target, tiles, rows, layout.outputs * min(experts or 1, _BUSY_EXPERTS))
    if invariant:
        return Decision(f"{name}, invariant", (default,))
    least_rows = min(rows // 4, tiles[0].rows)
    most_rows = max(2 * rows, tiles[-1].rows)
    others = [tile for tile in tiles if least_rows <= tile.rows <= most_rows]
    if not cublas:
        return decision_among(f"{name}, without cuBLAS", default, others)
    if layout.kind == "plain":
        return decision_among(name, CUBLAS, others if rows <= _MOST_ROWS_AGAINST_CUBLAS else [])
    worth_widening = rows >= _LEAST_ROWS_TO_WIDEN and layout.outputs * layout.inputs <= _MOST_WIDENED_WEIGHTS
    return decision_among(name, default, [CUBLAS, *others] if worth_widening else others)


def _tiles_that_fit(target: Target, itemsize: int, bits: int, invariant: bool) -> list[Tile]:
    """Those for these types, each with as many of its stages as the shared memory holds. The smallest always stays."""
    if target.backend == "interpreter":
        return [_INTERPRETER_TILE]
    by_itemsize: dict[int, tuple[Tile, ...]] = {
        1: FLOAT8_TILES,
        2: TILES if bits == 16 else WIDENING_TILES,
        4: FLOAT32_TILES,
    }
    tiles = by_itemsize[itemsize]
    if invariant and tiles is WIDENING_TILES and target.capability >= 90:
        # Fewer rows get another instruction, for which Triton reorders the inputs of unpacked weights.
        tiles = tuple(tile for tile in tiles if tile.rows >= 64)
    fitting = []
    for tile in tiles:
        widened = tile.columns * itemsize if bits < 8 * itemsize else 0
        stage = tile.rows * itemsize + tile.columns * bits // 8
        room = (target.shared_bytes // tile.depth - widened) // stage
        if room >= 2 or tile is tiles[-1]:
            fitting.append(tile._replace(stages=2 if target.backend == "hip" else min(tile.stages, room)))
    return fitting


def _default_tile(target: Target, tiles: list[Tile], rows: int, columns: int) -> Tile:
    """The best tile that the rows fill, and of which there are enough to occupy the device."""
    for tile in tiles:
        programs = max(rows, tiles[-1].rows) // tile.rows * ceil_div(columns, tile.columns)
        if programs >= 0.9 * target.processors:
            break
    return tile
