"""Parts that compare the runner's results with transformers', and with its own under other settings."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from tools.gpu_check.check import DEFAULT_LIMITS, Check
from tools.in_process import Results, ours_and_theirs
from tools.random_models import random_model

# Two layers of each. The rest is transformers' default, which has the published model's width and attention.
CUT_DOWN = {"num_hidden_layers": 2, "vocab_size": 512, "intermediate_size": 512}
FAMILIES = {
    "deepseek_v3": {"first_k_dense_replace": 1, "n_routed_experts": 32, "moe_intermediate_size": 256},
    "gpt_oss": {"num_local_experts": 16},
}
TOY_LATENTS = {"q_lora_rank": 32, "kv_lora_rank": 32, "moe_intermediate_size": 32}
TOY = TOY_LATENTS | {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}


def load_oracles(model: Path, device: str) -> list[Any]:
    """transformers' model in float32, and in bfloat16. Its plain loop over experts takes both types on any device."""
    return [
        AutoModelForCausalLM.from_pretrained(model, dtype=dtype, experts_implementation="eager").to(device)
        for dtype in (torch.float32, torch.bfloat16)
    ]


def logits(check: Check) -> None:
    model = check.model("1B")
    oracles = load_oracles(model, check.device)
    # With a server's limits, these are the kernels that were tuned for `serve`. The cache holds the longest request.
    as_served = DEFAULT_LIMITS | {"kv_cache_memory_bytes": f"{check.scaled(5120)}M"}
    _compare(check, "Mean logprob error", torch.mean, oracles, check.generate(model, **as_served))
    invariant = check.generate(model, batch_invariant=True)
    _compare(check, "Mean logprob error with --batch-invariant", torch.mean, oracles, invariant)


def graphs(check: Check) -> None:
    model = check.model("1B")
    replayed = check.generate(model, batch_invariant=True)
    eager = check.generate(model, batch_invariant=True, enforce_eager=True)
    check.expect(replayed == eager, "Graphs differ from eager steps")
    alone = check.generate(model, batch_invariant=True, max_num_seqs=1, max_num_batched_tokens=19)
    check.expect(replayed == alone, "The bits depend on the batch")


def families(check: Check) -> None:
    """Latent attention, sinks and grouped experts, at their real sizes and under graphs."""
    tokenizer = str(check.model("1B", weights=False))
    for family, settings in FAMILIES.items():
        model = check.models / family
        config = AutoConfig.for_model(family, **CUT_DOWN | settings | (TOY if check.rehearsal else {}))
        random_model(config, check.device).save_pretrained(model)
        results = check.generate(model, tokenizer=tokenizer, max_num_seqs=2)
        # Rounding changes a few tokens' experts, and those would make up most of a mean.
        _compare(check, f"Median logprob error, {family}", torch.median, load_oracles(model, check.device), results)
        shutil.rmtree(model)


def _compare(
    check: Check, name: str, average: Callable[[Tensor], Tensor], oracles: list[Any], results: Results
) -> None:
    ours, exact, rounded = ours_and_theirs(oracles, check.prompts(), results)
    our_error = average((ours - exact).abs()).item()
    their_error = average((rounded - exact).abs()).item()
    check.figure(name, our_error)
    check.figure(f"{name}, transformers in bf16", their_error)
    check.expect(our_error <= their_error, f"{name}: we are further from float32 than transformers' bfloat16 is")
