"""Metrics of labels that are cheap to measure again and again, and the bootstrap that does so."""

import math
from collections.abc import Mapping

import numpy as np

from heddle.tasks import metrics
from heddle.tasks.outcomes import Measure, Metrics

MOST_RESAMPLES, FEWEST_RESAMPLES = 200, 40
RESAMPLED_CELLS = 2e7


def label_measure(kind: str, truth: np.ndarray, scores: np.ndarray, threshold: float) -> Measure:
    """The metrics of `LabelHead.score_metrics`. With many classes, `scores` holds the chosen one.

    scikit-learn would sort each tag's scores again for each resample.
    """
    if kind == "multiclass":
        return lambda rows: metrics.multiclass(truth[rows], scores[rows])
    if kind == "regression":
        return lambda rows: metrics.regression(truth[rows], scores[rows, 0])
    flags, chosen = truth.reshape(scores.shape).astype(bool), scores > threshold
    ranking, parts = (
        _Ranking(flags, scores),
        [np.nonzero(f) for f in (flags, chosen, flags & chosen)],
    )

    def measure(rows: np.ndarray) -> Metrics:
        weights = np.bincount(rows, minlength=len(flags))
        true, called, hits = (np.bincount(tag, weights[at], flags.shape[1]) for at, tag in parts)
        f1 = float(2 * hits.sum() / max(1, true.sum() + called.sum()))
        if kind == "multilabel":
            by_tag = 2 * hits[true > 0] / (true + called)[true > 0]
            return ranking(weights) | {"macro_f1": _mean(by_tag), "micro_f1": f1}
        precision, recall = (float(hits[0] / max(1, part[0])) for part in (called, true))
        by_class = metrics.multiclass(flags[rows, 0], chosen[rows, 0])
        return ranking(weights) | by_class | {"f1": f1, "precision": precision, "recall": recall}

    return measure


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else math.nan


class _Ranking:
    """Average precision and ROC AUC under any weights of the rows, from one sort of each tag."""

    def __init__(self, truth: np.ndarray, scores: np.ndarray) -> None:
        truth, scores = (part.T[truth.any(0)] for part in (truth, scores))
        self.order = scores.argsort(1)
        truth, scores = (np.take_along_axis(part, self.order, 1) for part in (truth, scores))
        # Where each positive's ties begin and end, among all cells and among the positives.
        begins = np.ones(scores.shape, bool)
        begins[:, 1:] = scores[:, 1:] != scores[:, :-1]
        bounds, positives = np.append(np.flatnonzero(begins), begins.size), np.flatnonzero(truth)
        tie = np.searchsorted(bounds, positives, "right")
        self.tag, self.rows = positives // scores.shape[1], self.order.ravel()[positives]
        firsts = self.tag * scores.shape[1]
        self.cells = np.stack([firsts, bounds[tie - 1], bounds[tie], firsts + scores.shape[1]])
        self.positives = np.searchsorted(positives, self.cells)

    def __call__(self, weights: np.ndarray) -> Metrics:
        own = weights[self.rows]
        every = np.append(0, weights[self.order].cumsum())[self.cells]
        positive = np.append(0, own.cumsum())[self.positives]
        negative = every - positive - (every - positive)[0]
        precision = (positive[3] - positive[1]) / np.maximum(every[3] - every[1], 1)
        beaten = (negative[1] + negative[2]) / 2 / np.maximum(negative[3], 1)
        counts = np.bincount(self.tag, own)
        mixed = (counts > 0) & (counts < weights.sum())
        return {
            name: _mean(np.bincount(self.tag, own * values)[mixed] / counts[mixed])
            for name, values in (("average_precision", precision), ("roc_auc", beaten))
        }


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
