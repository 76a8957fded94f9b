"""The architectures that have a file of their own, by `model_type`. Each file has only what sets its family apart."""

from transformers import PreTrainedConfig

from greenroom.models.families.bert import Bert, Roberta
from greenroom.models.families.deepseek import DeepseekV3
from greenroom.models.families.gemma import Gemma3
from greenroom.models.families.gpt2 import Gpt2
from greenroom.models.families.gpt_oss import GptOss
from greenroom.models.families.granite import Granite, GraniteMoe
from greenroom.models.families.llama import Llama, Mistral
from greenroom.models.families.llama4 import Llama4
from greenroom.models.families.mixtral import Mixtral
from greenroom.models.families.phi import Phi3
from greenroom.models.families.qwen import Qwen2, Qwen3, Qwen3Moe
from greenroom.models.model import Model

FAMILIES: dict[str, type[Model]] = {
    "bert": Bert,
    "deepseek_v3": DeepseekV3,
    "gemma3_text": Gemma3,
    "gpt2": Gpt2,
    "gpt_oss": GptOss,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "llama": Llama,
    "llama4_text": Llama4,
    "ministral": Mistral,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
}
MULTIMODAL = ("gemma3", "llama4")  # their text part is served


def text_part(config: PreTrainedConfig) -> PreTrainedConfig:
    """The config that a multimodal model's language model would have if it were published alone."""
    if config.model_type not in MULTIMODAL:
        return config
    text = config.text_config
    text.architectures = [name.replace("ConditionalGeneration", "CausalLM") for name in config.architectures or ()]
    for name in ("dtype", "eos_token_id", "id2label", "problem_type"):
        setattr(text, name, getattr(config, name, None) or getattr(text, name))
    return text
