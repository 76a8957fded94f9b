"""Phi-3: Mistral with fused projections, and heads of which only a part may turn."""

from functools import cached_property

from torch import Tensor

from greenroom.models.families.llama import Mistral
from greenroom.models.parts import Part, linear
from greenroom.models.rotary import rotations_of


class Phi3(Mistral):
    implied = ("original_max_position_embeddings",)

    @cached_property
    def rotations(self) -> Tensor:
        return rotations_of(self.build, self.config, self.head_size, partial=True)

    def projections(self, name: str) -> list[Part]:
        *inward, out = super().projections(name)
        sizes = [len(part.rows) for part in inward]
        return [*linear(f"{name}.qkv_proj", sum(sizes), self.width).split(*sizes), out]

    def mlp_parts(self, name: str, units: int) -> list[Part]:
        *_, down = super().mlp_parts(name, units)
        return [*linear(f"{name}.gate_up_proj", 2 * units, self.width).split(units, units), down]
