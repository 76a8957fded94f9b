"""The reference defines the right answer, so it is held to code that is not ours, and to statistics."""

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers.models.llama import modeling_llama as llama

from greenroom.kernels.interface import Norm
from greenroom.kernels.reference import gumbel_noise
from tests.kernels.conftest import draws_of


def chi_square_p_value(counts, shares):
    expected = shares.double() * counts.sum()
    statistic = ((counts - expected) ** 2 / expected).sum()
    return torch.special.gammaincc(torch.tensor((len(counts) - 1) / 2).double(), statistic / 2)


@pytest.mark.parametrize("temperature", [0.5, 1.7])
@pytest.mark.parametrize("min_p", [0, 0.05])
@pytest.mark.parametrize("top_k", [0, 12])
@pytest.mark.parametrize("top_p", [1, 0.8])
def test_filters_match_transformers(reference, sequences_of, temperature, min_p, top_k, top_p):
    logits = 2 * torch.randn(200, 60)
    processors = [
        transformers.TemperatureLogitsWarper(temperature),
        transformers.MinPLogitsWarper(min_p),
        transformers.TopKLogitsWarper(top_k or 60),
        transformers.TopPLogitsWarper(top_p),
    ]
    filtered = transformers.LogitsProcessorList(processors)(None, logits.clone())
    sequences = sequences_of(200, temperature=temperature, min_p=min_p, top_k=top_k, top_p=top_p)
    noise = gumbel_noise(sequences.seed[:, None], torch.tensor(1), torch.arange(60))
    assert_close(reference.sample(logits, draws_of(torch.arange(200)), sequences), (filtered + noise).argmax(1).int())


def test_repetition_penalty_matches_transformers(reference, sequences_of):
    logits, tokens = torch.randn(8, 40), torch.randint(40, (8, 30))
    expected = transformers.RepetitionPenaltyLogitsProcessor(1.4)(tokens[:, :25], logits.clone())
    sequences = sequences_of(8, tokens.int(), prompt_length=10, repetition_penalty=1.4)
    reference.penalize(logits, draws_of(torch.arange(8), 25), sequences)
    assert_close(logits, expected)


def test_frequency_and_presence_count_the_output_only(reference, sequences_of):
    logits, tokens = torch.zeros(1, 4), torch.tensor([[0, 1, 1, 2, 2, 3]]).int()
    sequences = sequences_of(1, tokens, prompt_length=2, frequency_penalty=0.5, presence_penalty=2)
    reference.penalize(logits, draws_of(torch.zeros(1), 5), sequences)
    assert logits.tolist() == [[0, -2.5, -3, 0]]


@pytest.mark.parametrize("varied", ["seed", "high half of the seed", "position"])
def test_draws_follow_the_softmax_and_neighbours_are_independent(reference, sequences_of, varied):
    logits, steps = torch.linspace(-1, 1, 6), torch.arange(8000)
    seed, length = {"seed": (steps, 9), "high half of the seed": (steps << 32, 9), "position": (9, steps)}[varied]
    sequences = sequences_of(len(steps), seed=seed, temperature=0.8)
    drawn = reference.sample(logits.repeat(len(steps), 1), draws_of(steps, length), sequences)
    shares = (logits / 0.8).softmax(0)
    assert chi_square_p_value(drawn.bincount(), shares) > 1e-3
    assert chi_square_p_value(drawn.bincount(), logits.softmax(0)) < 1e-3, "the test must notice a wrong temperature"
    pairs = drawn[0::2] * 6 + drawn[1::2]
    assert chi_square_p_value(pairs.bincount(minlength=36), shares.outer(shares).flatten()) > 1e-3


@pytest.mark.parametrize("window", [0, 7])
def test_attention_matches_transformers(reference, attention_layer, window):
    layer = attention_layer(reference, torch.float32, [40], 6, 2, 8, window=window)
    actual = torch.cat([layer.step({0: span}) for span in (range(25), range(25, 26), range(26, 40))])

    queries, keys, values = layer.qkv[0].view(1, 40, 10, 8).transpose(1, 2).split([6, 2, 2], dim=1)
    cos, sin = (half.repeat(1, 2)[None] for half in layer.heads.rotations.chunk(2, dim=1))
    visible = torch.ones(40, 40).tril().triu(1 - (window or 40))
    module = torch.nn.Module()
    module.num_key_value_groups = 3
    rotated = llama.apply_rotary_pos_emb(queries, keys, cos, sin)
    expected, _ = llama.eager_attention_forward(module, *rotated, values, visible.log(), layer.heads.scale)
    assert_close(actual, expected.reshape(40, -1))


@pytest.mark.parametrize(("activation", "name"), [("silu", "silu"), ("gelu_tanh", "gelu_pytorch_tanh")])
def test_norm_and_gating_match_transformers(reference, matrix_of, activation, name):
    config = transformers.LlamaConfig(hidden_size=32, intermediate_size=48, hidden_act=name)
    norm, mlp = llama.LlamaRMSNorm(32, 0.1).requires_grad_(False), llama.LlamaMLP(config).requires_grad_(False)
    norm.weight.normal_()
    residual, update = torch.randn(2, 5, 32)
    expected = mlp(norm(residual + update))

    gate_up = matrix_of(reference, torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]), None, activation, True)
    inner = reference.linear(reference.add_norm(residual, update, Norm(norm.weight, 0.1)), gate_up)
    assert_close(reference.linear(inner, matrix_of(reference, mlp.down_proj.weight)), expected)
