"""Offsets past 2^31 elements. Huge tensors are left empty but for their ends, so on the CPU they take no memory."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from greenroom.kernels.gpu import TritonKernels, epilogue, launch
from greenroom.kernels.gpu.weights import layout_of
from greenroom.kernels.interface import Batch, Groups, Heads, Matrix, Norm
from greenroom.kernels.quantized import Coding
from tests.kernels.conftest import assert_close_but_for_rounding, draws_of
from tests.kernels.on_device import DEVICE, moved

HALF, WIDTH = torch.float16, 4096
ROWS = 2**31 // WIDTH + 1


@pytest.fixture
def kernels():
    """The interpreter runs only the programs at the ends of a grid's first axis."""
    from triton.runtime.interpreter import interpreter_builder as builder

    def interpret(function, grid, *arguments, **named):
        ends = sorted({0, *range(max(0, grid[0] - 4), grid[0])})
        with mock.patch.multiple(
            builder,
            set_grid_dim=lambda _, *rest: set_size(grid[0], *rest),
            set_grid_idx=lambda first, *rest: set_index(ends[first], *rest),
        ):
            everywhere(function, (len(ends), *grid[1:]), *arguments, **named)

    everywhere, set_size, set_index = launch.interpret, builder.set_grid_dim, builder.set_grid_idx
    with mock.patch.object(launch, "interpret", interpret):
        yield TritonKernels(DEVICE, HALF, True)


def ending_in(last, rows=ROWS):
    """Whole numbers are indices, so the other rows hold zeros."""
    allocate = torch.empty if last.is_floating_point() else torch.zeros
    tensor = allocate(rows, *last.shape[1:], dtype=last.dtype, device=DEVICE)
    tensor[-len(last) :] = last
    return tensor


def last_of(tensor):
    return tensor[-1:].cpu()


def test_embed_and_norm(kernels, reference):
    row, update, norm = torch.randn(1, WIDTH).half(), torch.randn(1, WIDTH).half(), Norm(torch.randn(WIDTH), 1e-5)
    residual = kernels.embed(ending_in(torch.tensor([ROWS - 1]).int()), Matrix(ending_in(row), ROWS, WIDTH))
    actual = kernels.add_norm(residual, ending_in(update), moved(norm, DEVICE))
    assert_close_but_for_rounding(last_of(actual), reference.add_norm(row.float(), update, norm))
    assert torch.equal(last_of(residual), row.float() + update)


def test_mix_and_activation(kernels, reference):
    row, matrix = torch.randn(1, WIDTH).half(), Matrix(torch.eye(WIDTH), WIDTH, WIDTH, None, "silu")
    assert torch.equal(last_of(kernels.mix(ending_in(row), ending_in(torch.tensor([[2.0]])))), 2 * row)
    actual = epilogue.activate(ending_in(row), matrix, None, HALF)
    assert_close_but_for_rounding(last_of(actual), reference.linear(row.float(), matrix))


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [(ROWS, 1, WIDTH), (1, ROWS, WIDTH), (ROWS, WIDTH, 16)],
    ids=["x", "weight", "result"],
)
def test_product(kernels, rows, outputs, inputs):
    x, weight = torch.randint(-3, 4, (2, 1, inputs)).half()
    actual = kernels.linear(ending_in(x, rows), Matrix(ending_in(weight, outputs), outputs, inputs))
    assert actual[-1, -1].item() == (x.float() @ weight.float().T).item() != 0


def test_the_last_row_of_a_quantized_weight_and_its_scales(kernels):
    """Whatever the other rows' bytes are, only their own results can be NaN."""
    coding, x = Coding("int8", WIDTH, torch.float32, zeros=True), torch.randint(-1, 2, (1, WIDTH)).half()
    layout, codes = layout_of(coding, ROWS, WIDTH), torch.randint(4, (WIDTH,))
    packed = torch.empty(layout.size, dtype=torch.uint8, device=DEVICE)
    packed[: layout.row_scales][-WIDTH:], packed[layout.zeros + ROWS - 1] = codes, 1
    packed[layout.row_scales :].view(torch.float32)[ROWS - 1] = 4
    packed[layout.scales :].view(torch.float32)[ROWS - 1] = 0.5
    actual = kernels.linear(x.to(DEVICE), Matrix(packed, ROWS, WIDTH, coding=coding))
    assert actual[0, -1].item() == 2 * (x * (codes - 1)).sum() != 0


def test_the_last_expert(kernels):
    experts, x, weight = 2**7 + 1, torch.randint(-3, 4, (1, 2**12)).half(), torch.zeros(1, 2**12, 2**12).half()
    weight[0, -1, 5:9] = 1
    groups = Groups(torch.zeros(1).int(), torch.tensor([0] * experts + [1, 1]).int())
    matrix = Matrix(ending_in(weight, experts), 2**12, 2**12)
    assert kernels.grouped_linear(x.to(DEVICE), matrix, moved(groups, DEVICE))[0, -1].item() == x[0, 5:9].sum() != 0


def test_the_last_token_and_the_last_block(kernels):
    """A token that sees only itself gets its own value."""
    heads, blocks, qkv = Heads(32, 1, 128, 1.0), 2**19 + 1, torch.randn(1, 34 * 128).half()
    heads.cache = kernels.new_cache(blocks, 16, heads, HALF)
    table = torch.tensor([[0], [blocks - 1]], dtype=torch.int32, device=DEVICE)
    starts = torch.arange(ROWS + 1, dtype=torch.int32, device=DEVICE)
    batch = Batch(ending_in(torch.zeros(1).int()), ending_in(torch.ones(1).int()), starts, table)
    queries = kernels.rotate_and_store(ending_in(qkv), heads, batch)
    assert torch.equal(last_of(queries), qkv[:, :WIDTH])
    assert torch.equal(last_of(heads.cache)[0, :, 0].flatten(), qkv[0, WIDTH:])
    assert torch.equal(last_of(kernels.attend(queries, heads, batch)), qkv[:, -128:].repeat(1, 32))


def test_the_last_row_of_logits(kernels, reference, sequences_of):
    row, mask = 3 * torch.randn(1, WIDTH), torch.randint(-(2**31), 2**31, (1, WIDTH // 32)).int()
    sequences = sequences_of(1, row.topk(9).indices.int(), top_k=20, top_p=0.5, repetition_penalty=2)

    def run(k, logits, device):
        draws, settings = moved(draws_of(torch.zeros(len(logits)), 9), device), moved(sequences, device)
        k.forbid(logits, torch.tensor([len(logits) - 1], dtype=torch.int32, device=device), mask.to(device))
        k.penalize(logits, draws, settings)
        tokens = k.sample(logits, draws, settings)
        tokens[:-1] = 0
        return [last_of(each) for each in (logits, tokens, *k.score(logits, tokens, 2))]

    assert_close(run(kernels, ending_in(row), DEVICE), run(reference, row, "cpu"))
