"""Dry runs that learn what a model asks of attention, and find out whether `Hosted` would change its results.

Every operation notes its inputs and returns noise. So no weights are needed, and each stretch of transformers' code
between two operations is compared on its own, however deep the model is.
"""

from collections.abc import Callable
from functools import cache
from inspect import signature
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache

from greenroom.errors import ConfigError
from greenroom.kernels.interface import Heads
from greenroom.models.fallback.hosted import IMPLEMENTATION, Hosted, attention

MASKED = "greenroom_probe"
TOKENS = 5
UNDERSTOOD = {"scaling", "softcap", "s_aux", "sliding_window", "is_causal", "position_ids", "use_cache", "return_dict"}


class Call(NamedTuple):
    """One use of attention in a forward pass."""

    module: str
    heads: Heads
    sinks: str | None  # the weight's name


def _mask(batch_size: int, q_length: int, kv_length: int, mask_function: Any, **_: Any) -> Tensor:
    """The rule rides on the tensor, so a mask that the model derives from this one has none."""
    mask: Any = torch.zeros(batch_size, 1, q_length, kv_length)
    mask.rule = mask_function
    return mask


AttentionInterface.register(MASKED, attention)
AttentionMaskInterface.register(MASKED, _mask)


class Past(DynamicCache):
    """Claims to hold some tokens."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return self._length

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values


class Trace:
    def __init__(self, hosted: Hosted) -> None:
        self._hosted, self._names = hosted, {module: name for name, module in hosted.model.named_modules()}
        self.inputs: list[tuple[str, Tensor]] = []
        self.attentions: list[tuple[str, Heads, Any, dict[str, Any]]] = []

    def note(self, name: str, *inputs: Tensor) -> None:
        self.inputs += [(name, one.flatten().double()) for one in inputs]

    def linear(self, x: Tensor, weight: str) -> Tensor:
        self.note(weight, x)
        owner = self._hosted.owner(weight)
        return self._noise(len(x), getattr(owner, "nf", len(owner.weight)))

    def embed(self, ids: Tensor, weight: str) -> Tensor:
        rows, width = self._hosted.weights[weight].shape
        if ids.min() < 0 or ids.max() >= rows:
            raise ConfigError(f"{weight} does not have a row for every token and position")
        self.note(weight, ids)
        return self._noise(len(ids), width)

    def experts(self, module: Any, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        self.note(module.gate_up_proj.label, x, choices)
        self.note(module.down_proj.label, weights)
        return self._noise(*x.shape)

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        name, (tokens, heads, size) = self._names[module], q.shape
        if len(k) != tokens or heads % k.shape[1] or k.shape[1] != v.shape[1] or size % 2 or v.shape[2] > size:
            raise ConfigError(f"the queries, keys and values of {name} have shapes that the cache cannot hold")
        if options.get("is_causal") is False or not getattr(module, "is_causal", True):
            raise ConfigError(f"{name} is not causal")
        self.note(name, q, k, v)
        scale, softcap = options.get("scaling") or size**-0.5, options.get("softcap") or 0.0
        self.note(name, torch.tensor([scale, softcap]).repeat(tokens))
        self.attentions.append((name, Heads(heads, k.shape[1], size, float(scale), softcap=softcap), mask, options))
        return self._noise(tokens, heads, v.shape[2])

    def _noise(self, *shape: int) -> Tensor:
        """Its first rows are the same however many there are."""
        return torch.rand(shape, generator=torch.Generator().manual_seed(len(self.inputs))) * 2 - 1


@torch.no_grad()
def probe(hosted: Hosted, positions: int) -> list[Call]:
    generator = torch.Generator().manual_seed(0)
    small = {
        name: torch.rand(weight.shape, generator=generator) + 0.5 if weight.dim() < 2
        else torch.randn(weight.shape, generator=generator) * weight.shape[-1] ** -0.5
        for name, weight in hosted.weights.items() if name not in hosted.matrices
    }  # fmt: skip
    for name, weight in small.items():
        hosted.assign(name, weight)
    hosted.place(torch.device("cpu"))
    ids = torch.linspace(hosted.model.config.vocab_size - 1, 0, TOKENS, dtype=torch.float64).long()
    first, last = torch.arange(TOKENS), torch.arange(positions - TOKENS, positions)
    whole = _as_a_sequence(hosted, ids, None)
    calls = _calls(whole, small, positions)
    if unused := hosted.matrices - {name for name, _ in whole.inputs}:
        raise ConfigError(f"{min(unused)} plays no part in generating text")
    _compare(whole, _as_hosted(hosted, ids, first), "depends on other tokens, or on positions, outside attention")
    late = _as_a_sequence(hosted, ids, Past(positions - TOKENS))
    _compare(late, _as_hosted(hosted, ids, last), "depends on the length of transformers' cache")
    alone, among = _as_hosted(hosted, ids[:1], first[1:2]), _as_hosted(hosted, ids, torch.cat([first[1:2], last[1:]]))
    among.inputs = [(name, values[: len(values) // TOKENS]) for name, values in among.inputs]
    _compare(alone, among, "changes with the length of the sequence, or with the batch")
    return calls


def _as_a_sequence(hosted: Hosted, ids: Tensor, past: Past | None) -> Trace:
    trace = Trace(hosted)
    hosted.use(MASKED)
    keyword = "cache" if "cache" in signature(hosted.model.forward).parameters else "past_key_values"  # its old name
    inputs = {"use_cache": past is not None, keyword: past}
    trace.note("the sampler", hosted.call(trace, hosted.model, input_ids=ids[None], **inputs).logits)
    hosted.use(IMPLEMENTATION)
    return trace


def _as_hosted(hosted: Hosted, ids: Tensor, positions: Tensor) -> Trace:
    trace = Trace(hosted)
    logits = hosted.logits(trace, hosted.hidden_states(trace, ids, positions))
    if logits.shape[1] != hosted.model.config.vocab_size:
        raise ConfigError(f"it has {logits.shape[1]} logits, which is not vocab_size")
    trace.note("the sampler", logits)
    return trace


def _compare(one: Trace, other: Trace, fault: str) -> None:
    for (name, values), (other_name, others) in zip_longest(one.inputs, other.inputs, fillvalue=("", torch.empty(0))):
        if (name, values.shape) != (other_name, others.shape) or not torch.allclose(values, others, 1e-6, 1e-4):
            raise ConfigError(f"the input of {(name or other_name).removesuffix('.weight')} {fault}")


def _calls(trace: Trace, weights: dict[str, Tensor], positions: int) -> list[Call]:
    if not trace.attentions:
        raise ConfigError("it does not use transformers' attention interface")
    calls, window_of = [], cache(lambda rule: _window(rule, positions))
    for name, heads, mask, options in trace.attentions:
        for key, value in options.items():
            if key not in UNDERSTOOD and (isinstance(value, Tensor) or value):
                raise ConfigError(f"{name} gives attention {key}, which is not implemented")
        if not hasattr(mask, "rule") or mask.any() or not (window := window_of(mask.rule)):
            raise ConfigError(f"{name} has a mask or bias other than a causal one, a sliding window or chunks")
        heads.window, heads.chunked = window
        if min(options.get("sliding_window") or positions, positions) not in (positions, heads.window):
            raise ConfigError(f"the sliding_window of {name} is not that of its mask")
        sinks = next((key for key, weight in weights.items() if weight is options.get("s_aux")), None)
        if options.get("s_aux") is not None and not (sinks and weights[sinks].shape == (heads.heads,)):
            raise ConfigError(f"the attention sinks of {name} are not a weight for each head")
        calls.append(Call(name, heads, sinks))
    return calls


def _window(rule: Callable[..., Tensor], positions: int) -> tuple[int, bool] | None:
    """Its size and whether it is chunked, if those describe the rule. Some models have it only in the mask."""
    keys, zero = torch.arange(positions), torch.tensor(0)
    size = int(rule(zero, zero, keys, zero).expand(positions).sum())  # how many tokens see the first
    queries = torch.tensor([0, 1, size - 1, size, size + 1, 2 * size, positions // 2, positions - 1])
    queries = queries.clamp(0, positions - 1)[:, None]
    seen = rule(zero, zero, queries, keys)
    for chunked in (False, True) if size else ():
        first = queries // size * size if chunked else queries - size + 1
        if (seen == ((first <= keys) & (keys <= queries))).all():
            return size % positions, chunked
    return None
