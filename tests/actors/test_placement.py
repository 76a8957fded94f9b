import math
import os
from collections import Counter
from pathlib import Path

import psutil
import pytest

from greenroom.actors.machine import Topology, available_memory, cpu_quota, read_topology
from greenroom.actors.placement import plan_placement


def sockets(count, cores, quota=math.inf):
    """Two threads a core, numbered as Linux does: all first threads, then all second ones."""
    nodes = {node: [(c, c + count * cores) for c in range(node * cores, (node + 1) * cores)] for node in range(count)}
    return Topology(nodes, quota)


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("workers", [1, 2, 3, 4, 8, 11, 30, 50])
def test_workers_get_whole_cores_on_one_node_and_share_evenly(count, workers):
    topology = sockets(count, 6)
    placements, users = plan_placement(topology, workers), Counter()
    for placement in placements:
        cores = [core for core in topology.nodes[placement.node] if set(core) & set(placement.cpus)]
        assert sorted(cpu for core in cores for cpu in core) == placement.cpus
        assert placement.threads == len(cores)
        users.update(cores)
    assert len(users) == 6 * min(count, workers)
    assert max(users.values()) == math.ceil(workers / (6 * count)) <= min(users.values()) + 1
    assert [p.node for p in placements] == [p.node for p in plan_placement(topology, workers + 5)][:workers]


def test_a_lopsided_cpuset_and_a_quota_are_respected():
    assert [p.node for p in plan_placement(Topology({1: [(8,)], 3: [(24,), (25,), (26,)]}), 4)] == [1, 3, 3, 3]
    assert [p.threads for p in plan_placement(sockets(2, 32, quota=6.5), 2)] == [3, 3]
    assert [p.threads for p in plan_placement(sockets(2, 32, quota=0.5), 1)] == [1]


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def test_the_topology_is_read_within_the_affinity(tmp_path):
    for cpu in range(8):
        folder = f"sys/devices/system/cpu/cpu{cpu}"
        write(
            tmp_path,
            {
                f"{folder}/node{cpu % 4 // 2}/x": "",
                f"{folder}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}",
            },
        )
    assert read_topology(tmp_path, {0, 1, 3, 4, 7}) == Topology({0: [(0, 4), (1,)], 1: [(3, 7)]})


CGROUPS = {
    "v2, limited by an ancestor": {
        "proc/self/cgroup": "0::/pod/app",
        "sys/fs/cgroup/pod/app/memory.max": "max",
        "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/memory.max": 5000,
        "sys/fs/cgroup/pod/memory.stat": "anon 700\nfile 3000\nshmem 300",
        "sys/fs/cgroup/pod/cpu.max": "150000 100000",
    },
    "v1, mounted at the container's own group": {
        "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 5000,
        "sys/fs/cgroup/memory/memory.stat": "shmem 1\ntotal_rss 700\ntotal_cache 3000\ntotal_shmem 300",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 150000,
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
    },
}


@pytest.mark.parametrize("layout", CGROUPS)
def test_container_limits_are_found(tmp_path, layout):
    write(tmp_path, CGROUPS[layout])
    assert (available_memory(tmp_path), cpu_quota(tmp_path)) == (4000, 1.5)


def test_live_workers_are_pinned_as_planned_and_share_their_weights(smol_server):
    actors, weights = smol_server.actors(), {}
    for rank, placement in enumerate(plan_placement(read_topology(), 2)):
        worker = psutil.Process(actors["worker", rank]["pid"])
        assert all(os.sched_getaffinity(thread.id) == set(placement.cpus) for thread in worker.threads())
        policies = Path(f"/proc/{worker.pid}/numa_maps")
        assert "without pinning" in smol_server.log or f" bind:{placement.node} " in policies.read_text()
        (line,) = (
            line for line in Path(f"/proc/{worker.pid}/maps").read_text().splitlines() if "greenroom-weights" in line
        )
        _, permissions, _, _, inode, *_ = line.split()
        assert permissions.startswith("r--") and weights.setdefault(placement.node, inode) == inode
    titles = {" ".join(process.cmdline()).strip() for process in smol_server.tree()}
    assert titles >= {f"greenroom: {name}" for name in ("supervisor", "api-1", "coordinator-0", "engine-1", "worker-0")}
