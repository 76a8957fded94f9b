"""The few forms of small weights that kernels read. Each checkpoint format is read onto one of them."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

FP4_VALUES = [sign * value for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]  # e2m1
GROUP_UNIT = 16


class Coding(NamedTuple):
    """A weight is (its code's value - its group's zero) * its group's scale * its row's scale.

    An integer code is unsigned, and without `zeros` the zero is the middle of its range. fp8 is e4m3fn, never NaN.
    """

    kind: Literal["int8", "int4", "fp8", "fp4"]
    group: int = 0  # inputs: a multiple of `GROUP_UNIT` that divides them all. With 0, rows have only their own scale.
    scale_type: torch.dtype = torch.float16  # of groups: float16, bfloat16 or float32
    zeros: bool = False  # only for integers in groups

    @property
    def bits(self) -> int:
        return int(self.kind[-1])


class Quantized(NamedTuple):
    """A weight on its way to `Kernels.pack_quantized`."""

    coding: Coding
    codes: Tensor  # uint8 [outputs, inputs], one in each byte
    row_scales: Tensor  # float32 [outputs]
    scales: Tensor | None = None  # [outputs, groups]
    zeros: Tensor | None = None  # uint8 [outputs, groups]

    def values(self) -> Tensor:
        """In float32."""
        coding = self.coding
        if coding.kind == "fp8":
            values = self.codes.view(torch.float8_e4m3fn).float()
        elif coding.kind == "fp4":
            values = torch.tensor(FP4_VALUES, device=self.codes.device)[self.codes.int()]
        else:
            zeros = 2 ** (coding.bits - 1) if self.zeros is None else self.zeros.repeat_interleave(coding.group, 1)
            values = self.codes.float() - zeros
        if self.scales is not None:
            values *= self.scales.repeat_interleave(coding.group, 1)
        return values * self.row_scales[:, None]
