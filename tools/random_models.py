"""Checkpoints with random weights in real models' shapes, and a tokenizer for them. Nothing is downloaded."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from greenroom.bench.prompts import WORDS

LLAMA_3 = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
TIED = {"tie_word_embeddings": True}
SHAPES = {
    "1B": LLAMA_3 | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16} | TIED,
    "8B": LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "toy": LLAMA_3 | {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1},
}  # fmt: skip


def random_model(shape: str, device: str) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(LlamaConfig(**SHAPES[shape]), dtype=torch.bfloat16)


def write_model(folder: Path, shape: str, device: str) -> None:
    random_model(shape, device).save_pretrained(folder, max_shard_size="4GB")
    words = ["unknown", *WORDS, *(f"w{number}" for number in range(SHAPES[shape]["vocab_size"] - len(WORDS) - 1))]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "unknown"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def write_adapter(folder: Path, width: int) -> None:
    """For the first layer's queries."""
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text("{}")
    shapes = {"A": (8, width), "B": (width, 8)}
    weights = {f"model.layers.0.self_attn.q_proj.lora_{side}.weight": torch.randn(shapes[side]) for side in shapes}
    save_file(weights, folder / "adapter_model.safetensors")
