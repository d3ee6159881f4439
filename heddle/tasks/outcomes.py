"""A split's results item by item, from which the report draws intervals and breakdowns."""

from collections.abc import Callable
from dataclasses import dataclass, field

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
    baseline: Measure
    # Rows of (name, count, metrics), for each class or relation.
    breakdown: Callable[[], list[tuple[str, int, Metrics]]]
    breakdown_name: str
    cost: int = 1  # How many columns one measurement ranks.
    confusion: tuple[list[str], np.ndarray] | None = None  # Classes, and [true, predicted] counts.
    ranks: np.ndarray | None = None
    paired: bool = True  # Whether the report resamples the baseline together with the model.
    more_baselines: dict[str, Measure] = field(default_factory=dict)

    def overall(self) -> Metrics:
        return self.measure(np.arange(len(self.degree)))
