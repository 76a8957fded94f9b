"""What only the Triton back end does with quantized weights: its decoding by bits, its tiles and the FP8 units."""

from unittest import mock

import pytest
import torch
import triton.language as tl
from torch.testing import assert_close

from greenroom.kernels.gpu import float8, matmul_ways
from greenroom.kernels.gpu.choices import Choices
from greenroom.kernels.gpu.target import target_of
from greenroom.kernels.quantized import Coding, Quantized
from tests.kernels.conftest import assert_close_but_for_rounding
from tests.kernels.on_device import DEVICE, OnDevice
from tests.kernels.test_invariance import assert_rows_are_independent
from tests.kernels.test_linear import FLOAT32_ROUNDING
from tests.kernels.test_quantized import activations, matrix_of, random_weight
from tests.kernels.test_triton import FLOAT8, HALF

OWN_UNITS = target_of(torch.device(DEVICE, 0)).float8_units
UNITS = ["e4m3fn", "e4m3fnuz"] if DEVICE == "cpu" else [OWN_UNITS] if OWN_UNITS else []
# A card's FP8 units keep about 13 bits of a sum. The interpreter's are exact.
UNITS_ROUNDING = FLOAT32_ROUNDING if DEVICE == "cpu" else {"rtol": 2e-3, "atol": 2e-3}


@pytest.fixture
def kernels():
    return OnDevice(HALF, True)


@pytest.fixture(params=UNITS)
def with_units(request, kernels):
    kernels.inner.target = kernels.inner.target._replace(float8_units=request.param)
    # The interpreter of Triton 3.6 and 3.7 has AMD's type but leaves it out of one table.
    with mock.patch.object(tl.float8e4b8, "to_ir", lambda builder: builder.get_fp8e4b8_ty()):
        yield kernels


def through_float8(x):
    peaks = x.abs().amax(1, keepdim=True)
    return (x * (torch.tensor(448.0) / peaks)).to(FLOAT8).float() * (peaks / 448)


@pytest.mark.parametrize("kind", ["int8", "int4", "fp8", "fp4"])
def test_every_code_is_exact_at_every_place_in_a_word(kernels, kind):
    """The inputs fill no whole byte or word."""
    coding = Coding(kind)
    codes = ((torch.arange(256)[:, None] + 5 * torch.arange(11)) % 2**coding.bits).to(torch.uint8)
    if kind == "fp8":
        codes[codes % 128 == 127] = 0  # NaN
    weight = Quantized(coding, codes, torch.full((256,), 0.25))
    assert torch.equal(kernels.linear(torch.eye(11), matrix_of(kernels, weight)).T.float(), weight.values())


@pytest.mark.parametrize(
    "coding",
    [Coding("int4", 48, zeros=True), Coding("fp4", 16, torch.bfloat16), Coding("int8", 512, torch.float32)],
    ids=str,
)
def test_every_tile_gives_the_product_by_the_weights_rounded_once(kernels, coding):
    """Rows' scales make up for groups' that would overflow float16. On a GPU, tiles must also agree to the bit."""
    weight, results = random_weight(coding, 38, 520), []
    weight = weight._replace(scales=weight.scales * 2**20, row_scales=2.0 ** weight.row_scales.log2().round() / 2**20)
    x, target = activations(19, weight, HALF), kernels.inner.target
    expected = x @ weight.values().to(HALF).float().T
    for tile in matmul_ways.WIDENING_TILES:
        with mock.patch.object(Choices, "pick", return_value=tile._replace(stages=2)):
            actual = kernels.linear(x, matrix_of(kernels, weight))
        assert_close_but_for_rounding(actual, expected, **FLOAT32_ROUNDING)
        results += [actual] if tile.rows >= 64 or target.capability < 90 else []
    if DEVICE == "cuda":
        assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("group", [0, 96, 128, 256])
def test_fp8_units_multiply_activations_rounded_by_row(with_units, reference, group):
    weight, results = random_weight(Coding("fp8", group, torch.float32), 38, 301), []
    x, bias, addend = activations(19, weight, HALF) / 2, torch.randn(38) / 2, torch.randn(19, 38) / 2
    x[0, :3] = torch.tensor([-0.0, -(2.0**-20), 2.0**-20])
    weight.codes[:, 5] = float8.MINUS_ZERO.value
    expected = reference.linear(through_float8(x), matrix_of(reference, weight, bias, "silu", True), addend)
    for tile in matmul_ways.FLOAT8_TILES:
        with mock.patch.object(Choices, "pick", return_value=tile._replace(stages=2)):
            results.append(with_units.linear(x, matrix_of(with_units, weight, bias, "silu", True), addend))
        assert_close_but_for_rounding(results[-1], expected, **UNITS_ROUNDING)
    if DEVICE == "cuda":
        assert all(torch.equal(result, results[0]) for result in results)


def test_fp8_units_give_each_pair_its_tokens_scale_and_its_experts(with_units, reference):
    experts = [random_weight(Coding("fp8", 128, torch.bfloat16), 21, 256) for _ in range(3)]
    x, choices = activations(40, experts[0], HALF) / 2 ** torch.randint(4, (40, 1)), torch.randint(-1, 3, (40, 2)).int()
    x = x.to(HALF).float()
    actual, expected = (
        k.grouped_linear(rows, matrix_of(k, experts), k.group(choices, 3))
        for k, rows in [(with_units, x), (reference, through_float8(x))]
    )
    assert_close_but_for_rounding(actual, expected, **UNITS_ROUNDING)


def test_fp8_units_keep_rows_apart(with_units):
    weight = random_weight(Coding("fp8"), 20, 40)
    x, matrix = activations(7, weight, HALF) * torch.logspace(-3, 3, 7)[:, None], matrix_of(with_units, weight)
    assert_rows_are_independent(with_units, with_units, len(x), lambda k, rows: k.linear(x[rows], matrix))
    x[0], x[2, 7], x[4, 39] = 0, torch.nan, -torch.inf
    actual = with_units.linear(x, matrix)
    assert not actual[0].any()
    assert actual.isnan().sum(1).tolist() == [0, 0, 20, 0, 20, 0, 0]


def test_a_rows_peak_is_found_in_any_of_its_parts():
    x = torch.randn(2, 2 * float8._MOST_COLUMNS + 3).to(HALF)
    x[0, 0], x[1, -1] = 9, -11
    codes, scales = (each.cpu() for each in float8.quantize_rows(x.to(DEVICE)))
    assert_close(codes.view(FLOAT8).float() * scales[:, None], through_float8(x.float()), rtol=1e-6, atol=0)


def test_groups_too_short_for_fp8_units_are_widened(with_units):
    weight = random_weight(Coding("fp8", 48), 20, 96)
    x, widening = activations(3, weight, HALF), OnDevice(HALF, True)
    assert torch.equal(*(k.linear(x, matrix_of(k, weight)) for k in (with_units, widening)))
