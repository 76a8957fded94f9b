"""A token's results have the same bits whatever shares its batch and however many threads there are."""

import random

import pytest
import torch

from greenroom.kernels.cpu import CpuKernels
from greenroom.kernels.interface import Norm
from tests.kernels.conftest import draws_of


@pytest.fixture(scope="module")
def alone():
    return CpuKernels(1)


def assert_same_bits(actual, expected):
    assert not expected.isnan().any()
    assert torch.equal(actual.contiguous().view(torch.uint8), expected.contiguous().view(torch.uint8))


def assert_rows_are_independent(kernels, alone, rows, compute):
    """`compute(kernels, indices)` gives the results for those rows."""
    expected = torch.cat([compute(alone, torch.tensor([row])) for row in range(rows)])
    for count in (2, 5, 13, 32, rows):
        chosen = torch.randperm(rows)[:count]
        assert_same_bits(compute(kernels, chosen), expected[chosen])


@pytest.mark.parametrize("gated", [False, True])
def test_linear(kernels, alone, matrix_of, dtype, gated):
    x, weight = torch.randn(230, 1101), torch.randn(202, 1101).to(dtype)
    matrix = matrix_of(kernels, weight, torch.randn(202), "silu", gated)
    assert_rows_are_independent(kernels, alone, len(x), lambda k, rows: k.linear(x[rows], matrix))


def test_experts(kernels, alone, matrix_of, dtype):
    x, choices, weights = torch.randn(230, 301), torch.randint(4, (230, 3)).int(), torch.rand(230, 3)
    matrix = matrix_of(kernels, torch.randn(3, 70, 301).to(dtype))

    def compute(k, rows):
        return k.mix(k.grouped_linear(x[rows], matrix, k.group(choices[rows], 3)), weights[rows])

    assert_rows_are_independent(kernels, alone, len(x), compute)


def test_add_norm(kernels, alone):
    residual, update, norm = torch.randn(100, 1001), torch.randn(100, 1001), Norm(torch.randn(1001), 1e-6)
    assert_rows_are_independent(kernels, alone, 100, lambda k, at: k.add_norm(residual[at], update[at], norm))


def test_sample(kernels, alone, sequences_of):
    logits, sequences = torch.randn(100, 3001), sequences_of(100, top_p=0.9, top_k=torch.arange(100) % 3 * 40)
    assert_rows_are_independent(kernels, alone, 100, lambda k, rows: k.sample(logits[rows], draws_of(rows), sequences))


def test_score(kernels, alone):
    logits = 3 * torch.randn(100, 3001)

    def compute(k, rows):
        return torch.column_stack(k.score(logits[rows], rows.int(), 5))

    assert_rows_are_independent(kernels, alone, 100, compute)


@pytest.mark.parametrize("layout", [(6, 2, 64), (2, 2, 24), (7, 1, 80)], ids=str)
@pytest.mark.parametrize("window", [0, 37, 300])
def test_attention_in_any_chunks_equals_decoding(kernels, alone, attention_layer, dtype, layout, window):
    lengths, choices = [600, 270, 90], random.Random(0)
    decoder = attention_layer(alone, dtype, lengths, *layout, 16, window)
    expected = [
        torch.cat([decoder.step({slot: range(at, at + 1)}) for at in range(n)]) for slot, n in enumerate(lengths)
    ]

    for block_size, chunk_sizes in [(16, [1000]), (16, [1, 2, 3, 17]), (48, [1, 31, 100, 257])]:
        layer, done = attention_layer(kernels, dtype, lengths, *layout, block_size, window), [0] * len(lengths)
        while done != lengths:
            spans = {
                slot: range(done[slot], min(lengths[slot], done[slot] + choices.choice(chunk_sizes)))
                for slot in choices.sample(range(len(lengths)), len(lengths))
                if done[slot] < lengths[slot]
            }
            for (slot, span), actual in zip(
                spans.items(), layer.step(spans).split([*map(len, spans.values())]), strict=True
            ):
                assert_same_bits(actual, expected[slot][span.start : span.stop])
                done[slot] = span.stop
