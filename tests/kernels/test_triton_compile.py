"""Every kernel compiles for real GPUs at real sizes, and a warm-up meets all that later steps launch."""

import os
import random
import re
import subprocess
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch
import triton

from greenroom.kernels.interface import Heads
from greenroom.kernels.quantized import Coding
from tests.kernels.offline_gpu import (
    GPUS,
    LLAMA_1B,
    LLAMA_8B,
    empty,
    indices,
    kernels_for,
    launches_on,
    matrix,
    run_adapters,
    run_attention,
    run_experts,
    run_llama,
)

KERNELS = {
    "_embed", "_add_norm", "_activate", "_multiply", "_group", "_mix", "_rotate_and_store", "_attend", "join_lanes",
    "_forbid", "_penalize", "_summarize", "_choose", "_tally", "_score",
}  # fmt: skip
MOST_SPILLED_BYTES = 128  # for each thread
CODINGS = [
    Coding("int4", 128, zeros=True), Coding("fp8"), Coding("int8"), Coding("fp4", 16, torch.float32),
    Coding("fp8", 128, torch.float32),
]  # fmt: skip
MORE_CODINGS = [Coding("int4", 32, torch.bfloat16), Coding("int8", 16, torch.float32, zeros=True), Coding("fp8", 32)]


def run_every_kind_of_layer(kernels):
    for shape in (LLAMA_8B, LLAMA_1B):
        for tokens, sequences in [(1, 1), (64, 64), (256, 256), (512, 3), (8192, 3)]:
            run_llama(kernels, shape, tokens, sequences)
    for tokens in (1, 8192):
        run_experts(kernels, tokens)
    options = {"softcap": 50.0, "sinks": empty(16), "norms": empty(2, 256), "rotations": empty(9, 256)}
    run_attention(kernels, Heads(16, 8, 256, 0.1, 1024, **options), 2048, 3)
    run_attention(kernels, Heads(128, 1, 576, 0.1, latent=True, rotations=empty(9, 64)), 2048, 3)
    if os.environ.get("ALL_KERNEL_CASES"):
        run_other_families(kernels)
        for tokens, rank in product((1, 8192), (8, 64)):
            run_adapters(kernels, tokens, rank)
    run_attention(kernels, Heads(32, 8, 128, 0.1), 3, 3, torch.float8_e4m3fn)


def run_other_families(kernels):
    """gpt-oss, Phi-3, Llama 4, an eighth of DeepSeek's heads, and DeepSeek's products for each head."""
    for heads in (
        Heads(64, 8, 64, 0.1, 128, sinks=empty(64), rotations=empty(9, 64)),
        Heads(32, 32, 96, 0.1, 2047, rotations=empty(9, 96)),
        Heads(40, 8, 128, 0.1, 8192, chunked=True, norms=empty(2, 128), rotations=empty(9, 128)),
        Heads(16, 1, 576, 0.1, latent=True, rotations=empty(9, 64)),
    ):
        run_attention(kernels, heads, 2048, 3)
    for tokens, shape in product((1, 8192), ((512, 128), (128, 512))):
        x, groups = empty(tokens * 128, shape[1], dtype=kernels.dtype), kernels.group(indices(tokens, 128), 128)
        kernels.grouped_linear(x, matrix(kernels, 128, *shape), groups)


def one_for_each_tile(launches):
    """Products that share a tile differ in little but their loop's length, and there are dozens."""

    def kind(launch):
        if launch.name != "_multiply" or os.environ.get("ALL_KERNEL_CASES"):
            return id(launch)
        return *(launch.constants[name] for name in ("ROWS", "COLUMNS", "DEPTH")), launch.constants["EXPERTS"]

    return {
        kind(launch): launch for launch in sorted(launches, key=lambda each: each.constants.get("GATED", 0))
    }.values()


def cuobjdump(compiled, option, folder):
    (cubin := folder / str(threading.get_ident())).write_bytes(compiled.asm["cubin"])
    return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, cubin], text=True)


def spilled_bytes(compiled, folder):
    if "amdgcn" in compiled.asm:
        return 4 * int(re.search(r"\.vgpr_spill_count: +(\d+)", compiled.asm["amdgcn"])[1])
    return int(re.search(r"STACK:(\d+)", cuobjdump(compiled, "-res-usage", folder))[1])


def compile_to_fit(launches, gpu, folder):
    """Each one's Triton IR and assembly. PTX stands in for the machine's code, but where there are warp groups."""

    def check(launch):
        compiled = launch.compile()
        assert compiled.metadata.shared <= GPUS[gpu][1].shared_bytes, launch
        assert spilled_bytes(compiled, folder) <= MOST_SPILLED_BYTES, launch
        code = compiled.asm.get("amdgcn") or compiled.asm["ptx"]
        if "wgmma" in code:
            code = cuobjdump(compiled, "-sass", folder)
            assert code.count("WARPGROUP.DEPBAR") < code.count("GMMA."), f"each product waits in {launch}"
        return compiled.asm["ttgir"] + code

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(check, launches))


@pytest.mark.parametrize("gpu", GPUS)
def test_every_kernel_compiles_and_fits(gpu, tmp_path):
    with launches_on(gpu) as launches:
        for batch_invariant in (False, True):
            run_every_kind_of_layer(kernels_for(gpu, batch_invariant))
    chosen = one_for_each_tile(launches.values())
    assert {launch.name for launch in chosen} == KERNELS
    compile_to_fit(chosen, gpu, tmp_path)


def test_every_way_that_tuning_tries_compiles_for_an_h100():
    """Tuning passes over a way that fails, so nothing else would show that one never works."""
    kernels = kernels_for("sm_90", False)
    with launches_on("sm_90") as launches:
        for tokens, sequences in [(1, 1), (2048, 3)]:
            run_llama(kernels, LLAMA_8B, tokens, sequences)
            run_experts(kernels, tokens)
        defaults = set(launches)
        for index in range(1, max(len(decision.ways) for decision in kernels.choices.asked.values())):
            kernels.choices.chosen = {name: index % len(one.ways) for name, one in kernels.choices.asked.items()}
            for tokens, sequences in [(1, 1), (2048, 3)]:
                run_llama(kernels, LLAMA_8B, tokens, sequences)
                run_experts(kernels, tokens)
    others = one_for_each_tile(launch for key, launch in launches.items() if key not in defaults)
    assert {"_multiply", "_attend"} <= {launch.name for launch in others}
    for launch in others:
        assert launch.compile().metadata.shared <= GPUS["sm_90"][1].shared_bytes, launch


def run_quantized(kernels):
    """Llama-3.1-8B's shapes, with one coding for each or all of them, and gpt-oss's experts."""
    shapes = [(1, 4096, 14336), (1, 28672, 4096), (64, 6144, 4096), (8192, 28672, 4096), (8192, 4096, 14336)]
    cases = zip(CODINGS, shapes, strict=True)
    if os.environ.get("ALL_KERNEL_CASES"):
        cases = product(CODINGS + MORE_CODINGS, [*shapes, (64, 28672, 4096), (256, 4096, 4096), (1, 1024, 4096)])
    for coding, (rows, outputs, inputs) in cases:
        weight = matrix(kernels, outputs, inputs, coding=coding, gated=outputs == 28672)
        kernels.linear(empty(rows, inputs, dtype=kernels.dtype), weight)
    kernels.embed(indices(1), matrix(kernels, 128_256, 4096, coding=CODINGS[0]))
    for tokens in (1, 8192) if os.environ.get("ALL_KERNEL_CASES") else (1,):
        run_experts(kernels, tokens, coding=Coding("fp4", 32, torch.bfloat16))


@pytest.mark.parametrize("gpu", GPUS)
def test_quantized_products_fit_and_use_the_fp8_units(gpu, tmp_path):
    """Under --batch-invariant, all tiles must also hand one kind of instruction their inputs in one order."""
    with launches_on(gpu) as launches:
        run_quantized(kernels_for(gpu, True))
        invariant, orders = set(launches), defaultdict(set)
        run_quantized(kernels_for(gpu, False))
    for (key, launch), code in zip(launches.items(), compile_to_fit(launches.values(), gpu, tmp_path), strict=True):
        if launch.name == "_multiply":
            narrow = launch.constants["LAYOUT"].kind == "fp8" and gpu != "sm_80"
            assert bool(re.search(r"QGMMA\S+E4M3\.E4M3|v_mfma\S+fp8_fp8", code)) == narrow, launch
            if key in invariant:
                orders[narrow].add(frozenset(re.findall(r"[HQ]GMMA|mma\.sync\S+|v_mfma\w+|kWidth = \d+", code)))
    assert {len(each) for each in orders.values()} == {1}, orders


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_no_step_needs_a_kernel_that_the_warm_up_did_not(batch_invariant):
    """The warm-up is a prompt of the most tokens and of each half of that, and likewise for decoding."""
    kernels, choices, most_tokens, most_sequences = kernels_for("sm_90", batch_invariant), random.Random(0), 6000, 300

    def step(tokens, sequences):
        run_llama(kernels, LLAMA_8B, tokens, sequences)
        run_experts(kernels, tokens, experts=60, chosen=6)
        for coding in CODINGS[:2]:
            kernels.linear(empty(tokens, 4096, dtype=kernels.dtype), matrix(kernels, 6144, 4096, coding=coding))

    with launches_on("sm_90") as launches:
        for halvings in range(most_tokens.bit_length()):
            step(-(-most_tokens >> halvings), 1)
            step(*[-(-most_sequences >> halvings)] * 2)
        warm = set(launches)
        for _ in range(150):
            sequences = round(most_sequences ** choices.random())
            step(choices.choice([sequences, max(sequences, round(most_tokens ** choices.random()))]), sequences)
    assert set(launches) == warm
    assert len(warm) < 70
