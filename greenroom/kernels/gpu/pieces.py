"""Shares out runs of rows among programs, when only the device knows how long each run is."""

import triton
import triton.language as tl

_RUNS = tl.constexpr(256)


@triton.jit
def locate_piece(
    starts: tl.tensor, runs: tl.tensor, piece: tl.tensor, SCALE: tl.constexpr, ROWS: tl.constexpr, FEWEST: tl.constexpr
) -> tuple:
    """The run that a piece belongs to, which is `runs` if there is none, and the piece's first row within it.

    A run of at least `FEWEST` items has `SCALE` rows for each, and is cut into pieces of `ROWS` rows.
    """
    run, earlier, total = 0, 0, 0
    for at in range(0, runs, _RUNS):
        each = at + tl.arange(0, _RUNS)
        items = tl.load(starts + each + 1, each < runs, 0) - tl.load(starts + each, each < runs, 0)
        pieces = tl.where(items >= FEWEST, (items * SCALE + ROWS - 1) // ROWS, 0)
        passed = (total + tl.cumsum(pieces, 0) <= piece) & (each < runs)
        run += tl.sum(passed.to(tl.int32))
        earlier += tl.sum(tl.where(passed, pieces, 0))
        total += tl.sum(pieces)
    return run, (piece - earlier) * ROWS
