"""Reads the CPU and memory limits that a container or a scheduler has put on this process."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

MEMBERSHIP, MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def core_limits() -> Iterator[int]:
    # Unless a site binds tasks to their cores, only these variables say what Slurm has granted.
    granted = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE", "")
    if granted.isdecimal() and int(granted):
        yield int(granted)
    for folder in _groups("cpu"):
        quota = _numbers(folder / "cpu.max") or _numbers(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
        if quota and quota[0] > 0:
            yield math.ceil(quota[0] / quota[1])


def memory_limits() -> Iterator[int]:
    for folder in _groups("memory"):
        yield from _numbers(folder / "memory.max") or _numbers(folder / "memory.limit_in_bytes")


def _groups(controller: str) -> Iterator[Path]:
    """The folders of the process's cgroup and its ancestors. Slurm limits the job, and runs us in a group below."""
    yield MOUNT
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        # Version 2 has one tree, and names no controller. Version 1 has a tree for each.
        if not controllers or controller in controllers.split(","):
            leaf = PurePosixPath(path.lstrip("/"))
            yield from (MOUNT / (controllers and controller) / group for group in (leaf, *leaf.parents))


def _numbers(*files: Path) -> list[int]:
    """The integers in these files. Empty where there is no limit."""
    try:
        return [int(word) for file in files for word in file.read_text().split()]
    except (OSError, ValueError):
        return []
