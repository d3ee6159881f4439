"""A split's results item by item, from which the report draws intervals and breakdowns."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

Metrics = dict[str, float]
# The metrics of some items, which may repeat.
Measure = Callable[[np.ndarray], Metrics]


@dataclass(frozen=True)
class Outcomes:
    unit: str  # What an item is, in the plural.
    measure: Measure
    degree: np.ndarray  # In the graph, of each item's node or source.
    baseline_name: str
    baseline: Callable[[], Metrics]
    # Rows of (name, count, metrics), for each class or relation.
    breakdown: Callable[[], list[tuple[str, int, Metrics]]]
    breakdown_name: str
    cost: int = 1  # How many columns one measurement ranks.
    confusion: tuple[list[str], np.ndarray] | None = None  # Classes, and [true, predicted] counts.
    ranks: np.ndarray | None = None
    # The baseline item by item. With it, the report resamples model and baseline in pairs.
    baseline_measure: Measure | None = None

    def overall(self) -> Metrics:
        return self.measure(np.arange(len(self.degree)))
