"""Families that have no file of ours, against transformers on the same checkpoint."""

import json
import logging
import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.olmo2 import modeling_olmo2

from greenroom.config import EngineConfig
from greenroom.errors import ConfigError
from greenroom.inspection.inspector import inspect_model
from greenroom.models.families import FAMILIES
from tests.models_for_tests import MIXED_WINDOWS, TINY, write_tiny_weights
from tools.in_process import generate, ours_and_theirs
from tools.random_models import write_model

MATCHING = {
    # softcaps on scores and logits, a scaled and tied embedding, two cache groups
    "gemma2": {"head_dim": 8, "sliding_window": 20, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    # parallel blocks, a partial rotation, a head that is stored under another name
    "gpt_neox": {},
    # learned positions, a narrow embedding
    "opt": {"ffn_dim": 80, "word_embed_proj_dim": 32, "init_std": 0.2},
    # experts that are stored one by one, and a window that only the mask has
    "qwen2_moe": {
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "shared_expert_intermediate_size": 32,
        "use_sliding_window": True,
        "sliding_window": 20,
    },
    # sinks
    "granite_swa": MIXED_WINDOWS | {"attention_multiplier": 0.2, "logits_scaling": 2.0},
    # values that are narrower than keys
    "deepseek_v2": {
        "num_key_value_heads": 6,
        "first_k_dense_replace": 2,
        "kv_lora_rank": 16,
        "q_lora_rank": 24,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 12,
    },
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fallback") / "tokenizer"
    write_model(folder, "toy", "cpu")
    return str(folder)


@pytest.mark.parametrize("family", MATCHING)
def test_float32_matches_transformers(tmp_path, tokenizer, caplog, family):
    assert family not in FAMILIES
    write_tiny_weights(tmp_path, family, torch.float32, vocab_size=301, **MATCHING[family])
    rng = random.Random(0)
    prompts = [[rng.randrange(301) for _ in range(length)] for length in (1, 17, 150)]
    prompts.append(prompts[-1][:140])  # from the prefix cache
    with caplog.at_level(logging.INFO, "greenroom"):
        results = generate(tmp_path, prompts, 12, 5, tokenizer=tokenizer)
    oracle = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")  # the others skip softcaps
    torch.testing.assert_close(*ours_and_theirs([oracle], prompts, results), rtol=0, atol=2e-4)
    assert sum(f"{family} is not built in" in line for line in caplog.messages) == 1


def inspect(folder, tokenizer, family, settings=None, **flags):
    AutoConfig.for_model(family, **TINY | (settings or {})).save_pretrained(folder)
    flags |= {"model": folder, "tokenizer": tokenizer, "load_format": "dummy"}
    return inspect_model(EngineConfig.of(flags))


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("mamba", {}, "linear_attention layers"),
        ("t5", {}, "encoder"),
        ("vit", {}, "no causal language model"),
        ("bloom", {}, "attention interface"),
        ("doge", {}, "mask or bias"),
        ("gemma2", {"use_bidirectional_attention": True}, "not causal"),
        ("olmo2", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope type dynamic"),
        ("olmo2", {"auto_map": {"AutoModel": "mine.Mine"}, "architectures": ["MineForCausalLM"]}, "remote code"),
        ("olmo2", {"architectures": ["Olmo2Model"]}, "embed or classify"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, tokenizer, family, settings, cause):
    with pytest.raises(ConfigError, match=f"{family} model .*{cause}"):
        inspect(tmp_path, tokenizer, family, settings)


def test_an_unknown_model_type_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "homemade"}))
    with pytest.raises(ConfigError, match="homemade is not known"):
        inspect_model(EngineConfig.of({"model": tmp_path}))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x + 0.01 * x.cumsum(1), "mlp.gate_proj depends on other tokens"),
        (lambda x: x - x.mean((0, 1)), "mlp.gate_proj changes with .* the batch"),
    ],
)
def test_a_layer_that_relates_tokens_is_found_whatever_it_is_called(tmp_path, tokenizer, monkeypatch, change, cause):
    forward = modeling_olmo2.Olmo2MLP.forward
    monkeypatch.setattr(modeling_olmo2.Olmo2MLP, "forward", lambda self, x: forward(self, change(x)))
    with pytest.raises(ConfigError, match=cause):
        inspect(tmp_path, tokenizer, "olmo2")
