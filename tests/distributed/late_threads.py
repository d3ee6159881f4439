"""`heddle-train` as a rank whose gloo threads are always late, as on a very busy machine.

The threads get the processor only when the main thread sleeps, and Python's shutdown sleeps once.
One that still has tensors to free then aborts the process. Run it under `torchrun`, on Linux.
"""

import atexit
import os
import sys
import time
from pathlib import Path

from heddle import cli
from heddle.training.trainer import Trainer


def gloo_threads():
    names = Path("/proc/self/task").glob("*/comm")
    return [int(name.parent.name) for name in names if "gloo_runloop" in name.read_text()]


def fit_with_late_threads(*args, fit=Trainer.fit, **options):
    cores = sorted(os.sched_getaffinity(0))
    late = gloo_threads()
    assert late
    for thread in (0, *late):
        os.sched_setaffinity(thread, [cores[int(os.environ["RANK"]) % len(cores)]])
    for thread in late:
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
    sys.setswitchinterval(60)
    return fit(*args, **options)


class SlowShutdown:
    def __del__(self, sleep=time.sleep):
        sleep(0.5)


if __name__ == "__main__":
    atexit.register(lambda: os.write(1, f"gloo threads at exit: {len(gloo_threads())}\n".encode()))
    sys.slow_shutdown = SlowShutdown()
    Trainer.fit = fit_with_late_threads
    cli.train()
