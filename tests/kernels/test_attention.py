import pytest
import torch
from torch.testing import assert_close

from greenroom.kernels.interface import Heads
from tests.kernels.conftest import assert_close_but_for_rounding

# heads, KV heads, head size, block size
LAYOUTS = [(1, 1, 2, 16), (4, 4, 8, 16), (6, 2, 24, 48), (15, 5, 64, 16), (7, 1, 80, 32), (4, 2, 128, 16)]
EXTREME_LAYOUTS = [(100, 1, 6, 16), (2, 1, 530, 272)]
LENGTHS = [530, 40, 301, 1]
# Prefill, chunks that resume inside a block, and decode, mixed, with the slots out of order.
STEPS = [
    {2: range(255), 0: range(3)},
    {1: range(17), 2: range(255, 256), 0: range(3, 511), 3: range(1)},
    {0: range(511, 512), 1: range(17, 18), 2: range(256, 257)},
    {0: range(512, 530), 2: range(257, 301), 1: range(18, 40)},
]
# The same with a third of the tokens, which still fill several of Triton's tiles.
SHORT_LENGTHS = [200, 20, 70, 1]
SHORT_STEPS = [
    {2: range(63), 0: range(3)},
    {1: range(17), 2: range(63, 64), 0: range(3, 191), 3: range(1)},
    {0: range(191, 192), 1: range(17, 18), 2: range(64, 65)},
    {0: range(192, 200), 2: range(65, 70), 1: range(18, 20)},
]


def tolerance(dtype):
    """Queries and probabilities may be rounded to the cache's type, and a key's rounding may fall either way."""
    return {"rtol": 0, "atol": max(1e-5, 4 * torch.finfo(dtype).eps)}


def check_steps(actual, expected, steps, dtype):
    for spans in steps:
        queries = actual.store(spans)
        assert_close_but_for_rounding(queries, expected.store(spans))
        assert_close(actual.attend(queries, spans).float(), expected.attend(queries.float(), spans), **tolerance(dtype))


@pytest.fixture
def check_layer(kernels, reference, attention_layer, dtype, sized):
    def check(*layout, **options):
        lengths, steps = sized((LENGTHS, STEPS), (SHORT_LENGTHS, SHORT_STEPS))
        steps = steps if options.get("causal", True) else [dict(enumerate(map(range, lengths)))]
        layers = (attention_layer(k, dtype, lengths, *layout, **options) for k in (kernels, reference))
        check_steps(*layers, steps, dtype)

    return check


@pytest.mark.parametrize("layout", LAYOUTS + EXTREME_LAYOUTS, ids=str)
def test_attention(check_layer, layout):
    check_layer(*layout)


@pytest.mark.parametrize("window", [1, 5, 16, 100, 257, 1000])
@pytest.mark.parametrize("layout", LAYOUTS[1:3], ids=str)
def test_sliding_window(check_layer, layout, window):
    check_layer(*layout, window)


@pytest.mark.parametrize("layout", LAYOUTS[2:4], ids=str)
@pytest.mark.parametrize(
    "variant", ["chunked", "latent", "softcap", "sinks", "norms", "partly rotated", "not rotated", "all at once"]
)
def test_variants(check_layer, layout, variant):
    variants = {
        "chunked": {"window": 70, "chunked": True},
        "latent": {"latent": True},
        "softcap": {"softcap": 1.5},
        "sinks": {"sinks": 3 * torch.randn(layout[0])},
        "norms": {"norms": 1 + torch.randn(2, layout[2]) / 4, "epsilon": 0.1},
        "partly rotated": {"rotary": 10},
        "not rotated": {"rotary": 0},
    }
    options = variants.get(variant) or {key: value for own in reversed(variants.values()) for key, value in own.items()}
    check_layer(*layout, **options)


@pytest.mark.parametrize("layout", LAYOUTS[1:3], ids=str)
def test_an_encoder_sees_its_whole_sequence(check_layer, layout):
    check_layer(*layout, causal=False)


@pytest.mark.parametrize("window", [0, 200])
@pytest.mark.parametrize(("layout", "latent"), [((8, 2, 64), False), ((3, 1, 576), True)], ids=str)
def test_a_long_context_alone_and_beside_others(
    kernels, reference, attention_layer, dtype, sized, layout, latent, window
):
    """Triton spreads a lone sequence's keys over programs, each of which then has several tiles."""
    length = sized(4300, 700)
    layers = [attention_layer(k, dtype, [length, 2], *layout, 16, window, latent=latent) for k in (kernels, reference)]
    for layer in layers:
        layer.store({0: range(length - 4)})
    steps = [{0: range(length - 4, length - 3)}, {1: range(2), 0: range(length - 3, length - 2)}]
    check_steps(*layers, [*steps, {0: range(length - 2, length)}], dtype)


def test_a_crowd_decodes(kernels, reference, attention_layer, dtype, sized):
    lengths = torch.randint(2, 150, (sized(70, 4),)).tolist()
    layers = [attention_layer(k, dtype, lengths, 16, 8, 16) for k in (kernels, reference)]
    for layer in layers:
        layer.store({slot: range(length - 1) for slot, length in enumerate(lengths)})
    check_steps(*layers, [{slot: range(length - 1, length) for slot, length in enumerate(lengths)}], dtype)


def test_unwritten_positions_behind_the_window_are_ignored(kernels, reference, attention_layer, dtype):
    layers = [attention_layer(k, dtype, [60], 4, 2, 24, window=10) for k in (kernels, reference)]
    for layer in layers:
        layer.store({0: range(21, 30)})
    check_steps(*layers, [{0: range(30, 31)}, {0: range(31, 60)}], dtype)


def test_each_position_is_found(kernels, attention_layer, dtype):
    """A query that matches one key far better than the rest returns that key's value, to the last bit."""
    length, size = 600, 64
    layer = attention_layer(kernels, dtype, [length], 1, 1, size)
    keys, values = torch.randn(length, size).sign(), torch.randn(length, size).to(dtype).float()
    sought = (torch.rand(length) * torch.arange(1, length + 1)).long()
    layer.qkv = [torch.cat([64 * keys[sought], keys, values], dim=1)]
    layer.heads.rotations = torch.cat([torch.ones(length, size // 2), torch.zeros(length, size // 2)], dim=1)
    assert torch.equal(layer.step({0: range(length)}).float(), values[sought])


def test_blocks_can_be_moved(kernels, attention_layer, dtype):
    layer, spans = attention_layer(kernels, dtype, [100], 4, 2, 24, 32), {0: range(100)}
    queries = layer.store(spans)
    before = layer.attend(queries, spans)
    layer.heads.cache[1:] = layer.heads.cache[1:].flip(0)
    layer.blocks = len(layer.heads.cache) - layer.blocks
    assert torch.equal(layer.attend(queries, spans), before)


@pytest.mark.parametrize("head_size", [64, 80, 128])
def test_the_cache_wastes_nothing(kernels, dtype, head_size):
    cache = kernels.new_cache(3, 32, Heads(5, 5, head_size, 1.0), dtype)
    assert (len(cache), cache.dtype, cache.nbytes) == (3, dtype, 2 * 3 * 32 * 5 * head_size * dtype.itemsize)
