"""Which training rows an epoch has, where there are too many for it to have all."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from heddle.ops.keys import stream_key

RARE_SHARE = 1 / 3  # Of an epoch, for the rarer of two classes, if it has so many rows.


@dataclass(frozen=True)
class Epoch:
    """Its items are places, which each step fills with other rows. So all rows get their turn.

    The first `rare_places` take rows of `rare`, and the others rows of `common`.
    """

    size: int
    common: Tensor
    rare: Tensor
    rare_places: int = 0
    oversampling: float = 0.0  # As `LabelHead` has it. Its loss allows for that.
    seed: int = 0

    @staticmethod
    def of(rows: Tensor, size: int | None, classes: Tensor | None, seed: int) -> "Epoch":
        """`classes` are the labels of all examples, if they are 0 and 1."""
        if size is None or len(rows) <= size:
            return Epoch(len(rows), rows, rows[:0])
        order = np.random.default_rng(stream_key("epoch", seed)).permutation(len(rows))
        rows = rows[torch.from_numpy(order)]
        if classes is not None:
            common, rare = rows[classes[rows] == 0], rows[classes[rows] == 1]
            sign = 1 if len(rare) < len(common) else -1
            common, rare = (common, rare)[::sign]
            places = min(len(rare), int(RARE_SHARE * size))
            if (gain := places / max(1, len(rare)) * len(common) / (size - places)) > 1:
                return Epoch(size, common, rare, places, sign * math.log(gain), seed)
        return Epoch(size, rows, rows[:0], seed=seed)

    def rows(self, items: Tensor, step: int) -> Tensor:
        if self.size == len(self.common) + len(self.rare):
            return self.common.index_select(0, items)
        turned = items + stream_key("epoch", self.seed, step) % (1 << 40)
        rows = self.common[turned % len(self.common)]
        if self.rare_places:
            return torch.where(items < self.rare_places, self.rare[turned % len(self.rare)], rows)
        return rows
