"""The published formats. Each is the settings that we accept in its config, and the layouts that they allow."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from greenroom.errors import ConfigError
from greenroom.models.checkpoint import STORED_TYPES
from greenroom.models.hub import read_json
from greenroom.models.quantization.layouts import ROW, WHOLE, Cell, Grid, Kind, Layout

Size = Annotated[int, Meta(gt=0)]
GroupSize = Annotated[int, Meta(ge=-1)]  # -1 is a whole row
FLOATS = tuple(STORED_TYPES)
INTEGERS: dict[int, Kind] = {4: "int4", 8: "int8"}
# Settings that change what the stored tensors mean, in whichever format has them.
UNSUPPORTED = ("transform_config", "moe_sparsity_config", "rotation", "adapter", "weight_scale_semantics")


def _fp8(cell: Cell, scales: str = "weight_scale", types: tuple[str, ...] = FLOATS) -> Layout:
    return Layout("fp8", Grid("weight", ("F8_E4M3",)), Grid(scales, types, cell))


def _fp4(codes: str, group: int, scale_type: str) -> Layout:
    return Layout("fp4", Grid(codes, ("U8",), packing=(1, 2)), Grid("weight_scale", (scale_type,), (1, group)))


def _act_order(suffix: str) -> Grid:
    return Grid(suffix, ("I32", "I64"), (0, 1))


class Format(msgspec.Struct):
    names: ClassVar[tuple[str, ...]]  # its quant_method, then what else --quantization may call it

    def layouts(self) -> Iterator[Layout]:
        raise NotImplementedError


class Fp8(Format):
    names = "fp8", "fbgemm_fp8"
    weight_block_size: tuple[Size, Size] | None = None
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    expert_dtype: Literal["fp8"] = "fp8"

    def layouts(self) -> Iterator[Layout]:
        for cell in [self.weight_block_size] if self.weight_block_size else [WHOLE, ROW]:
            for scales in ("weight_scale_inv", "weight_scale")[:: 1 if self.weight_block_size else -1]:
                yield _fp8(cell, scales, (*FLOATS, "F8_E8M0"))  # whatever its name, it multiplies


class Mxfp4(Format):
    names = "mxfp4", "gpt_oss_mxfp4"

    def layouts(self) -> Iterator[Layout]:
        blocks = Grid("blocks", ("U8",), packing=(1, 2), transposed=False, run=16)
        yield Layout("fp4", blocks, Grid("scales", ("U8",), (1, 32), transposed=False))


class GptqOverride(msgspec.Struct):
    bits: Literal[4, 8] | None = None
    group_size: GroupSize | None = None
    sym: bool = True


class Gptq(Format):
    names = "gptq", "gptq_marlin", "auto_gptq", "moe_wna16"
    bits: Literal[4, 8]
    group_size: GroupSize = -1
    sym: bool = False
    desc_act: bool = False
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None
    format: Literal["gptq", "gptq_v2"] | None = None
    is_marlin_format: bool = False
    pack_dtype: Literal["int32"] = "int32"
    dynamic: dict[str, GptqOverride] | None = None  # for the modules that match a pattern

    def layouts(self) -> Iterator[Layout]:
        if self.is_marlin_format:
            raise ValueError("it sets is_marlin_format")
        overrides = [GptqOverride(), *(self.dynamic or {}).values()]
        lowered = (self.checkpoint_format or self.format) != "gptq_v2"
        for override in overrides:
            bits, cell = override.bits or self.bits, (1, max(0, override.group_size or self.group_size))
            codes = Grid("qweight", ("I32",), packing=(1, 32 // bits), transposed=True)
            layout = Layout(INTEGERS[bits], codes, Grid("scales", FLOATS, cell, transposed=True), unused=("qzeros",))
            if not (self.sym and all(one.sym for one in overrides)):
                layout = layout._replace(zeros=Grid("qzeros", ("I32",), cell, (32 // bits, 1), True, lowered=lowered))
            yield layout._replace(groups=_act_order("g_idx"))
            if not self.desc_act:
                yield layout


class Awq(Format):
    names = "awq", "awq_marlin", "auto_awq", "moe_wna16"
    bits: Literal[4] = 4
    group_size: GroupSize = 128
    version: Literal["gemm", "GEMM"] = "gemm"
    format: Literal["gemm", "GEMM"] = "gemm"
    backend: str | None = None

    def layouts(self) -> Iterator[Layout]:
        if self.backend == "llm-awq":
            raise ValueError("its backend is llm-awq")
        cell = 1, max(0, self.group_size)
        codes = Grid("qweight", ("I32",), packing=(8, 1), transposed=True, interleaved=True)
        scales = Grid("scales", FLOATS, cell, transposed=True)
        yield Layout("int4", codes, scales, codes._replace(suffix="qzeros", cell=cell))


Compression = Literal[
    "dense", "naive-quantized", "int-quantized", "float-quantized", "pack-quantized", "nvfp4-pack-quantized",
    "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision",
]  # fmt: skip


class CompressedWeights(msgspec.Struct):
    num_bits: Literal[4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block", "tensor_group"] | None = None
    group_size: GroupSize | None = None
    block_structure: tuple[Size, Size] | None = None
    actorder: Literal["weight", "static", "group", "dynamic"] | bool | None = None

    def layouts(self) -> Iterator[Layout]:
        by_row = self.strategy == "channel" or self.group_size
        cell = self.block_structure or ((1, max(0, self.group_size or 0)) if by_row else WHOLE)
        if self.type == "int":
            yield from self._integers(cell)
        elif not self.symmetric:
            raise ValueError("its float weights are not symmetric")
        elif self.num_bits == 8:
            yield _fp8(cell, types=(*FLOATS, "U8"))
        elif self.strategy == "tensor_group":
            yield _fp4("weight_packed", cell[1], "F8_E4M3")._replace(divisor=Grid("weight_global_scale", FLOATS, WHOLE))
        else:
            yield _fp4("weight_packed", cell[1], "U8")

    def _integers(self, cell: Cell) -> Iterator[Layout]:
        count, signed = 32 // self.num_bits, Grid("weight_zero_point", ("I8",), cell)
        kind, scales = INTEGERS[self.num_bits], Grid("weight_scale", FLOATS, cell)
        groups = _act_order("weight_g_idx") if self.actorder in (True, "group", "dynamic") else None
        for codes in (Grid("weight_packed", ("I32",), packing=(1, count)), Grid("weight", ("I8",))):
            for zeros in [None] if self.symmetric else [signed._replace(types=("I32",), packing=(count, 1)), signed]:
                yield Layout(kind, codes, scales, zeros, groups=groups)


class CompressedGroup(msgspec.Struct):
    weights: CompressedWeights | None = None
    format: Compression | None = None


class Sparsity(msgspec.Struct):
    format: Literal["dense"] = "dense"  # its zeros are stored like any other weight


class CompressedTensors(Format):
    names = ("compressed-tensors",)
    config_groups: dict[str, CompressedGroup] | None = None
    format: Compression | None = None
    sparsity_config: Sparsity | None = None

    def layouts(self) -> Iterator[Layout]:
        schemes = [group.weights for group in (self.config_groups or {}).values() if group.weights]
        # Where 4 and 8 bits both come one to a byte, nothing tells them apart, and only 8 can hold either.
        for weights in sorted(schemes, key=lambda weights: -weights.num_bits):
            for layout in weights.layouts():
                yield layout._replace(unused=("weight_shape", "weight_zero_point"))


Algorithm = Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"]


class Modelopt(Format):
    names = "modelopt", "modelopt_fp4", "modelopt_mixed"
    quant_algo: Algorithm | None
    group_size: Size | None = None
    quantized_layers: "dict[str, Modelopt] | None" = None

    def layouts(self) -> Iterator[Layout]:
        for layer in (self, *(self.quantized_layers or {}).values()):
            match layer.quant_algo:
                case "FP8":
                    yield _fp8(WHOLE)
                case "FP8_PER_CHANNEL_PER_TOKEN":
                    yield _fp8(ROW)
                case "FP8_PB_WO":
                    yield _fp8((layer.group_size or 128,) * 2)
                case "NVFP4" | "W4A16_NVFP4":
                    factor = Grid("weight_scale_2", FLOATS, WHOLE)
                    yield _fp4("weight", layer.group_size or 16, "F8_E4M3")._replace(factor=factor)


FORMATS: dict[str, type[Format]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": Fp8,
    "fp8": Fp8,
    "gptq": Gptq,
    "modelopt": Modelopt,
    "modelopt_fp4": Modelopt,
    "mxfp4": Mxfp4,
}


class Config(msgspec.Struct):
    quantization_config: dict[str, Any] | None = None
    compression_config: dict[str, Any] | None = None  # compressed-tensors' first name for it
    quantization: dict[str, Any] | None = None  # in hf_quant_config.json
    text_config: dict[str, Any] | None = None


def read_format(folder: Path) -> tuple[tuple[str, ...], list[Layout]]:
    """The names of the checkpoint's format, and its layouts. A 16-bit checkpoint has neither."""
    file, settings = _settings(folder)
    if not settings:
        return (), []
    method = settings.get("quant_method") or ("bitsandbytes" if "load_in_8bit" in settings else "no quant_method")
    if not isinstance(method, str) or method.lower() not in FORMATS:
        known = ", ".join(FORMATS)
        raise ConfigError(f"{folder / file}: weights quantized with {method} are not supported, only with {known}")
    try:
        if unsupported := [name for name in UNSUPPORTED if settings.get(name)]:
            raise ValueError(f"it sets {unsupported[0]}")
        parsed = msgspec.convert(settings, FORMATS[method.lower()])
        return parsed.names, list(dict.fromkeys(parsed.layouts()))
    except ValueError as error:
        raise ConfigError(f"{folder / file}: this kind of {method} quantization is not supported: {error}") from None


def _settings(folder: Path) -> tuple[str, dict[str, Any] | None]:
    config = read_json(folder / "config.json", Config) or Config()
    inner = (config.text_config or {}).get("quantization_config")
    settings = config.quantization_config or config.compression_config or inner
    if settings and "quant_method" in settings:
        return "config.json", settings
    # Earlier releases of ModelOpt and AutoGPTQ write only files of their own.
    if (own := read_json(folder / "hf_quant_config.json", Config)) and own.quantization:
        return "hf_quant_config.json", own.quantization | {"quant_method": "modelopt"}
    if gptq := read_json(folder / "quantize_config.json", dict[str, Any]):
        return "quantize_config.json", {"quant_method": "gptq"} | gptq
    return "config.json", settings
