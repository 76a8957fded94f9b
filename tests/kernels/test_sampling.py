import pytest
import torch
from torch.testing import assert_close

from tests.kernels.conftest import draws_of

SIZES = [1, 7, 100, 1024, 5003]


@pytest.fixture(params=["cpu", "triton"])
def back_end(request):
    return request.param


def choose(options, count):
    return torch.tensor(options)[torch.randint(len(options), (count,))]


def assert_same_draws(kernels, reference, logits, sequences):
    draws = draws_of(torch.randint(len(sequences.seed), (len(logits),)), torch.randint(1, 100_000, (len(logits),)))
    assert_close(*(k.sample(logits.clone(), draws, sequences) for k in (kernels, reference)))


def mixed_settings(count):
    return {
        "seed": torch.randint(-(2**63), 2**63 - 1, (count,)),
        "temperature": choose([0, 0.01, 0.7, 1, 5], count),
        "top_k": choose([0, 0, 0, 1, 2, 16, 40, 99, 1000, 10**6], count),
        "top_p": choose([1, 1, 0.99, 0.93, 0.47, 0.01], count),
        "min_p": choose([0, 0, 0, 0.001, 0.3, 1], count),
    }


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("kind", ["smooth", "tied", "masked", "ascending"])
def test_sample(kernels, reference, sequences_of, sized, size, kind):
    rows = sized(300, 30)
    logits = 3 * torch.randn(rows, size) + 20 * torch.randn(rows, 1)
    if kind == "tied":
        logits = logits.round()
    elif kind == "masked":
        logits[:, 1:][torch.rand(rows, size - 1) < 0.98] = -torch.inf
    elif kind == "ascending":
        logits = logits.sort().values
    assert_same_draws(kernels, reference, logits, sequences_of(400, **mixed_settings(400)))


def test_sample_from_a_large_vocabulary(kernels, reference, sequences_of, sized):
    logits = 2 * torch.randn(*sized((40, 151_937), (12, 20_001)))
    assert_same_draws(kernels, reference, logits, sequences_of(40, **mixed_settings(40)))


@pytest.mark.parametrize(
    "settings", [{"temperature": 1e-42}, {"temperature": 1e38, "top_k": 3}, {"top_p": 1e-30}, {"min_p": 1e-42}], ids=str
)
def test_extreme_settings(kernels, reference, sequences_of, sized, settings):
    assert_same_draws(kernels, reference, torch.randn(sized(50, 5), 100), sequences_of(50, **settings))


@pytest.mark.parametrize("settings", [{"top_k": 2}, {"top_p": 0.01}, {"min_p": 1}], ids=str)
def test_tokens_that_tie_at_a_cut_all_stay(kernels, sequences_of, sized, settings):
    logits = torch.zeros(sized(200, 16), 50)
    logits[:, [3, 17, 18, 49]] = 1
    drawn = kernels.sample(logits, draws_of(torch.arange(len(logits))), sequences_of(200, **settings))
    assert drawn.unique().tolist() == [3, 17, 18, 49]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("share", [0.1, 0.9, 1])
def test_broken_logits_give_valid_ids(kernels, sequences_of, sized, size, share):
    poison = choose([torch.nan, torch.inf, -torch.inf, 3e38, -3e38], 400).view(200, 2)
    logits = torch.where(torch.rand(200, size) < share, poison.gather(1, torch.randint(2, (200, size))), 1.0)
    logits = logits[: sized(200, 12)]
    draws = draws_of(torch.arange(len(logits)))
    drawn = kernels.sample(logits.clone(), draws, sequences_of(200, **mixed_settings(200)))
    assert ((drawn >= 0) & (drawn < size)).all()
    for ids in kernels.score(logits, drawn, 5).top_ids.tolist():
        assert len(set(ids) & set(range(size))) == min(5, size)


@pytest.mark.parametrize("size", SIZES)
def test_penalize(kernels, reference, sequences_of, size):
    length = torch.randint(1, 201, (60,))
    sequences = sequences_of(
        60,
        torch.randint(size, (60, 200)).int(),
        prompt_length=torch.minimum(length, torch.randint(1, 100, (60,))),
        repetition_penalty=choose([1, 1, 0.5, 1.3], 60),
        frequency_penalty=choose([0, 0, -0.4, 2], 60),
        presence_penalty=choose([0, 0, -2, 0.6], 60),
    )
    slots, actual = torch.randint(60, (50,)), torch.randn(50, size)
    expected = actual.clone()
    kernels.penalize(actual, draws_of(slots, length[slots]), sequences)
    reference.penalize(expected, draws_of(slots, length[slots]), sequences)
    assert_close(actual, expected)


@pytest.mark.parametrize("size", SIZES)
def test_forbid(kernels, reference, size):
    rows, masks = torch.tensor([4, 0, 2]).int(), torch.randint(-(2**31), 2**31, (3, -(-size // 32))).int()
    expected = (actual := torch.randn(6, size)).clone()
    kernels.forbid(actual, rows, masks)
    reference.forbid(expected, rows, masks)
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("size", [*SIZES, 49_152])
@pytest.mark.parametrize("count", [0, 1, 20, 150])
def test_score(kernels, reference, size, count):
    logits = 4 * torch.randn(12, size) + 50
    logits[4:8] = logits[4:8].round()
    logits[8:, 1:][torch.rand(4, size - 1) < 0.99] = -torch.inf
    tokens = torch.randint(size, (12,)).int()
    assert_close(kernels.score(logits, tokens, count), reference.score(logits, tokens, count))
