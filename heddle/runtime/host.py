"""The memory that this process has and may have."""

import ctypes
import mmap
import sys
from functools import cache

import psutil

from heddle.runtime.cgroups import memory_limits


def size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"


def advise_pages(address: int, length: int, advice: int) -> None:
    """`madvise`, for the pages that lie wholly within a span of memory."""
    skipped = -address % mmap.PAGESIZE
    if (whole := (length - skipped) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(address + skipped), ctypes.c_size_t(whole), advice
        )


def release_freed_memory() -> None:
    """Give the system what the allocators keep for reuse. Each would hoard it from the other."""
    import pyarrow as pa

    pa.default_memory_pool().release_unused()
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # Only glibc has it.


def peak_memory() -> int:
    """The most that this process has held, mapped pages included."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def memory_limit() -> int:
    """The least of the machine's memory, the container's or job's, and `ulimit -d`."""
    limits = [_machine_limit()]
    if sys.platform == "linux":
        import resource

        limits.append(resource.getrlimit(resource.RLIMIT_DATA)[0])
    return min(limit for limit in limits if limit > 0)


@cache
def _machine_limit() -> int:
    """Read once, since that takes longer than a small prediction does."""
    return min(filter(None, [psutil.virtual_memory().total, *memory_limits()]))
