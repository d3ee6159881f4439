"""What the trainer needs from a task."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import pyarrow as pa
from torch import Tensor, nn

Metrics = dict[str, float]
LOWER_IS_BETTER = ("loss", "rmse", "mae")
ROWS_PER_TABLE = 65_536  # Outputs are produced in tables of this many rows.


@dataclass(frozen=True)
class Request:
    """One step: the nodes to run the model on, and what the loss compares its outputs with."""

    seeds: Tensor  # Global ids.
    targets: tuple[Tensor, ...]  # No ids: these go to the compute device.


class Embed(Protocol):
    def __call__(self, nodes: Tensor, *, hidden: bool = False) -> Tensor:
        """The model's output for global ids, or with `hidden` that of its last hidden layer."""


class Head(nn.Module):
    """The part of a task that is stored with the model: it turns outputs into answers."""

    in_channels: int

    def describe(self) -> dict[str, Any]:
        """The constructor's arguments, as plain JSON values."""
        raise NotImplementedError

    def loss(self, outputs: Tensor, *targets: Tensor) -> Tensor:
        """Summed over the step's items."""
        raise NotImplementedError


class Task(Protocol):
    name: str
    num_items: int  # Training items, numbered from 0.
    splits: tuple[str, ...]  # Which of valid and test have anything in them.
    metric_names: tuple[str, ...]  # The first picks the best checkpoint by default.

    @property
    def head(self) -> Head: ...

    def request(self, items: Tensor, step: int) -> Request: ...

    def evaluate(self, embed: Embed, split: str) -> Metrics: ...

    def predictions(self, embed: Embed) -> Iterator[pa.Table]: ...

    def summary(self) -> list[str]:
        """Lines on the labels and splits, for the user to read before training."""
