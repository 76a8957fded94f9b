"""Each key of a generation config takes effect, changes nothing, or is refused."""

import json

import pytest
import torch
from transformers import GenerationConfig

from greenroom.config import EngineConfig
from greenroom.errors import ConfigError, checked
from greenroom.inspection import generation_config
from greenroom.inspection.generation_config import end_ids, sampling_defaults
from greenroom.sampling import SamplingParams
from tests.models.test_folders import write
from tools.in_process import Engine, request_of

# How transformers computes or what it returns, options of searches that are refused, and where a reply is cut.
WITHOUT_EFFECT = {
    "use_cache", "cache_implementation", "cache_config", "max_cache_len", "compile_config", "disable_compile",
    "continuous_batching_config", "prefill_chunk_size", "low_memory", "renormalize_logits", "remove_invalid_values",
    "output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate",
    "num_return_sequences", "pad_token_id", "bos_token_id", "decoder_start_token_id", "transformers_version",
    "_from_model_config", "_commit_hash", "early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups",
    "use_mtp", "speculation_type", "prompt_lookup_num_tokens", "max_matching_ngram_size", "target_lookbehind",
    "max_length", "max_time",
}  # fmt: skip


def defaults_of(folder, settings, file="generation_config.json", **flags):
    (folder / file).write_text(json.dumps(settings))
    return sampling_defaults(EngineConfig.of({"model": folder, **flags}), folder)


def test_every_key_of_transformers_has_been_decided_on():
    decided = {
        *generation_config.FIELD_NAMES, *generation_config.NOT_IMPLEMENTED,
        *generation_config.NOT_IMPLEMENTED_IN_SAMPLING, "do_sample", "suppress_tokens", "stop_strings", "eos_token_id",
    }  # fmt: skip
    assert [key for key in vars(GenerationConfig()).keys() - decided - WITHOUT_EFFECT if "assistant" not in key] == []


def test_greedy_search_with_suppressed_tokens_matches_transformers(tmp_path):
    model, prompt = write(tmp_path), [5, 300, 17]
    likeliest = model(torch.tensor([prompt])).logits[0, -1].topk(2).indices.tolist()
    settings = {"do_sample": False, "temperature": 0.7, "repetition_penalty": 1.3, "suppress_tokens": likeliest}
    params = checked(defaults_of(tmp_path, settings), SamplingParams)
    ((tokens, _),) = Engine(tmp_path, kernels="reference").run([request_of(0, prompt, 8, params)])
    model.generation_config = GenerationConfig.from_pretrained(tmp_path)
    assert tokens == model.generate(torch.tensor([prompt]), max_new_tokens=8)[0, len(prompt) :].tolist()


def test_a_greedy_default_is_said_at_the_start(tmp_path, caplog):
    defaults_of(tmp_path, {"do_sample": True})
    assert not caplog.text
    assert defaults_of(tmp_path, {"do_sample": False}) == {"temperature": 0}
    assert "are greedy" in caplog.text


def test_a_flag_comes_before_the_file(tmp_path):
    settings = {"do_sample": False, "stop_strings": ["END"], "num_beams": 1, "typical_p": 0.5}
    flags = {"override_generation_config": {"temperature": 0.5}}
    assert defaults_of(tmp_path, settings, **flags) == {"temperature": 0.5, "stop": ["END"]}


def test_without_the_file_the_models_config_counts_but_not_the_defaults_in_it(tmp_path):
    settings = GenerationConfig._get_default_generation_params() | {"temperature": 0.3}
    expected = {"temperature": 0.3, "top_p": 1, "repetition_penalty": 1}
    assert defaults_of(tmp_path, settings, "config.json") == expected


@pytest.mark.parametrize(
    "settings",
    [{"num_beams": 4}, {"no_repeat_ngram_size": 3}, {"bad_words_ids": [[1, 2]]}, {"typical_p": 0.9, "do_sample": True}],
)
def test_a_key_that_is_not_implemented_is_refused_unless_the_defaults_are_not_wanted(tmp_path, settings):
    with pytest.raises(ConfigError, match=f"sets {next(iter(settings))} .*--generation-config vllm"):
        defaults_of(tmp_path, settings)
    assert defaults_of(tmp_path, settings, generation_config="vllm") == {}


def test_an_end_token_that_is_no_id_is_refused(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, "7"]}')
    with pytest.raises(ConfigError, match="eos_token_id"):
        end_ids(tmp_path, None, None, 10)
