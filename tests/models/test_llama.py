"""Logprobs through the scheduler and the runner, against transformers on the same checkpoint."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.models_for_tests import SMOL, write_tiny_model
from tools.in_process import generate, ours_and_theirs

SCALED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
}
VARIANTS = {
    "plain": {},
    "tied, sharded": {"tie_word_embeddings": True, "shard_size": "20KB"},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "own head size, gelu": {"head_dim": 24, "hidden_act": "gelu_pytorch_tanh"},
    "llama3 rope": {
        "rope_parameters": SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    },
    "yarn rope": {"rope_parameters": SCALED | {"rope_type": "yarn"}},
    "granite": {"model_type": "granite"} | MULTIPLIERS,
    "granite experts": {"model_type": "granitemoe", "num_local_experts": 5, "num_experts_per_tok": 2} | MULTIPLIERS,
    "window": {"model_type": "mistral", "sliding_window": 20},
    "mixed windows": {
        "model_type": "ministral",
        "sliding_window": 20,
        "head_dim": 8,
        "layer_types": ["sliding_attention", "full_attention"],
    },
}


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_float32_matches_transformers(tmp_path, variant, kernels):
    write_tiny_model(tmp_path, dtype=torch.float32, vocab_size=301, **VARIANTS[variant])
    rng = random.Random(0)
    prompts = [[rng.randrange(301) for _ in range(length)] for length in (1, 17, 150)]
    prompts.append(prompts[-1][:140])  # from the prefix cache
    results = generate(tmp_path, prompts, 30, 5, kernels=kernels)
    ours, theirs = ours_and_theirs([AutoModelForCausalLM.from_pretrained(tmp_path)], prompts, results)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-4)


def test_a_real_model_is_closer_to_float32_than_transformers_own_bfloat16():
    texts = ["The history of the bicycle", "def fibonacci(n):", "Dear Sir or Madam, I am writing to complain. " * 25]
    prompts = AutoTokenizer.from_pretrained(SMOL)(texts)["input_ids"]
    oracles = [AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]
    ours, exact, rounded = ours_and_theirs(oracles, prompts, generate(SMOL, prompts, 48, 20, max_model_len=512))
    our_error, their_error = (ours - exact).abs(), (rounded - exact).abs()
    print(f"mean error {our_error.mean():.4f} against {their_error.mean():.4f}")
    print(f"worst error {our_error.max():.4f} against {their_error.max():.4f}")
    assert our_error.mean() <= their_error.mean()
    assert our_error.max() <= their_error.max()


def test_dummy_weights_need_no_file_and_follow_the_seed(tmp_path):
    write_tiny_model(tmp_path, vocab_size=301)
    (tmp_path / "model.safetensors").unlink()
    first, again, other = (generate(tmp_path, [[1, 2, 3]], 8, 1, load_format="dummy", seed=seed) for seed in (1, 1, 2))
    assert first == again != other
