"""How a checkpoint stores one quantized linear layer, and how to read some rows and columns of it."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from greenroom.errors import ConfigError
from greenroom.kernels.quantized import Coding, Quantized
from greenroom.models.checkpoint import STORED_TYPES, Checkpoint, Expected, Source
from greenroom.models.parts import Part, Shape, Stored

Kind = Literal["int8", "int4", "fp8", "fp4"]
Cell = tuple[int, int]  # outputs by inputs; 0 is all of them
WHOLE, ROW = (0, 0), (1, 0)
# What holds each stored type of scale exactly. A scale in a byte is a power of two.
SCALE_TYPES = {name: getattr(torch, kind) for name, kind in STORED_TYPES.items()}
SCALE_TYPES |= {"F8_E4M3": torch.float16, "F8_E8M0": torch.bfloat16, "U8": torch.bfloat16}


class Grid(NamedTuple):
    """A tensor with one value for each `cell` of a weight."""

    suffix: str
    types: tuple[str, ...]
    cell: Cell = (1, 1)
    packing: Cell = (1, 1)  # values in one element, the first in the lowest bits
    transposed: bool | None = None  # stored as inputs by outputs; None is however the 16-bit weight would be
    interleaved: bool = False  # a word of outputs has the even ones first
    lowered: bool = False  # in a word of outputs, one was subtracted from each, borrowing from the next
    run: int = 0  # rows are stored in runs of this many elements, as a further dimension


class Layout(NamedTuple):
    kind: Kind
    codes: Grid
    scales: Grid
    zeros: Grid | None = None
    factor: Grid | None = None  # one more scale, for the whole weight
    divisor: Grid | None = None
    groups: Grid | None = None  # each input's group, where these need not be adjacent ("act-order")
    unused: tuple[str, ...] = ()  # suffixes of tensors that may be there too

    @property
    def grids(self) -> list[Grid]:
        return [field for field in self if isinstance(field, Grid)]


class Layer:
    """A module of a checkpoint, taken to have the given layout. Of `part`, only the module's own facts count."""

    def __init__(self, checkpoint: Checkpoint, layout: Layout, part: Part) -> None:
        self._checkpoint, self.layout, self._part = checkpoint, layout, part
        self.group = layout.scales.cell[1]

    @cached_property
    def expected(self) -> dict[str, Expected]:
        return {self.name(grid.suffix): Expected(self._stored_shape(grid), grid.types) for grid in self.layout.grids}

    def likeness(self) -> tuple[bool, int]:
        """Whether the checkpoint has just these tensors, and how much of them it has."""
        marks = [
            1 + (entry.shape == shape) + 2 * (entry.type in types) if (entry := self._checkpoint.find(name)) else 0
            for name, (shape, types) in self.expected.items()
        ]
        return min(marks) == 4, sum(marks)

    def name(self, suffix: str) -> str:
        module = self._part.module
        if not self._part.bare:
            return f"{module}.{suffix}"
        short = module + suffix.removeprefix("weight")
        return short if suffix == "weight" or short in self._checkpoint else f"{module}_{suffix}"

    @property
    def scale_type(self) -> torch.dtype:
        entry = self._checkpoint.find(self.name(self.layout.scales.suffix))
        return SCALE_TYPES[entry.type] if entry else torch.float32

    @cached_property
    def scattered_groups(self) -> Tensor | None:
        """Each input's group, unless the groups are simply one after the other."""
        if not (self.layout.groups and self.group):
            return None
        name, inputs = self.name(self.layout.groups.suffix), self._part.shape[1]
        groups = self._checkpoint.read(Stored(name, (inputs,))).long()
        if groups.equal(torch.arange(inputs) // self.group) or (groups == -1).all():  # compressed-tensors' "unset"
            return None
        if groups.min() < 0 or groups.max() * self.group >= inputs:
            raise ConfigError(f"The weight {name} names a group that does not exist")
        return groups

    def read(self, source: Source, device: torch.device, part: Part, columns: Tensor, coding: Coding) -> Quantized:
        """Those of the module's `columns`, each `coding.group` of which must be within one stored group."""

        def values(grid: Grid, inputs: Tensor) -> Tensor:
            return self._read(source, device, grid, part, (rows, inputs))

        def unsigned(grid: Grid, inputs: Tensor) -> Tensor:
            stored = values(grid, inputs)
            return stored.view(torch.uint8) + 2 ** (coding.bits - 1) if stored.dtype is torch.int8 else stored

        def scales_of(grid: Grid, inputs: Tensor) -> Tensor:
            stored = values(grid, inputs)
            if self._checkpoint.entry(self.name(grid.suffix)).type == "F8_E4M3":
                return stored.view(torch.float8_e4m3fn).float()
            return (stored.view(torch.float8_e8m0fnu) if stored.dtype is torch.uint8 else stored).float()

        layout, rows, leaders = self.layout, indices(part.rows), columns[:: coding.group or len(columns)]
        if self.scattered_groups is not None:
            leaders = self.scattered_groups[leaders] * self.group
        codes, scales = unsigned(layout.codes, columns).contiguous(), scales_of(layout.scales, leaders)
        if layout.kind == "fp8" and (codes & 127).max() == 127:
            raise ConfigError(f"The weight {self.name(layout.codes.suffix)} holds NaN")
        row_scales = torch.ones(len(rows), device=device)
        if layout.factor:
            row_scales *= scales_of(layout.factor, leaders[:1])[:, 0]
        if layout.divisor:
            row_scales /= scales_of(layout.divisor, leaders[:1])[:, 0]
        if not coding.group:
            return Quantized(coding, codes, row_scales * scales[:, 0])
        scales, zeros = scales.to(coding.scale_type).contiguous(), None
        if layout.zeros:
            zeros = unsigned(layout.zeros, leaders).contiguous()
        elif coding.zeros:
            zeros = torch.full_like(scales, 2 ** (coding.bits - 1), dtype=torch.uint8)
        return Quantized(coding, codes, row_scales, scales, zeros)

    def _read(self, source: Source, device: torch.device, grid: Grid, part: Part, wanted: tuple[Tensor, ...]) -> Tensor:
        """The value for each of the wanted rows and columns. Only the box around them is read; fp8 comes as bytes."""
        cells = [index // (size or whole) for index, size, whole in zip(wanted, grid.cell, part.shape, strict=True)]
        spans = [
            range(int(index.min()) // count, int(index.max()) // count + 1)
            for index, count in zip(cells, grid.packing, strict=True)
        ]
        shape, order = self._shape(grid), self._order(grid)
        expert = part.expert[:1] if part.expert and len(shape) > 2 else ()
        box = source.read(Stored(self.name(grid.suffix), shape, (*expert, *spans[::order]))).to(device)
        if box.is_floating_point() and box.itemsize == 1:
            box = box.view(torch.uint8)
        box = box.T if order < 0 else box
        if grid.packing != (1, 1):
            box = _unpack_columns(box, grid) if grid.packing[0] == 1 else _unpack_rows(box, grid)
        for dimension, (index, span, count) in enumerate(zip(cells, spans, grid.packing, strict=True)):
            index = index - span.start * count
            if not index.equal(torch.arange(box.shape[dimension])):
                box = box.index_select(dimension, index.to(device))
        return box

    def _order(self, grid: Grid) -> int:
        return -1 if (self._part.transposed if grid.transposed is None else grid.transposed) else 1

    def _shape(self, grid: Grid) -> Shape:
        """As a matrix, or a stack of them."""
        sizes = zip(self._part.shape, grid.cell, grid.packing, strict=True)
        shape = tuple(-(-whole // ((size or whole) * count)) for whole, size, count in sizes)[:: self._order(grid)]
        if not self._part.expert:
            return shape
        entry = self._checkpoint.find(self.name(grid.suffix))
        shared = grid.cell == WHOLE and entry and math.prod(entry.shape) == 1
        return shape if shared else (self._part.expert[1], *shape)

    def _stored_shape(self, grid: Grid) -> Shape:
        """Writers differ in which dimensions of length one they keep."""
        shape, entry = self._shape(grid), self._checkpoint.find(self.name(grid.suffix))
        if grid.run:
            shape = (*shape[:-1], shape[-1] // grid.run, grid.run)
        return entry.shape if entry and _squeezed(entry.shape) == _squeezed(shape) else shape


def indices(chosen: Sequence[int]) -> Tensor:
    return torch.arange(chosen.start, chosen.stop, chosen.step) if isinstance(chosen, range) else torch.tensor(chosen)


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _unpack_columns(elements: Tensor, grid: Grid) -> Tensor:
    values = elements.flatten().contiguous().view(torch.uint8)
    if grid.packing[1] > elements.itemsize:
        pairs = values.short()
        values = pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    return values.view(len(elements), -1)


def _unpack_rows(words: Tensor, grid: Grid) -> Tensor:
    bits = 32 // grid.packing[0]
    words = words.contiguous() + (sum(1 << shift for shift in range(0, 32, bits)) if grid.lowered else 0)
    places = (0, 4, 1, 5, 2, 6, 3, 7) if grid.interleaved else range(grid.packing[0])
    rows = torch.stack([(words >> place * bits).to(torch.uint8) for place in places], 1)
    return rows.bitwise_and_(2**bits - 1).flatten(0, 1)
