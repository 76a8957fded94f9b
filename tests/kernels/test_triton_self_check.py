"""The self-check finds each kind of wrong kernel and no right one, and tuning keeps only ways that pass it."""

import itertools
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton

from greenroom.errors import ConfigError
from greenroom.kernels.gpu import TritonKernels, matmul
from greenroom.kernels.gpu.graphs import Graphs
from greenroom.kernels.interface import Batch, Heads, Matrix, Norm
from greenroom.kernels.quantized import Coding
from greenroom.kernels.self_check import tuning
from greenroom.kernels.self_check.calls import CallRecorder
from greenroom.kernels.self_check.cases import model_cases, sampling_cases
from greenroom.kernels.self_check.comparison import UncheckedError, fault_in
from greenroom.kernels.self_check.procedure import SelfCheck
from greenroom.kernels.self_check.steps import Limits, StepShape
from tests.kernels.offline_gpu import GPUS
from tests.kernels.on_device import DEVICE
from tests.kernels.test_triton import FLOAT8, HALF

LIMITS = Limits(tokens=2, sequences=1, max_len=40, block_size=16, cache_dtype=HALF)
MIXED = StepShape((1, 3, 10))
WIDTH = 64


@pytest.fixture(autouse=True)
def verdicts(tmp_path):
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(tmp_path)
        yield tmp_path / "greenroom"


def new_kernels(invariant=False):
    """With an H100's tiles, since the interpreter's own target has only one."""
    kernels = TritonKernels(DEVICE, HALF, invariant)
    if DEVICE == "cpu":
        kernels.target = GPUS["sm_90"][1]
    return kernels


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def weight(kernels, *shape, coding=None, **options):
    packed = zeros(*shape, dtype=HALF)
    if coding:
        packed = zeros(*shape[:-2], kernels.packed_bytes(*shape[-2:], coding), dtype=torch.uint8)
    return Matrix(packed, *shape[-2:], coding=coding, **options)


def calls_of(kernels, step):
    recorder = CallRecorder(kernels)
    recorder.record(step, most_tokens=1024)
    return list(recorder.calls.values())


def attention_calls(kernels, heads):
    width = (heads.heads + (2 - heads.latent) * heads.kv_heads) * heads.head_size
    batch = Batch(*[zeros(1, dtype=torch.int32)] * 4)
    qkv = zeros(1, width, dtype=HALF)
    return calls_of(kernels, lambda: kernels.attend(kernels.rotate_and_store(qkv, heads, batch), heads, batch))


def layer_calls(kernels):
    """One of each kernel that a model calls."""

    def step():
        residual = kernels.embed(zeros(1, dtype=torch.int32), weight(kernels, 40, WIDTH))
        x = kernels.add_norm(residual, residual.to(HALF), Norm(zeros(WIDTH), 1e-5))
        x = kernels.linear(x, weight(kernels, 2 * WIDTH, WIDTH, activation="silu", gated=True))
        groups = kernels.group(zeros(1, 2, dtype=torch.int32), 3)
        return kernels.mix(kernels.grouped_linear(x, weight(kernels, 3, 16, WIDTH), groups), zeros(1, 2))

    heads = Heads(2, 1, 16, 0.25, rotations=torch.rand(LIMITS.max_len, 16, device=DEVICE))
    return calls_of(kernels, step) + attention_calls(kernels, heads)


def product_calls(kernels, coding=None):
    return calls_of(kernels, lambda: kernels.linear(zeros(1, 256, dtype=HALF), weight(kernels, 48, 256, coding=coding)))


def faults(kernels, cases):
    return {case.kernel: fault for case in cases if (fault := fault_in(kernels, case))}


def every_case(kernels):
    return model_cases(kernels, layer_calls(kernels), [MIXED, MIXED._replace(graphed=True)], LIMITS) + sampling_cases(
        kernels.device, 300
    )


@pytest.mark.parametrize("invariant", [False, True])
def test_right_kernels_pass_and_every_kernel_has_a_case(invariant):
    kernels = new_kernels(invariant)
    cases = every_case(kernels)
    layouts = {"pack", "new_cache"}
    assert {case.kernel for case in cases} == TritonKernels.__base__.__abstractmethods__ - layouts
    assert faults(kernels, cases) == {}


@pytest.mark.parametrize(
    "coding",
    [
        Coding("int8"),
        Coding("int4", 128, zeros=True),
        Coding("int4", 32, torch.bfloat16),
        Coding("fp8"),
        Coding("fp8", 128, torch.float32),
        Coding("fp4", 16, torch.float32),
    ],
    ids=str,
)
def test_right_quantized_products_pass(coding):
    kernels = new_kernels()
    assert faults(kernels, model_cases(kernels, product_calls(kernels, coding), [MIXED], LIMITS)) == {}


@pytest.mark.parametrize(
    ("options", "cache_dtype"),
    [
        ({}, FLOAT8),
        ({"latent": True}, HALF),
        ({"causal": False}, HALF),
        ({"window": 8, "softcap": 5.0, "sinks": zeros(2), "norms": zeros(2, 16)}, HALF),
        ({"window": 8, "chunked": True}, HALF),
    ],
    ids=["fp8 cache", "latent", "encoder", "sliding", "chunked"],
)
def test_right_attention_of_each_kind_passes(options, cache_dtype):
    kernels = new_kernels()
    calls = attention_calls(kernels, Heads(2, 1, 16, 0.25, **options))
    assert faults(kernels, model_cases(kernels, calls, [MIXED], LIMITS._replace(cache_dtype=cache_dtype))) == {}


def one_value_off(tensor):
    tensor.view(-1)[-1] += 1


def one_nan(tensor):
    tensor.view(-1)[0] = torch.nan


def all_a_little_off(tensor):
    tensor *= 1 + 4 * torch.finfo(HALF).eps


@pytest.mark.parametrize("spoil", [one_value_off, one_nan, all_a_little_off])
def test_a_wrong_result_from_any_kernel_is_found(spoil):
    def spoiled(right):
        def wrong(*arguments):
            result = right(*arguments)
            output = arguments[0] if result is None else result[0] if isinstance(result, tuple) else result
            if not output.is_floating_point():
                one_value_off(output)
            elif right.__name__ == "forbid":  # adding to minus infinity changes nothing
                spoil(output.nan_to_num_())
            else:
                spoil(output)
            return result

        return wrong

    kernels = new_kernels()
    cases = every_case(kernels)
    names = {case.kernel for case in cases}
    for name in names:
        setattr(kernels, name, spoiled(getattr(kernels, name)))
    assert faults(kernels, cases).keys() == names


def test_a_key_that_is_stored_in_the_wrong_place_is_found():
    def store(qkv, heads, batch):
        return TritonKernels.rotate_and_store(kernels, qkv, heads, replace(batch, block_table=batch.block_table * 0))

    kernels = new_kernels()
    cases = model_cases(kernels, attention_calls(kernels, Heads(2, 1, 16, 0.25)), [MIXED], LIMITS)
    kernels.rotate_and_store = store
    assert list(faults(kernels, cases)) == ["rotate_and_store"]


def test_under_batch_invariance_one_bit_that_depends_on_the_batch_is_found():
    def linear(x, matrix):
        result = TritonKernels.linear(kernels, x, matrix)
        result.view(torch.int16)[-1, 0] ^= len(x) > 1
        return result

    kernels = new_kernels(invariant=True)
    cases = model_cases(kernels, product_calls(kernels), [MIXED], LIMITS)
    kernels.linear = linear
    assert faults(kernels, cases) == {"linear": "a token's bits depend on its batch"}


def start(calls=product_calls, timer=None, invariant=False):
    """A worker's start. Returns its kernels and its warnings."""
    kernels, warnings = new_kernels(invariant), []
    SelfCheck(kernels, calls(kernels), LIMITS, 0, warnings.append).run(timer)
    return kernels, warnings


def each_faster_than_the_last():
    times = (0.5**turn for turn in itertools.count())

    def timer(call):
        call()
        return next(times)

    return timer


def never(*_):
    pytest.fail("This work should not have been done.")


def test_a_later_start_takes_the_first_ones_ways_and_runs_nothing(monkeypatch):
    first, warnings = start(layer_calls, each_faster_than_the_last())
    assert not warnings
    assert len(first.choices.chosen) >= 3
    assert all(first.choices.chosen.values())
    monkeypatch.setattr("greenroom.kernels.self_check.procedure.fault_in", never)
    later, _ = start(layer_calls, never)
    assert later.choices.chosen == first.choices.chosen


def test_other_shapes_get_a_verdict_of_their_own(verdicts):
    start()
    start(lambda kernels: product_calls(kernels, Coding("int8")))
    assert len(list(verdicts.glob("*.json"))) == 2


def test_a_verdict_that_was_cut_short_is_made_again(verdicts):
    start()
    (path,) = verdicts.glob("*.json")
    whole = path.read_text()
    path.write_text(whole[:20])
    start()
    assert json.loads(path.read_text()) == json.loads(whole)


def test_a_folder_that_cannot_be_written_is_named(verdicts):
    verdicts.write_text("a file is in the way")
    with pytest.raises(ConfigError, match="TRITON_CACHE_DIR"):
        start()


def test_nothing_is_tuned_under_batch_invariance():
    kernels, _ = start(layer_calls, never, invariant=True)
    assert kernels.choices.asked
    assert all(len(decision.ways) == 1 for decision in kernels.choices.asked.values())


def test_a_gain_within_the_noise_changes_nothing():
    times = (0.999**turn for turn in itertools.count())
    kernels, _ = start(timer=lambda call: next(times))
    assert list(kernels.choices.chosen.values()) == [0]


def test_tuning_stops_at_its_deadline(monkeypatch):
    def slow_timer(call):
        clock.now += 20
        return 1.0

    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(tuning, "time", SimpleNamespace(monotonic=lambda: clock.now))
    start(layer_calls, slow_timer)
    assert clock.now == 60


def test_a_fast_way_that_is_wrong_is_not_kept(monkeypatch):
    """The default here is cuBLAS, so only tuning reaches our own product."""
    monkeypatch.setattr(matmul, "_multiply", lambda grid, out, *_, **__: out.zero_())
    kernels, (warning,) = start(timer=each_faster_than_the_last())
    assert kernels.choices.chosen == start(timer=never)[0].choices.chosen == {}
    assert "once tuned, the kernel linear failed" in warning


def test_a_tuning_that_keeps_ending_the_process_is_given_up():
    def crash(call):
        raise SystemExit

    for _ in range(2):
        with pytest.raises(SystemExit):
            start(timer=crash)
    _, (warning,) = start(timer=crash)
    assert "tuning did not finish" in warning


def failing_on(monkeypatch, failure, kernel="linear", tokens=2):
    """The comparison raises `failure` in that one case."""

    def fault(kernels, case):
        if case.kernel == kernel and f"for {tokens}" in case.title:
            raise failure
        return fault_in(kernels, case)

    monkeypatch.setattr("greenroom.kernels.self_check.procedure.fault_in", fault)


def test_a_kernel_that_keeps_ending_the_process_is_replaced(monkeypatch):
    failing_on(monkeypatch, SystemExit())
    for _ in range(2):
        with pytest.raises(SystemExit):
            start()
    _, (warning,) = start()
    assert "the Triton kernel linear failed (it crashed or hung the process twice)" in warning


def test_a_case_that_lacks_memory_keeps_the_tuning_and_is_tried_at_the_next_start(monkeypatch):
    with monkeypatch.context() as patches:
        failing_on(patches, UncheckedError("out of memory"))
        first, (warning,) = start(timer=each_faster_than_the_last())
    assert "could not be run (out of memory)" in warning
    assert any(first.choices.chosen.values())
    later, warnings = start(timer=never)
    assert (later.choices.chosen, warnings) == (first.choices.chosen, [])


def test_attention_that_could_never_be_checked_stops_the_start(monkeypatch):
    failing_on(monkeypatch, UncheckedError("not implemented"), "attend", tokens="")
    with pytest.raises(ConfigError, match=r"attend failed .* none of its cases could be run: not implemented"):
        start(layer_calls)


def test_a_verdict_outlasts_a_length_that_was_lowered_to_fit_the_cache(verdicts):
    for max_len in 131072, 50000:
        kernels = new_kernels()
        calls = attention_calls(kernels, Heads(1, 1, 16, 0.25, window=4, rotations=zeros(max_len, 16)))
        SelfCheck(kernels, calls, LIMITS._replace(max_len=max_len), 0, never).run(None)
    assert len(list(verdicts.glob("*.json"))) == 1


def test_workers_of_one_model_take_the_first_ones_ways():
    """Their shares differ, so each has a verdict of its own. Otherwise their routers could pick different experts."""
    first, second = new_kernels(), new_kernels()
    sent = []
    first.workers = second.workers = SimpleNamespace(exchange=lambda own: sent.append(own) or sent)
    SelfCheck(first, product_calls(first), LIMITS, 0, never).run(each_faster_than_the_last())
    SelfCheck(second, product_calls(second), LIMITS, 300, never).run(lambda call: 1.0)
    assert any(first.choices.chosen.values())
    assert second.choices.chosen == first.choices.chosen


def test_a_capture_waits_for_nccl_and_is_not_replayed_if_another_workers_failed():
    def step():
        events.append("step")
        return torch.ones(1, 4)

    events = []
    graphs = Graphs(SimpleNamespace(rehearse=lambda step: step(), record=lambda _: events.append("record") or never))
    workers = SimpleNamespace(finish_collectives=lambda: events.append("drain"), exchange=lambda own: [own, b"no"])
    assert graphs.capture(step, never, workers) is step
    assert events == ["step", "drain", "record"]


def test_torch_has_the_call_that_waits_for_nccls_watchdog():
    assert callable(torch.distributed.ProcessGroup._wait_for_pending_works)
