"""Kernels that read quantized weights give what the reference gives on the weights' values."""

import pytest
import torch
from torch.testing import assert_close

from greenroom.kernels.interface import Matrix
from greenroom.kernels.quantized import Coding, Quantized
from tests.kernels.conftest import cpu_kernels, rounding_of
from tests.kernels.test_invariance import assert_rows_are_independent

# Each is compiled anew, so these meet every kind, scale type and sort of group once, rather than in all combinations.
CODINGS = {
    "int8": Coding("int8"),
    "int8-zeros": Coding("int8", 320, torch.float32, zeros=True),
    "int4": Coding("int4", 32),
    "int4-zeros": Coding("int4", 48, torch.bfloat16, zeros=True),
    "fp8": Coding("fp8", 128, torch.float32),
    "fp4": Coding("fp4", 16, torch.bfloat16),
}


@pytest.fixture(params=CODINGS)
def coding(request):
    return CODINGS[request.param]


def random_weight(coding, outputs, inputs):
    """With every code, at least that many inputs, and rows that are about as long as a unit vector."""
    groups = -(-inputs // (coding.group or 1))
    codes = torch.randint(2**coding.bits, (outputs, groups * (coding.group or 1)), dtype=torch.uint8)
    if coding.kind == "fp8":
        codes[codes % 128 == 127] = 0  # NaN
    signs = torch.randint(2, (outputs, groups)) * 2 - 1
    scales = ((torch.rand(outputs, groups) + 0.1) * signs / 64).to(coding.scale_type) if coding.group else None
    zeros = torch.randint(2**coding.bits, (outputs, groups), dtype=torch.uint8) if coding.zeros else None
    weight = Quantized(coding, codes, torch.ones(outputs), scales, zeros)
    return weight._replace(row_scales=(torch.rand(outputs) + 0.5) / weight.values().norm(dim=1).clamp(min=1e-3))


def matrix_of(kernels, weight, bias=None, activation=None, gated=False):
    """`weight` may be a list, of experts."""
    if isinstance(weight, list):
        packed, weight = torch.stack([kernels.pack_quantized(expert, gated) for expert in weight]), weight[0]
    else:
        packed = kernels.pack_quantized(weight, gated)
    return Matrix(packed, *weight.codes.shape, bias, activation, gated, coding=weight.coding)


def activations(rows, weight, dtype=torch.float32):
    return torch.randn(rows, weight.codes.shape[1]).to(dtype).float()


def assert_near(actual, expected):
    """For sums of about 1. A back end may round activations to 16-bit integers, or weights to its own float type."""
    tolerance = 2e-4 + 8 * rounding_of(actual)
    assert_close(actual.float(), expected, rtol=tolerance, atol=tolerance)


# rows, outputs, inputs: around the edges of vectors, panels, tiles, chunks and row blocks
@pytest.mark.parametrize("shape", [(1, 2, 1), (3, 6, 7), (1, 96, 960), (25, 202, 1101), (200, 34, 258)], ids=str)
def test_linear(kernels, reference, dtype, coding, shape):
    weight = random_weight(coding, *shape[1:])
    x = activations(shape[0], weight, dtype)
    assert_near(*(k.linear(x, matrix_of(k, weight)) for k in (kernels, reference)))


def test_linear_with_every_small_row_count(kernels, reference, coding, sized):
    weight = random_weight(coding, 40, 70)
    for rows in sized(range(1, 26), (2, 17)):
        x = activations(rows, weight)
        assert_near(*(k.linear(x, matrix_of(k, weight)) for k in (kernels, reference)))


@pytest.mark.parametrize(("activation", "gated"), [("silu", True), ("clamped_silu", True), ("gelu", False)])
def test_activations_come_after_the_scales_the_bias_and_the_addend(kernels, reference, coding, activation, gated):
    weight, bias, addend = random_weight(coding, 70, 600), torch.randn(70) / 2, torch.randn(13, 70) / 2
    x = activations(13, weight) / 2
    assert_near(*(k.linear(x, matrix_of(k, weight, bias, activation, gated), addend) for k in (kernels, reference)))


def test_the_largest_sums_do_not_overflow(kernels, reference, coding):
    weight = random_weight(coding, 2, 1280)
    weight.codes[0], weight.codes[1] = 0, 126 if coding.kind == "fp8" else 2**coding.bits - 1
    if coding.zeros:
        weight.zeros.copy_(weight.codes.flip(0)[:, :: coding.group])
    if coding.group:
        weight.scales.abs_()
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, weight.codes.shape[1])
    assert_near(*(k.linear(x, matrix_of(k, weight)) for k in (kernels, reference)))


def test_rows_of_any_size_keep_their_precision_and_nan_stays_in_its_row(kernels, reference, coding):
    weight, sizes = random_weight(coding, 40, 200), torch.tensor([1e-20, 1e-6, 1, 1e6, 1e20, 1, 1])[:, None]
    x = activations(7, weight) * sizes
    x[5], x[6, 77] = 0, torch.nan
    actual, expected = (k.linear(x, matrix_of(k, weight)) / sizes for k in (kernels, reference))
    assert_near(actual[:6], expected[:6])
    assert not actual[5].any()
    assert actual[6].isnan().all()


@pytest.mark.parametrize(("tokens", "chosen", "gated"), [(1, 4, False), (150, 2, True)])
def test_experts(kernels, reference, coding, tokens, chosen, gated):
    """The first and the last choices are of experts that are elsewhere, and expert 1 is never chosen."""
    experts, bias = [random_weight(coding, 42, 33) for _ in range(4)], torch.randn(4, 42) / 2
    experts[1].row_scales.fill_(torch.nan)
    x, choices = activations(tokens, experts[0]) / 2, torch.randint(-1, 5, (tokens, chosen)).int()
    choices[choices == 1], choices[0, 0] = 0, 3

    def compute(k):
        return k.grouped_linear(x, matrix_of(k, experts, bias, "silu", gated), k.group(choices, 4))

    assert_near(compute(kernels), compute(reference))


def test_embed(kernels, coding, sized):
    weight = random_weight(coding, 77, 333)
    ids = torch.cat([torch.randperm(77)[: sized(None, 8)], torch.tensor([76, 0, 0])]).int()
    assert_close(kernels.embed(ids, matrix_of(kernels, weight)), weight.values()[ids], rtol=1e-6, atol=0)


@pytest.mark.parametrize("gated", [False, True])
def test_packed_weights_stay_small_and_may_come_from_slices(kernels, coding, gated):
    whole = random_weight(coding, 128, 3840)
    halves = [part if part is None else part[:, part.shape[1] // 2 :] for part in (whole.codes, *whole[3:])]
    weight = Quantized(coding, halves[0], whole.row_scales, *halves[1:])
    packed = kernels.pack_quantized(weight, gated)
    least = weight.codes.numel() * coding.bits // 8 + sum(part.nbytes for part in weight[2:] if part is not None)
    assert packed.is_contiguous()
    assert packed.nbytes <= 1.1 * least
    copy = Quantized(coding, *(part if part is None else part.contiguous() for part in weight[1:]))
    assert torch.equal(packed.view(torch.uint8), kernels.pack_quantized(copy, gated).view(torch.uint8))


@pytest.mark.parametrize("back_end", ["cpu", "triton-invariant"])
def test_a_row_has_the_same_bits_in_any_batch(kernels, back_end, coding, sized):
    weight = random_weight(coding, sized(202, 34), sized(1101, 300))
    x, matrix = activations(sized(230, 18), weight), matrix_of(kernels, weight, None, "silu", True)
    alone = cpu_kernels(1) if back_end == "cpu" else kernels
    assert_rows_are_independent(kernels, alone, len(x), lambda k, rows: k.linear(x[rows], matrix))


@pytest.mark.parametrize("shape", [(1, 1, False), (38, 301, True), (66, 64, True), (97, 7, False)], ids=str)
def test_packed_bytes_is_the_size_of_what_is_packed(kernels, shape):
    outputs, inputs, gated = shape
    for coding in CODINGS.values():
        weight = random_weight(coding, outputs, inputs)
        assert kernels.packed_bytes(*weight.codes.shape, coding, gated) == kernels.pack_quantized(weight, gated).nbytes
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        packed = kernels.pack(torch.ones(outputs, inputs, dtype=dtype), gated)
        assert kernels.packed_bytes(outputs, inputs, dtype, gated) == packed.nbytes
