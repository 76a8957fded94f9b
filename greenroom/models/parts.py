"""Names for pieces of a checkpoint's tensors. Nothing is read until a worker knows which pieces it keeps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

Shape = tuple[int, ...]


class Stored(NamedTuple):
    name: str
    shape: Shape  # of the whole tensor
    wanted: tuple[int | Sequence[int], ...] = ()  # of its first dimensions


@dataclass(frozen=True, slots=True)
class Part:
    """Some rows and columns of a linear layer's weight, seen as outputs by inputs."""

    module: str
    shape: tuple[int, int]
    rows: Sequence[int]
    columns: Sequence[int]
    biased: bool
    transposed: bool  # it is stored as inputs by outputs
    expert: tuple[int, int] | None  # its place in a tensor that stacks experts, and their number
    bare: bool  # the weight is stored as `module` itself, and the bias as `module`_bias
    crosswise: bool = False  # its outputs are the layer's inputs

    def take(self, rows: Sequence[int] | None = None, columns: Sequence[int] | None = None) -> Self:
        """They are numbered within this part."""
        return replace(self, rows=_within(self.rows, rows), columns=_within(self.columns, columns))

    def split(self, *sizes: int) -> list[Self]:
        return [self.take(range(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]

    def flipped(self) -> Self:
        turned = replace(self, shape=self.shape[::-1], rows=self.columns, columns=self.rows)
        return replace(turned, transposed=not self.transposed, crosswise=not self.crosswise)

    @property
    def weight(self) -> Stored:
        order = -1 if self.transposed else 1
        return self._stored("" if self.bare else ".weight", self.shape[::order], (self.rows, self.columns)[::order])

    @property
    def bias(self) -> Stored | None:
        """Where workers split the inputs, and sum their products, only the first adds it."""
        if not (self.biased and 0 in self.columns):
            return None
        return self._stored("_bias" if self.bare else ".bias", self.shape[:1], (self.rows,))

    def _stored(self, suffix: str, shape: Shape, index: tuple[Sequence[int], ...]) -> Stored:
        if self.expert:
            return Stored(self.module + suffix, (self.expert[1], *shape), (self.expert[0], *index))
        return Stored(self.module + suffix, shape, index)


def linear(module: str, outputs: int, inputs: int, biased: bool = False, transposed: bool = False) -> Part:
    return Part(module, (outputs, inputs), range(outputs), range(inputs), biased, transposed, None, False)


def stacked(part: Part, experts: int, bare: bool = False) -> list[Part]:
    """Each expert's share of a tensor that holds one such part for each."""
    return [replace(part, expert=(expert, experts), bare=bare) for expert in range(experts)]


def _within(whole: Sequence[int], chosen: Sequence[int] | None) -> Sequence[int]:
    if chosen is None:
        return whole
    if isinstance(chosen, range):
        return whole[chosen.start : chosen.stop : chosen.step]
    return [whole[index] for index in chosen]
