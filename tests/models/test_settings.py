"""A setting is implemented or refused, and the settings that published models have are not refused."""

import json

import pytest

from greenroom.config import EngineConfig
from greenroom.errors import ConfigError
from greenroom.inspection.inspector import inspect_model
from greenroom.models.families import FAMILIES
from greenroom.models.families.llama import Llama
from tests.models_for_tests import LLAMA_3_ROPE, TINY
from tools.random_models import write_model

YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
TRAINING = {"attention_dropout": 0.1, "use_cache": False, "torch_dtype": "bfloat16", "bos_token_id": 7}
WINDOW_OFF = {"sliding_window": 4096, "use_sliding_window": False, "max_window_layers": 21}
ROUTER = {"router_aux_loss_coef": 0.02, "output_router_logits": True}
# The keys of published files, at small sizes.
PUBLISHED = [
    ("llama", {"pretraining_tp": 2, "rope_scaling": LLAMA_3_ROPE, "is_llama_config": True}),
    ("mistral", {"sliding_window": None}),
    ("qwen2", WINDOW_OFF | {"use_mrope": False, "rope_scaling": YARN | {"type": "yarn"}}),
    ("qwen3_moe", WINDOW_OFF | ROUTER | {"num_experts": 8, "norm_topk_prob": True}),
    ("gemma3_text", {"cache_implementation": "hybrid", "rope_local_base_freq": 1e4, "sliding_window_pattern": 2}),
    ("phi3", {"resid_pdrop": 0.1, "embd_pdrop": 0.1, "auto_map": {}, "architectures": ["Phi3ForCausalLM"]}),
    ("mixtral", ROUTER | {"router_jitter_noise": 0.01}),
    ("gpt_oss", ROUTER | {"experts_per_token": 4, "rope_scaling": YARN | {"rope_type": "yarn", "truncate": False}}),
    ("bert", {"classifier_dropout": 0.2, "hidden_dropout_prob": 0.0, "architectures": ["BertModel"]}),
]


@pytest.fixture(scope="module")
def inspect(tmp_path_factory):
    def run(family, settings):
        (folder / "config.json").write_text(json.dumps(TINY | {"model_type": family} | settings))
        return inspect_model(
            EngineConfig.of({"model": folder, "load_format": "dummy", "tokenizer": str(folder / "toy")})
        )

    folder = tmp_path_factory.mktemp("settings")
    write_model(folder / "toy", "toy", "cpu")
    return run


@pytest.mark.parametrize(("family", "settings"), PUBLISHED)
def test_settings_without_an_effect_are_accepted(inspect, family, settings):
    assert inspect(family, TRAINING | settings).vocab_size == TINY["vocab_size"]


@pytest.mark.parametrize(
    ("family", "settings", "name"),
    [
        ("llama", {"rope_parameters": LLAMA_3_ROPE | {"beta_fast": 8}}, "beta_fast in rope_parameters"),
        ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0, "alpha": 2}}, "alpha in rope_param"),
        ("llama", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention in layer_types"),
        ("qwen3", {"is_causal": False}, "is_causal"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ("bert", {"architectures": ["BertModel"], "add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(inspect, family, settings, name):
    with pytest.raises(ConfigError, match=name):
        inspect(family, settings)


def test_a_setting_that_a_family_forgets_is_refused_unless_it_is_the_default(inspect, monkeypatch):
    monkeypatch.setitem(FAMILIES, "granite", Llama)
    inspect("granite", {})
    with pytest.raises(ConfigError, match=r"residual_multiplier to 0\.5"):
        inspect("granite", {"residual_multiplier": 0.5})
