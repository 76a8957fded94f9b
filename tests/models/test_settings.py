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
    (
        "llama",
        {"rope_interleaved": False, "unsloth_version": "2025.1", "sliding_window": 20, "use_sliding_window": False},
    ),
    ("gpt_oss", {"experts_per_token": 4, "num_experts_per_tok": 2, "rope_scaling": YARN | {"type": "yarn"}}),
    ("gemma2", {"sliding_window_size": 4096, "attn_logit_softcapping": 30.0}),
    ("bert", {"classifier_dropout": 0.2, "hidden_dropout_prob": 0.0, "architectures": ["BertModel"]}),
]


@pytest.fixture(scope="module")
def inspect(tmp_path_factory):
    def run(family, settings, **flags):
        (folder / "config.json").write_text(json.dumps(TINY | {"model_type": family} | settings))
        return inspect_model(
            EngineConfig.of({"model": folder, "load_format": "dummy", "tokenizer": str(folder / "toy")} | flags)
        )

    folder = tmp_path_factory.mktemp("settings")
    write_model(folder / "toy", "toy", "cpu")
    return run


@pytest.mark.parametrize(("family", "settings"), PUBLISHED)
def test_settings_without_an_effect_are_accepted(inspect, family, settings):
    assert inspect(family, TRAINING | settings).max_len == TINY["max_position_embeddings"]


@pytest.mark.parametrize(
    ("family", "settings", "name"),
    [
        ("llama", {"rope_parameters": LLAMA_3_ROPE | {"beta_fast": 8}}, "beta_fast in rope_parameters"),
        ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0, "alpha": 2}}, "alpha in rope_param"),
        ("llama", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention in layer_types"),
        ("qwen3", {"is_causal": False}, "is_causal"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ("bert", {"architectures": ["BertModel"], "add_cross_attention": True}, "add_cross_attention"),
        ("llama", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("mistral", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("olmo2", {"logit_scale": 0.5}, "logit_scale"),
        ("minimax_m2", {"num_local_experts": 8, "scoring_func": "softmax"}, "scoring_func"),
        ("gpt_oss", {"experts_per_token": 2}, "experts_per_token to 2, .* call it num_experts_per_tok"),
        ("qwen3", {"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": YARN | {"type": "yarn"}}, "rope_theta in"),
        ("qwen3", {"rope_parameters": {"rope_theta": 1e6}, "rope_theta": 5e6}, "rope_theta to 5000000"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(inspect, family, settings, name):
    with pytest.raises(ConfigError, match=name):
        inspect(family, settings)


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_keys_that_nothing_knows_are_named_in_the_log(inspect, family, caplog):
    harmless = TRAINING | {"_name_or_path": "base", "unsloth_version": "2025.1", "rope_theta": 1e4, "unset": None}
    inspect(family, harmless)
    assert "ignore" not in caplog.text
    inspect(family, harmless | {"mup_scale": 4, "loop_count": 2})
    assert "ignore config.json's loop_count, mup_scale\n" in caplog.text


def test_a_setting_that_a_family_forgets_is_refused_unless_it_is_the_default(inspect, monkeypatch):
    monkeypatch.setitem(FAMILIES, "granite", Llama)
    inspect("granite", {})
    with pytest.raises(ConfigError, match=r"residual_multiplier to 0\.5"):
        inspect("granite", {"residual_multiplier": 0.5})


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("qwen2", "dual_chunk_attention_config", {"chunk_size": 128, "local_size": 8}),
        ("qwen3_moe", "dual_chunk_attention_config", {"chunk_size": 256, "original_max_position_embeddings": 128}),
        ("llama", "sliding_window", 128),
    ],
)
def test_a_setting_that_changes_only_long_requests_limits_their_length(inspect, family, key, value):
    settings = {key: value, "num_experts": 8}
    assert inspect(family, settings).max_len == 128
    with pytest.raises(ConfigError, match=f"128 at most.*{key}"):
        inspect(family, settings, max_model_len=129)
