"""Compiling and launching Numba kernels."""

import functools
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numba
import numpy as np
import torch
from numba.core import event

from heddle.ops.cpu.cache import keep_on_disk, kernel_folder
from heddle.ops.cpu.launch import launcher
from heddle.ops.cpu.linking import WithoutCounting
from heddle.ops.cpu.linking import helper as helper

log = logging.getLogger(__name__)


def task_count(work: int) -> int:
    """How many tasks to split `work` elements into. Kernels follow torch's thread count."""
    return max(1, min(torch.get_num_threads(), work // 16_384))


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """A C-contiguous NumPy view or copy, so that each kernel has one signature per dtype."""
    return (tensor.detach() if tensor.requires_grad else tensor).contiguous().numpy()


def in_float32(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Numba has no half types, and sums are better kept in float32."""
    half = torch.float16, torch.bfloat16

    @functools.wraps(function)
    def widened(*args: Any) -> torch.Tensor:
        if args[0].dtype not in half:
            return function(*args)
        wide = [a.float() if getattr(a, "dtype", None) in half else a for a in args]
        return function(*wide).to(args[0].dtype)

    return widened


class _State:
    """What is shared by all kernels of a process."""

    lock = threading.RLock()
    per_thread = threading.local()
    layer: str | None = None
    forked = False
    announced = False


def _after_fork() -> None:
    # OpenMP's threads do not survive a fork, and a parallel kernel would abort the child.
    _State.forked = True
    _State.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def on_one_thread() -> Iterator[None]:
    """For work so small that waking a sleeping thread would take longer than the kernel."""
    before, _State.per_thread.alone = getattr(_State.per_thread, "alone", False), True
    try:
        yield
    finally:
        _State.per_thread.alone = before


class _Announcer(event.Listener):
    """Explains the pause when a kernel has to be compiled."""

    def on_start(self, compiling: Any) -> None:
        module = compiling.data["dispatcher"].py_func.__module__ or ""
        if module.startswith(__package__) and not _State.announced:
            _State.announced = True
            log.info(
                "Compiling CPU kernels. This happens once; they are kept in %s", kernel_folder()
            )

    def on_end(self, compiling: Any) -> None:
        pass


event.register("numba:compile", _Announcer())


def _start_threads() -> None:
    if sys.platform == "darwin" and numba.config.THREADING_LAYER == "default":
        # torch and scikit-learn each bring an OpenMP there, and a third is reported to crash.
        numba.config.THREADING_LAYER = "workqueue"
    threads = torch.get_num_threads()
    numba.get_num_threads()  # Starts the pool, which can reset torch's thread count.
    torch.set_num_threads(threads)
    _State.layer = numba.threading_layer()


def _cached(function: Callable[..., Any], **options: Any) -> Any:
    compiled = numba.njit(
        function, nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options
    )
    keep_on_disk(compiled, function.__name__)
    return compiled


class Kernel:
    """A function that is compiled on first use, cached on disk and run without the GIL."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = f"{function.__module__}:{function.__name__}"
        self._function = function
        self._dispatcher: Any = None

    def __call__(self, *args: Any) -> Any:
        return self.dispatcher()(*args)

    def dispatcher(self) -> Any:
        """Numba's object, which holds the code for each signature."""
        if self._dispatcher is None:
            with _State.lock:
                self._dispatcher = self._dispatcher or self.new_dispatcher()
        return self._dispatcher

    def new_dispatcher(self) -> Any:
        return _cached(self._function)


class ParallelKernel(Kernel):
    """`kernel(tasks, *args)` runs `function(task, tasks, *args)` for each task, on torch's number
    of threads. The function can neither allocate, raise nor return a value."""

    def __call__(self, tasks: int, *args: Any) -> None:
        compiled = self.dispatcher()
        if tasks == 1 or _State.forked or getattr(_State.per_thread, "alone", False):
            compiled(1, tasks, *args)
            return
        threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
        if _State.layer != "workqueue":
            compiled(threads, tasks, *args)
            return
        with _State.lock:  # That layer aborts the process when two threads are in kernels at once.
            compiled(threads, tasks, *args)

    def new_dispatcher(self) -> Any:
        if _State.layer is None:
            _start_threads()
        return _cached(launcher(self._function), _nrt=False, pipeline_class=WithoutCounting)
