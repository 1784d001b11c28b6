"""What this process may use of the machine, with a container's limits counted."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

from prefetch.forks import no_fork

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIPS = Path("/proc/self/cgroup")


def usable_cores(ranks: int = 1) -> int:
    """Return this rank's share of the machine or container, within its own affinity mask."""
    cores = os.cpu_count() or 1
    for group in _control_groups("cpu"):
        quota = _numbers(group / "cpu.max")
        quota += _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        if len(quota) == 2:  # "max" and -1, which mean no limit, are not numbers here
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    return min(allowed, math.ceil(cores / ranks))


def available_memory() -> int:
    """Return the bytes of host memory that can be had without swapping or passing a limit."""
    with no_fork:
        import psutil

    available = int(psutil.virtual_memory().available)
    for group in _control_groups("memory"):
        limit = _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
        used = _numbers(group / "memory.current") + _numbers(group / "memory.usage_in_bytes")
        if limit and used:
            counts = _words(group / "memory.stat")
            sizes = dict(zip(counts[::2], map(int, counts[1::2]), strict=True))
            reclaimable = sum(sizes.get(name, 0) for name in ("inactive_file", "active_file"))
            available = min(available, limit[0] - used[0] + reclaimable)
    return max(0, available)


def _control_groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and its ancestors, in either version."""
    for line in _words(_MEMBERSHIPS):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (_CGROUP_ROOT / controllers / part for part in (group, *group.parents))


def _words(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return path.read_text().split()
    return []


def _numbers(path: Path) -> list[int]:
    return [int(word) for word in _words(path) if word.isdecimal()]
