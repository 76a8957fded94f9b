"""Steps that are padded to a graph's size, and the warm-up that a GPU gets, on the CPU kernels."""

import pytest
import torch

from greenroom.kernels.cpu import CpuKernels
from greenroom.runner import start
from greenroom.runner.warm_up import warm_up
from tests.models_for_tests import write_tiny_model
from tools.in_process import generate

PROMPTS = [list(range(length, 2 * length)) for length in (1, 5, 17, 40, 90)]


@pytest.fixture
def caches(monkeypatch):
    made, new_cache = [], CpuKernels.new_cache
    monkeypatch.setattr(CpuKernels, "new_cache", lambda *given: made.append(new_cache(*given)) or made[-1])
    return made


def test_padding_changes_no_token_and_writes_only_the_null_block(tmp_path, monkeypatch, caches):
    def run(**settings):
        results = generate(tmp_path, PROMPTS, 20, 2, kernels="cpu", kv_cache_memory_bytes="1M", **settings)
        return results, torch.stack(caches[-2:])

    write_tiny_model(tmp_path, vocab_size=301)
    eager, eager_cache = run(enforce_eager=True)
    monkeypatch.setattr(CpuKernels, "graph_size", lambda _, tokens: -(-tokens // 8) * 8)
    monkeypatch.setattr(start, "warm_up", lambda *given, every_shape: warm_up(*given, every_shape=True))
    padded, padded_cache = run()
    assert padded == eager
    assert eager_cache[:, 1:].any() and torch.equal(padded_cache[:, 1:], eager_cache[:, 1:])


def test_a_graph_still_works_after_later_steps_have_needed_more_scratch_memory(tmp_path):
    write_tiny_model(tmp_path, head_dim=64)  # attention takes some while it is recorded, and the sampler then more
    replayed, eager = (generate(tmp_path, PROMPTS, 8, 5, kernels="cpu", enforce_eager=eager) for eager in (False, True))
    assert replayed == eager
