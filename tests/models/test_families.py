"""Logprobs through the scheduler and the runner, against transformers on the same checkpoint."""

import json
import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from greenroom.config import EngineConfig
from greenroom.errors import ConfigError
from greenroom.inspection.inspector import inspect_model
from greenroom.models import families
from tests.models_for_tests import (
    FAMILIES,
    LLAMA_3_ROPE,
    LONG_ROPE,
    MIXED_WINDOWS,
    SCALED,
    SMOL,
    TINY,
    write_tiny_weights,
)
from tools import in_process
from tools.in_process import ours_and_theirs
from tools.random_models import write_model

VOCAB = 301
LONG_PHI = FAMILIES["phi3"] | {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 128}
VARIANTS = FAMILIES | {
    "tied, sharded": {"tie_word_embeddings": True, "shard_size": "20KB"},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "own head size, gelu": {"head_dim": 24, "hidden_act": "gelu_pytorch_tanh"},
    "llama3 rope": {"rope_parameters": LLAMA_3_ROPE},
    "yarn rope": {"rope_parameters": SCALED | {"rope_type": "yarn"}},
    "dynamic rope": {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}},
    "mixed windows": MIXED_WINDOWS | {"model_type": "ministral", "head_dim": 8},
    "qwen2, window off": FAMILIES["qwen2"] | {"use_sliding_window": False},
    "qwen3_moe, dense layers": FAMILIES["qwen3_moe"] | {
        "num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1], "norm_topk_prob": False,
        "use_sliding_window": True, "sliding_window": 20, "attention_bias": True,
    },
    "gpt2, other scales": FAMILIES["gpt2"] | {
        "scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True, "n_inner": 72,
        "tie_word_embeddings": False, "reorder_and_upcast_attn": True,
    },
    "llama4_text, as Maverick": FAMILIES["llama4_text"] | {
        "interleave_moe_layer_step": 2, "use_qk_norm": False, "num_experts_per_tok": 2, "attention_bias": True,
    },
    "deepseek_v3, plainer": FAMILIES["deepseek_v3"] | {
        "q_lora_rank": None, "rope_interleave": False, "rope_parameters": None, "n_group": 1, "topk_group": 1,
        "norm_topk_prob": False, "n_shared_experts": 2, "attention_bias": True, "rms_norm_eps": 1e-2,
    },
}  # fmt: skip


class Models:
    """Each is written once. They share a small tokenizer, which is quick to load and needs no network."""

    def __init__(self, folder):
        self.tokenizer = folder / "tokenizer"
        write_model(self.tokenizer, "toy", "cpu")
        self.generate = partial(in_process.generate, tokenizer=str(self.tokenizer))
        self.folder_of = cache(lambda variant: write(folder / variant, **VARIANTS[variant]))

    def check(self, folder, prompts, max_tokens=30, oracle=None, **settings):
        results = self.generate(folder, prompts, max_tokens, 5, **settings)
        ours, theirs = ours_and_theirs([oracle or AutoModelForCausalLM.from_pretrained(folder)], prompts, results)
        print(f"{folder.name}: worst error {(ours - theirs).abs().max():.1e}")
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-4, msg=lambda problem: f"{folder.name}: {problem}")

    def inspect(self, folder):
        return inspect_model(EngineConfig.of({"model": folder, "tokenizer": str(self.tokenizer)}))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp("families"))


def write(folder, **settings):
    return write_tiny_weights(folder, dtype=torch.float32, vocab_size=VOCAB, **settings)


def prompts_of(*lengths):
    rng = random.Random(0)
    return [[rng.randrange(VOCAB) for _ in range(length)] for length in lengths]


def edit_weights(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def test_every_decoder_is_in_the_table():
    assert {families.FAMILIES[name] for name in FAMILIES} == {one for one in families.FAMILIES.values() if one.causal}


@pytest.mark.parametrize("variant", VARIANTS)
def test_float32_matches_transformers(models, variant):
    prompts = prompts_of(1, 17, 150)
    models.check(models.folder_of(variant), [*prompts, prompts[-1][:140]], kernels="cpu")  # from the prefix cache


@pytest.mark.parametrize("family", FAMILIES)
def test_the_reference_kernels_match_transformers(models, family):
    models.check(models.folder_of(family), prompts_of(1, 60), 6, kernels="reference")


def test_triton_matches_transformers(tmp_path):
    """On a GPU if there is one. The interpreter is switched on before Triton is imported, so in another process."""
    environment = os.environ | {"TRITON_INTERPRET": str(int(not torch.cuda.is_available()))}

    def run(group):
        command = [sys.executable, "-m", "tests.models.test_families", tmp_path / group[0], *group]
        subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True)

    with ThreadPoolExecutor() as pool:  # a GPU's time goes into compiling, which processes can do side by side
        list(pool.map(run, [[family] for family in FAMILIES] if torch.cuda.is_available() else [list(FAMILIES)]))


def check_triton(models, names):
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 32, "max_model_len": 32}
    for family in names:
        models.check(models.folder_of(family), prompts_of(23), 2, kernels="triton", **sizes)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_bits_are_the_same_alone_in_a_crowd_and_prefilled(models, family):
    run = partial(models.generate, models.folder_of(family), count=20, kernels="cpu", dtype="bfloat16")
    prompts = prompts_of(1, 2, 7, 17, 40, 61, 3)
    crowd = run(prompts, 12)
    assert run(prompts, 12, max_num_seqs=1, max_num_batched_tokens=19) == crowd
    prefilled = run([prompt + tokens[:-1] for prompt, (tokens, _) in zip(prompts, crowd, strict=True)], 1)
    assert prefilled == [(tokens[-1:], scores[-1:]) for tokens, scores in crowd]


@pytest.mark.parametrize(("max_model_len", "prompt"), [(128, 60), (512, 150)])
def test_longrope_has_the_factors_for_the_model_length(models, tmp_path, max_model_len, prompt):
    models.check(write(tmp_path, **LONG_PHI), prompts_of(prompt), max_model_len=max_model_len)


@pytest.mark.parametrize(
    ("kind", "vision"),
    [
        ("gemma3", {}),
        ("llama4", {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}),
    ],
)
def test_a_multimodal_checkpoint_serves_its_text(models, tmp_path, kind, vision):
    text = TINY | FAMILIES[f"{kind}_text"] | {"vocab_size": VOCAB, "final_logit_softcapping": None}
    vision = vision | {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, text_config=deepcopy(text), vision_config=vision)
    oracle = AutoModelForImageTextToText.from_config(config).eval()
    oracle.save_pretrained(tmp_path)
    models.check(tmp_path, prompts_of(30), 6, oracle)


def test_deepseeks_drafting_layer_is_left_out_but_no_other(models, tmp_path):
    folder = shutil.copytree(models.folder_of("deepseek_v3"), tmp_path / "model")
    edit_weights(folder, lambda weights: weights | {"model.layers.2.eh_proj.weight": torch.ones(1)})
    models.inspect(folder)
    edit_weights(folder, lambda weights: weights | {"model.layers.20.eh_proj.weight": torch.ones(1)})
    with pytest.raises(ConfigError, match=r"model\.layers\.20\.eh_proj\.weight"):
        models.inspect(folder)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("mixtral", "model.layers.1.block_sparse_moe.experts.4.w3.weight"),
        ("gpt_oss", "model.layers.0.mlp.experts.down_proj_bias"),
        ("deepseek_v3", "model.layers.1.self_attn.kv_b_proj.weight"),
        ("gpt2", "transformer.h.1.attn.c_attn.bias"),
    ],
)
@pytest.mark.parametrize("fault", ["missing", "unexpected", "misshapen", "truncated"])
def test_a_faulty_weight_is_named(models, tmp_path, family, name, fault):
    folder = shutil.copytree(models.folder_of(family), tmp_path / "model")
    if fault == "missing":
        edit_weights(folder, lambda weights: {key: weights[key] for key in weights.keys() - {name}})
    elif fault == "unexpected":
        edit_weights(folder, lambda weights: weights | {f"{name}_scale": torch.ones(1)})
    elif fault == "misshapen":
        edit_weights(folder, lambda weights: weights | {name: weights[name][1:]})
    else:
        stored, weight = (folder / "model.safetensors").read_bytes(), load_file(folder / "model.safetensors")[name]
        end = stored.index(weight.numpy().tobytes()) + weight.nbytes
        (folder / "model.safetensors").write_bytes(stored[: end - 1])
    with pytest.raises(ConfigError, match=name):
        models.inspect(folder)


@pytest.mark.parametrize(
    ("family", "setting", "value"),
    [
        ("llama", "partial_rotary_factor", 0.5),
        ("qwen2", "layer_types", ["full_attention", "chunked_attention"]),
        ("mixtral", "num_experts_per_tok", 6),
        ("gemma3_text", "attn_logit_softcapping", 50.0),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "hidden_activation", "relu"),
        ("gpt2", "add_cross_attention", True),
        ("gpt_oss", "swiglu_limit", 5.0),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "n_group", 5),
        ("deepseek_v3", "num_experts_per_tok", 7),
    ],
)
def test_a_setting_that_cannot_be_served_is_named(models, tmp_path, family, setting, value):
    path = shutil.copytree(models.folder_of(family), tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {setting: value}))
    with pytest.raises(ConfigError, match=setting):
        models.inspect(path.parent)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_real_weights_match_transformers(name):
    """In float32, since any rounding to 16 bits changes some token's choice of experts."""
    prompts = AutoTokenizer.from_pretrained(name)(
        ["The history of the bicycle", "Dear Sir, I complain. " * 8]
    ).input_ids
    results = in_process.generate(name, prompts, 12, 20, max_model_len=128, dtype="float32")
    ours, theirs = ours_and_theirs([AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)], prompts, results)
    print(f"worst error {(ours - theirs).abs().max():.1e}")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)  # GPT-2's logits are near -100


def test_a_real_model_is_closer_to_float32_than_transformers_own_bfloat16():
    texts = ["The history of the bicycle", "def fibonacci(n):", "Dear Sir or Madam, I am writing to complain. " * 25]
    prompts = AutoTokenizer.from_pretrained(SMOL)(texts)["input_ids"]
    results = in_process.generate(SMOL, prompts, 48, 20, max_model_len=512)
    oracles = [AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]
    ours, exact, rounded = ours_and_theirs(oracles, prompts, results)
    our_error, their_error = (ours - exact).abs(), (rounded - exact).abs()
    print(f"mean error {our_error.mean():.4f} against {their_error.mean():.4f}")
    print(f"worst error {our_error.max():.4f} against {their_error.max():.4f}")
    assert our_error.mean() <= their_error.mean()
    assert our_error.max() <= their_error.max()


def test_dummy_weights_need_no_file_and_follow_the_seed(models, tmp_path):
    (write(tmp_path, **FAMILIES["deepseek_v3"]) / "model.safetensors").unlink()
    run = partial(models.generate, tmp_path, [[1, 2, 3]], 8, 1, load_format="dummy")
    assert run(seed=1) == run(seed=1) != run(seed=2)


if __name__ == "__main__":
    check_triton(Models(Path(sys.argv[1])), sys.argv[2:])
