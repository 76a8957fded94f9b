from functools import partial

import pytest
import torch

from greenroom.kernels.cpu import CpuKernels
from greenroom.kernels.interface import Batch, Draws, Heads, Matrix, Sequences
from greenroom.kernels.reference import ReferenceKernels

# Every back end is held to the reference. Three threads make the shares uneven.
BACK_ENDS = {"cpu": partial(CpuKernels, 3)}


@pytest.fixture(scope="session", params=BACK_ENDS)
def kernels(request):
    return BACK_ENDS[request.param]()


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
