"""The GPU's way through the runner, on torch's device "meta", with Triton's launches noted and not run.

Each run fails if host and device tensors are mixed up, if the host waits for the device in a step, or if a kernel
is compiled or a graph captured after the warm-up. No value is computed, so this says nothing of the tokens.
"""

import json
from functools import cache
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from greenroom.kernels.gpu.choices import Decision
from greenroom.messages import Guide
from greenroom.models import families
from greenroom.models.checkpoint import RandomWeights
from greenroom.models.families.llama import Llama
from greenroom.runner import start
from greenroom.runner.copies import upload
from greenroom.runner.runner import Runner
from greenroom.runner.warm_up import warm_up
from tests.models.test_quantized import Quantized
from tests.models_for_tests import FAMILIES, TINY, write_tiny_model, write_tiny_weights
from tests.runner.meta_engine import MetaEngine
from tools.random_models import SHAPES, write_adapter, write_model

VOCABULARY = 512  # the toy tokenizer's
SMALL = {"kv_cache_memory_bytes": "8M", "max_num_seqs": 6, "max_num_batched_tokens": 72, "max_model_len": 200}
LOOKUP = {"speculative_config": {"method": "ngram"}}
LONG_LOOKUP = {"speculative_config": {"num_speculative_tokens": 63}}
ENCODERS = {"bert": AutoModel, "xlm-roberta": AutoModelForSequenceClassification}  # these cannot be split
EVERY_KIND_OF_STEP = "replays", "eager steps", "chunks", "mixed steps", "prefix hits"
MIXTURES = [name for name, settings in FAMILIES.items() if any("expert" in key for key in settings)]


class Models:
    def __init__(self, folder):
        self.folder = folder
        self.tokenizer = folder / "toy"
        write_model(self.tokenizer, "toy", "cpu")
        self.of = cache(lambda family: write_tiny_weights(folder / family, vocab_size=VOCABULARY, **FAMILIES[family]))

    def engine(self, model, settings=(), **options):
        given = {"model": model, "tokenizer": str(self.tokenizer)} | SMALL | dict(settings)
        return MetaEngine(given, self.folder, graph_tokens=16, **options)

    def run(self, family, settings=(), **options):
        return self.engine(self.of(family), settings, **options).run()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp("meta"))


def assert_saw(engine, *kinds):
    assert [kind for kind in kinds if not engine.seen[kind]] == []


def test_no_family_is_left_out():
    assert {families.FAMILIES[name] for name in FAMILIES | ENCODERS} == set(families.FAMILIES.values())
    assert not any(families.FAMILIES[name].divisible for name in ENCODERS)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_alone(models, family):
    assert_saw(models.run(family, LOOKUP), *EVERY_KIND_OF_STEP, "drafts")


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_split_by_tensors_and_layers(models, family):
    engine = models.run(family, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, seed=1)
    assert_saw(engine, *EVERY_KIND_OF_STEP, "tuned choices")


@pytest.mark.parametrize("family", MIXTURES)
def test_each_mixture_with_its_experts_split_among_ranks(models, family):
    engine = models.run(family, {"data_parallel_size": 2, "enable_expert_parallel": True}, seed=2)
    assert_saw(engine, *EVERY_KIND_OF_STEP, "tuned choices")


SETTINGS = {
    "eager": {"enforce_eager": True},
    "invariant": {"batch_invariant": True},
    "invariant, three shards": {"batch_invariant": True, "tensor_parallel_size": 3},
    "lookup in a pipeline": LOOKUP | {"pipeline_parallel_size": 2},
    "experts over shards": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
    "fp8 cache": {"kv_cache_dtype": "fp8"},
    "float32": {"dtype": "float32"},
    "whole prompts": {"enable_chunked_prefill": False, "max_model_len": 72},
}


@pytest.mark.parametrize("case", SETTINGS)
def test_settings(models, case):
    assert_saw(models.run("mixtral", SETTINGS[case]), "mixed steps")


@pytest.mark.parametrize("shards", [1, 2])
def test_a_draft_model(models, shards):
    settings = {"speculative_config": {"model": str(models.of("qwen3"))}, "tensor_parallel_size": shards}
    assert_saw(models.run("llama", settings | {"max_num_seqs": 20, "batch_invariant": True}), "drafts", "replays")


@pytest.mark.parametrize("shards", [1, 2])
def test_only_the_loading_of_an_adapter_waits(models, tmp_path, shards):
    """It is read from a file into a slot as its first request is admitted."""
    write_adapter(tmp_path, TINY["hidden_size"])
    settings = {"lora_modules": [f"one={tmp_path}"], "tensor_parallel_size": shards}
    assert models.run("llama", settings, inherent_waits=["Adapters.load"]).waits == {"Adapters.load"}


@pytest.mark.parametrize("guide", [Guide("", [[3, 4, 5]]), Guide("start: /(?s:.*)/", [])], ids=["bad words", "grammar"])
def test_only_a_guided_draft_waits(models, tmp_path, guide):
    """Masks are made on the host, and those of a grammar or of bad words depend on the drafted tokens."""
    reader = "Sampler._masks_along_drafts"
    model = write_tiny_model(tmp_path)  # a grammar needs a real tokenizer
    settings = {"tokenizer": str(model)}
    assert_saw(models.engine(model, settings, guide=guide).run(), "steps")
    assert models.engine(model, settings | LOOKUP, guide=guide, inherent_waits=[reader]).run().waits == {reader}


def test_a_family_that_transformers_runs(models, tmp_path):
    write_tiny_weights(tmp_path, "olmoe", vocab_size=VOCABULARY, num_experts=4, num_experts_per_tok=2)
    engine = models.engine(tmp_path)
    assert not engine.info.built_in
    assert_saw(engine.run(), "eager steps", "mixed steps")


@pytest.mark.parametrize("case", ["gptq, act-order", "gpt-oss", "DeepSeek", "vocabulary too"])
def test_quantized_checkpoints(models, tmp_path, case):
    folder, _ = Quantized(tmp_path).pair(case)
    assert_saw(models.engine(folder, LOOKUP).run(), "replays", "drafts")


@pytest.mark.parametrize(
    ("kind", "model_type", "settings"),
    [
        *((kind, model_type, {}) for model_type, kind in ENCODERS.items()),
        (AutoModel, "llama", {}),
        (AutoModel, "llama", {"pooler_config": {"pooling_type": "MEAN"}, "pipeline_parallel_size": 2}),
    ],
    ids=["encoder", "classifier", "last token", "mean in a pipeline"],
)
def test_pooling(models, tmp_path, kind, model_type, settings):
    kind.from_config(AutoConfig.for_model(model_type, **TINY | {"vocab_size": VOCABULARY})).save_pretrained(tmp_path)
    engine = models.engine(tmp_path, settings | {"max_model_len": 72, "batch_invariant": True, "dtype": "bfloat16"})
    assert engine.info.pooling
    assert_saw(engine.run(), "steps")


# Tiles and splits depend on a model's sizes and on the step's, so these have real sizes and the default limits.
DENSE = SHAPES["8B"] | {"model_type": "llama", "num_hidden_layers": 1}
DRAFT = SHAPES["1B"] | {"model_type": "llama", "num_hidden_layers": 2}
MIXTURE = {"model_type": "qwen3_moe", "num_hidden_layers": 2, "mlp_only_layers": [0]}
LATENT = {"model_type": "deepseek_v3", "num_hidden_layers": 1, "first_k_dense_replace": 0, "n_routed_experts": 32}
FULL_SIZE = {
    "dense": (DENSE, "sm_90", LOOKUP),
    "invariant": (DENSE, "sm_90", {"batch_invariant": True, "tensor_parallel_size": 2}),
    "fp8": (DENSE, "sm_90", {"quantization": "fp8"}),
    "int4": (DENSE, "sm_80", LOOKUP | {"quantization": "int4"}),
    "AMD": (DENSE, "gfx942", LOOKUP),
    "mixture": (MIXTURE, "sm_90", LOOKUP),
    "mixture over ranks": (MIXTURE, "sm_90", {"data_parallel_size": 2, "enable_expert_parallel": True}),
    "latent": (LATENT, "sm_90", {}),
    "eager": (DENSE, "sm_90", LOOKUP | {"enforce_eager": True, "quantization": "int8"}),
    "few sequences": (DENSE, "sm_90", LOOKUP | {"max_num_seqs": 3, "max_num_batched_tokens": 1000}),
    "long drafts": (DENSE, "sm_90", LONG_LOOKUP | {"max_num_seqs": 2, "max_num_batched_tokens": 600}),
    "many drafts": (DENSE, "sm_90", LOOKUP | {"max_num_seqs": 32}),
    "draft model": (DENSE, "sm_90", {"speculative_config": {"model": "draft"}, "max_num_seqs": 48}),
}


@pytest.mark.parametrize("seed", [0, 1], ids=["untuned", "tuned at random"])
@pytest.mark.parametrize("case", FULL_SIZE)
def test_full_sizes(models, tmp_path, monkeypatch, case, seed):
    def read(weights, stored, read=RandomWeights.read):
        with mock.patch.object(torch, "Generator", lambda _, kind=torch.Generator: kind()):  # "meta" has none
            return read(weights, stored)

    monkeypatch.setattr(RandomWeights, "read", read)
    shape, gpu, settings = FULL_SIZE[case]
    monkeypatch.chdir(tmp_path)
    for name, sizes in {"target": shape, "draft": DRAFT}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(sizes))
    basics = {"model": "target", "tokenizer": str(models.tokenizer), "load_format": "dummy", "max_model_len": 4096}
    engine = MetaEngine(basics | {"kv_cache_memory_bytes": "8G"} | settings, gpu=gpu, seed=seed)
    assert_saw(engine.run(waves=6), "eager steps", "chunks", "mixed steps", "prefix hits")
    assert bool(engine.seen["replays"]) != engine.config.enforce_eager


def run_with_fault(models, monkeypatch, fault, **settings):
    """`fault` is called in each forward pass, with the kernels and the embedded tokens."""

    def embed(model, *arguments, embed=Llama.embed):
        x = embed(model, *arguments)
        fault(model.kernels, x)
        return x

    monkeypatch.setattr(Llama, "embed", embed)
    return models.run("llama", settings)


MIX_UPS = {
    "operand": lambda _, x: x + torch.ones(x.shape[1]),
    "written number": lambda _, x: torch.zeros(()).add_(x.sum()),
    "selected rows": lambda _, x: x.index_select(0, torch.tensor([0])),
    "device index": lambda _, x: torch.ones(9)[x[0].long()],
    "first of a launch": lambda kernels, x: kernels.mix(torch.ones(x.shape), torch.ones(len(x), 1)),
    "later in a launch": lambda kernels, x: kernels.mix(x, torch.ones(len(x), 1)),
}
WAITS = {
    "item": lambda x: x[0, 0].item(),
    "condition": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "blocking upload": lambda x: torch.ones(2).to(x.device),
    "unpinned upload": lambda x: torch.ones(2).to(x.device, non_blocking=True),
    "new tensor": lambda x: x * torch.tensor([2.0], device=x.device),
    "list as index": lambda x: x[[0]],
    "host index": lambda x: x[torch.tensor([0])],
    "number at indices": lambda x: x.__setitem__(x[:, 0].long(), 1),
    "synchronize": lambda _: torch.cuda.synchronize(),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
}


@pytest.mark.parametrize("case", MIX_UPS)
def test_a_planted_mix_up_is_caught(models, monkeypatch, case):
    with pytest.raises(pytest.fail.Exception, match=r"mixes host and device tensors|is given a host tensor"):
        run_with_fault(models, monkeypatch, MIX_UPS[case])


@pytest.mark.parametrize("case", WAITS)
def test_a_planted_wait_is_caught(models, monkeypatch, case):
    def forward(runner, plan, *loads, forward=Runner.forward):
        step = forward(runner, plan, *loads)
        is_warm = any(admission.id for admission in plan.admissions)  # the warm-up's ids are 0
        if is_warm and step.logits is not None:
            WAITS[case](step.logits)
        return step

    monkeypatch.setattr(Runner, "forward", forward)
    with pytest.raises(pytest.fail.Exception, match="The host waits for the device in a step"):
        models.run("llama")


def test_an_upload_passes_in_an_eager_step_and_is_caught_in_a_capture(models, monkeypatch):
    def fault(kernels, x):
        x.add_(upload(torch.ones(1).numpy(), kernels.device)).mul_(torch.tensor(2.0))

    assert_saw(run_with_fault(models, monkeypatch, fault, enforce_eager=True), "steps")
    with pytest.raises(pytest.fail.Exception, match="A capture copies from cpu"):
        models.run("llama")


def test_a_kernel_that_is_specialized_on_a_steps_size_is_caught(models, monkeypatch):
    with pytest.raises(pytest.fail.Exception, match="Compiled after the warm-up:\n_mix"):
        run_with_fault(models, monkeypatch, lambda kernels, x: kernels.mix(x, x.new_empty(1, len(x))))


def test_a_tuned_decision_that_the_warm_up_does_not_meet_is_caught(models, monkeypatch):
    def fault(kernels, x):
        kernels.choices.pick(Decision(f"tile for {len(x)} rows", ("narrow", "wide")))

    with pytest.raises(pytest.fail.Exception, match="Decided after the warm-up:\ntile for"):
        run_with_fault(models, monkeypatch, fault)


def test_a_graph_that_the_warm_up_leaves_out_is_caught(models, monkeypatch):
    monkeypatch.setattr(start, "warm_up", lambda *given, **_: warm_up(*given, every_shape=False))
    with pytest.raises(pytest.fail.Exception, match="captured after the warm-up"):
        models.run("llama")
