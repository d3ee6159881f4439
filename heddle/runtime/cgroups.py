"""The limits that a container or a job scheduler sets, in either version of Linux's cgroups."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

ROOT, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def memory_limits() -> list[int]:
    """In bytes."""
    return [limit for (limit,) in _limits("memory", ["max"], ["limit_in_bytes"])]


def core_limits() -> list[int]:
    """Quotas of processor time, rounded up to whole cores."""
    quotas = _limits("cpu", ["max"], ["cfs_quota_us", "cfs_period_us"])
    return [math.ceil(quota / period) for quota, period in quotas if quota > 0]


def _limits(controller: str, files_v2: list[str], files_v1: list[str]) -> Iterator[list[int]]:
    """The numbers in a controller's files, for the process's group and each one above it."""
    for line in MEMBERSHIP.read_text().splitlines() if os.access(MEMBERSHIP, os.R_OK) else ():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        root, files = (ROOT / controller, files_v1) if controllers else (ROOT, files_v2)
        innermost = Path(path.lstrip("/"))
        for group in (innermost, *innermost.parents):
            with suppress(OSError, ValueError):  # No such file, or a limit of "max".
                texts = [(root / group / f"{controller}.{name}").read_text() for name in files]
                yield [int(word) for text in texts for word in text.split()]
