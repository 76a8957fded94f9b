"""What the choice of tiles needs to know of a device."""

from typing import Literal, NamedTuple

import torch
import triton


class Target(NamedTuple):
    backend: Literal["cuda", "hip", "interpreter"]
    processors: int
    shared_bytes: int  # the most that one program may have
    capability: int = 0  # CUDA's: 90 is sm_90
    float8_units: Literal["e4m3fn", "e4m3fnuz", None] = None  # the kind that it multiplies

    @property
    def converts_float8(self) -> bool:
        return self.capability >= 89

    def rows_of(self, width: int, elements: int) -> int:
        """Rows for a program that is best given so many elements. The interpreter's time goes by programs."""
        return max(1, elements * (32 if self.backend == "interpreter" else 1) // width)


# Few processors, so that small steps take the paths that large ones take on a GPU.
INTERPRETER = Target("interpreter", 8, 227 << 10)


class Tile(NamedTuple):
    """One program's share of a product: it sums `depth` terms at a time for `rows` x `columns` results."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def options(self, target: Target) -> dict[str, int]:
        options = {"num_warps": self.warps, "num_stages": self.stages}
        # Left to itself, AMD's compiler picks the instruction, and so the order of a sum, by the tile's shape.
        return options | {"matrix_instr_nonkdim": 16} if target.backend == "hip" else options


def target_of(device: torch.device) -> Target:
    if device.type != "cuda":
        return INTERPRETER
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    sizes = properties["multiprocessor_count"], properties["max_shared_mem"]
    if torch.version.hip:
        fnuz = triton.runtime.driver.active.get_current_target().arch == "gfx942"
        return Target("hip", *sizes, float8_units="e4m3fnuz" if fnuz else None)
    major, minor = torch.cuda.get_device_capability(device)
    return Target("cuda", *sizes, 10 * major + minor, "e4m3fn" if (major, minor) >= (8, 9) else None)
