"""Keeping the cache of graphs small. Only folders that the cache made, and that no process is
using, are ever removed.

An entry is named `SOURCE-KEY`. Entries of one source are versions of the same graph, so a new one
supersedes the others. A process that builds or maps an entry holds a shared lock on its folder.
"""

import os
import re
import shutil
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from heddle.runtime.errors import HeddleError

if sys.platform != "win32":  # Windows itself refuses to remove a file that is mapped.
    import fcntl

DEFAULT_GB = 20
HALF_BUILT = ".partial"
_ENTRY = re.compile(r"([0-9a-f]{16}-)?[0-9a-f]{32}((\.\w+)?\.partial)?")


class Lease:
    """A lock on a folder, which lasts for as long as this object does.

    Raises OSError if the folder is gone, or if `alone` is asked for and others are using it.
    """

    def __init__(self, folder: Path, alone: bool = False) -> None:
        if sys.platform != "win32":
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            weakref.finalize(self, os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
            except OSError:
                if alone:  # Where a file system has no locks, entries are used and never removed.
                    raise


def size_limit() -> float:
    """In bytes."""
    text = os.environ.get("HEDDLE_CACHE_GB") or str(DEFAULT_GB)
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise HeddleError(f"HEDDLE_CACHE_GB={text}: give the cache's limit in GB, such as 20.")


def evict(folder: Path, newest: str) -> None:
    """Remove what the entry `newest` supersedes and what was left half built. Then remove the
    entries that were used longest ago, until the cache is within its limit."""
    source, limit, kept = newest.partition("-")[0], size_limit(), 0
    for _, size, entry in sorted(_entries(folder), reverse=True):
        # An entry whose name has no source cannot be asked for any more.
        is_stale = entry.name.rpartition("-")[0] in (source, "") or entry.suffix == HALF_BUILT
        if entry.name == newest or not ((is_stale or kept + size > limit) and _remove(entry)):
            kept += size


def _entries(folder: Path) -> Iterator[tuple[int, int, Path]]:
    """The time of its last use, its size and its path, for each."""
    for entry in folder.iterdir():
        with suppress(OSError):  # Another process has just removed it, or it is another user's.
            is_ours = entry.suffix == HALF_BUILT or (entry / "digests.json").is_file()
            if is_ours and _ENTRY.fullmatch(entry.name):
                size = sum(file.stat().st_size for file in entry.iterdir())
                yield entry.stat().st_mtime_ns, size, entry


def _remove(entry: Path) -> bool:
    try:
        _lease = Lease(entry, alone=True)
        shutil.rmtree(entry)
    except OSError:
        return False
    return True
