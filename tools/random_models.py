"""Checkpoints with random weights in real models' shapes, and a tokenizer for them. Nothing is downloaded."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedTokenizerFast

from greenroom.bench.prompts import WORDS

LLAMA_3 = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True}
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
# transformers' defaults are those of the larger gpt-oss, which has more layers and experts.
GPT_OSS_20B = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}
# DeepSeek-V3's architecture and latent width, cut to 16B weights so that it fits on one card.
DEEPSEEK_16B = {
    "model_type": "deepseek_v3",
    "hidden_size": 2048,
    "intermediate_size": 11264,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408,
    "n_group": 1,
    "topk_group": 1,
    "max_position_embeddings": 8192,
}
TOY = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 64}
TOY_HEADS = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
TOY_LATENTS = {"kv_lora_rank": 32, "moe_intermediate_size": 32, "n_routed_experts": 8}
SHAPES: dict[str, dict[str, Any]] = {
    "1B": LLAMA_3 | LLAMA_1B,
    "8B": LLAMA_3 | LLAMA_8B,
    "experts": GPT_OSS_20B,
    "latent": DEEPSEEK_16B,
    "toy": LLAMA_3 | TOY | {"num_hidden_layers": 1, "max_position_embeddings": 8192},
    "toy experts": GPT_OSS_20B | TOY | TOY_HEADS | {"num_local_experts": 8},
    "toy latent": DEEPSEEK_16B | TOY | TOY_HEADS | TOY_LATENTS,
}
# It names each role with a word of the tokenizer's.
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ {'system': 'system', 'user': 'question'}.get(message.role, 'result') }} {{ message.content }} end "
    "{% endfor %}"
    "{% if add_generation_prompt %}result{% endif %}"
)


def config_of(shape: str) -> PreTrainedConfig:
    return AutoConfig.for_model(**SHAPES[shape], dtype="bfloat16")


def random_model(config: PreTrainedConfig, device: str) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def write_model(folder: Path, shape: str, device: str) -> None:
    write_settings(folder, shape)
    random_model(config_of(shape), device).save_pretrained(folder, max_shard_size="4GB")


def write_settings(folder: Path, shape: str) -> None:
    """All but the weights, which is enough for `--load-format dummy`."""
    config = config_of(shape)
    config.save_pretrained(folder)
    words = ["unknown", *WORDS, *(f"w{number}" for number in range(config.vocab_size - len(WORDS) - 1))]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "unknown"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHAT_TEMPLATE).save_pretrained(folder)


def write_adapter(folder: Path, width: int) -> None:
    """For the first layer's queries."""
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text("{}")
    shapes = {"A": (8, width), "B": (width, 8)}
    weights = {f"model.layers.0.self_attn.q_proj.lora_{side}.weight": torch.randn(shapes[side]) for side in shapes}
    save_file(weights, folder / "adapter_model.safetensors")
