"""How many threads a process gets."""

import math
import os
from pathlib import Path
from typing import Any


def core_budget() -> int:
    """The cores that this process may use: its affinity and cgroup quota, shared among ranks."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = min(cores or 1, _cgroup_quota(Path("/sys/fs/cgroup")))
    return max(1, int(cores) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def _cgroup_quota(root: Path) -> Any:
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((root / n).read_text() for n in names).split())
        except (OSError, ValueError):  # No such cgroup version, or a quota of "max".
            continue
        if quota > 0:
            return math.ceil(quota / period)
    return math.inf
