"""Each way that tuning may choose, and attention in a graph of mixed steps, gives what the reference gives."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from greenroom.kernels.gpu import fused_attention, matmul
from greenroom.kernels.gpu.choices import Choices
from greenroom.kernels.gpu.matmul_ways import CUBLAS
from greenroom.kernels.interface import Heads, Prompt
from tests.kernels.offline_gpu import GPUS
from tests.kernels.on_device import DEVICE, OnDevice
from tests.kernels.test_attention import check_steps, tolerance
from tests.kernels.test_invariance import assert_same_bits
from tests.kernels.test_quantized import CODINGS, activations, assert_near, matrix_of, random_weight
from tests.kernels.test_triton import FLOAT8, HALF


def preferring(way):
    return mock.patch.object(Choices, "pick", lambda _, decision: way if way in decision.ways else decision.ways[0])


def padded_for_a_graph(batch, sequences):
    """As the runner pads one: with sequences that have no tokens."""
    empty = batch.starts[-1:].expand(sequences + 1 - len(batch.starts))
    return replace(batch, starts=torch.cat([batch.starts, empty]), most_prompts=3)


@pytest.mark.parametrize(("cache_dtype", "causal"), [(HALF, True), (FLOAT8, True), (HALF, False)], ids=str)
def test_fused_attention_takes_the_long_uncached_prompts(reference, attention_layer, monkeypatch, cache_dtype, causal):
    """Around and between them are sequences for the paged kernel. What lies past a prompt's end is NaN."""
    monkeypatch.setattr(fused_attention, "LEAST_TOKENS", 20)
    kernels = OnDevice(HALF, False)
    lengths = [9, 37, 5, 20, 50, 3]
    own, theirs = (attention_layer(k, cache_dtype, lengths, 6, 2, 16, causal=causal) for k in (kernels, reference))
    cached = {0: 8, 4: 25} if causal else {}
    spans = {slot: range(cached.get(slot, 0), length) for slot, length in enumerate(lengths)}
    for layer in own, theirs:
        layer.store(dict(enumerate(map(range, lengths))))
    queries = own.store(spans)
    batch = own.batch(spans)
    batch.uncached = [Prompt(slot, int(batch.starts[slot]), lengths[slot]) for slot in spans if slot not in cached]

    with preferring(fused_attention.FUSED), mock.patch.object(fused_attention, "attend", wraps=fused_attention.attend):
        actual = kernels.attend(queries, own.heads, batch)
        fused = [call.args[-1].sequence for call in fused_attention.attend.call_args_list]
    assert fused == ([1, 3] if causal else [1, 3, 4])
    assert_close(actual.float(), theirs.attend(queries.float(), spans), **tolerance(HALF))


@pytest.mark.parametrize(
    "options", [{"window": 600}, {"softcap": 30.0}, {"sinks": torch.zeros(2)}, {"latent": True}], ids=str
)
def test_fused_attention_leaves_what_it_cannot_do(options):
    assert fused_attention.can_serve(Heads(2, 1, 64, 0.1, window=601), 601, HALF)
    assert not fused_attention.can_serve(Heads(2, 1, 64, 0.1, **options), 601, HALF)


@pytest.mark.parametrize("coding", CODINGS)
def test_a_large_quantized_product_may_be_widened_for_cublas(reference, coding):
    kernels = OnDevice(HALF, False)
    weight = random_weight(CODINGS[coding], 38, 100)
    x, bias = activations(200, weight, HALF) / 2, torch.randn(38) / 2
    with preferring(CUBLAS), mock.patch.object(matmul, "_multiply", side_effect=AssertionError):
        actual = kernels.linear(x, matrix_of(kernels, weight, bias, "silu", True))
    assert_near(actual, reference.linear(x, matrix_of(reference, weight, bias, "silu", True)))


@pytest.mark.parametrize("index", [1, 2])
def test_attentions_other_tiles_and_lanes(reference, attention_layer, index):
    kernels = OnDevice(HALF, False)
    if DEVICE == "cpu":
        kernels.inner.target = GPUS["sm_90"][1]._replace(processors=4)
    layers = [attention_layer(k, HALF, [200, 70], 4, 2, 32) for k in (kernels, reference)]
    steps = [
        {0: range(196), 1: range(3)},
        {1: range(3, 69), 0: range(196, 199)},
        {0: range(199, 200), 1: range(69, 70)},
    ]
    with mock.patch.object(Choices, "pick", lambda _, decision: decision.ways[index]):
        check_steps(*layers, steps, HALF)


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("counts", [[1, 13, 1, 2, 15], [32], [1] * 6 + [26]], ids=str)
def test_one_launch_serves_any_mixed_step_of_its_size(reference, attention_layer, invariant, counts):
    kernels = OnDevice(HALF, invariant)
    spans = {slot: range(30 * slot, 30 * slot + count) for slot, count in enumerate(counts)}
    lengths = [span.stop for span in spans.values()]
    own, theirs = (attention_layer(k, HALF, lengths, 4, 2, 16) for k in (kernels, reference))
    for layer in own, theirs:
        layer.store(dict(enumerate(map(range, lengths))))
    queries = own.store(spans)
    actual = kernels.attend(queries, own.heads, padded_for_a_graph(own.batch(spans), sum(counts)))
    assert_close(actual.float(), theirs.attend(queries.float(), spans), **tolerance(HALF))
    if invariant:
        assert_same_bits(actual, own.attend(queries, spans))
