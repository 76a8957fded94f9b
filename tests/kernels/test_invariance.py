"""A token's results have the same bits whatever shares its batch and however many threads there are."""

import random

import pytest
import torch

from greenroom.kernels.interface import Norm
from tests.kernels.conftest import cpu_kernels, draws_of


@pytest.fixture(params=["cpu", "triton-invariant"])
def back_end(request):
    return request.param


@pytest.fixture
def alone(kernels, back_end):
    return cpu_kernels(1) if back_end == "cpu" else kernels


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
def test_linear(kernels, alone, matrix_of, dtype, sized, gated):
    x, weight = torch.randn(sized(230, 70), 1101), torch.randn(202, 1101).to(dtype)
    matrix = matrix_of(kernels, weight, torch.randn(202), "silu", gated)
    assert_rows_are_independent(kernels, alone, len(x), lambda k, rows: k.linear(x[rows], matrix))


def test_experts(kernels, alone, matrix_of, dtype, sized):
    x, choices, weights = torch.randn(230, 301), torch.randint(4, (230, 3)).int(), torch.rand(230, 3)
    matrix = matrix_of(kernels, torch.randn(3, 70, 301).to(dtype))

    def compute(k, rows):
        return k.mix(k.grouped_linear(x[rows], matrix, k.group(choices[rows], 3)), weights[rows])

    assert_rows_are_independent(kernels, alone, sized(len(x), 14), compute)


def test_add_norm(kernels, alone, sized):
    residual, update, norm = torch.randn(100, 1001), torch.randn(100, 1001), Norm(torch.randn(1001), 1e-6)
    assert_rows_are_independent(kernels, alone, sized(100, 6), lambda k, at: k.add_norm(residual[at], update[at], norm))


def test_sample(kernels, alone, sequences_of, sized):
    logits, sequences = torch.randn(100, 3001), sequences_of(100, top_p=0.9, top_k=torch.arange(100) % 3 * 40)
    assert_rows_are_independent(
        kernels, alone, sized(100, 4), lambda k, rows: k.sample(logits[rows], draws_of(rows), sequences)
    )


def test_score(kernels, alone, sized):
    logits = 3 * torch.randn(100, 3001)

    def compute(k, rows):
        return torch.column_stack(k.score(logits[rows], rows.int(), 5))

    assert_rows_are_independent(kernels, alone, sized(100, 4), compute)


def test_attention_in_a_crowd_equals_decoding_alone(kernels, attention_layer, dtype, sized):
    """Triton splits the keys of a few sequences among programs, but not those of a crowd."""
    lengths = [sized(1500, 400)] + [3] * sized(70, 3)
    layer = attention_layer(kernels, dtype, lengths, 4, 2, 32)
    layer.store({slot: range(length - 1) for slot, length in enumerate(lengths)})
    spans = {slot: range(length - 1, length) for slot, length in enumerate(lengths)}
    assert_same_bits(layer.step(spans)[:1], layer.step({0: spans[0]}))


@pytest.mark.parametrize("layout", [(6, 2, 64), (2, 2, 24), (7, 1, 80)], ids=str)
@pytest.mark.parametrize("window", [0, 37, 300])
def test_attention_in_any_chunks_equals_decoding(kernels, alone, attention_layer, dtype, sized, layout, window):
    """The interpreter only has time for each sequence's last tokens, in which a tile of keys comes or goes."""
    (firsts, lengths), choices = sized(([0, 0, 0], [600, 270, 90]), ([574, 254, 98], [579, 258, 102])), random.Random(0)

    def layer_of(k, block_size):
        layer = attention_layer(k, dtype, lengths, *layout, block_size, window)
        if any(firsts):
            layer.store(dict(enumerate(map(range, firsts))))
        return layer

    decoder = layer_of(alone, 16)
    expected = [
        torch.cat([decoder.step({slot: range(at, at + 1)}) for at in range(firsts[slot], length)])
        for slot, length in enumerate(lengths)
    ]

    for block_size, chunk_sizes in [(16, [1000]), (16, [1, 2, 3, 17]), (48, [1, 31, 100, 257])]:
        layer, done = layer_of(kernels, block_size), firsts.copy()
        while done != lengths:
            spans = {
                slot: range(done[slot], min(lengths[slot], done[slot] + choices.choice(chunk_sizes)))
                for slot in choices.sample(range(len(lengths)), len(lengths))
                if done[slot] < lengths[slot]
            }
            for (slot, span), actual in zip(
                spans.items(), layer.step(spans).split([*map(len, spans.values())]), strict=True
            ):
                assert_same_bits(actual, expected[slot][span.start - firsts[slot] : span.stop - firsts[slot]])
                done[slot] = span.stop
