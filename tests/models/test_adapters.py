"""Adapters that peft wrote, against peft's own output."""

import json
import shutil
import signal

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from greenroom import LLM, LoRARequest, RequestError, SamplingParams
from greenroom.errors import ConfigError
from greenroom.frontend.adapters import AdapterShelf
from tests.actors.faulty_server import PACED
from tests.actors.test_supervision import begun, faulty
from tests.models_for_tests import FAMILIES, write_tiny_model
from tools.in_process import Engine, ours_and_theirs, request_of
from tools.live_server import joined

KINDS = {
    "all": {"target_modules": "all-linear", "r": 16, "lora_alpha": 8},
    "some": {"target_modules": ["v_proj", "up_proj"], "r": 3, "use_rslora": True, "layers_to_transform": [1]},
    "patterns": {
        "target_modules": ["q_proj", "o_proj"],
        "rank_pattern": {"q_proj": 2},
        "alpha_pattern": {"1.self_attn.o_proj": 30},
    },
}
ADMIN = {"x-api-key": "secret"}
ASK = {"prompt": list(range(100, 140)), "seed": 1, "max_tokens": 8, "logprobs": 1, "ignore_eos": True}


def write_adapter(folder, model, **settings):
    torch.manual_seed(len(str(settings)))
    config = peft.LoraConfig(init_lora_weights=False, **settings)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    adapted.save_pretrained(folder)
    return adapted.eval()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("base"), dtype=torch.float32, max_position_embeddings=2048)


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {folder / name: write_adapter(folder / name, model, **settings) for name, settings in KINDS.items()}


def check(engine, oracles):
    """Each adapter twice in one batch, and alone."""
    names, params = [*oracles, *oracles], SamplingParams(logprobs=3)
    prompts = [list(range(10 + key, 15 + 9 * key)) for key in range(len(names))]
    shelf = AdapterShelf(engine.config, engine.info)
    files = [name and shelf.find(name) for name in names]
    results = engine.run([request_of(key, prompts[key], 12, params, adapter=files[key]) for key in range(len(names))])
    for name, prompt, file, result in zip(names, prompts, files, results, strict=True):
        torch.testing.assert_close(*ours_and_theirs([oracles[name]], [prompt], [result]), rtol=0, atol=2e-4)
        assert engine.run([request_of(0, prompt, 12, params, adapter=file)]) == [result]


@pytest.mark.parametrize("slots", [8, 2])
def test_adapters_match_peft_alone_and_mixed(model, adapters, tmp_path, slots):
    engine = Engine(model, tmp_path, lora_modules=[f"{path.name}={path}" for path in adapters], max_loras=slots)
    oracles = {path.name: oracle for path, oracle in adapters.items()}
    check(engine, oracles | {"": AutoModelForCausalLM.from_pretrained(model)})


@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("gpt2", ["c_attn", "c_proj", "c_fc"]),
        ("phi3", ["qkv_proj", "gate_up_proj"]),
        ("llama4_text", ["q_proj", "k_proj"]),
        ("deepseek_v3", ["q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
    ],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_fused_transposed_and_reordered_modules_match_peft(tmp_path, family, modules):
    model = write_tiny_model(tmp_path / "base", dtype=torch.float32, **FAMILIES[family] | {"vocab_size": 301})
    oracle = write_adapter(tmp_path / "one", model, target_modules=modules)
    check(Engine(model, tmp_path, lora_modules=[f"one={tmp_path / 'one'}"]), {"one": oracle})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"bias": "all"}, "bias 'all'"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"r": 17}, "rank 17, and --max-lora-rank is 16"),
        ({"target_modules": ["k_proj"]}, "k_proj.lora_A.weight is not supported"),
    ],
)
def test_what_is_not_implemented_is_refused(model, tmp_path, settings, message):
    write_adapter(tmp_path / "one", model, **{"target_modules": ["q_proj"]} | settings)
    with pytest.raises(ConfigError, match=message):
        Engine(model, tmp_path, lora_modules=[f"one={tmp_path / 'one'}"], lora_target_modules=["q_proj"])


def test_every_api_server_and_rank_has_the_same_adapters(model, adapters, tmp_path):
    def answer(name, rank=None):
        return server.complete(rank, model=name, **ASK)["choices"][0]["logprobs"]

    def load(path, **more):
        return server.call("/v1/load_lora_adapter", {"lora_name": "a/b", "lora_path": str(path)} | more, ADMIN)[0]

    first, second, _ = adapters
    modules = "--lora-modules", f"first={first}", json.dumps({"name": "second", "path": str(second)})
    flags = "-dp", "2", "-tp", "2", "--admin-key", "secret", "--kv-cache-memory-bytes", "8M"
    with faulty(model, tmp_path / "none", *modules, *flags) as server:
        scored = server.complete(model="first", echo=True, **ASK | {"max_tokens": 0})["choices"][0]["logprobs"]
        logprobs = adapters[first](torch.tensor([ASK["prompt"]])).logits[0, :-1].log_softmax(-1)
        expected = logprobs[range(39), ASK["prompt"][1:]]
        torch.testing.assert_close(torch.tensor(scored["token_logprobs"][1:]), expected, rtol=0, atol=2e-4)

        assert server.call("/v1/load_lora_adapter", {"lora_name": "x", "lora_path": str(first)})[0] == 401
        assert [load(tmp_path), load(shutil.copytree(first, tmp_path / "copy")), load(first)] == [400, 200, 400]
        shutil.rmtree(tmp_path / "copy")
        assert [one["id"] for one in server.call("/v1/models")[1]["data"]] == [str(model), "a/b", "first", "second"]
        assert all(answer("a/b") == answer("first") != answer(None) for _ in range(5))

        long = ASK | {"max_tokens": 400, "seed": PACED}
        twin, events = joined(server.stream(model="first", **long)), begun(server.stream(0, model="a/b", **long))
        assert load(second, load_inplace=True) == 200
        pid = server.signal("worker", 0, signal.SIGKILL)
        assert joined(events) == twin and server.metric("greenroom:failovers_total")
        server.wait_until_back("worker", 0, pid)
        server.wait_until_back("api", 0, server.signal("api", 0, signal.SIGKILL))
        assert all(answer("a/b", rank) == answer("second") != answer("first") for rank in (0, 1, 0, 1))

        assert [server.call("/v1/unload_lora_adapter", {"lora_name": "a/b"}, ADMIN)[0] for _ in "12"] == [200, 404]
        assert {server.call("/v1/completions", ASK | {"model": "a/b"})[0] for _ in range(10)} == {404}


def test_llm_takes_an_adapter_for_each_prompt(model, adapters):
    (first, oracle), (second, _), _ = adapters.items()
    prompt, greedy = list(range(100, 120)), SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    with LLM(model, lora_modules=[f"named={second}"], kv_cache_memory_bytes="8M") as llm:
        wishes = [LoRARequest("mine", 1, first), None, LoRARequest("named")]
        outputs = [one.outputs[0].token_ids for one in llm.generate([prompt] * 3, greedy, lora_request=wishes)]
        with pytest.raises(RequestError, match="no adapter `other`"):
            llm.generate("Hi", lora_request=LoRARequest("other"))
    assert outputs[0] == oracle.generate(torch.tensor([prompt]), max_new_tokens=6)[0, -6:].tolist()
    assert len(set(map(tuple, outputs))) == 3
