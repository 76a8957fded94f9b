"""What only the CPU back end has: its threads, its cache of machine code, its memory and its instruction sets."""

import gc
import os
import platform
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch

from greenroom.kernels import cpu
from greenroom.kernels.cpu import CpuKernels, target
from greenroom.kernels.interface import Heads, Norm
from greenroom.kernels.quantized import Coding
from tests.kernels import test_quantized

HERE = Path(__file__).parent
AVX2 = ["avx", "avx2", "fma", "f16c"]
PROCESSORS = {
    "nehalem": ["sse4.2"],
    "haswell": AVX2,
    "skylake-avx512": [*AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"],
}


def python(*arguments, cwd=None, **environment):
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def as_processor(name):
    """The environment that compiles for it."""
    features = [f"+{feature}" for feature in PROCESSORS[name]]
    if not set(features) <= set(target.FEATURES.split(",")):
        pytest.skip(f"this processor cannot run code for {name}")
    return {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": ",".join(features)}


@pytest.mark.parametrize(("name", "lanes", "tests"), [("haswell", 8, ""), ("skylake-avx512", 16, "and bfloat16")])
def test_older_processors(name, lanes, tests):
    """With AVX-512, only bfloat16 is computed differently on older processors."""
    if (lanes, False) == (target.LANES, target.HAS_BFLOAT16_DOT) and target.HAS_FMA and platform.machine() == "x86_64":
        pytest.skip("this processor runs the same code")
    environment = as_processor(name)
    probe = "from greenroom.kernels.cpu import target; print(target.LANES, target.HAS_BFLOAT16_DOT)"
    assert python("-c", probe, **environment).split() == [str(lanes), "False"]
    files = [str(HERE / f"test_{topic}.py") for topic in ("linear", "attention", "sampling", "invariance")]
    python("-m", "pytest", "-qx", "-p", "no:cacheprovider", "-k", f"cpu {tests}", *files, **environment)


@pytest.mark.parametrize(("name", "integer_bits"), [("nehalem", 0), ("haswell", 256)])
def test_quantized_weights_on_older_processors(name, integer_bits):
    """Without AVX2, they are read by the portable code that Arm runs too."""
    if integer_bits == target.INTEGER_BITS:
        pytest.skip("this processor runs the same code")
    environment = as_processor(name)
    tests = "cpu and (int4 or fp) and not zeros and (small_row_count or same_bits)"
    python("-m", "pytest", "-qx", "-p", "no:cacheprovider", "-k", tests, str(HERE / "test_quantized.py"), **environment)


def test_sizes_under_the_narrower_vectors():
    """Weights are padded to a vector's width, so what they take depends on the processor."""
    if target.LANES == 8:
        pytest.skip("this processor runs the same code")
    files = HERE / "test_quantized.py", HERE.parent / "models/test_quantized.py", HERE.parent / "inspection"
    tests = "(cpu and packed_bytes) or declared_size or test_inspector"
    python("-m", "pytest", "-qx", "-p", "no:cacheprovider", "-k", tests, *map(str, files), **as_processor("haswell"))


def test_importing_starts_no_thread():
    script = (
        "import numba, psutil, torch; before = psutil.Process().num_threads();"
        "import greenroom.kernels.cpu; print(psutil.Process().num_threads() - before)"
    )
    assert python("-c", script).strip() == "0"


def test_machine_code_is_reused_until_any_source_changes(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    copy = shutil.copytree(Path(cpu.__file__).parents[2], tmp_path / "greenroom", ignore=ignored)
    script = (
        "import torch; from greenroom.kernels.cpu import CpuKernels; from greenroom.kernels.interface import Norm;"
        "print(CpuKernels(2).add_norm(torch.ones(1, 1), None, Norm(torch.ones(1), 0.0)).item())"
    )

    def run():
        *log, result = python("-c", script, cwd=tmp_path, NUMBA_DEBUG_CACHE="1").splitlines()
        return any("data saved" in line for line in log), float(result)

    assert run() == (True, 1.0)
    assert run() == (False, 1.0)
    helpers = copy / "kernels/cpu/vector.py"
    helpers.write_text(helpers.read_text().replace('"mul": "fmul"', '"mul": "fadd"'))
    assert run() == (True, 3.0)


def test_helpers_sleep_when_idle_wake_for_work_and_end_with_their_kernels(matrix_of):
    others = set(threading.enumerate())
    kernels = CpuKernels(2)
    (helper,) = set(threading.enumerate()) - others
    matrix, thread = matrix_of(kernels, torch.ones(512, 512)), psutil.Process(helper.native_id)

    def sleeps_so_far():
        while thread.status() != psutil.STATUS_SLEEPING:
            time.sleep(0.01)
        return thread.num_ctx_switches().voluntary

    kernels.linear(torch.ones(64, 512), matrix)
    before = sleeps_so_far()
    while sleeps_so_far() == before:
        kernels.linear(torch.ones(64, 512), matrix)
    del kernels
    gc.collect()
    assert not helper.is_alive()


@pytest.mark.parametrize("threads", [2, 7])
def test_every_task_runs_exactly_once(threads):
    kernels, residual, update = CpuKernels(threads), torch.zeros(70, 1024), torch.ones(70, 1024)
    for job in range(3000):
        rows = 35 + job % 2 * 35
        kernels.add_norm(residual[:rows], update[:rows], Norm(update[0], 1e-5))
    assert (residual[:35] == 3000).all()
    assert (residual[35:] == 1500).all()


def test_a_huge_cache_is_untouched_at_first_and_reachable_to_its_end(attention_layer):
    kernels = CpuKernels(2)
    layer, spans = attention_layer(kernels, torch.bfloat16, [40], 2, 2, 64), {0: range(40)}
    expected, resident = layer.step(spans), psutil.Process().memory_info().rss
    layer.heads.cache = kernels.new_cache(2**19 + 8, 16, layer.heads, torch.bfloat16)
    layer.blocks += 2**19
    assert layer.heads.cache.numel() > 2**31
    assert torch.equal(layer.step(spans), expected)
    assert psutil.Process().memory_info().rss - resident < layer.heads.cache.nbytes // 4


def test_a_replay_follows_its_inputs_through_kernels_and_torch_operations(matrix_of):
    def step():
        hidden = kernels.linear(kernels.linear(x, small), matrix)[1:]
        for _ in range(3):
            other = kernels.linear(kernels.linear(x, matrix), matrix)
            hidden = kernels.linear(hidden.topk(40).values.mul_(other[0]) + torch.ones(1), matrix)
        return hidden

    kernels, x = CpuKernels(2), torch.zeros(3, 40)
    matrix = matrix_of(kernels, torch.randn(40, 40))
    small = test_quantized.matrix_of(kernels, test_quantized.random_weight(Coding("int8"), 40, 40))
    replays = [kernels.capture(step) for _ in range(2)]
    for threads in (2, 1, 3):
        kernels.set_threads(threads)
        x.normal_()
        assert all(torch.equal(replay(), step()) for replay in replays)
    with pytest.raises(RuntimeError, match="on the host"):
        kernels.capture(lambda: x.sum().item())


def test_arguments_that_would_be_misread_are_refused(matrix_of):
    kernels = CpuKernels(1)
    matrix = matrix_of(kernels, torch.ones(4, 6))
    with pytest.raises(TypeError, match="int32"):
        kernels.embed(torch.zeros(2, dtype=torch.int64), matrix)
    with pytest.raises(TypeError, match="contiguous"):
        kernels.linear(torch.ones(6, 2).T, matrix)
    with pytest.raises(ValueError, match="6 inputs"):
        kernels.linear(torch.ones(2, 5), matrix)
    with pytest.raises(ValueError, match="multiple of 16"):
        kernels.new_cache(1, 24, Heads(1, 1, 8, 1.0), torch.float32)
    weight = test_quantized.random_weight(Coding("int4", 32), 4, 96)
    with pytest.raises(TypeError, match="float16 scales"):
        kernels.pack_quantized(weight._replace(scales=weight.scales.bfloat16()))
    with pytest.raises(ValueError, match="multiple of 16"):
        kernels.pack_quantized(weight._replace(coding=Coding("int4", 24)))
    with pytest.raises(ValueError, match="thread"):
        CpuKernels(0)
