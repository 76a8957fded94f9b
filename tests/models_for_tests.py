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


def write_tiny_model(folder, model_type="llama", dtype=torch.bfloat16, shard_size="1GB", **settings):
    """A random checkpoint, written by transformers, with SmolLM2's tokenizer."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **TINY | settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # norms and biases start as constants, which would hide mistakes
                parameter += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return folder
