"""Copies between devices, and the side stream on which batches are prepared.

Pinned buffers come from torch's caching host allocator. It hands a buffer out again once the copies
that read it have finished, so none is allocated in a steady run and none is overwritten early.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import fields, is_dataclass, replace
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def staging(shape: tuple[int, int], like: Tensor, bound_for: torch.device) -> Tensor:
    """Room beside `like` for rows of at least float32: pinned if they are to leave the host."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    pinned = like.is_cpu and bound_for.type != "cpu"
    return torch.empty(shape, dtype=dtype, device=like.device, pin_memory=pinned)


def pinned_bytes(size: int) -> int:
    """What torch takes for a pinned tensor of so many bytes: the next power of two."""
    return size and 1 << (size - 1).bit_length()


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from the host does not block. One to the host does, since the host reads it next."""
    if tensor.device == device:
        return tensor
    if tensor.is_cpu and tensor.numel():
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def map_tensors(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Apply `function` to the tensors inside dataclasses, dictionaries, lists and tuples."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(item, function) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_tensors(item, function) for item in value)
    if is_dataclass(value) and not isinstance(value, type):
        parts = {f.name: map_tensors(getattr(value, f.name), function) for f in fields(value)}
        return replace(value, **parts)
    return value


class SideStream(Generic[T]):
    """Runs `make` on a stream of its own, so that its copies and kernels overlap the step's."""

    def __init__(self, device: torch.device, make: Callable[..., T]) -> None:
        self.device, self.make, self.api = device, make, torch.get_device_module(device)
        self.stream = self.api.Stream(device)
        self.stream.wait_stream(self.api.current_stream(device))  # For the graph and features.

    def start(self, *args: Any) -> tuple[T, Any]:
        with self.api.stream(self.stream):
            return self.make(*args), self.stream.record_event()

    def finished(self, started: Iterator[tuple[T, Any]]) -> Iterator[T]:
        """The results, for use on the current stream. The host never waits."""
        current = self.api.current_stream(self.device)

        def hold(tensor: Tensor) -> Tensor:
            if not tensor.is_cpu:  # Or its memory would go to the next batch while still in use.
                tensor.record_stream(current)
            return tensor

        for result, ready in started:
            current.wait_event(ready)
            map_tensors(result, hold)
            yield result


def made_ahead(
    make: Callable[..., T], calls: Iterable[tuple[Any, ...]], ahead: int, gpu: torch.device | None
) -> Generator[T, None, None]:
    """`make(*call)` for each call, on the side stream of `gpu` if there is one.

    A thread works so many calls `ahead`. Its errors are raised here, and closing this stops it.
    """
    if gpu is None:
        yield from _in_order(make, calls, ahead, None)
        return
    side = SideStream(gpu, make)
    with closing(_in_order(side.start, calls, ahead, gpu)) as started:
        yield from side.finished(started)


def _in_order(
    make: Callable[..., T], calls: Iterable[tuple[Any, ...]], ahead: int, gpu: torch.device | None
) -> Generator[T, None, None]:
    if not ahead:
        yield from (make(*call) for call in calls)
        return

    def set_device() -> None:
        """A new thread starts on GPU 0, where pinning memory or changing streams would make each
        rank a context of its own."""
        if gpu is not None:
            torch.accelerator.set_device_index(gpu)

    pool = ThreadPoolExecutor(1, "heddle-loader", initializer=set_device)
    waiting: deque[Future[T]] = deque()
    try:
        for call in calls:
            waiting.append(pool.submit(make, *call))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
