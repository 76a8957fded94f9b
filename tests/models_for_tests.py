from copy import deepcopy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_VOCAB = 49152
TINY = {
    "vocab_size": SMOL_VOCAB,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "eos_token_id": 2,
}
SCALED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA_3_ROPE = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [2.0, 3.0, 5.0]}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
}
MIXED_WINDOWS = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
_FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 20},
    "granite": MULTIPLIERS,
    "granitemoe": MULTIPLIERS | EXPERTS,
    "qwen2": {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen3": {"head_dim": 12},
    "qwen3_moe": {
        "head_dim": 12, "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "norm_topk_prob": True,
    },
    "gemma3_text": MIXED_WINDOWS | {
        "head_dim": 12, "query_pre_attn_scalar": 9, "final_logit_softcapping": 5.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi3": {"partial_rotary_factor": 0.75, "sliding_window": 20, "pad_token_id": None},
    "gpt2": {"bos_token_id": None},
    "mixtral": EXPERTS,
    "gpt_oss": MIXED_WINDOWS | EXPERTS | {
        "head_dim": 12, "rope_parameters": SCALED | {"rope_type": "yarn", "truncate": False},
    },
    "llama4_text": {
        "head_dim": 12, "num_local_experts": 5, "intermediate_size_mlp": 64, "attention_chunk_size": 20,
        "no_rope_layer_interval": 2, "floor_scale": 8, "attn_scale": 0.3, "rope_parameters": LLAMA_3_ROPE,
    },
    "deepseek_v3": {
        "num_key_value_heads": 6, "q_lora_rank": 20, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 10,
        "v_head_dim": 12, "first_k_dense_replace": 1, "moe_intermediate_size": 24, "n_routed_experts": 12, "n_group": 4,
        "topk_group": 2, "num_experts_per_tok": 3,
        "rope_parameters": SCALED | {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.7},
    },
}  # fmt: skip
# The settings for `write_tiny_model`.
FAMILIES = {name: {"model_type": name} | settings for name, settings in _FAMILIES.items()}


def write_tiny_weights(folder, model_type="llama", dtype=torch.bfloat16, shard_size="1GB", **settings):
    """A random checkpoint, written by transformers."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **deepcopy(TINY | settings)))
    for name, weight in model.state_dict().items():
        if weight.dim() == 1 or name.endswith("bias"):  # these start as constants, which would hide mistakes
            weight += 0.2 * torch.randn_like(weight)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def write_tiny_model(folder, *arguments, **settings):
    """With SmolLM2's tokenizer."""
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(write_tiny_weights(folder, *arguments, **settings))
    return folder
