"""The bootstrap, which gives each metric an interval."""

from collections.abc import Mapping

import numpy as np

from heddle.tasks.outcomes import Measure, Metrics

MOST_RESAMPLES, FEWEST_RESAMPLES = 200, 40
RESAMPLED_CELLS = 2e7


def bootstrap(
    measures: Mapping[str, Measure], groups: np.ndarray, cost: int, most: int = MOST_RESAMPLES
) -> dict[str, dict[str, np.ndarray]]:
    """Each measure's metrics on the same resamples. The items of one group are drawn together."""
    random, count = np.random.default_rng(0), int(groups.max()) + 1
    resamples = min(most, max(RESAMPLED_CELLS // (cost * len(groups)), FEWEST_RESAMPLES))
    draws: dict[str, list[Metrics]] = {name: [] for name in measures}
    for _ in range(int(resamples)):
        times = np.bincount(random.integers(count, size=count), minlength=count)
        rows = np.repeat(np.arange(len(groups)), times[groups])
        for name, measure in measures.items():
            draws[name].append(measure(rows))
    return {
        name: {key: np.array([draw[key] for draw in found]) for key in found[0]}
        for name, found in draws.items()
    }


def interval(draws: np.ndarray) -> list[float] | None:
    """The middle 95% of the resamples on which the metric is defined."""
    defined = draws[~np.isnan(draws)]
    return np.quantile(defined, [0.025, 0.975]).tolist() if len(defined) else None
