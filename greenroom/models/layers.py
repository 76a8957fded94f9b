"""The blocks that architectures are made of."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from greenroom.errors import ConfigError
from greenroom.kernels.interface import Activation, Batch, Heads, Kernels, Matrix
from greenroom.models.builder import Builder

# The others change their frequencies with the sequence's length, which cached keys cannot follow.
FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


def head_size_of(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def activation_of(config: PreTrainedConfig) -> Activation:
    if config.hidden_act not in ACTIVATIONS:
        raise ConfigError(f"hidden_act {config.hidden_act} in config.json is not supported")
    return ACTIVATIONS[config.hidden_act]


def rotations_of(build: Builder, config: PreTrainedConfig) -> Tensor:
    """[positions, head size]: each position's cosines, then its sines."""
    rope, head_size = config.rope_parameters, head_size_of(config)
    if rope["rope_type"] not in FIXED_ROPE_TYPES:
        raise ConfigError(
            f"The rope type {rope['rope_type']} is not supported; these are: {', '.join(FIXED_ROPE_TYPES)}"
        )
    if rope.get("partial_rotary_factor", 1) != 1:
        raise ConfigError("partial_rotary_factor in config.json is not supported")
    if rope["rope_type"] == "default":
        frequencies, scale = 1 / rope["rope_theta"] ** (torch.arange(0, head_size, 2) / head_size), 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    angles = torch.outer(torch.arange(build.max_len), frequencies)
    return (torch.cat([angles.cos(), angles.sin()], dim=1) * scale).to(build.kernels.device)


class Norm:
    def __init__(self, build: Builder, name: str, size: int, epsilon: float, centered: bool = False) -> None:
        self._kernels, self._norm = build.kernels, build.norm(name, size, epsilon, centered)

    def __call__(self, residual: Tensor, update: Tensor | None) -> Tensor:
        """Add `update` to the residual stream, and return the stream's norm."""
        return self._kernels.add_norm(residual, update, self._norm)


class Attention:
    def __init__(
        self, build: Builder, config: PreTrainedConfig, name: str, rotations: Tensor, window: int, scale: float
    ) -> None:
        heads, kv_heads, head_size = config.num_attention_heads, config.num_key_value_heads, head_size_of(config)
        if heads % kv_heads or head_size % 2:
            raise ConfigError("num_key_value_heads must divide num_attention_heads, and the head size must be even")
        bias = getattr(config, "attention_bias", False)
        projections = {"q_proj": heads, "k_proj": kv_heads, "v_proj": kv_heads}
        outputs = {f"{name}.{projection}": count * head_size for projection, count in projections.items()}
        self._qkv = build.matrix(outputs, config.hidden_size, bias)
        self._out = build.matrix({f"{name}.o_proj": config.hidden_size}, heads * head_size, bias)
        self._heads = Heads(heads, kv_heads, head_size, scale, window, rotations=rotations)
        self._kernels, self._group = build.kernels, build.cache(self._heads)

    def __call__(self, x: Tensor, batches: list[Batch]) -> Tensor:
        kernels, batch = self._kernels, batches[self._group]
        queries = kernels.rotate_and_store(kernels.linear(x, self._qkv), self._heads, batch)
        return kernels.linear(kernels.attend(queries, self._heads, batch), self._out)


class GatedMlp:
    def __init__(self, build: Builder, config: PreTrainedConfig, name: str) -> None:
        hidden, inner, bias = config.hidden_size, config.intermediate_size, getattr(config, "mlp_bias", False)
        self._gate_up = build.matrix(
            {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, hidden, bias, activation_of(config)
        )
        self._down = build.matrix({f"{name}.down_proj": hidden}, inner, bias)
        self._kernels = build.kernels

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.linear(self._kernels.linear(x, self._gate_up), self._down)


class Experts:
    """Each token goes through the gated MLPs that the router scores highest."""

    def __init__(self, kernels: Kernels, router: Matrix, gate_up: Matrix, down: Matrix, per_token: int) -> None:
        self._kernels, self._router, self._gate_up, self._down, self._per_token = (
            kernels,
            router,
            gate_up,
            down,
            per_token,
        )
        router.float32 = True

    def __call__(self, x: Tensor) -> Tensor:
        kernels = self._kernels
        scores, choices = kernels.linear(x, self._router).topk(self._per_token)
        weights, groups = scores.softmax(-1), kernels.group(choices.int(), self._router.outputs)
        inner = kernels.grouped_linear(x, self._gate_up, groups)
        return kernels.mix(kernels.grouped_linear(inner, self._down, groups), weights)
