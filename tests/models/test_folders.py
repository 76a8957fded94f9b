"""Folders as training tools and the hub leave them give transformers' result, or a refusal that names the cause."""

import fnmatch
import json
import os
import shutil
from types import SimpleNamespace

import huggingface_hub
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from greenroom.config import EngineConfig
from greenroom.errors import ConfigError
from greenroom.inspection.inspector import inspect_model
from greenroom.models import hub
from tests.models.test_adapters import check as check_adapters
from tests.models_for_tests import FAMILIES, TINY, write_tiny_weights
from tools.in_process import Engine, generate, ours_and_theirs
from tools.random_models import write_settings

VOCAB = 512
WEIGHTS = "model.safetensors"


def write(folder, **settings):
    """With the toy tokenizer."""
    write_settings(folder, "toy")
    write_tiny_weights(folder, dtype=torch.float32, vocab_size=VOCAB, **settings)
    return AutoModelForCausalLM.from_pretrained(folder)


def check(folder, oracle=None, **settings):
    prompts = [[5, 300, 17, 511, 2, 40]]
    results = generate(folder, prompts, 4, 5, kernels="reference", **settings)
    oracle = oracle or AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(*ours_and_theirs([oracle], prompts, results), rtol=0, atol=2e-4)


def inspect(folder, directory="", **settings):
    return inspect_model(EngineConfig.of({"model": folder, "kernels": "reference", **settings}), str(directory))


def adapted(model, **settings):
    settings = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | settings
    return peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()


def age(*paths):
    for path in paths:
        os.utime(path, (1e9, 1e9))


def test_a_checkpoint_of_trls_trainer(tmp_path):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    model = write(tmp_path / "base", tie_word_embeddings=True)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "base", eos_token="w1", pad_token="w2")
    options = SFTConfig(str(tmp_path / "run"), max_steps=1, learning_rate=0.1, use_cpu=True, bf16=False, report_to=[])
    data = Dataset.from_dict({"input_ids": [[3, 4, 5, 6]]})
    SFTTrainer(model, options, train_dataset=data, processing_class=tokenizer).train()
    check(tmp_path / "run" / "checkpoint-1", model.eval())
    with pytest.raises(ConfigError, match=r"did you mean .*checkpoint-1"):
        inspect(tmp_path / "run")


def test_a_single_file_counts_and_not_the_stale_shards_beside_it(tmp_path):
    write(tmp_path / "model", shard_size="20KB")
    write(tmp_path / "newer", initializer_range=0.1)
    age(*(tmp_path / "model").iterdir())
    shutil.copy(tmp_path / "newer" / WEIGHTS, tmp_path / "model")
    check(tmp_path / "model")
    for shard in (tmp_path / "model").glob("model-*"):
        shard.unlink()
    check(tmp_path / "model")


def test_a_stale_single_file_beside_newer_shards_is_refused(tmp_path):
    write(tmp_path / "older")
    write(tmp_path / "model", shard_size="20KB")
    age(shutil.copy(tmp_path / "older" / WEIGHTS, tmp_path / "model"))
    with pytest.raises(ConfigError, match="two sets of weights"):
        inspect(tmp_path / "model")


def test_shards_that_the_index_does_not_list_are_left_out(tmp_path):
    write(tmp_path / "older", initializer_range=0.1)
    write(tmp_path / "model", shard_size="20KB")
    shutil.copy(tmp_path / "older" / WEIGHTS, tmp_path / "model" / "model-00099-of-00099.safetensors")
    check(tmp_path / "model")


def test_the_file_that_the_config_names_counts(tmp_path):
    write(tmp_path / "other", initializer_range=0.1)
    write(tmp_path / "model")
    shutil.copy(tmp_path / "other" / WEIGHTS, tmp_path / "model" / "best.safetensors")
    config = tmp_path / "model" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"transformers_weights": "best.safetensors"}))
    check(tmp_path / "model")


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: name.replace(".self_attn", "._checkpoint_wrapped_module._orig_mod.self_attn"),
    ],
)
def test_the_names_of_wrappers_are_dropped(tmp_path, wrapped):
    model = write(tmp_path)
    save_file({wrapped(name): weight.clone() for name, weight in model.state_dict().items()}, tmp_path / "new")
    (tmp_path / "new").replace(tmp_path / WEIGHTS)
    check(tmp_path, model)


@pytest.mark.parametrize("family", ["llama", "gpt2", "olmo2"])
@pytest.mark.parametrize("saved", ["twice", "untied in fact", "head alone"])
def test_tied_heads(tmp_path, family, saved):
    model = write(tmp_path, **FAMILIES.get(family, {"model_type": family}), tie_word_embeddings=True)
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    (tmp_path / WEIGHTS).unlink()
    if saved == "head alone":
        save_model(model, tmp_path / WEIGHTS, {"format": "pt"})
        assert "lm_head.weight" in load_file(tmp_path / WEIGHTS)
    else:
        weights["lm_head.weight"] *= 1 if saved == "twice" else -1
        save_file(weights, tmp_path / WEIGHTS, {"format": "pt"})
    check(tmp_path)


def test_resized_embeddings_a_merged_adapter_and_a_value_head(tmp_path):
    model = write(tmp_path / "base")
    model.resize_token_embeddings(VOCAB + 3, pad_to_multiple_of=64, mean_resizing=False)
    write_settings(tmp_path / "merged", "toy")
    merged = adapted(model).merge_and_unload()
    value_head = {"v_head.summary.weight": torch.ones(1, TINY["hidden_size"])}
    merged.save_pretrained(tmp_path / "merged", state_dict=merged.state_dict() | value_head)
    check(tmp_path / "merged")


def test_mixed_types_are_widened_as_the_config_says(tmp_path):
    model = write(tmp_path / "base")
    weights = {
        name: weight.bfloat16() if len(weight) == VOCAB else weight for name, weight in model.state_dict().items()
    }
    folder = shutil.copytree(tmp_path / "base", tmp_path / "mixed")
    save_file(weights, folder / WEIGHTS, {"format": "pt"})
    check(folder)


def save_adapter_alone(model, folder):
    (folder / "config.json").unlink()
    adapted(model).save_pretrained(folder)


def save_pickle(model, folder):
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    (folder / WEIGHTS).unlink()


def save_shards_without_index(model, folder):
    (folder / WEIGHTS).rename(folder / "model-00001-of-00001.safetensors")


def save_in_place_of_weights(weights, folder):
    save_file(weights, folder / "new")
    (folder / "new").replace(folder / WEIGHTS)


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (save_adapter_alone, "is a PEFT adapter, not a whole model. Serve .* with --lora-modules"),
        (lambda model, folder: adapted(model).save_pretrained(folder), "both a whole model and a PEFT adapter"),
        (lambda model, folder: save_in_place_of_weights(adapted(model).state_dict(), folder), "was not merged"),
        (save_pickle, "does not read pytorch_model.bin"),
        (save_shards_without_index, "shards, but no model.safetensors.index.json"),
        (
            lambda model, folder: save_in_place_of_weights(model.state_dict() | {"norm.weight": torch.ones(1)}, folder),
            "one weight under two names",
        ),
    ],
)
def test_what_cannot_be_loaded_is_refused_for_its_cause(tmp_path, save, cause):
    save(write(tmp_path), tmp_path)
    with pytest.raises(ConfigError, match=cause):
        inspect(tmp_path)


def test_a_byte_order_mark_changes_nothing_and_errors_name_the_users_file(tmp_path):
    model = write(folder := tmp_path / "model")
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), "utf-8-sig")
    check(folder, model, directory=tmp_path)
    (folder / "config.json").write_text("{")
    with pytest.raises(ConfigError, match=f"{folder}/config.json"):
        inspect(folder, tmp_path)


def test_an_adapters_weights_for_the_vision_tower_are_left_out(tmp_path):
    text = TINY | FAMILIES["gemma3_text"] | {"vocab_size": VOCAB, "final_logit_softcapping": None}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(
        AutoConfig.for_model("gemma3", text_config=text, vision_config=vision)
    )
    write_settings(tmp_path / "toy", "toy")
    model.save_pretrained(tmp_path / "base")
    oracle = adapted(model, modules_to_save=["multi_modal_projector"])
    oracle.save_pretrained(tmp_path / "one")
    assert any("vision_tower" in name for name in load_file(tmp_path / "one" / "adapter_model.safetensors"))
    settings = {"lora_modules": [f"one={tmp_path / 'one'}"], "tokenizer": str(tmp_path / "toy")}
    check_adapters(Engine(tmp_path / "base", tmp_path, **settings), {"one": oracle})


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """A hub with one repository. Only the transfer is replaced: the hub's own filter picks the files."""

    def download(name, allow_patterns, ignore_patterns, **_):
        files = (str(path.relative_to(remote)) for path in remote.rglob("*") if path.is_file())
        patterns = {"allow_patterns": allow_patterns, "ignore_patterns": ignore_patterns}
        for file in huggingface_hub.utils.filter_repo_objects(files, **patterns):
            (cache / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(remote / file, cache / file)
        return cache

    remote, cache = tmp_path / "remote", tmp_path / "cache"
    monkeypatch.setattr(hub, "snapshot_download", download)
    return SimpleNamespace(remote=remote, fetched=lambda: [str(path.relative_to(cache)) for path in cache.rglob("*")])


def test_further_chat_templates_are_fetched_and_other_subfolders_are_not(repository, tmp_path):
    write(repository.remote)
    write(repository.remote / "checkpoint-5")
    (repository.remote / "additional_chat_templates").mkdir()
    (repository.remote / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools[0].name }}")
    ours = hub.load_tokenizer(inspect("org/model", tmp_path).tokenizer_folder)
    assert ours.chat_template == AutoTokenizer.from_pretrained(repository.remote).chat_template
    assert ours.chat_template.keys() == {"default", "tool_use"}
    assert not fnmatch.filter(repository.fetched(), "checkpoint-5/*.[js][sa]*")


def test_a_repositorys_stale_shards_are_not_fetched(repository, tmp_path):
    write(repository.remote, shard_size="20KB")
    newer = write(tmp_path / "newer", initializer_range=0.1)
    shutil.copy(tmp_path / "newer" / WEIGHTS, repository.remote)
    check("org/model", newer)
    assert not fnmatch.filter(repository.fetched(), "model-*")


def test_the_order_in_which_a_repositorys_files_came_says_nothing(repository, tmp_path):
    write(repository.remote, shard_size="20KB")
    newer = write(tmp_path / "newer", initializer_range=0.1)
    age(shutil.copy(tmp_path / "newer" / WEIGHTS, repository.remote))
    hub.fetch("org/model", None, ["*"])
    check("org/model", newer)


def test_a_repository_with_whole_weights_and_an_adapter_is_refused(repository):
    adapted(write(repository.remote)).save_pretrained(repository.remote)
    with pytest.raises(ConfigError, match=r"both a whole model and a PEFT adapter.*hf download org/model"):
        inspect("org/model")
