"""Segments and periods on which a model does much worse than on all of its test rows."""

from typing import Any

import numpy as np

from heddle.tasks.base import LOWER_IS_BETTER
from heddle.tasks.outcomes import Measure
from heddle.training.breakdowns import Groups
from heddle.training.resampling import RESAMPLED_CELLS

LARGE = 0.1  # The share of the rows from which a segment counts.
CHANCE = {"roc_auc": 0.5}  # What a model that knows nothing scores, where that is not 0.
MOST_DRAWS, FEWEST_DRAWS = 400, 20


def is_much_worse(metric: str, part: float, whole: float) -> bool:
    """An error is half as large again. Any other metric has lost a third of its lead over chance,
    or is nearly twice as far from 1. An undefined one is never worse."""
    if metric in LOWER_IS_BETTER:
        return part > 1.5 * whole
    gap = whole - part
    return gap >= max(0.02, (whole - CHANCE.get(metric, 0)) / 3) or gap >= max(
        0.1, 0.75 * (1 - whole)
    )


def weak_spots(
    measure: Measure, labels: np.ndarray, groups: Groups, metric: str
) -> list[dict[str, Any]]:
    """The groups that do much worse, and worse than any of many random groups of their size."""
    everything, found = np.arange(len(labels)), []
    whole, sign = measure(everything)[metric], -1 if metric in LOWER_IS_BETTER else 1
    for name, rows in groups:
        if not is_much_worse(metric, value := measure(rows)[metric], whole):
            continue
        # A ranking also gains from telling the groups apart, so all of them may be below the whole.
        if not is_much_worse(metric, value, measure(np.delete(everything, rows))[metric]):
            continue
        # Larger amounts have larger errors, so the error must be larger for their size too.
        if sign < 0 and value * np.abs(labels).mean() < 1.25 * whole * np.abs(labels[rows]).mean():
            continue
        count = np.clip(RESAMPLED_CELLS // (4 * labels[rows].size), FEWEST_DRAWS, MOST_DRAWS)
        random = np.random.default_rng(0)
        draws = (random.choice(everything, len(rows), replace=False) for _ in range(int(count)))
        if not any(sign * measure(draw)[metric] <= sign * value for draw in draws):
            share = len(rows) / len(everything)
            found.append({"name": name, "share": share, "metric": metric, "value": value})
    return found
