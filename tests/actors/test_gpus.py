"""Choosing and sizing GPUs, with torch's answers about them made up."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from greenroom.actors.gpus import find_gpus
from greenroom.actors.machine import Topology
from greenroom.actors.placement import plan_placement
from greenroom.actors.process import CHILD_ENVIRONMENT
from greenroom.config import EngineConfig
from greenroom.errors import ConfigError
from greenroom.inspection import capacity, inspector
from greenroom.kernels.reference import ReferenceKernels
from greenroom.messages import Gpu
from greenroom.runner import start

MIB = 1 << 20


@pytest.fixture
def cards(monkeypatch):
    cards = [
        SimpleNamespace(name="Card", major=9, pci_domain_id=0, pci_bus_id=26 + i, pci_device_id=0, free=100 * MIB)
        for i in range(3)
    ]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (cards[int(device[5:])].free, 100 * MIB))
    for module in (capacity, inspector):
        monkeypatch.setattr(module, "choose_kernels", lambda *_: ReferenceKernels())
    return cards


def test_ranks_go_to_the_chosen_gpus_and_their_nodes(cards, tmp_path):
    for bus, node in (("1a", 1), ("1c", 1)):
        (folder := tmp_path / f"sys/bus/pci/devices/0000:{bus}:00.0").mkdir(parents=True)
        (folder / "numa_node").write_text(f"{node}\n")
    gpus = find_gpus(EngineConfig(model="m", device_ids=[2, 0, 1]), tmp_path)
    assert gpus == [Gpu("cuda:2", 1), Gpu("cuda:0", 1), Gpu("cuda:1", -1)]
    placements = plan_placement(Topology({0: [(0,), (1,)], 1: [(2,), (3,)]}), 3, gpus)
    assert [(p.device, p.cpus) for p in placements] == [("cuda:2", [2]), ("cuda:0", [3]), ("cuda:1", [0, 1])]
    assert find_gpus(EngineConfig(model="m", kernels="cpu")) == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device_ids": [3]}, "--device-ids"),
        ({"device_ids": [0, 0]}, "--device-ids"),
        ({"device_ids": [0], "data_parallel_size": 2}, "needs 2 GPUs"),
        ({}, "GPU 2 .* too old"),
        ({"device_ids": [1]}, "lower --gpu-memory-utilization to 0.5"),
        ({"device_ids": [0], "gpu_memory_utilization": 0.01}, "The weights need"),
    ],
)
def test_what_the_gpus_cannot_do_is_refused(cards, tiny_model, settings, message):
    cards[1].free, cards[2].major = 50 * MIB, 7
    with pytest.raises(ConfigError, match=message):
        inspector.inspect_model(EngineConfig(model=str(tiny_model), **settings))


def test_the_cache_gets_the_share_that_the_profiling_run_leaves(cards, tiny_model, monkeypatch):
    def start_runner(*given):
        cards[0].free -= 30 * MIB
        return start.start_runner(*given)

    monkeypatch.setattr(capacity, "start_runner", start_runner)
    info = inspector.inspect_model(EngineConfig(model=str(tiny_model), gpu_memory_utilization=0.8))
    block_bytes = 2 * 2 * 2 * 8 * 16 * 2
    assert (info.cache_groups[0].blocks * block_bytes, info.max_ranks) == (50 * MIB, 3)


def test_running_out_of_memory_at_the_start_names_the_flags(cards, tiny_model, monkeypatch):
    def warm_up(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(start, "warm_up", warm_up)
    with pytest.raises(ConfigError, match="lower --max-num-batched-tokens"):
        inspector.inspect_model(EngineConfig(model=str(tiny_model)))


PRELOAD = """
import os, torch
torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = lambda: os._exit(1)
import greenroom.cli.preload
print(len(os.listdir("/proc/self/task")))
"""


def test_the_fork_server_touches_no_device_and_starts_no_thread():
    assert subprocess.check_output([sys.executable, "-c", PRELOAD], env=os.environ | CHILD_ENVIRONMENT) == b"1\n"
