"""Quantizes 16-bit weights with no data to calibrate on: each group gets the scale that leaves the least error."""

import torch
from torch import Tensor

from greenroom.kernels.quantized import Coding, Quantized

CODINGS = {"fp8": Coding("fp8"), "int8": Coding("int8", 32), "int4": Coding("int4", 32)}
# Where a group's largest weight is tried, in steps from zero. Beyond the last code it is clipped, to the others' gain.
REACHES = {"int8": (119.0, 122.0, 125.0, 128.0), "int4": (7.0, 7.6, 8.2, 8.8)}
AT_ONCE = {"cpu": 1 << 17}  # weights, so that they stay in the cache
TINY = 1e-30


def quantize(weight: Tensor, coding: Coding) -> Quantized:
    rows = max(1, AT_ONCE.get(weight.device.type, 1 << 24) // weight.shape[1])
    return join([_round(piece.float().contiguous(), coding) for piece in weight.split(rows)])


def join(pieces: list[Quantized]) -> Quantized:
    """Their rows, one under the other."""
    if len(pieces) == 1:
        return pieces[0]
    _, codes, row_scales, *by_group = zip(*pieces, strict=True)
    scales, zeros = (None if tensors[0] is None else torch.cat(tensors) for tensors in by_group)
    return Quantized(pieces[0].coding, torch.cat(codes), torch.cat(row_scales), scales, zeros)


def _round(weight: Tensor, coding: Coding) -> Quantized:
    top = torch.finfo(torch.float8_e4m3fn).max if coding.kind == "fp8" else 2 ** (coding.bits - 1)
    row_scales = (weight.abs().amax(1, keepdim=True) / top).clamp_(min=TINY)
    weight = weight / row_scales  # groups' scales are now near 1, where float16 is precise
    if coding.kind == "fp8":
        return Quantized(coding, weight.to(torch.float8_e4m3fn).view(torch.uint8), row_scales[:, 0])
    if not coding.group:
        return Quantized(coding, _codes(weight, top), row_scales[:, 0])
    groups = weight.view(-1, coding.group).T.contiguous()  # sums down columns are several times quicker
    scales = _best_scales(groups, REACHES[coding.kind], top).to(coding.scale_type).view(len(weight), -1)
    steps = weight.view(*scales.shape, -1) / scales.float().masked_fill_(scales == 0, 1)[..., None]
    return Quantized(coding, _codes(steps, top).view_as(weight), row_scales[:, 0], scales)


def _codes(steps: Tensor, top: float) -> Tensor:
    return steps.round_().clamp_(-top, top - 1).add_(top).short().to(torch.uint8)


def _best_scales(groups: Tensor, reaches: tuple[float, ...], top: float) -> Tensor:
    """For each column. There is one more code below zero than above, so the sign puts the largest weight there."""
    low, high = groups.amin(0), groups.amax(0)
    peak = torch.where(high > -low, high.clamp(min=TINY), low.clamp(max=-TINY))
    squares = groups.square()
    emphasis = squares.add_(squares.mean(0)).sqrt_()  # large weights tend to meet large inputs
    emphasized, best, most = emphasis * groups, torch.zeros_like(peak), torch.zeros_like(peak)
    for reach in reaches:
        steps = (groups * (-reach / peak)).round_().clamp_(-top, top - 1)
        overlap = (steps * emphasized).sum(0)
        scales = overlap / steps.square_().mul_(emphasis).sum(0).clamp_(min=TINY)  # by least squares
        explained = scales * overlap
        best, most = torch.where(explained > most, scales, best), torch.maximum(explained, most)
    return best
