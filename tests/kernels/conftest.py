import os
from collections import Counter, defaultdict
from functools import cache

import pytest
import torch
from torch.testing import assert_close

from greenroom.kernels.interface import Batch, Draws, Heads, Matrix, Sequences
from greenroom.kernels.reference import ReferenceKernels
from tests.kernels.on_device import DEVICE, OnDevice


@cache
def cpu_kernels(threads):
    from greenroom.kernels.cpu import CpuKernels

    return CpuKernels(threads)


def pytest_collection_modifyitems(config, items):
    """Triton is too slow to interpret, or to compile, for every combination of a test's parameters.

    Unless ALL_KERNEL_CASES is set, it gets enough of them to meet each value once. On a GPU those are in bfloat16,
    with one more for each other type. The interpreter cannot multiply bfloat16.
    """
    cases, left_out = defaultdict(dict), set()
    for item in items:
        values = getattr(getattr(item, "callspec", None), "params", {})
        if values.get("back_end", "").startswith("triton"):
            left_out.add(item)
            dtype = values.get("dtype", "")
            if DEVICE == "cuda" and dtype.startswith("float"):
                cases[item.function, dtype][item] = [dtype]
            elif DEVICE == "cuda" or dtype != "bfloat16":
                cases[item.function][item] = [f"{name}={value}" for name, value in values.items()]
    for remaining in cases.values():
        met = Counter()
        while remaining:
            item = min(remaining, key=lambda item: sorted(met[value] for value in remaining[item]))
            values = remaining.pop(item)
            if all(met[value] for value in values) and not os.environ.get("ALL_KERNEL_CASES"):
                break
            met.update(values)
            left_out.remove(item)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(params=["cpu", "triton", "triton-invariant"])
def back_end(request):
    """Every back end is held to the reference."""
    return request.param


@pytest.fixture
def kernels(request, back_end):
    """Triton's activations have the test's `dtype`, if it has one. Three threads make the CPU's shares uneven."""
    if back_end == "cpu":
        return cpu_kernels(3)
    dtype = request.getfixturevalue("dtype") if "dtype" in request.fixturenames else torch.float32
    return OnDevice(dtype, back_end.endswith("invariant"))


@pytest.fixture
def sized(back_end):
    """Picks the first of two sizes, or the second for the interpreter."""
    return lambda usual, interpreted: interpreted if back_end != "cpu" and DEVICE == "cpu" else usual


def rounding_of(result):
    """The relative error of rounding a float32 to the result's type."""
    return 0 if result.dtype is torch.float32 else torch.finfo(result.dtype).eps / 2


def assert_close_but_for_rounding(actual, expected, rtol=1.3e-6, atol=1e-5):
    assert_close(actual.float(), expected, rtol=rtol + rounding_of(actual), atol=atol)


@pytest.fixture(scope="session")
def reference():
    return ReferenceKernels()


@pytest.fixture(params=["bfloat16", "float16", "float32"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def matrix_of():
    def build(kernels, weight, bias=None, activation=None, gated=False):
        return Matrix(kernels.pack(weight, gated), *weight.shape[-2:], bias, activation, gated)

    return build


@pytest.fixture
def sequences_of():
    """Builds `Sequences` with neutral settings, but for those given: one value for all slots, or one for each."""

    def build(slots, tokens=None, **settings):
        integers = {"prompt_length": 1, "top_k": 0}
        floats = {"temperature": 1, "top_p": 1, "min_p": 0}
        penalties = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
        values = integers | floats | penalties | {"seed": torch.arange(slots)} | settings
        types = dict.fromkeys(integers, torch.int32) | {"seed": torch.int64}
        fields = {
            name: torch.as_tensor(value, dtype=types.get(name, torch.float32)).expand(slots).contiguous()
            for name, value in values.items()
        }
        return Sequences(torch.zeros(slots, 1, dtype=torch.int32) if tokens is None else tokens, **fields)

    return build


def draws_of(slots, lengths=1):
    return Draws(slots.int(), torch.as_tensor(lengths).expand(len(slots)).int().contiguous())


class AttentionLayer:
    """Random sequences, and a cache for them whose blocks are scattered and start full of NaN."""

    def __init__(self, kernels, dtype, lengths, heads, kv_heads, head_size, block_size=16, window=0, **options):
        random = torch.Generator().manual_seed(1)
        self.kernels, self.window, self.block_size = kernels, window, block_size
        angles = 7 * torch.rand(max(lengths), options.pop("rotary", head_size) // 2, generator=random)
        rotations = torch.cat([angles.cos(), angles.sin()], dim=1) if angles.numel() else None
        self.heads = Heads(heads, kv_heads, head_size, head_size**-0.5, window, rotations=rotations, **options)
        width = (heads + (2 - self.heads.latent) * kv_heads) * head_size
        self.qkv = [torch.randn(length, width, generator=random) for length in lengths]
        blocks = len(lengths) * -(-max(lengths) // block_size)
        self.blocks = 1 + torch.randperm(blocks, generator=random).view(len(lengths), -1).int()
        self.heads.cache = kernels.new_cache(1 + blocks, block_size, self.heads, dtype).fill_(torch.nan)

    def batch(self, spans):
        """`spans` maps a slot to its range of positions. Blocks that the step does not need lead to NaN."""
        table = torch.zeros_like(self.blocks)
        for slot, span in spans.items():
            first = max(0, span.start - self.window + 1) if self.window else 0
            needed = slice(first // self.block_size, span[-1] // self.block_size + 1)
            table[slot, needed] = self.blocks[slot, needed]
        positions = torch.tensor([position for span in spans.values() for position in span])
        slots = torch.tensor([slot for slot, span in spans.items() for _ in span])
        starts = torch.tensor([0, *map(len, spans.values())]).cumsum(0)
        return Batch(positions.int(), slots.int(), starts.int(), table)

    def store(self, spans):
        qkv = torch.cat([self.qkv[slot][span.start : span.stop] for slot, span in spans.items()])
        return self.kernels.rotate_and_store(qkv, self.heads, self.batch(spans))

    def attend(self, queries, spans):
        return self.kernels.attend(queries, self.heads, self.batch(spans))

    def step(self, spans):
        return self.attend(self.store(spans), spans)


@pytest.fixture
def attention_layer():
    return AttentionLayer
