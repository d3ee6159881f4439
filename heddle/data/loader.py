"""The loader: which items make up each step, and preparing their batches ahead."""

import math
from collections.abc import Callable, Generator, Iterable
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from heddle.data.transfer import made_ahead
from heddle.ops.keys import stream_key

T = TypeVar("T")


class Loader(Generic[T]):
    """Yields `make(items, step)` for each step. A step's items depend only on the seed and step.

    Args:
        num_items: The training items, numbered from 0 and shuffled in each epoch.
        make: Builds a batch from constant data alone, so that prefetching changes no result.
        prefetch: How many batches a background thread prepares ahead; with 0 there is no thread.
        window: Keeps the items of a batch within this many batches of each other in number.
        parts: With several, it yields `make(items, step, part)` for each part of each step.
        gpu: The device, if any, on whose side stream the batches are made.
    """

    def __init__(
        self,
        num_items: int,
        batch_size: int,
        make: Callable[..., T],
        *,
        seed: int = 0,
        prefetch: int = 0,
        window: int | None = None,
        parts: int = 1,
        gpu: torch.device | None = None,
    ) -> None:
        self.num_items, self.batch_size, self.seed = num_items, batch_size, seed
        self.steps_per_epoch = math.ceil(num_items / batch_size)
        self._make, self._prefetch, self._window, self._gpu = make, prefetch, window, gpu
        self._parts: list[tuple[int, ...]] = (
            [()] if parts == 1 else [(part,) for part in range(parts)]
        )
        self._shuffled: tuple[int, Tensor] | None = None

    def items(self, step: int) -> Tensor:
        epoch, position = divmod(step, self.steps_per_epoch)
        if (shuffled := self._shuffled) is None or shuffled[0] != epoch:  # Two threads may ask.
            self._shuffled = shuffled = epoch, torch.from_numpy(self._order(epoch))
        start = position * self.batch_size
        return shuffled[1][start : start + self.batch_size]

    def _order(self, epoch: int) -> np.ndarray:
        random = np.random.default_rng(stream_key("shuffle", self.seed, epoch))
        order = random.permutation(self.num_items)
        if self._window:
            order = order[np.argsort(order // (self._window * self.batch_size), kind="stable")]
            whole = self.num_items // self.batch_size * self.batch_size
            random.shuffle(order[:whole].reshape(-1, self.batch_size))
        return order

    def batches(self, steps: Iterable[int]) -> Generator[T, None, None]:
        """An error in the background thread is raised here, and closing this stops the thread."""
        calls = ((self.items(step), step, *part) for step in steps for part in self._parts)
        return made_ahead(self._make, calls, self._prefetch, self._gpu)
