"""Turns a float32 checkpoint into a quantized one, and into the float32 one that has the same weights.

compressed-tensors writes its own formats, and transformers writes block FP8 and reads MXFP4. GPTQ, AWQ and ModelOpt
follow their libraries' layouts, since those are large installs that pin other packages.
"""

import json
import re
import shutil
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

LAYERS = r"layers\.\d+\..*(proj\w*|w[123])\.weight$"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def write_pair(source, folder, writer, chosen=LAYERS):
    """A writer takes the chosen weights and the folder, and returns what to store and what that stands for."""
    torch.manual_seed(0)
    weights = load_file(source / "model.safetensors")
    quantized, plain = (shutil.copytree(source, folder / name) for name in ("quantized", "plain"))
    picked = {name: weights.pop(name) for name in sorted(weights) if re.search(chosen, name)}
    assert picked
    for home, tensors in zip((quantized, plain), writer(picked, quantized), strict=True):
        tensors = {name: tensor.contiguous() for name, tensor in (weights | tensors).items()}
        save_file(tensors, home / "model.safetensors", {"format": "pt"})
    return quantized, plain


def configure(folder, **settings):
    path = folder / "config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"quantization_config": config.get("quantization_config", {}) | settings}))


def each_layer(layer, file=None, **settings):
    """`layer` gives one weight's tensors by suffix, and its values."""

    def write(weights, folder):
        stored, values = {}, {}
        for name, weight in weights.items():
            tensors, values[name] = layer(name, weight)
            module = name.removesuffix("weight")
            for suffix, tensor in tensors.items():
                bare = name if suffix == "weight" else f"{name}_{suffix}"
                stored[bare if module == name else module + suffix] = tensor
        (folder / file).write_text(json.dumps(settings)) if file else configure(folder, **settings)
        return stored, values

    return write


def compressed(*schemes, **weights_settings):
    """Layers take turns among the presets; `weights_settings` changes them all."""

    def write(weights, folder):
        model, layers, values = nn.Module(), {}, {}
        for index, (name, weight) in enumerate(weights.items()):
            layers[name] = nn.Linear(*weight.shape[::-1], bias=False)
            layers[name].weight.data = weight
            model.add_module(str(index), layers[name])
        turns = [int(re.search(r"\d+", name)[0]) % len(schemes) if "layers" in name else 0 for name in weights]
        groups = {
            scheme: [str(index) for index, turn in enumerate(turns) if schemes[turn] == scheme] for scheme in schemes
        }
        config = QuantizationConfig(config_groups=groups)
        for scheme in config.config_groups.values():
            scheme.weights = scheme.weights.model_copy(update=weights_settings)
        apply_quantization_config(model, config)
        for name, layer in layers.items():
            values[name] = _calibrate(layer)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        compressor.update_config(folder)
        modules = {name.removesuffix("weight"): layer.state_dict() for name, layer in layers.items()}
        return {module + key: tensor for module, own in modules.items() for key, tensor in own.items()}, values

    return write


def _calibrate(layer):
    weight, args, overall = layer.weight.data, layer.quantization_scheme.weights, None
    if args.strategy == "tensor_group":
        overall = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    rows, columns = (*layer.weight_scale.shape, 1)[:2]
    cells = weight.view(rows, len(weight) // rows, columns, -1)
    scales, zeros = calculate_qparams(cells.amin((1, 3)), cells.amax((1, 3)), args, overall)
    layer.weight_scale.data.copy_(scales.view_as(layer.weight_scale))
    layer.weight_zero_point.data.copy_(zeros.view_as(layer.weight_scale))
    return fake_quantize(weight, layer.weight_scale.data, layer.weight_zero_point.data, args, global_scale=overall)


def _spread(scales, block, weight):
    spread = scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return spread[: len(weight), : weight.shape[1]]


def block_fp8(block, scale_fmt="float"):
    """As in DeepSeek-V3, the last block may be cut short."""
    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)

    def layer(name, weight):
        padded = nn.functional.pad(weight, (0, -weight.shape[1] % block[1], 0, -len(weight) % block[0]))
        tensors = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"x.weight": [padded]})
        codes, scales = tensors["x.weight"][: len(weight), : weight.shape[1]], tensors["x.weight_scale_inv"]
        return {"weight": codes, "weight_scale_inv": scales}, codes.float() * _spread(scales, block, weight)

    return each_layer(layer, **config.to_dict())


def fp8_layer(name, weight, by_row=False):
    scales = (weight.abs().amax(1, keepdim=True) if by_row else weight.abs().max()) / 448
    codes = (weight / scales).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scales, "input_scale": torch.tensor(0.1)}, codes.float() * scales


def nvfp4_layer(name, weight):
    """Llama 4's stacks of experts are inputs by outputs, and so are their codes and scales."""
    turn = (lambda tensor: tensor.mT) if weight.dim() == 3 else (lambda tensor: tensor)
    groups, overall = turn(weight).unflatten(-1, (-1, 16)), weight.abs().max() / (6 * 448)
    scales = (groups.abs().amax(-1) / 6 / overall).to(torch.float8_e4m3fn)
    steps = scales.float()[..., None] * overall
    codes = ((groups / steps)[..., None] - E2M1).abs().argmin(-1)
    packed = (codes[..., ::2] + 16 * codes[..., 1::2]).flatten(-2).to(torch.uint8)
    tensors = {"weight": turn(packed), "weight_scale": turn(scales), "weight_scale_2": overall}
    return tensors | {"input_scale": torch.tensor(0.1)}, turn((E2M1[codes] * steps).flatten(-2))


def mxfp4_layer(name, weight):
    experts, inputs, outputs = weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
    return {"blocks": blocks, "scales": scales}, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


def words(values, bits, order=None):
    """The last dimension in 32-bit words, whose lowest bits have the first of `order`."""
    fields = values.unflatten(-1, (-1, 32 // bits))[..., order or slice(None)].long()
    return torch.from_numpy((fields << torch.arange(0, 32, bits)).sum(-1).numpy().astype(np.int32))


def integers(weight, bits, groups, symmetric):
    """Codes and values as inputs by outputs; scales and zeros as groups by outputs. Some zeros are 0."""
    size = int(groups.max()) + 1, len(weight)
    scales = (weight.std() * 5 / 2**bits * (0.5 + torch.rand(size))).half()
    zeros = torch.full(size, 2 ** (bits - 1)) + (0 if symmetric else torch.randint(-2, 3, size))
    zeros[0, 1::9] *= symmetric
    codes = (weight.T / scales[groups] + zeros[groups]).round().clamp(0, 2**bits - 1)
    return codes, scales, zeros, (codes - zeros[groups]) * scales[groups].float()


def gptq_layer(name, weight, bits, group, symmetric, act_order, v2):
    groups = torch.arange(weight.shape[1]) // (group if group > 0 else weight.shape[1])
    if act_order:  # layers that have the same inputs have the same order
        source = re.sub(r"[qkv]_proj|gate_proj|up_proj|w[13]", "", name)
        groups = groups[torch.randperm(len(groups), generator=torch.Generator().manual_seed(sum(source.encode())))]
    codes, scales, zeros, values = integers(weight, bits, groups, symmetric)
    zeros = words(zeros, bits) - (0 if v2 else words(torch.ones_like(zeros), bits))
    return {"qweight": words(codes.T, bits).T, "qzeros": zeros, "scales": scales, "g_idx": groups.int()}, values.T


def gptq(bits=4, group=32, symmetric=True, act_order=False, v2=False, file=None):
    layer = partial(gptq_layer, bits=bits, group=group, symmetric=symmetric, act_order=act_order, v2=v2)
    settings = {"bits": bits, "group_size": group, "sym": symmetric, "desc_act": act_order}
    settings |= {} if file else {"quant_method": "gptq", "checkpoint_format": "gptq_v2" if v2 else "gptq"}
    return each_layer(layer, file, **settings)


def awq_layer(name, weight):
    codes, scales, zeros, values = integers(weight, 4, torch.arange(weight.shape[1]) // 64, False)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": words(codes, 4, order), "qzeros": words(zeros, 4, order), "scales": scales}, values.T


def _mixed_gptq_layer(name, weight):
    bits, group = (8, 64) if "down_proj" in name else (4, 64 if "k_proj" in name else 32)
    tensors, values = gptq_layer(name, weight, bits, group, False, False, False)
    return tensors | {"bias": torch.zeros(len(weight))}, values


def compressed_act_order(weights, folder):
    """Published checkpoints have this, but the library no longer writes it."""
    orders = {
        name: torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
        for name, weight in weights.items()
    }
    stored, values = compressed("W4A16", group_size=32)(weights, folder)
    for name, order in orders.items():
        packed = stored[f"{name}_packed"]
        codes = (packed[..., None] >> torch.arange(0, 32, 4)).flatten(1) & 15
        stored[f"{name}_packed"], stored[f"{name}_g_idx"] = words(codes[:, order], 4), (order // 32).int()
        values[name] = values[name][:, order]
    config = json.loads((folder / "config.json").read_text())
    for group in config["quantization_config"]["config_groups"].values():
        group["weights"]["actorder"] = "group"
    (folder / "config.json").write_text(json.dumps(config))
    return stored, values


OVERRIDES = {r"+:.*down_proj": {"bits": 8, "group_size": 64}, r"+:.*k_proj": {"group_size": 64}, "-:lm_head": {}}
WRITERS = {
    "fp8 by tensor": each_layer(fp8_layer, quant_method="fp8", activation_scheme="static"),
    "fp8 by channel": each_layer(partial(fp8_layer, by_row=True), quant_method="fbgemm_fp8"),
    "fp8 by block": block_fp8((48, 128)),
    "fp8 by block, e8m0": block_fp8((32, 32), "ue8m0"),
    "compressed fp8 by tensor": compressed("FP8"),
    "compressed fp8 by channel": compressed("FP8_DYNAMIC"),
    "compressed fp8 by block": compressed("FP8_BLOCK", block_structure=[32, 64]),
    "compressed W8A8": compressed("W8A8"),
    "compressed W4A16": compressed("W4A16", group_size=64),
    "compressed W4A16, zeros": compressed("W4A16_ASYM", group_size=32),
    "compressed W4A16, act-order": compressed_act_order,
    "compressed W8A16 and W4A16": compressed("W8A16", "W4A16", group_size=64, strategy="group"),
    "compressed nvfp4": compressed("NVFP4"),
    "compressed mxfp4": compressed("MXFP4A16"),
    "compressed mxfp8": compressed("MXFP8A16"),
    "gptq": gptq(),
    "gptq, zeros": gptq(symmetric=False, file="quantize_config.json"),
    "gptq v2, 8 bits": gptq(8, 64, symmetric=False, v2=True),
    "gptq by channel, 8 bits": gptq(8, -1, symmetric=False),
    "gptq, act-order": gptq(4, 64, symmetric=False, act_order=True),
    "gptq, mixed": each_layer(_mixed_gptq_layer, quant_method="gptq", bits=4, group_size=32, dynamic=OVERRIDES),
    "awq": each_layer(awq_layer, quant_method="awq", bits=4, group_size=64, version="gemm", zero_point=True),
    "modelopt fp8": each_layer(fp8_layer, quant_method="modelopt", quant_algo="FP8"),
    "modelopt nvfp4": each_layer(
        nvfp4_layer, "hf_quant_config.json", quantization={"quant_algo": "NVFP4", "group_size": 16}
    ),
    "mxfp4": each_layer(mxfp4_layer, quant_method="mxfp4"),
}
