"""Quantized checkpoints, against transformers on the weights that they stand for."""

import json
import re
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from greenroom.config import EngineConfig
from greenroom.errors import ConfigError
from greenroom.inspection.inspector import inspect_model
from greenroom.kernels.cpu import CpuKernels
from greenroom.kernels.interface import Matrix
from greenroom.kernels.reference import ReferenceKernels
from greenroom.messages import Seat
from greenroom.models import builder
from greenroom.models.checkpoint import Checkpoint
from greenroom.models.hub import fetch
from greenroom.models.loading import declare_share
from greenroom.models.quantization.rounding import CODINGS, quantize
from greenroom.models.team import Team
from tests.models.quantized_writers import LAYERS, WRITERS, configure, write_pair
from tests.models.test_families import Models, edit_weights, prompts_of, write
from tests.models_for_tests import FAMILIES, SMOL
from tools.live_server import LiveServer

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "initializer_range": 0.08}
HEADS = {"head_dim": 32}
SHAPES = {
    "llama": {},
    "phi3": {"model_type": "phi3", "pad_token_id": None},
    "qwen3_moe": FAMILIES["qwen3_moe"] | HEADS | {
        "mlp_only_layers": [0], "moe_intermediate_size": 64, "num_experts": 3,  # one dense layer, then experts
    },
    "gpt_oss": FAMILIES["gpt_oss"] | HEADS,
    "llama4": FAMILIES["llama4_text"] | HEADS,
    "deepseek": FAMILIES["deepseek_v3"] | {
        "num_key_value_heads": 4, "q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 24, "v_head_dim": 32,
        "moe_intermediate_size": 64,
    },
    "olmoe": {"model_type": "olmoe", "num_experts": 3, "num_experts_per_tok": 2},  # it is not built in
}  # fmt: skip
STACKS = r"experts\.\w+_proj$"
CASES = {name: ("qwen3_moe", name, LAYERS) for name in WRITERS if name != "mxfp4"} | {
    "gptq, mixed": ("llama", "gptq, mixed", LAYERS),
    "gpt-oss": ("gpt_oss", "mxfp4", STACKS),
    "Llama 4's stacks": ("llama4", "modelopt nvfp4", f"{STACKS}|{LAYERS}"),
    "DeepSeek": ("deepseek", "fp8 by block", LAYERS),
    "DeepSeek, act-order": ("deepseek", "gptq, act-order", LAYERS),
    "fused projections": ("phi3", "awq", LAYERS),
    "vocabulary too": ("llama", "compressed W4A16", f"lm_head|embed_tokens|{LAYERS}"),
    "keys left out": ("llama", "gptq", rf"^(?!.*k_proj).*{LAYERS}"),
    "through transformers": ("olmoe", "gptq, act-order", LAYERS),
}


class Quantized(Models):
    def __init__(self, folder):
        super().__init__(folder)
        self.source = cache(lambda family: write(folder / family, **SIZES | SHAPES[family]))
        self.pair = cache(
            lambda case: write_pair(self.source(CASES[case][0]), folder / case, WRITERS[CASES[case][1]], CASES[case][2])
        )

    def copy(self, case, tmp_path):
        return shutil.copytree(self.pair(case)[0], tmp_path / "model")

    def config(self, folder, **settings):
        return EngineConfig.of({"model": folder, "tokenizer": str(self.tokenizer), "kernels": "reference"} | settings)

    def share(self, folder, kernels, seat=None, **settings):
        """A worker's builder, and its matrices, loaded."""

        def noting(*arguments, **keywords):
            matrices.append(Matrix(*arguments, **keywords))
            return matrices[-1]

        config, matrices = self.config(folder, **settings), []
        info = inspect_model(config)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(builder, "Matrix", noting)
            build, _ = declare_share(config, info, kernels, Team(config, kernels, seat))
        build.assign_weights(dict(build.pack_weights(Checkpoint(Path(info.folder)))))
        return build, matrices


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return Quantized(tmp_path_factory.mktemp("quantized"))


def natural(matrix):
    """The reference kernels' weight, with its columns as they are in the checkpoint."""
    if matrix.permutation is None:
        return matrix.packed
    places = matrix.permutation.unsqueeze(-2).expand_as(matrix.packed)
    return torch.zeros(*places.shape[:-1], places.max() + 1).scatter_add_(-1, places, matrix.packed)


@pytest.mark.parametrize("case", CASES)
def test_logprobs_match_transformers(models, case):
    quantized, plain = models.pair(case)
    models.check(quantized, prompts_of(1, 20), 3, AutoModelForCausalLM.from_pretrained(plain), kernels="reference")


@pytest.mark.parametrize("case", [case for case in CASES if case != "through transformers"])
def test_a_share_has_the_same_weights_and_stays_small(models, case):
    """Shares of these sizes start within groups and blocks."""
    (_, ours), (_, plain) = (
        models.share(folder, ReferenceKernels(), Seat(0, 0, 1), tensor_parallel_size=2 if "Deep" in case else 4)
        for folder in models.pair(case)
    )
    for matrix, expected in zip(ours, plain, strict=True):
        torch.testing.assert_close(natural(matrix), expected.packed, rtol=1e-6, atol=0)
    wide = {"gpt-oss": 8, "DeepSeek": 5, "DeepSeek, act-order": 5, "vocabulary too": 0, "keys left out": 4}
    wide |= {"Llama 4's stacks": 4, "gptq, mixed": 2, "fused projections": 2}
    assert sum(not matrix.coding for matrix in ours) == wide.get(case, 3)  # by default, the vocabulary and a router


@pytest.mark.parametrize("case", ["awq", "fp8 by block", "compressed W8A8", "gpt-oss", "gptq, act-order"])
def test_the_declared_size_is_what_is_kept(models, case):
    build, matrices = models.share(models.pair(case)[0], CpuKernels(1))
    kept = sum(one.packed.nbytes + (0 if one.permutation is None else one.permutation.nbytes) for one in matrices)
    assert build.weight_bytes == kept


def test_real_workers_split_an_act_order_checkpoint(models):
    (quantized, plain), (prompt,) = models.pair("gptq, act-order"), prompts_of(30)
    flags = "-tp", "2", "-q", "gptq_marlin", "--tokenizer", str(models.tokenizer), "--kv-cache-memory-bytes", "8M"
    with LiveServer(quantized, *flags) as server:
        options = {"max_tokens": 8, "ignore_eos": True, "return_token_ids": True, "logprobs": 0, "echo": True}
        choice = server.complete(prompt=prompt, seed=1, **options)["choices"][0]
        assert "GiB of gptq weights" in server.log
    ids = torch.tensor(prompt + choice["token_ids"])
    logprobs = AutoModelForCausalLM.from_pretrained(plain)(ids[None, :-1]).logits[0].log_softmax(-1)
    ours = torch.tensor(choice["logprobs"]["token_logprobs"][1:])
    torch.testing.assert_close(ours, logprobs.gather(1, ids[1:, None])[:, 0], rtol=0, atol=1e-3)


def test_llama_4s_experts_may_be_linear_layers(models, tmp_path):
    def unstacking(weights, folder):
        layers = {}
        for name, stack in weights.items():
            for expert, weight in enumerate(stack.mT):
                kinds = ("gate_proj", "up_proj") if "gate_up" in name else ("down_proj",)
                for kind, rows in zip(kinds, weight.chunk(len(kinds)), strict=True):
                    layers[f"{name.rpartition('.')[0]}.{expert}.{kind}.weight"] = rows.contiguous()
        stored, values = WRITERS["compressed fp8 by channel"](layers, folder)
        rows = iter(values.values())
        for name, stack in weights.items():
            pieces = [next(rows) for _ in range(len(stack) * (2 if "gate_up" in name else 1))]
            weights[name] = torch.cat(pieces).view(stack.mT.shape).mT
        return stored, weights

    quantized, plain = write_pair(models.source("llama4"), tmp_path, unstacking, STACKS)
    models.check(quantized, prompts_of(20), 3, AutoModelForCausalLM.from_pretrained(plain), kernels="reference")


def test_activations_take_the_type_of_the_plain_weights_and_their_scales_are_accepted(models, tmp_path):
    def edit(weights):
        halved = {name: weights[name].half() for name in weights if weights[name].is_floating_point()}
        scales = {name: weights[name] for name in weights if "scale" in name}
        return weights | halved | scales | {f"model.layers.0.self_attn.{kind}_scale": torch.ones(1) for kind in "kv"}

    edit_weights(folder := models.copy("vocabulary too", tmp_path), edit)
    assert models.inspect(folder).dtype == "float16"


def test_dummy_weights_are_as_small_as_the_format(models):
    kernels = CpuKernels(1)  # the reference kernels keep every weight as float32
    _, matrices = models.share(models.source("llama"), kernels)
    config = models.config(models.pair("gptq, mixed")[0], load_format="dummy")
    build, _ = declare_share(config, inspect_model(config), kernels, Team(config, kernels, None))
    assert build.weight_bytes < 0.75 * sum(matrix.packed.numel() for matrix in matrices)


@pytest.mark.parametrize(("kind", "error"), [("fp8", 0.03), ("int8", 0.006), ("int4", 0.09)])
def test_a_plain_checkpoint_is_rounded_while_it_loads(models, kind, error):
    (_, plain), (_, ours) = (
        models.share(models.source("qwen3_moe"), ReferenceKernels(), quantization=flag) for flag in (None, kind)
    )
    kinds = [matrix.coding and matrix.coding.kind for matrix in ours]
    assert kinds == ["int8", *[kind] * 6, None, kind, kind, "int8"]  # the router is left alone
    for matrix, expected in zip(ours, plain, strict=True):
        assert (matrix.packed - expected.packed).norm() <= error * expected.packed.norm()


def test_int4_keeps_8_bits_nearest_the_logits(models):
    _, matrices = models.share(models.source("llama"), ReferenceKernels(), quantization="int4")
    assert [matrix.coding.bits for matrix in matrices] == [8, *[4] * 7, 8, 8]


@pytest.mark.parametrize(("kind", "top"), [("int8", 127), ("int4", -8)])
def test_rounding_real_weights_errs_less_than_q8_0_and_q4_0(kind, top):
    weights = load_file(fetch(SMOL, None, ["model.safetensors"]) / "model.safetensors")
    for weight in (weights[name][:48].float() for name in weights if re.search(r"layers\.(0|29)\..*proj", name)):
        groups = weight.view(-1, 32)
        steps = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / top
        theirs = (groups / steps).round().clamp(max=7 if kind == "int4" else 127) * steps.half()
        assert (quantize(weight, CODINGS[kind]).values() - weight).norm() < (theirs - groups).norm()


@pytest.mark.parametrize("kind", CODINGS)
def test_rounding_keeps_zeros_and_extremes(kind):
    weight = torch.randn(4, 64, generator=torch.Generator().manual_seed(0)) * torch.tensor([[0], [1e-12], [1e12], [1]])
    weight[3, :32] = 0
    errors = (quantize(weight, CODINGS[kind]).values() - weight).abs()
    assert (errors <= 0.15 * weight.abs().amax(1, keepdim=True)).all() and not errors[3, :32].any()


def weights_of(**settings):
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": settings}}}


@pytest.mark.parametrize(
    ("case", "settings", "message"),
    [
        ("gptq", {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ("gptq", {"quant_method": None, "load_in_8bit": True}, "bitsandbytes"),
        ("gptq", {"bits": 3}, "3.*bits"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq", {"rotation": "hadamard"}, "rotation"),
        ("gptq", {"dynamic": {".*": {"bits": 2}}}, "2.*dynamic"),
        ("gptq", {"group_size": 64}, r"q_proj\.scales has shape"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("fp8 by block", {"fmt": "e5m2"}, "e5m2"),
        ("modelopt fp8", {"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ("compressed W8A8", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("compressed W8A8", {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        ("compressed W8A8", {"format": "marlin-24"}, "marlin-24"),
        ("compressed W8A8", weights_of(num_bits=6), "6.*num_bits"),
        ("compressed W8A8", weights_of(strategy="channel", symmetric=False), "weight_zero_point is missing"),
    ],
)
def test_an_unsupported_scheme_is_named(models, tmp_path, case, settings, message):
    configure(folder := models.copy(case, tmp_path), **settings)
    with pytest.raises(ConfigError, match=message):
        models.inspect(folder)


def test_quantized_tensors_without_their_config_are_refused(models, tmp_path):
    path = models.copy("fp8 by tensor", tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": None}))
    with pytest.raises(ConfigError, match=r"q_proj\.weight has the type F8_E4M3"):
        models.inspect(path.parent)


@pytest.mark.parametrize(
    ("case", "flag", "message"),
    [
        ("awq", "gptq", "gptq does not match the checkpoint, which is awq"),
        ("awq", "int4", "int4 does not match"),
        (None, "awq_marlin", "awq_marlin needs a checkpoint of that kind"),
        (None, "bitsandbytes", "bitsandbytes is not supported"),
    ],
)
def test_a_flag_that_does_not_fit_is_refused(models, case, flag, message):
    with pytest.raises(ConfigError, match=message):
        inspect_model(models.config(models.pair(case)[0] if case else models.source("llama"), quantization=flag))


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("awq", "model.layers.1.mlp.experts.2.up_proj.qzeros"),
        ("gptq, act-order", "model.layers.0.mlp.down_proj.g_idx"),
        ("fp8 by block", "model.layers.0.self_attn.k_proj.weight_scale_inv"),
        ("compressed nvfp4", "model.layers.0.self_attn.o_proj.weight_global_scale"),
        ("compressed W4A16", "model.layers.0.self_attn.o_proj.weight_packed"),
        ("gpt-oss", "model.layers.1.mlp.experts.down_proj_scales"),
    ],
)
@pytest.mark.parametrize("fault", ["missing", "misshapen", "mistyped"])
def test_a_faulty_tensor_is_named(models, tmp_path, case, name, fault):
    def edit(weights):
        tensor = weights.pop(name)
        spoiled = {"misshapen": torch.cat([tensor, tensor]), "mistyped": tensor.to(torch.int16)}
        return weights | ({name: spoiled[fault]} if fault in spoiled else {})

    edit_weights(folder := models.copy(case, tmp_path), edit)
    with pytest.raises(ConfigError, match=name):
        models.inspect(folder)


@pytest.mark.parametrize(
    ("case", "suffix", "value", "message"),
    [
        ("gptq, act-order", "g_idx", 2, "names a group that does not exist"),
        ("gptq, mixed", "bias", 1, "does not account for"),
        ("fp8 by tensor", "weight", torch.nan, "holds NaN"),
    ],
)
def test_a_faulty_value_is_named(models, tmp_path, case, suffix, value, message):
    name, folder = f"model.layers.0.self_attn.q_proj.{suffix}", models.copy(case, tmp_path)
    edit_weights(folder, lambda weights: weights | {name: torch.full_like(weights[name], value)})
    with pytest.raises(ConfigError, match=f"{name} {message}|{message}: {name}"):
        models.share(folder, ReferenceKernels())
