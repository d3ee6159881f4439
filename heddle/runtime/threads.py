"""How many threads a process gets, and how they wait for work. This imports no torch."""

import ctypes
import functools
import os
import sys
import threading
from contextlib import suppress

from heddle.runtime.cgroups import core_limits

# An idle OpenMP thread spins before it sleeps: by default 300,000 times, which is milliseconds.
# With two processes on the same cores, each then waits for a thread that the other's spinning
# keeps off its core. This many spins still bridge the shortest gaps between two operations. With
# 2,000, two runs at once took nearly three times as long as one.
SPINS = 500
_OPENMP = "libgomp.so.1"  # That of torch on Linux. Numba's kernels run on it too.


def _wait_is_chosen() -> bool:
    return any(name in os.environ for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"))


def shorten_spinning() -> None:
    """OpenMP reads its settings as it is loaded, so this works only before torch is imported."""
    if not _wait_is_chosen() and "torch" not in sys.modules:
        os.environ["GOMP_SPINCOUNT"] = str(SPINS)


@functools.cache
def throttle_spinning() -> None:
    """For a process that imported torch first, as a notebook does.

    OpenMP cuts its spinning to 100 turns while it has more threads than there are cores. So this
    starts one more team of threads, which then sleeps for as long as the process lives.
    """

    def start_team() -> None:
        openmp.GOMP_parallel(ctypes.CDLL(None).getpid, None, len(os.sched_getaffinity(0)) + 1, 0)
        started.set()
        threading.Event().wait()

    if sys.platform == "linux" and not _wait_is_chosen():
        with suppress(OSError):  # torch was built with another OpenMP.
            openmp, started = ctypes.CDLL(_OPENMP, os.RTLD_NOLOAD), threading.Event()
            threading.Thread(target=start_team, name="heddle-idle-team", daemon=True).start()
            started.wait(10)


def core_budget() -> int:
    """The cores that this process may use: its affinity and cgroup quota, shared among ranks."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = min([cores or 1, *core_limits()])
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
