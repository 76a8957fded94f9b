import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from greenroom.config import EngineConfig
from greenroom.errors import ConfigError
from greenroom.inspection import capacity
from greenroom.inspection.inspector import inspect_model

NORM = "model.norm.weight"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def inspect(folder, **settings):
    return inspect_model(EngineConfig.of({"model": folder, **settings}))


def edit_json(name, **changes):
    return lambda folder: (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))


def edit_weights(edit):
    return lambda folder: save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-40])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "no folder"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors is missing"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
        (cut("config.json"), "config.json"),
        (cut("tokenizer.json"), "tokenizer"),
        (cut("generation_config.json"), "generation_config.json"),
        (cut("model.safetensors"), "model.safetensors is damaged"),
        (edit_json("config.json", model_type="mamba"), "mamba"),
        (edit_json("config.json", architectures=["LlamaForTokenClassification"]), "TokenClassification"),
        (edit_json("config.json", quantization_config={"quant_method": "hqq"}), "hqq"),
        (edit_json("config.json", hidden_act="relu"), "hidden_act relu"),
        (edit_json("config.json", num_key_value_heads=0), "num_key_value_heads"),
        (edit_json("config.json", rope_parameters={"rope_type": "proportional", "rope_theta": 1e4}), "proportional"),
        (edit_json("config.json", intermediate_size=96), "gate_proj.weight has shape"),
        (edit_json("generation_config.json", temperature=-1), "temperature"),
        (edit_weights(lambda all: {name: all[name] for name in all if name != NORM}), f"{NORM} is missing"),
        (edit_weights(lambda all: all | {"extra.weight": all[NORM].clone()}), "extra.weight"),
        (edit_weights(lambda all: all | {NORM: all[NORM].int()}), "I32"),
    ],
)
def test_a_bad_folder_is_refused_with_the_cause(folder, damage, message):
    damage(folder)
    with pytest.raises(ConfigError, match=message):
        inspect(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_model_len": "1M"}, "--max-model-len 1048576 is more"),
        ({"max_model_len": 4096, "kv_cache_memory_bytes": "64K"}, "Lower --max-model-len"),
        ({"kv_cache_memory_bytes": "900T"}, "Lower --kv-cache-memory-bytes"),
        ({"enable_chunked_prefill": False}, "--max-num-batched-tokens"),
        ({"kernels": "cpu", "device_ids": [0]}, "--device-ids"),
        ({"kernels": "cpu", "kv_cache_dtype": "fp8"}, "needs a GPU"),
        ({"chat_template": "missing.jinja"}, "missing.jinja"),
        ({"chat_template": "{% if %}"}, "--chat-template"),
        ({"override_generation_config": {"beams": 2}}, "beams"),
    ],
)
def test_settings_that_cannot_work_are_refused(folder, settings, message):
    with pytest.raises(ConfigError, match=message):
        inspect(folder, **settings)


def test_the_cache_is_sized_from_available_memory_and_split_among_ranks(folder, monkeypatch):
    monkeypatch.setattr(capacity, "available_memory", lambda: 1 << 30)
    one, two = (inspect(folder, data_parallel_size=ranks, numa_bind=False).cache_groups[0].blocks for ranks in (1, 2))
    block_bytes = 2 * 2 * 2 * 8 * 16 * 2  # layers, K and V, heads, head size, tokens, bytes
    assert 2 * two < one
    assert 1 << 27 < one * block_bytes < 1 << 29


def test_the_length_shrinks_to_the_cache_unless_it_was_asked_for(folder):
    info = inspect(folder, kv_cache_memory_bytes="1M")
    assert info.max_len == (info.cache_groups[0].blocks - 1) * 16 < 32768


def test_generation_config_gives_the_defaults(folder):
    edit_json("generation_config.json", temperature=0.6, top_k=20, max_new_tokens=9, eos_token_id=[5, 6])(folder)
    info = inspect(folder, override_generation_config={"top_k": 3})
    assert info.sampling_defaults == {"temperature": 0.6, "top_k": 3, "max_tokens": 9}
    assert (info.eos_ids, info.max_output) == ([2, 5, 6], info.max_len)
    neutral = inspect(folder, generation_config="vllm", override_generation_config={"max_new_tokens": 4})
    assert (neutral.sampling_defaults, neutral.max_output, neutral.eos_ids) == ({"max_tokens": 4}, 4, [2, 5, 6])
