"""What only the Triton back end has: its tiles, its float8 cache, its graphs and its 32-bit arithmetic."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import triton.language as tl
from torch.testing import assert_close

from greenroom.errors import ConfigError
from greenroom.kernels import reference as definitions
from greenroom.kernels.gpu import TritonKernels, attention, float8, matmul_ways, sampler
from greenroom.kernels.gpu.choices import Choices
from greenroom.kernels.gpu.launch import kernel
from greenroom.kernels.interface import Heads, Matrix, Norm
from tests.kernels.conftest import assert_close_but_for_rounding, rounding_of
from tests.kernels.offline_gpu import GPUS
from tests.kernels.on_device import DEVICE, moved
from tests.kernels.test_attention import SHORT_LENGTHS, SHORT_STEPS, check_steps
from tests.kernels.test_invariance import assert_same_bits
from tests.kernels.test_linear import FLOAT32_ROUNDING, problem

FLOAT8 = torch.float8_e4m3fn
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16


@pytest.fixture(params=["triton", "triton-invariant"])
def back_end(request):
    return request.param


only_invariant = pytest.mark.parametrize("back_end", ["triton-invariant"])


@only_invariant
@pytest.mark.parametrize("gated", [False, True])
def test_every_tile_of_the_product(kernels, reference, matrix_of, dtype, gated):
    """On a GPU they must also agree to the bit, although they use different instructions."""
    (x, weight), results = problem(131, 90, 520, dtype), []
    expected = reference.linear(x, matrix_of(reference, weight, None, "silu", gated))
    for tile in matmul_ways.FLOAT32_TILES if dtype is torch.float32 else matmul_ways.TILES:
        with mock.patch.object(Choices, "pick", return_value=tile._replace(stages=2)):
            results.append(kernels.linear(x, matrix_of(kernels, weight, None, "silu", gated)))
        assert_close_but_for_rounding(results[-1], expected, **FLOAT32_ROUNDING)
    if DEVICE == "cuda":
        assert all(torch.equal(result, results[0]) for result in results)


@only_invariant
def test_a_product_of_many_bands_and_columns(kernels, reference, matrix_of):
    x, weight = problem(1100, 300, 16, torch.float32)
    assert_close(*(k.linear(x, matrix_of(k, weight)) for k in (kernels, reference)), **FLOAT32_ROUNDING)


@pytest.mark.parametrize(
    ("layout", "latent"), [((8, 2, 128), False), ((2, 1, 256), False), ((17, 1, 576), True)], ids=str
)
def test_attention_with_a_gpus_tiles(kernels, reference, attention_layer, dtype, layout, latent):
    layers = [attention_layer(k, dtype, [69, 2], *layout, latent=latent) for k in (kernels, reference)]
    for layer in layers:
        layer.store({0: range(65)})
    if DEVICE == "cpu":
        kernels.inner.target = GPUS["sm_90"][1]
    check_steps(*layers, [{1: range(1), 0: range(65, 68)}, {0: range(68, 69)}], dtype)


def test_a_prompt_is_found_behind_hundreds_of_sequences(kernels, reference, attention_layer):
    """Only the launch for prompts runs: the other is slow to interpret, and needs no search."""
    spans = {slot: range(1) for slot in range(300)} | {300: range(5)}
    layers = [attention_layer(k, torch.float32, [5] * 301, 2, 1, 8) for k in (kernels, reference)]
    queries, launch = [layer.store(spans) for layer in layers][1], attention._attend
    with mock.patch.object(attention, "_attend", lambda grid, *a, **k: grid[0] >= 301 or launch(grid, *a, **k)):
        assert_close(*(layer.attend(queries, spans)[300:] for layer in layers))


@pytest.mark.parametrize(("layout", "window"), [((10, 2, 24), 0), ((2, 1, 32), 66)], ids=str)
def test_sequences_with_a_draft_have_their_keys_split(
    kernels, reference, attention_layer, back_end, dtype, layout, window
):
    """Drafts cross into a new tile of keys, and one fills two programs. Nine tokens count as a prompt."""
    spans = {0: range(188, 196), 1: range(63, 65), 2: range(9)}
    layers = [attention_layer(k, dtype, [196, 65, 9], *layout, 16, window) for k in (kernels, reference)]
    for layer in layers:
        layer.store({0: range(188), 1: range(63)})
    check_steps(*layers, [spans], dtype)
    queries = layers[0].store(spans)
    with mock.patch.object(attention, "_attend", wraps=attention._attend) as launch:
        alone = layers[0].attend(queries[:8], {0: spans[0]})
    assert [call.args[0][1] > 1 for call in launch.call_args_list] == [True]
    if back_end == "triton-invariant":
        assert_same_bits(layers[0].attend(queries, spans)[:8], alone)
        with mock.patch.object(attention, "_MOST_SPLIT_TOKENS", 1):
            assert_same_bits(layers[0].attend(queries[:8], {0: spans[0]}), alone)


@pytest.mark.parametrize(("rank", "tokens"), [(8, 1), (24, 150), (64, 9)])
def test_adapters_as_experts(kernels, reference, matrix_of, dtype, rank, tokens):
    """Most rows have no adapter. The tiles are a GPU's, and so wider and deeper than the rank."""
    x, base = problem(tokens, 72, 272, dtype)
    down, up = (
        problem(1, 3 * outputs, inputs, dtype)[1].view(3, outputs, inputs)
        for outputs, inputs in [(rank, 272), (72, rank)]
    )
    choices = torch.randint(-9, 3, (tokens, 1)).clamp(min=-1).int()
    choices[0] = 2
    if DEVICE == "cpu":
        kernels.inner.target = GPUS["sm_90"][1]

    def through(x, weight):
        actual, expected = (
            k.grouped_linear(x, matrix_of(k, weight), k.group(choices, 3)) for k in (kernels, reference)
        )
        assert_close_but_for_rounding(actual, expected, **FLOAT32_ROUNDING)
        assert not actual[choices[:, 0] < 0].any()
        return actual

    addend = through(through(x, down).float(), up)
    actual, expected = (k.linear(x, matrix_of(k, base), addend) for k in (kernels, reference))
    # cuBLAS rounds the product before the addend is added.
    assert_close_but_for_rounding(actual, expected, 1e-5, 1e-5 + rounding_of(actual) * (expected - addend).abs().max())


def test_padding_touches_only_the_null_block(kernels, attention_layer, dtype):
    layer, spans = attention_layer(kernels, dtype, [70, 1], 4, 2, 24), {0: range(69, 70)}
    layer.store({0: range(69)})
    expected, before = layer.step(spans), layer.heads.cache.clone()
    batch = layer.batch(spans)
    batch.positions, batch.slots = torch.tensor([69, 0, 0, 0]).int(), torch.tensor([0, 1, 1, 1]).int()
    batch.starts = torch.arange(5).int()
    queries = kernels.rotate_and_store(layer.qkv[0][[69, 0, 0, 0]], layer.heads, batch)
    actual = kernels.attend(queries, layer.heads, batch)
    assert_close(actual[:1], expected)
    assert actual.isfinite().all()
    assert_close(layer.heads.cache[1:], before[1:], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("latent", [False, True])
def test_float8_cache(kernels, reference, attention_layer, dtype, latent):
    """Both sides round the same float32 keys, so the tolerance is that of the activations alone."""
    layers = (attention_layer(k, FLOAT8, SHORT_LENGTHS, 6, 2, 48, latent=latent) for k in (kernels, reference))
    check_steps(*layers, SHORT_STEPS[:3], dtype)


@kernel()
def _through_float8(codes: tl.tensor, back: tl.tensor, x: tl.tensor, IN_HARDWARE: tl.constexpr):
    each = tl.arange(0, 2048)
    code = float8.encode(tl.load(x + each))
    tl.store(codes + each, code)
    tl.store(back + each, float8.decode(code, IN_HARDWARE))


def test_float8_rounds_as_torch_does_and_saturates():
    values = torch.arange(127, dtype=torch.uint8).view(FLOAT8).float()
    ties = (values[1:] + values[:-1]) / 2
    x = torch.cat(
        [values, ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), torch.tensor([465, 1e9, torch.inf])]
    )
    x = torch.cat([x, torch.randn(1024 - len(x)).abs() ** 5])
    x = torch.cat([x, -x])
    expected = x.clamp(-448, 448).to(FLOAT8)
    for in_hardware in {False, TritonKernels(DEVICE, HALF, False).target.converts_float8}:
        codes, back = torch.empty(2048, dtype=torch.uint8, device=DEVICE), torch.empty(2048, device=DEVICE)
        _through_float8((1,), codes, back, x.to(DEVICE), in_hardware)
        assert torch.equal(codes.cpu(), expected.view(torch.uint8))
        assert torch.equal(back.cpu(), expected.float())


@kernel()
def _noise(out: tl.tensor, seed: tl.tensor, position: tl.tensor, IDS: tl.constexpr):
    ids = tl.program_id(0) * IDS + tl.arange(0, IDS)
    tl.store(out + ids, sampler.gumbel_noise(tl.load(seed), position, ids))


@pytest.mark.parametrize(("seed", "position"), [(0, 1), (-(2**63), 2**31 - 1), (0x123456789ABCDEF, 77)])
def test_noise_is_the_references_to_its_extremes(seed, position):
    out, seed = torch.empty(2**17, device=DEVICE), torch.tensor([seed])
    _noise((32,), out, seed.to(DEVICE), position, 4096)
    expected = definitions.gumbel_noise(seed, torch.tensor(position), torch.arange(len(out)))
    assert_close(out.cpu().double(), expected, rtol=0, atol=4e-6)


def test_a_captured_layer_follows_its_inputs(kernels, attention_layer, matrix_of, dtype):
    """The kernels hand each other their own types here, and the lengths change between replays."""
    layer, own = attention_layer(kernels, dtype, [200, 9], 4, 2, 16), kernels.inner
    layer.store({0: range(200), 1: range(9)})
    qkv, up = (matrix_of(own, torch.randn(128, 64).to(dtype) / 8, None, *each) for each in [(), ("silu", True)])
    heads, norm = moved(layer.heads, DEVICE), Norm(torch.ones(64, device=DEVICE), 1e-5)
    batch, ids = moved(layer.batch({0: range(1), 1: range(1)}), DEVICE), torch.zeros(2, device=DEVICE).int()
    batch.block_table = layer.blocks.to(DEVICE)

    def step():
        residual = own.embed(ids, qkv)
        queries = own.rotate_and_store(own.linear(own.add_norm(residual, None, norm), qkv), heads, batch)
        return own.linear(own.add_norm(residual, own.attend(queries, heads, batch), norm), up)

    replays, seen = [own.capture(step) for _ in range(2)], set()
    for replay, positions in zip(replays * 2, [[3, 8], [199, 0], [64, 5]], strict=False):
        batch.positions.copy_(torch.tensor(positions))
        ids.random_(128)
        replayed = replay().clone()
        assert_same_bits(replayed, step())
        seen.add(replayed.float().sum().item())
    assert len(seen) == 3


def test_few_graphs_serve_all_sizes_with_little_padding():
    sizes = {tokens: TritonKernels("meta", HALF, False).graph_size(tokens) for tokens in range(1, 513)}
    assert len(set(sizes.values())) < 25
    assert all(
        tokens <= size <= max(tokens + 7, 1.25 * tokens) and sizes[size] == size for tokens, size in sizes.items()
    )


def test_importing_and_sizing_touch_no_device_and_start_no_thread():
    script = """
import numpy, psutil, torch
before = psutil.Process().num_threads()
from greenroom.kernels.gpu import TritonKernels
from greenroom.kernels.interface import Heads
cache = TritonKernels("meta", torch.bfloat16, True).new_cache(1, 16, Heads(8, 2, 64, 1.0), torch.float8_e4m3fn)
print(cache.nbytes, psutil.Process().num_threads() - before, torch.cuda.is_initialized())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["4096", "0", "False"], done.stderr


def test_interpreting_leaves_triton_and_the_environment_as_they_were():
    def state():
        return [dict(each) for each in (os.environ, vars(tl), vars(tl.core), vars(tl.tensor), vars(type(tl.sum)))]

    kernels, arguments = TritonKernels("cpu", torch.float32, False), (torch.ones(1, 4), None, Norm(torch.ones(4), 0.0))
    before = state()
    assert kernels.add_norm(*arguments).tolist() == [[1, 1, 1, 1]]
    assert state() == before


def test_what_would_be_misread_is_refused():
    kernels = TritonKernels("meta", torch.float32, True)
    with pytest.raises(ConfigError, match="bfloat16"):
        TritonKernels("cpu", torch.bfloat16, False)
    with pytest.raises(ConfigError, match="float8_e5m2"):
        kernels.new_cache(1, 16, Heads(1, 1, 8, 1.0), torch.float8_e5m2)
    with pytest.raises(TypeError, match="contiguous"):
        kernels.linear(torch.ones(6, 2).T, Matrix(torch.ones(4, 6), 4, 6))
    with pytest.raises(ValueError, match="6 inputs"):
        kernels.linear(torch.ones(2, 5), Matrix(torch.ones(4, 6), 4, 6))
