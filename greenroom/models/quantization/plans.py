"""How the parts of one matrix become what kernels pack: as they are, rounded, or in a checkpoint's own codes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from greenroom.kernels.quantized import GROUP_UNIT, Coding, Quantized
from greenroom.models.checkpoint import Expected, Source
from greenroom.models.parts import Part
from greenroom.models.quantization.layouts import Layer, indices
from greenroom.models.quantization.rounding import join, quantize


class Piece(NamedTuple):
    part: Part
    layer: Layer | None  # if it is stored quantized


class Plan:
    """The matrix has 16-bit weights, or rounds them to `coding`. Parts that are stored quantized are widened."""

    def __init__(self, experts: Sequence[Sequence[Piece]], coding: Coding | None = None) -> None:
        self.experts, self.coding = experts, coding
        self.outputs, self.inputs = sum(len(part.rows) for part, _ in experts[0]), len(experts[0][0].part.columns)
        self.permutations: list[Tensor] = []  # by expert

    def expected(self) -> dict[str, Expected]:
        tensors: dict[str, Expected] = {}
        for part, layer in (piece for pieces in self.experts for piece in pieces):
            tensors |= layer.expected if layer else {part.weight.name: Expected(part.weight.shape)}
        return tensors

    def load(self, source: Source, expert: int, device: torch.device, dtype: torch.dtype) -> Tensor | Quantized:
        weights = (_values(source, device, piece) for piece in self.experts[expert])
        if self.coding:
            return join([quantize(weight, self.coding) for weight in weights])
        rows = [weight.to(dtype) for weight in weights]
        return torch.cat(rows) if len(rows) > 1 else rows[0]


class CodedPlan(Plan):
    """The checkpoint's codes and scales are kept, so its weights are exactly the matrix's."""

    coding: Coding

    def __init__(self, experts: Sequence[Sequence[Piece]], coding: Coding, groups: Sequence[Tensor] = ()) -> None:
        """With each expert's inputs' `groups`, those of a group are put together, and padded to fill ours."""
        super().__init__(experts, coding)
        orders = [_gathered(own, coding.group) for own in groups]
        self.inputs = max(map(len, orders), default=self.inputs)
        self.permutations = [torch.cat([order, order[-1:].expand(self.inputs - len(order))]) for order in orders]

    def load(self, source: Source, expert: int, device: torch.device, dtype: torch.dtype) -> Quantized:
        order, pieces = self.permutations[expert] if self.permutations else slice(None), []
        for part, layer in self.experts[expert]:
            assert layer
            pieces.append(layer.read(source, device, part, indices(part.columns)[order], self.coding))
        weight = join(pieces)
        if isinstance(order, Tensor):
            repeats = (order.diff().eq(0).nonzero()[:, 0] + 1).to(device)
            middle, groups = 2 ** (self.coding.bits - 1), repeats // self.coding.group
            weight.codes[:, repeats] = middle if weight.zeros is None else weight.zeros[:, groups]  # they weigh nothing
        return weight


def plan_as_stored(experts: Sequence[Sequence[Piece]]) -> Plan:
    """Quantized, if all the parts are, and one coding can hold them."""
    pieces = [piece for own in experts for piece in own]
    layers = [layer for part, layer in pieces if layer and not part.crosswise]
    if len(layers) < len(pieces) or len({layer.layout.kind for layer in layers}) > 1:
        return Plan(experts)
    types, zeros = {layer.scale_type for layer in layers}, any(layer.layout.zeros for layer in layers)
    coding = Coding(layers[0].layout.kind, 0, types.pop() if len(types) == 1 else torch.float32, zeros)
    if any(layer.scattered_groups is not None for layer in layers):
        return _plan_act_order(experts, coding)
    if not (zeros or any(layer.group for layer in layers)):
        return CodedPlan(experts, Coding(coding.kind))
    group = math.gcd(*(_group_within(part.columns, layer.group) for part, layer in pieces if layer))
    return Plan(experts) if group % GROUP_UNIT else CodedPlan(experts, coding._replace(group=group))


def _group_within(columns: Sequence[int], group: int) -> int:
    """The longest runs of `columns` that never cross from one stored group into the next."""
    if not group:
        return len(columns)
    return math.gcd(group, columns[0], len(columns)) if columns == range(columns[0], columns[-1] + 1) else 1


def _plan_act_order(experts: Sequence[Sequence[Piece]], coding: Coding) -> Plan:
    """The order follows from a layer's inputs, so parts that are joined have the same one."""
    groups = []
    for pieces in experts:
        first, *others = (_groups_of(layer, indices(part.columns)) for part, layer in pieces if layer)
        if not all(map(first.equal, others)):
            return Plan(experts)
        groups.append(first)
    group = math.gcd(*torch.cat([own.bincount() for own in groups]).unique().tolist())
    return CodedPlan(experts, coding._replace(group=GROUP_UNIT if group % GROUP_UNIT else group), groups)


def _groups_of(layer: Layer, columns: Tensor) -> Tensor:
    if layer.scattered_groups is not None:
        return layer.scattered_groups[columns]
    return columns // layer.group if layer.group else torch.zeros_like(columns)


def _gathered(groups: Tensor, unit: int) -> Tensor:
    """The inputs, group by group. Each group's last one is repeated up to a multiple of `unit`."""
    counts = groups.unique(return_counts=True)[1]
    copies = torch.ones_like(groups)
    copies[counts.cumsum(0) - 1] += -counts % unit
    return groups.argsort(stable=True).repeat_interleave(copies)


def _values(source: Source, device: torch.device, piece: Piece) -> Tensor:
    part, layer = piece
    if not layer:
        weight = source.read(part.weight).to(device)
        return weight.T if part.transposed else weight
    stored = part.flipped() if part.crosswise else part
    each_alone = Coding(layer.layout.kind, 1, torch.float32, bool(layer.layout.zeros))
    weight = layer.read(source, device, stored, indices(stored.columns), each_alone).values()
    return weight.T if part.crosswise else weight
