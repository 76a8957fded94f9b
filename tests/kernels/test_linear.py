import pytest
import torch
from torch.testing import assert_close

from greenroom.kernels.interface import Norm
from tests.kernels.conftest import assert_close_but_for_rounding, rounding_of

# rows, outputs, inputs: around the edges of vectors, panels, tiles, chunks and row blocks
SHAPES = [(1, 2, 1), (3, 6, 7), (1, 960, 960), (13, 70, 33), (25, 202, 1101), (200, 64, 512), (397, 130, 258)]
FLOAT32_ROUNDING = {"rtol": 1e-5, "atol": 1e-5}


def problem(rows, outputs, inputs, dtype):
    """The activations are exact in `dtype`, so a back end that rounds them loses nothing."""
    return torch.randn(rows, inputs).to(dtype).float(), (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)


@pytest.fixture
def check_linear(kernels, reference, matrix_of, back_end):
    def check(x, weight, bias=None, activation=None, gated=False, addend=None):
        actual, expected = (
            k.linear(x, matrix_of(k, weight, bias, activation, gated), addend) for k in (kernels, reference)
        )
        rounding, slack = rounding_of(actual), 0
        if back_end == "triton" and (activation or bias is not None):
            # cuBLAS rounds the product first. No activation's slope exceeds 1.13, nor its size that of its input.
            size = sum(term.abs() for term in (x @ weight.float().T, bias, addend) if term is not None)
            gate, up = size.chunk(2, dim=1) if gated else (size, 0)
            slack = rounding * (1.13 + gated) * gate * (up + 1)
        assert actual.shape == expected.shape
        assert ((actual - expected).abs() <= 1e-5 + (1e-5 + rounding) * expected.abs() + slack).all()

    return check


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("biased", [False, True])
def test_linear(check_linear, dtype, shape, biased):
    x, weight = problem(*shape, dtype)
    check_linear(x, weight, torch.randn(len(weight)) if biased else None)


def test_linear_with_every_small_row_count(check_linear, dtype):
    for rows in range(1, 26):
        check_linear(*problem(rows, 40, 24, dtype))


def test_logits_are_not_rounded(kernels, reference, matrix_of, dtype):
    x, weight = problem(3, 301, 72, dtype)
    matrix = matrix_of(kernels, weight)
    matrix.float32 = True
    assert_close(kernels.linear(x, matrix), reference.linear(x, matrix_of(reference, weight)), **FLOAT32_ROUNDING)


def test_activations_are_at_worst_rounded_to_the_nearest_of_the_weights_type(kernels, matrix_of, dtype):
    x = torch.randn(9, 50)
    copied = kernels.linear(x, matrix_of(kernels, torch.eye(50, dtype=dtype)))
    assert ((copied - x).abs() <= (x.to(dtype).float() - x).abs()).all()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    ("activation", "gated", "extras"),
    [("silu", True, False), ("gelu_tanh", True, True), ("clamped_silu", True, True), ("gelu", False, True)],
)
def test_activations_come_after_the_bias_and_the_addend(check_linear, dtype, shape, activation, gated, extras):
    x, weight = problem(*shape, dtype)
    bias, addend = (torch.randn(len(weight)), torch.randn(shape[:2])) if extras else (None, None)
    check_linear(x, weight, bias, activation, gated, addend)


@pytest.mark.parametrize(("tokens", "experts", "chosen"), [(1, 32, 8), (7, 5, 1), (300, 3, 2)])
def test_experts(kernels, reference, matrix_of, dtype, tokens, experts, chosen):
    """The first and the last choices are of experts that are elsewhere, and expert 1 is never chosen."""
    x, up = problem(tokens, experts * 42, 33, dtype)
    inner, down = problem(tokens * chosen, experts * 33, 21, dtype)
    up, down, bias = up.view(experts, 42, 33), down.view(experts, 33, 21), torch.randn(experts, 42)
    up[1] = down[1] = torch.nan
    choices, weights = torch.randint(-1, experts + 1, (tokens, chosen)).int(), torch.rand(tokens, chosen)
    choices[choices == 1] = 0

    def compute(k):
        groups = k.group(choices, experts)
        first = k.grouped_linear(x, matrix_of(k, up, bias, "silu", True), groups)
        return first, k.grouped_linear(inner, matrix_of(k, down), groups)

    first, second = compute(kernels)
    expected = *compute(reference), reference.mix(second.float(), weights)
    for actual, wanted in zip((first, second, kernels.mix(second, weights)), expected, strict=True):
        assert_close_but_for_rounding(actual, wanted, **FLOAT32_ROUNDING)


@pytest.mark.parametrize(("tokens", "experts"), [(1, 1), (700, 5)])
def test_group(kernels, reference, tokens, experts):
    choices = torch.randint(-2, experts + 2, (tokens, 7)).int()
    actual, expected = (k.group(choices, experts) for k in (kernels, reference))
    assert torch.equal(actual.starts, expected.starts)
    runs = (groups.order.split(groups.starts.diff().tolist()) for groups in (actual, expected))
    assert all(torch.equal(own.sort().values, other.sort().values) for own, other in zip(*runs, strict=True))


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "clamped_silu"])
def test_activations_saturate(kernels, reference, matrix_of, activation):
    gates = torch.tensor([-1e20, -1e4, -100, -88.5, -10, 0, 10, 88.5, 100, 1e4, 1e20])
    x, weight = torch.stack([gates, torch.ones_like(gates)], dim=1), torch.eye(2)
    actual, expected = (k.linear(x, matrix_of(k, weight, None, activation, True)) for k in (kernels, reference))
    assert_close(actual, expected)


def test_a_row_of_nan_spoils_no_other_row_or_later_call(kernels, matrix_of, dtype):
    x, weight = problem(5, 40, 33, dtype)
    matrix, wider = matrix_of(kernels, weight), matrix_of(kernels, torch.ones(8, 99, dtype=dtype))
    kernels.linear(torch.full((20, 99), torch.nan), wider)
    x[2] = torch.nan
    assert kernels.linear(x, matrix).isnan().any(dim=1).tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("gated", [False, True])
def test_packing_keeps_the_precision_and_the_size(kernels, dtype, gated):
    weight = torch.randn(64, 128).to(dtype).T
    packed = kernels.pack(weight, gated)
    assert (packed.dtype, packed.nbytes, packed.is_contiguous()) == (dtype, weight.nbytes, True)
    assert torch.equal(packed, kernels.pack(weight.contiguous(), gated))


@pytest.mark.parametrize(("vocabulary", "width"), [(1, 1), (77, 33), (1000, 576)])
def test_embed(kernels, reference, matrix_of, dtype, sized, vocabulary, width):
    weight = torch.randn(vocabulary, width).to(dtype)
    ids = torch.cat([torch.randperm(vocabulary)[: sized(None, 20)], torch.randint(vocabulary, (9,))]).int()
    assert_close(*(k.embed(ids, matrix_of(k, weight)) for k in (kernels, reference)), rtol=0, atol=0)


@pytest.mark.parametrize(("tokens", "width"), [(1, 1), (3, 37), (150, 960)])
@pytest.mark.parametrize("updated", [False, True])
@pytest.mark.parametrize("centered", [False, True])
def test_add_norm(kernels, reference, dtype, tokens, width, updated, centered):
    scales = torch.logspace(-4, 4, tokens)[:, None]  # epsilon matters to the small rows
    residual = torch.randn(tokens, width) * scales
    norm = Norm(torch.randn(width), 1e-5, torch.randn(width) if centered else None, centered)
    update, expected_residual = torch.randn(tokens, width) * scales if updated else None, residual.clone()
    expected = reference.add_norm(expected_residual, update, norm)
    assert_close_but_for_rounding(kernels.add_norm(residual, update, norm), expected)
    assert torch.equal(residual, expected_residual)
