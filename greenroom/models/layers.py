"""The blocks that architectures are made of. Each is told of the whole layer, and keeps this worker's share."""

from dataclasses import replace
from functools import partial

from torch import Tensor
from transformers import PreTrainedConfig

from greenroom.errors import ConfigError
from greenroom.kernels.interface import Activation, Batch, Heads
from greenroom.models.builder import Builder
from greenroom.models.parts import Part, Stored
from greenroom.models.team import Peers

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
GRANULE = 128  # shares of a matrix's rows or columns start at multiples of this, which suits every kernel's tiles


def activation_named(name: str, setting: str = "hidden_act") -> Activation:
    if name not in ACTIVATIONS:
        raise ConfigError(f"{setting} {name} in config.json is not supported")
    return ACTIVATIONS[name]


def require(config: PreTrainedConfig, **settings: object) -> None:
    """Only these values are implemented."""
    for name, value in settings.items():
        if (given := getattr(config, name, None)) not in (None, value):
            raise ConfigError(f"{name} {given} in config.json is not supported")


def elements_of(heads: range, head_size: int) -> range:
    return range(heads.start * head_size, heads.stop * head_size)


def share_heads(peers: Peers, heads: int, kv_heads: int) -> tuple[range, range]:
    """This worker's query heads and KV heads. Where KV heads are too few, several workers have a copy of each."""
    group = heads // kv_heads
    if kv_heads >= peers.size:
        own = peers.share(kv_heads, "KV heads")
        return elements_of(own, group), own
    peers.share(heads, "attention heads")
    holders = [index * kv_heads // peers.size for index in range(peers.size)]
    head = holders[peers.index]
    place, count = peers.index - holders.index(head), holders.count(head)
    first, end = (head * group + group * one // count for one in (place, place + 1))
    return range(first, end), range(head, head + 1)


class Norm:
    def __init__(
        self, build: Builder, name: str, size: int, epsilon: float, centered: bool = False, offset: float = 0.0
    ) -> None:
        self._kernels, self._norm = build.kernels, build.norm(name, size, epsilon, centered, offset)

    def __call__(self, residual: Tensor, update: Tensor | None = None) -> Tensor:
        """Add `update` to the residual stream, and return the stream's norm."""
        return self._kernels.add_norm(residual, update, self._norm)


class Attention:
    def __init__(self, build: Builder, whole: Heads, queries: Part, keys: Part, values: Part, out: Part) -> None:
        if whole.heads % whole.kv_heads or whole.head_size % 2:
            raise ConfigError("num_key_value_heads must divide num_attention_heads, and the head size must be even")
        self._build, self._kernels, self._peers, self._whole = build, build.kernels, build.team.tensor, whole
        self._own, own_kv = share_heads(self._peers, whole.heads, whole.kv_heads)
        rows, kv_rows = elements_of(self._own, whole.head_size), elements_of(own_kv, whole.head_size)
        self._qkv = build.layer(queries.take(rows), keys.take(kv_rows), values.take(kv_rows))
        self._out = build.layer(out.take(columns=rows))
        self.heads = replace(whole, heads=len(self._own), kv_heads=len(own_kv))
        self._group = build.cache(self.heads)

    def add_sinks(self, name: str) -> None:
        self._build.floats([Stored(name, (self._whole.heads,), (self._own,))], partial(setattr, self.heads, "sinks"))

    def add_norms(self, queries: str, keys: str, epsilon: float, offset: float = 0.0) -> None:
        pieces = [Stored(f"{name}.weight", (self.heads.head_size,)) for name in (queries, keys)]
        self._build.floats(pieces, lambda both: setattr(self.heads, "norms", both.view(2, -1)), offset)
        self.heads.epsilon = epsilon

    def queries(self, x: Tensor, batch: Batch) -> Tensor:
        """The keys and values go to the cache."""
        return self._kernels.rotate_and_store(self._qkv(x), self.heads, batch)

    def __call__(self, x: Tensor, batches: list[Batch]) -> Tensor:
        kernels, batch = self._kernels, batches[self._group]
        return self._peers.sum(self._out(kernels.attend(self.queries(x, batch), self.heads, batch)))


class Mlp:
    def __init__(self, build: Builder, activation: Activation, *parts: Part) -> None:
        """The parts are a gate, if there is one, then the projections up and down."""
        self._peers, (*ups, down) = build.team.tensor, parts
        own = self._peers.share(len(down.columns), "units in an MLP", GRANULE)
        self._up = build.layer(*(part.take(own) for part in ups), activation=activation, gated=len(ups) > 1)
        self._down = build.layer(down.take(columns=own))

    def own_term(self, x: Tensor) -> Tensor:
        return self._down(self._up(x))

    def __call__(self, x: Tensor) -> Tensor:
        return self._peers.sum(self.own_term(x))


class Vocabulary:
    """A row for each token: an embedding, a head, or both."""

    def __init__(self, build: Builder, part: Part) -> None:
        self._kernels, self._peers = build.kernels, build.team.tensor
        shares = self._peers.shares(len(part.rows), "tokens", GRANULE)
        self._own, self._sizes = shares[self._peers.index], list(map(len, shares))
        self._matrix = build.matrix(part.take(self._own))
        self._matrix.float32 = True

    def embed(self, ids: Tensor) -> Tensor:
        if self._peers.size == 1:
            return self._kernels.embed(ids, self._matrix)
        nearest = ids.clamp(self._own[0], self._own[-1])
        rows = self._kernels.embed(nearest - self._own[0], self._matrix)
        return self._peers.sum(rows.masked_fill_((nearest != ids)[:, None], 0))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._peers.join(self._kernels.linear(hidden, self._matrix), self._sizes, 1)
