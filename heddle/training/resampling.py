"""Measuring any scores on any of their rows, and the bootstrap that does so many times."""

from collections.abc import Mapping

import numpy as np

from heddle.tasks import metrics
from heddle.tasks.outcomes import Measure, Metrics

MOST_RESAMPLES, FEWEST_RESAMPLES = 200, 40
RESAMPLED_CELLS = 2e7


def label_measure(kind: str, truth: np.ndarray, scores: np.ndarray, threshold: float) -> Measure:
    """As `LabelHead.score_metrics` of condensed scores, but with a threshold of their own."""
    if kind == "multiclass":
        return lambda rows: metrics.multiclass(truth[rows], scores[rows])
    if kind == "regression":
        return lambda rows: metrics.regression(truth[rows], scores[rows, 0])
    flags, chosen = truth.astype(bool), scores > threshold
    if kind == "binary":
        return lambda rows: metrics.binary(flags[rows], scores[rows, 0], chosen[rows, 0])
    return lambda rows: metrics.multilabel(flags[rows], scores[rows], chosen[rows])


def bootstrap(
    measures: Mapping[str, Measure], groups: np.ndarray, cost: int
) -> dict[str, dict[str, np.ndarray]]:
    """Each measure's metrics on the same resamples. The items of one group are drawn together."""
    random, count = np.random.default_rng(0), int(groups.max()) + 1
    resamples = np.clip(RESAMPLED_CELLS // (cost * len(groups)), FEWEST_RESAMPLES, MOST_RESAMPLES)
    draws: dict[str, list[Metrics]] = {name: [] for name in measures}
    for _ in range(int(resamples)):
        times = np.bincount(random.integers(count, size=count), minlength=count)
        rows = np.repeat(np.arange(len(groups)), times[groups])
        for name, measure in measures.items():
            draws[name].append(measure(rows))
    return {
        name: {key: np.array([draw[key] for draw in own]) for key in own[0]}
        for name, own in draws.items()
    }


def interval(draws: np.ndarray) -> list[float] | None:
    """The middle 95% of the resamples on which the metric is defined."""
    defined = draws[~np.isnan(draws)]
    return np.quantile(defined, [0.025, 0.975]).tolist() if len(defined) else None
