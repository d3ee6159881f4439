"""What the trainer needs from a task."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, Protocol

import pyarrow as pa
import torch
from torch import Tensor, nn

from heddle.data.dataset import SPLITS
from heddle.tasks.outcomes import Metrics as Metrics
from heddle.tasks.outcomes import Outcomes

LOWER_IS_BETTER = ("loss", "rmse", "mae", "probe_rmse")
ROWS_PER_TABLE = 65_536  # Outputs are produced in tables of this many rows.


@dataclass(frozen=True)
class Request:
    """One step: the nodes to run the model on, and what the loss compares its outputs with."""

    seeds: Tensor  # Global ids.
    targets: tuple[Tensor, ...]  # No ids: these go to the compute device.
    time: Tensor | None = None  # As `NeighborSampler.sample` takes them.
    exclude: Tensor | None = None


class Embed(Protocol):
    def __call__(
        self, nodes: Tensor, *, hidden: bool = False, time: Tensor | None = None
    ) -> Tensor:
        """The model's output for global ids, or with `hidden` that of its last hidden layer.

        With `time`, each node sees only the edges up to its own.
        """


class Head(nn.Module):
    """The part of a task that is stored with the model: it turns outputs into answers."""

    in_channels: int

    @property
    def device(self) -> torch.device:
        return next(chain(self.parameters(), self.buffers())).device

    def describe(self) -> dict[str, Any]:
        """The constructor's arguments, as plain JSON values."""
        raise NotImplementedError

    def loss(self, outputs: Tensor, *targets: Tensor) -> Tensor:
        """Summed over the step's items."""
        raise NotImplementedError


class Task(ABC):
    name: str
    head: Head
    num_items: int  # Training items, numbered from 0.
    seeds_per_step: int  # At most.
    splits: tuple[str, ...]  # Which of valid and test have anything in them.
    metric_names: tuple[str, ...]  # The first picks the best checkpoint by default.
    shuffle_window: int | None = None  # As `Loader` takes it.
    protocol = ""  # How the metrics come about, where there is a choice.
    output = "predictions.parquet"

    @abstractmethod
    def request(self, items: Tensor, step: int, part: slice = slice(None)) -> Request:
        """For one rank's `part` of the step's items. How they are parted must change no loss."""

    @abstractmethod
    def evaluate(self, embed: Embed, split: str) -> Metrics: ...

    @abstractmethod
    def outcomes(self, embed: Embed, split: str) -> Outcomes:
        """The same results item by item. Unlike `evaluate`, this never tunes the head."""

    @abstractmethod
    def predictions(self, embed: Embed) -> Iterator[pa.Table]: ...

    @abstractmethod
    def summary(self) -> list[str]:
        """Lines on the labels and splits, for the user to read before training."""

    def measure_untrained(self, embed: Embed) -> None:  # noqa: B027
        """Called before the first step, for a task that reports such a baseline."""


def split_names(split: Tensor) -> pa.Array:
    """Null for a row outside the three splits."""
    return pa.array([None, *SPLITS[1:]], pa.string()).take(split.numpy())
