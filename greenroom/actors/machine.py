"""What this process may really use: the least of the host, its affinity and its cgroups (v1 and v2)."""

import ctypes
import math
import os
import resource
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

Core = tuple[int, ...]  # the logical CPUs of one physical core


@dataclass(frozen=True)
class Topology:
    nodes: dict[int, list[Core]]  # by NUMA node, only what is allowed
    quota: float = math.inf  # in CPUs


def read_topology(root: Path = Path("/"), allowed: set[int] | None = None, most_cpus: int | None = None) -> Topology:
    nodes: dict[int, dict[str, list[int]]] = {}
    for cpu in sorted(allowed or os.sched_getaffinity(0)):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        node = next((int(link.name.removeprefix("node")) for link in folder.glob("node[0-9]*")), 0)
        core = _read(folder / "topology/thread_siblings_list") or str(cpu)
        nodes.setdefault(node, {}).setdefault(core, []).append(cpu)
    return Topology(
        {node: [tuple(core) for core in cores.values()] for node, cores in nodes.items()},
        min(cpu_quota(root), most_cpus or math.inf),
    )


def cpu_quota(root: Path = Path("/")) -> float:
    quotas = [math.inf]
    for group in _cgroups(root, "cpu"):
        words = _read(group / "cpu.max").split() or [_read(group / f"cpu.cfs_{key}_us") for key in ("quota", "period")]
        if words[0].isdigit():
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas)


def available_memory(root: Path = Path("/")) -> int:
    rooms = [psutil.virtual_memory().available]
    for group in _cgroups(root, "memory"):
        stats = dict(line.split() for line in _read(group / "memory.stat").splitlines())
        keys = ("total_rss", "total_shmem") if "total_rss" in stats else ("anon", "shmem")
        used = sum(int(stats.get(key, 0)) for key in keys)  # file cache is given back on demand
        limits = (_read(group / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes"))
        rooms += (int(limit) - used for limit in limits if limit.isdigit())
    return max(0, min(rooms))


def count_oom_kills(root: Path = Path("/")) -> int:
    """How many processes the kernel has killed for lack of memory, the machine's or a cgroup's, since it booted."""
    counters = dict(line.split() for line in _read(root / "proc/vmstat").splitlines())
    return int(counters.get("oom_kill", 0))


def allow_most_files() -> None:
    """Each connection takes one."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def keep_freed_memory() -> None:
    """Otherwise malloc gives each large activation back to the kernel, and the next one faults its pages in again.

    It still does that with those of over 64 MiB, which is the size of a thread's heaps.
    """
    trim_threshold, top_pad, most_mappings = -1, -2, -4
    for option, value in ((trim_threshold, 256 << 20), (top_pad, 64 << 20), (most_mappings, 0)):
        ctypes.CDLL(None).mallopt(option, value)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's groups and their ancestors. In a container, only the top one may exist."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, group = root / "sys/fs/cgroup" / (controller if controllers else ""), Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
