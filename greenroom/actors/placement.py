"""Which CPUs and memory each worker gets."""

import contextlib
import itertools
import os
from collections.abc import Sequence

import psutil

from greenroom.actors.machine import Topology
from greenroom.config import EngineConfig
from greenroom.messages import Gpu, Placement, Seat


def seats_of(config: EngineConfig) -> list[Seat]:
    """Of the workers that share one copy of the model, in the order of their devices."""
    sizes = config.ranks_in_step, config.pipeline_parallel_size, config.tensor_parallel_size
    return [Seat(*place) for place in itertools.product(*map(range, sizes))]


def plan_placement(topology: Topology, workers: int, gpus: Sequence[Gpu] = ()) -> list[Placement]:
    """Workers go to their GPUs' nodes, or else round the nodes, and split each one's cores.

    A worker's node does not depend on their number.
    """
    nodes: list[int] = []
    for worker in range(workers):
        emptiest = min(topology.nodes, key=lambda node: (nodes.count(node) / len(topology.nodes[node]), node))
        nodes.append(gpus[worker].node if gpus and gpus[worker].node in topology.nodes else emptiest)
    placements = []
    for worker, node in enumerate(nodes):
        cores, sharing, place = topology.nodes[node], nodes.count(node), nodes[:worker].count(node)
        if sharing > len(cores):
            own = [cores[place % len(cores)]]
        else:
            own = cores[place * len(cores) // sharing : (place + 1) * len(cores) // sharing]
        threads = max(1, int(min(len(own), topology.quota / workers)))
        cpus = sorted(cpu for core in own for cpu in core)
        placements.append(Placement(node, cpus, threads, gpus[worker].device if gpus else "cpu"))
    return placements


def pin_cpus(placement: Placement) -> None:
    """Move all of this process's threads. Raises `OSError` if the kernel refuses."""
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, placement.cpus)


def pin_memory(placement: Placement) -> None:
    """Bind the memory of this thread, and of those that it starts. Raises `OSError` if that cannot be done."""
    try:
        from numa import memory  # it loads libnuma, which a machine may lack
    except Exception as error:
        raise OSError(f"libnuma is not usable ({error})") from error
    memory.set_membind_nodes(placement.node)
    if memory.get_membind_nodes() != [placement.node]:  # libnuma does not return its errors
        raise OSError(f"the kernel refused to bind memory to node {placement.node}")
