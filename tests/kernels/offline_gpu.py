"""Compiles what the Triton kernels would launch on a GPU, without one. Tensors are on the device "meta"."""

from collections.abc import Callable
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from greenroom.kernels.gpu import TritonKernels
from greenroom.kernels.gpu.target import Target
from greenroom.kernels.gpu.weights import layout_of
from greenroom.kernels.interface import Batch, Draws, Heads, Matrix, Norm, Sequences

# An A100, an H100 and an MI300X.
GPUS = {
    "sm_80": (GPUTarget("cuda", 80, 32), Target("cuda", 108, 163 << 10, 80)),
    "sm_90": (GPUTarget("cuda", 90, 32), Target("cuda", 132, 227 << 10, 90, "e4m3fn")),
    "gfx942": (GPUTarget("hip", "gfx942", 64), Target("hip", 304, 64 << 10, float8_units="e4m3fnuz")),
}


class Shape(NamedTuple):
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int = 128_256


LLAMA_1B, LLAMA_8B = Shape(2048, 8192, 32, 8, 64), Shape(4096, 14336, 32, 8, 128)


class Launch(NamedTuple):
    name: str
    constants: dict
    compile: Callable


@contextmanager
def launches_on(gpu, inspect=lambda name, arguments: None):
    """Yields a dict that gains a `Launch` wherever Triton would compile a kernel. `inspect` sees every launch."""

    def run(kernel, *arguments, grid, warmup, **named):
        assert 0 < grid[0] < 2**31
        assert all(0 < size < 2**16 for size in grid[1:])
        inspect(kernel.__name__, [*arguments, *named.values()])
        original(kernel, *arguments, grid=grid, warmup=True, **named)

    def note(kernel, key, signature, device, constants, options, attributes, warmup):
        source = triton.compiler.ASTSource(kernel, signature, constants, attributes)
        named = {kernel.arg_names[index]: value for (index,), value in constants.items()}
        launches[kernel.__name__, key] = Launch(
            kernel.__name__, named, lambda: triton.compile(source, GPUS[gpu][0], options.__dict__)
        )
        compiled, *_ = kernel.device_caches[device]
        compiled[key] = launches[kernel.__name__, key]  # so that the next such launch takes Triton's quick path

    launches, original = {}, JITFunction.run
    device = object()  # Triton keeps what it has compiled by device, so a new one starts with nothing
    driver = SimpleNamespace(
        get_current_device=lambda: device, get_current_stream=lambda _: 0, get_current_target=lambda: GPUS[gpu][0]
    )
    with (
        mock.patch("triton.runtime.jit.driver", SimpleNamespace(active=driver)),
        mock.patch.multiple(JITFunction, run=run, _do_compile=note),
    ):
        yield launches


def kernels_for(gpu, batch_invariant, dtype=torch.bfloat16):
    kernels = TritonKernels("meta", dtype, batch_invariant)
    kernels.target = GPUS[gpu][1]
    return kernels


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def indices(*shape, dtype=torch.int32):
    """As the runner's are: a part of a larger tensor, at an address that changes from step to step."""
    count = torch.Size(shape).numel()
    return empty(2 * count, dtype=dtype)[count:].view(shape)


def run_attention(kernels, heads, tokens, sequences, cache_dtype=None):
    heads.cache = kernels.new_cache(2**18, 16, heads, cache_dtype or kernels.dtype)
    batch = Batch(indices(tokens), indices(tokens), indices(sequences + 1), indices(257, 8192))
    qkv = empty(tokens, (heads.heads + (2 - heads.latent) * heads.kv_heads) * heads.head_size, dtype=kernels.dtype)
    return kernels.attend(kernels.rotate_and_store(qkv, heads, batch), heads, batch)


def matrix(kernels, *shape, coding=None, **options):
    packed = empty(*shape, dtype=kernels.dtype)
    if coding:
        packed = empty(*shape[:-2], layout_of(coding, *shape[-2:]).size, dtype=torch.uint8)
    return Matrix(packed, *shape[-2:], coding=coding, **options)


def run_experts(kernels, tokens, experts=32, chosen=4, hidden=2880, inner=2880, coding=None):
    """The sizes are gpt-oss-20b's."""
    bias = empty(experts, 2 * inner)
    up = matrix(kernels, experts, 2 * inner, hidden, coding=coding, bias=bias, activation="clamped_silu", gated=True)
    groups = kernels.group(indices(tokens, chosen), experts)
    pairs = kernels.grouped_linear(empty(tokens, hidden, dtype=kernels.dtype), up, groups)
    down = matrix(kernels, experts, hidden, inner, coding=coding)
    kernels.mix(kernels.grouped_linear(pairs, down, groups), empty(tokens, chosen))


def run_adapters(kernels, tokens, rank, adapters=8, hidden=4096, outputs=6144):
    x, groups = empty(tokens, hidden, dtype=kernels.dtype), kernels.group(indices(tokens, 1), adapters)
    inner = kernels.grouped_linear(x, matrix(kernels, adapters, rank, hidden), groups)
    addend = kernels.grouped_linear(inner, matrix(kernels, adapters, outputs, rank), groups)
    kernels.linear(x, matrix(kernels, outputs, hidden), addend)


def run_sampler(kernels, rows, size):
    logits, draws = empty(rows, size), Draws(indices(rows), indices(rows))
    floats = (indices(257, dtype=torch.float32) for _ in range(6))
    sequences = Sequences(indices(257, 2**17), indices(257), indices(257, dtype=torch.int64), indices(257), *floats)
    kernels.forbid(logits, indices(rows), indices(rows, -(-size // 32)))
    kernels.penalize(logits, draws, sequences)
    kernels.score(logits, kernels.sample(logits, draws, sequences), rows % 21)


def run_llama(kernels, shape, tokens, sequences):
    """One layer, and all that comes before and after the layers."""
    hidden, inner, query_heads, kv_heads, head_size, vocabulary = shape
    heads = Heads(query_heads, kv_heads, head_size, head_size**-0.5, rotations=empty(2**17, head_size))
    norm, head = Norm(empty(hidden), 1e-5), matrix(kernels, vocabulary, hidden, float32=True)
    residual = kernels.embed(indices(tokens), head)
    x = kernels.add_norm(residual, None, norm)
    kernels.linear(x, matrix(kernels, (query_heads + 2 * kv_heads) * head_size, hidden))
    x = kernels.linear(run_attention(kernels, heads, tokens, sequences), matrix(kernels, hidden, hidden))
    x = kernels.add_norm(residual, x, norm)
    x = kernels.linear(x, matrix(kernels, 2 * inner, hidden, activation="silu", gated=True))
    x = kernels.linear(x, matrix(kernels, hidden, inner))
    if kernels.batch_invariant:  # torch has no meta version of cuBLAS's float32 product
        kernels.linear(x[:sequences], head)
    run_sampler(kernels, sequences, vocabulary)
