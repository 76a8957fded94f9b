"""A transformers model that has no large weights, and leaves its products and its attention to an `Operations`."""

from contextvars import ContextVar
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AutoModelForCausalLM, PreTrainedConfig
from transformers.initialization import no_init_weights
from transformers.integrations.moe import ExpertsInterface
from transformers.pytorch_utils import Conv1D

from greenroom.errors import ConfigError

IMPLEMENTATION = "greenroom"  # no mask function has this name, so transformers makes no masks


class Operations(Protocol):
    """Weights go by their parameter's name, and activations have a row for each token."""

    def linear(self, x: Tensor, weight: str) -> Tensor: ...

    def embed(self, ids: Tensor, weight: str) -> Tensor: ...

    def experts(self, module: Any, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor: ...

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        """They are [tokens, heads, head size]."""


_operations: ContextVar[Operations] = ContextVar("operations")


class Absent(Tensor):
    """Stands in for a matrix. Subclasses of torch's layers, such as scaled embeddings, keep their own code."""

    label: str

    @classmethod
    def of(cls, label: str, shape: torch.Size, device: torch.device) -> Self:
        absent = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=device)
        absent.label = label
        return absent

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        def product(x: Tensor, weight: Absent, bias: Tensor | None = None) -> Tensor:
            y = _operations.get().linear(x.reshape(-1, x.shape[-1]), weight.label).view(*x.shape[:-1], -1)
            return y if bias is None else y + bias

        if function is functional.linear:
            return product(*arguments, **keywords or {})
        if function is torch.addmm:  # Conv1D
            bias, x, weight = arguments
            return product(x, weight, bias, **keywords or {})
        if function is functional.embedding and keywords["max_norm"] is None:
            ids, weight = arguments
            return _operations.get().embed(ids.flatten(), weight.label).view(*ids.shape, -1)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*arguments, **keywords or {})

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:  # type: ignore[override]
        label = next((one.label for one in arguments if isinstance(one, Absent)), "a matrix")
        raise ConfigError(f"it uses {label} in {operation}, rather than in a linear layer")


class Unallocated(TorchFunctionMode):
    """A layer's weights start as `torch.empty`, and may be larger than the host's memory."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return function(*arguments, **(keywords or {}) | ({"device": "meta"} if function is torch.empty else {}))


def attention(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any) -> tuple[Tensor, None]:
    queries, keys, values = (one.transpose(1, 2).flatten(0, 1) for one in (q, k, v))
    out = _operations.get().attend(module, queries, keys, values, attention_mask, options)
    return out.unflatten(0, (q.shape[0], q.shape[2])), None


def _experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    return _operations.get().experts(module, hidden_states, top_k_index, top_k_weights)


AttentionInterface.register(IMPLEMENTATION, attention)
ExpertsInterface.register(IMPLEMENTATION, _experts)


def holds_experts(module: nn.Module) -> bool:
    return hasattr(module, "_apply_gate") and hasattr(module, "has_gate")


class Hosted:
    """Each token is given to the model as a sequence of its own, so only `Operations.attend` can relate two."""

    def __init__(self, config: PreTrainedConfig) -> None:
        def emptied(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
            return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)

        # Buffers that follow from the config, such as rotary frequencies, are computed as usual.
        with register_module_parameter_registration_hook(emptied), Unallocated(), no_init_weights():
            self.model = AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
            ).eval()
        self.weights: dict[str, Tensor] = self.model.state_dict(keep_vars=True)
        self.matrices = {name for name in self.weights if self._is_matrix(name)}
        self.use(IMPLEMENTATION)
        decoder = self.model.get_decoder()
        self._decoder = self.model.base_model if isinstance(decoder, nn.Linear) else decoder  # a head of that name
        self._output_type: Any = None

    def owner(self, weight: str) -> Any:
        return self.model.get_submodule(weight.rpartition(".")[0])

    def assign(self, weight: str, value: Tensor) -> None:
        owner, name = self.owner(weight), weight.rpartition(".")[2]
        (owner._parameters if name in owner._parameters else owner._buffers)[name] = value

    def place(self, device: torch.device) -> None:
        for name, buffer in list(self.model.named_buffers(remove_duplicate=False)):
            self.assign(name, buffer.to(device))
        for name in self.matrices:
            self.assign(name, Absent.of(name, self.weights[name].shape, device))

    def use(self, implementation: str) -> None:
        for module in self.model.modules():
            if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
                config._attn_implementation, config._experts_implementation = implementation, IMPLEMENTATION

    def hidden_states(self, operations: Operations, ids: Tensor, positions: Tensor) -> Tensor:
        inputs = {"input_ids": ids.long()[:, None], "position_ids": positions.long()[:, None]}
        output = self.call(operations, self._decoder, **inputs, use_cache=False)
        self._output_type = type(output)
        return output.last_hidden_state[:, 0]

    def logits(self, operations: Operations, hidden: Tensor) -> Tensor:
        """The whole model runs with its decoder cut short, which keeps whatever it does around its head."""
        self._decoder.forward = lambda *_, **__: self._output_type(last_hidden_state=hidden[:, None])
        try:
            ids = hidden.new_zeros(len(hidden), 1, dtype=torch.long)
            return self.call(operations, self.model, input_ids=ids, use_cache=False).logits[:, 0]
        finally:
            del self._decoder.forward

    @staticmethod
    def call(operations: Operations, module: nn.Module, **inputs: Any) -> Any:
        token = _operations.set(operations)
        try:
            return module(**inputs, return_dict=True)
        finally:
            _operations.reset(token)

    def _is_matrix(self, weight: str) -> bool:
        owner = self.owner(weight)
        if holds_experts(owner):
            return weight.endswith((".gate_up_proj", ".down_proj"))
        return isinstance(owner, nn.Linear | nn.Embedding | Conv1D) and weight.endswith(".weight")
