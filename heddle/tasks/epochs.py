"""Which training rows an epoch has, where there are too many for it to have all."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from heddle.ops.keys import stream_key

RARE_SHARE = 1 / 3  # Of an epoch, for the rarer of two classes, if it has so many rows.
ROWS_PER_RARE = 8  # A row of the rarer class tells about as much as so many rows.
MOST_HALVINGS = 5


def recency(time: np.ndarray, classes: np.ndarray | None, enough: int | None) -> np.ndarray:
    """A weight for each row, which is up to 1 for the latest.

    Later rows are more like those that will be asked about, but leaning on them wastes the others.
    So from the last row to the first, the weight halves once for each `enough` rows to spare.
    """
    count = len(time)
    if classes is not None:
        count = min(count, ROWS_PER_RARE * np.bincount(classes, minlength=2).min())
    if enough is None or count <= enough:
        return np.ones(len(time))
    ordered = np.sort(time)
    rank = (ordered.searchsorted(time) + ordered.searchsorted(time, "right")) / (2 * len(time))
    return 0.5 ** (min(MOST_HALVINGS, count / enough - 1) * (rank.max() - rank))


class _Pool(NamedTuple):
    """Rows that share some of an epoch's places."""

    rows: np.ndarray
    ends: np.ndarray  # The running sum of their weights.
    places: int

    def draw(self, places: np.ndarray, offset: float) -> np.ndarray:
        """Each place has an equal stretch of the weights, so a step seldom repeats a row."""
        found = self.ends.searchsorted((places + offset) / self.places * self.ends[-1])
        return self.rows.take(found, mode="clip")


@dataclass(frozen=True)
class Epoch:
    """Its items are places, which each step fills with other rows. So all rows get their turn."""

    training: Tensor
    pools: tuple[_Pool, ...] = ()  # Without any, an item is a position in `training`.
    oversampling: float = 0.0  # As `LabelHead` has it. Its loss allows for that.
    seed: int = 0

    @staticmethod
    def of(
        rows: Tensor, size: int | None, classes: Tensor | None, time: Tensor | None, seed: int
    ) -> "Epoch":
        """`classes` and `time` are those of all examples. Give classes only if they are 0 and 1."""
        if size is None or len(rows) <= size:
            return Epoch(rows)
        mixed = np.random.default_rng(stream_key("epoch", seed)).permutation(rows.numpy())
        labels = None if classes is None else classes.numpy()[mixed]
        weights = recency(
            np.zeros(len(mixed)) if time is None else time.numpy()[mixed], labels, size
        )

        def pool(chosen: np.ndarray | slice, places: int) -> _Pool:
            return _Pool(mixed[chosen], weights[chosen].cumsum(), places)

        if labels is not None and labels.min() < labels.max():
            sums = np.bincount(labels, weights)
            is_rare = labels == (rare := int(sums.argmin()))
            places = min(int(is_rare.sum()), int(RARE_SHARE * size))
            if (gain := places / sums[rare] * sums[1 - rare] / (size - places)) > 1:
                pools = pool(is_rare, places), pool(~is_rare, size - places)
                return Epoch(rows, pools, math.log(gain) * (1 if rare else -1), seed)
        return Epoch(rows, (pool(slice(None), size),), seed=seed)

    @property
    def size(self) -> int:
        return sum(pool.places for pool in self.pools) or len(self.training)

    def rows(self, items: Tensor, step: int) -> Tensor:
        if not self.pools:
            return self.training.index_select(0, items)
        offset = stream_key("epoch", self.seed, step) % (1 << 40) / (1 << 40)
        places, first, last = items.numpy(), self.pools[0], self.pools[-1]
        later = last.draw(places - first.places, offset)
        return torch.from_numpy(np.where(places < first.places, first.draw(places, offset), later))
