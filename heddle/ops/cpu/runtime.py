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


class Kernel:
    """A function that is compiled on first use, cached on disk and run without the GIL.

    An error inside `prange` is swallowed, so kernels neither allocate nor raise there.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._parallel = "prange" in function.__code__.co_names
        self._compiled: dict[bool, Any] = {}

    def __call__(self, *args: Any) -> Any:
        parallel = self._parallel and not _State.forked
        compiled = self._compiled.get(parallel) or self._prepare(parallel)
        if not parallel:
            return compiled(*args)
        threads = 1 if getattr(_State.per_thread, "alone", False) else torch.get_num_threads()
        if getattr(_State.per_thread, "count", None) != threads:  # The count holds per thread.
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
            _State.per_thread.count = threads
        if _State.layer != "workqueue":
            return compiled(*args)
        with _State.lock:  # That layer aborts the process when two threads are in kernels at once.
            return compiled(*args)

    def _prepare(self, parallel: bool) -> Any:
        with _State.lock:
            if parallel and _State.layer is None:
                _start_threads()
            compiled = numba.njit(
                self._function, parallel=parallel, nogil=True, error_model="numpy"
            )
            keep_on_disk(compiled, self._function.__name__ + ("" if parallel else "-serial"))
            self._compiled[parallel] = compiled
            return compiled


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call."""
    # Helpers never allocate, so they can do without the atomic counting of array references.
    return numba.njit(function, error_model="numpy", no_cpython_wrapper=True, _nrt=False)
