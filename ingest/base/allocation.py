"""The cores and memory that this process has been given, which under SLURM are far less than the node has."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def core_limits(membership: Path = MEMBERSHIP, root: Path = CGROUPS) -> dict[str, int]:
    """Each limit on the cores that this task may keep busy, by its name."""
    limits = {"affinity": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1}
    quotas = []
    for folder, unified in _groups("cpu", membership, root):
        names = ["cpu.max"] if unified else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(OSError, ValueError):  # no such level here, or "max"
            quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
            if quota > 0:
                quotas.append(max(1, quota // period))
    if quotas:
        limits["cgroup quota"] = min(quotas)
    if (granted := os.environ.get("SLURM_CPUS_PER_TASK", "")).isdecimal():
        limits["SLURM_CPUS_PER_TASK"] = max(1, int(granted))
    return limits


def usable_cores() -> int:
    """torchrun's workers share one task's cores; srun's tasks each have their own."""
    workers = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, min(core_limits().values()) // max(1, int(workers) if workers.isdecimal() else 1))


def cgroup_headroom(membership: Path = MEMBERSHIP, root: Path = CGROUPS) -> list[int]:
    """The memory that each limit of the control groups above this process still allows.

    The page cache gives way, but the kernel counts shared memory and tmpfs as part of it, and they do not. Past
    `memory.high` a job is not killed, but slowed to a crawl.
    """
    headroom = []
    for folder, unified in _groups("memory", membership, root):
        anonymous, shared = ("anon", "shmem") if unified else ("total_rss", "total_shmem")
        for limit in ["memory.max", "memory.high"] if unified else ["memory.limit_in_bytes"]:
            with suppress(OSError, ValueError, KeyError):
                stat = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                used = int(stat[anonymous]) + int(stat.get(shared, 0))
                headroom.append(max(0, int((folder / limit).read_text()) - used))
    return [room for room in headroom if room < 2**62]  # cgroup v1 writes "no limit" as a number


def _groups(controller: str, membership: Path, root: Path) -> Iterator[tuple[Path, bool]]:
    """The folders of this process's control group and of those above it, and whether each is of cgroup v2."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            inner = Path(group.lstrip("/"))
            yield from ((root / controllers / level, not controllers) for level in (inner, *inner.parents))


def reuse_freed_memory() -> None:
    """Once glibc has seen a buffer this large freed, it reuses smaller ones instead of faulting each in afresh."""
    np.empty(31 * 2**20, np.uint8)


def return_freed_memory() -> None:
    """Under glibc, what threads have freed stays in their own heaps, and the next phase would add to it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
