"""Metrics for labels. One that the rows leave undefined is NaN."""

import math

import numpy as np

from heddle.tasks.outcomes import Metrics

CALIBRATION_BINS = 10


def multiclass(truth: np.ndarray, predicted: np.ndarray) -> Metrics:
    return {
        "accuracy": float((truth == predicted).mean()),
        "macro_f1": float(np.nanmean(_f1_by_class(truth, predicted))),
    }


def _f1_by_class(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """NaN for a class that neither has. The report calls this hundreds of times, and
    scikit-learn's input checks would take most of that time."""
    both = np.bincount(np.concatenate([truth, predicted]), minlength=2)
    hits = np.bincount(truth[truth == predicted], minlength=len(both))
    return np.divide(2 * hits, both, np.full(len(both), np.nan), where=both > 0)


def of_counts(true: int, chosen: int, hits: int) -> Metrics:
    """For one class, from how many rows have it, are predicted to have it, and both.

    The report draws the first metric as a bar.
    """
    return {
        "precision": hits / max(1, chosen),
        "recall": hits / max(1, true),
        "f1": 2 * hits / max(1, true + chosen),
    }


def binary(truth: np.ndarray, scores: np.ndarray, predicted: np.ndarray) -> Metrics:
    true, chosen, hits = map(np.count_nonzero, (truth, predicted, truth & predicted))
    rows, at_threshold = len(truth), of_counts(int(true), int(chosen), int(hits))
    by_class = (rows - true - chosen + hits, 2 * rows - true - chosen), (hits, true + chosen)
    f1s = [2 * right / both for right, both in by_class if both]
    found = _ranking(truth[:, None], scores[:, None]) | {
        "accuracy": float((by_class[0][0] + hits) / rows) if rows else math.nan,
        "macro_f1": float(sum(f1s) / len(f1s)) if rows else math.nan,
    }
    return found | {name: at_threshold[name] for name in ("f1", "precision", "recall")}


def multilabel(truth: np.ndarray, scores: np.ndarray, predicted: np.ndarray) -> Metrics:
    """Macro averages are over the classes that occur among the rows."""
    hits, both = (truth & predicted).sum(0), truth.sum(0) + predicted.sum(0)
    occurs = truth.any(0)
    return _ranking(truth, scores) | {
        "macro_f1": float((2 * hits[occurs] / both[occurs]).mean()) if occurs.any() else math.nan,
        "micro_f1": float(2 * hits.sum() / max(1, both.sum())),
    }


def _ranking(truth: np.ndarray, scores: np.ndarray) -> Metrics:
    """Means over the columns that have both positives and negatives."""
    mixed = np.flatnonzero(truth.any(0) & ~truth.all(0))
    found = [_column_ranking(truth[:, c], scores[:, c]) for c in mixed]
    precision, area = np.mean(found or [(math.nan, math.nan)], axis=0).tolist()
    return {"average_precision": precision, "roc_auc": area}


def _column_ranking(truth: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    """Average precision and ROC AUC, from where the positives stand among all scores.

    They equal scikit-learn's, whose input checks would take an hour over the report's resamples
    of some thousand tags.
    """
    everyone, positives = np.sort(scores), np.sort(scores[truth])
    if math.isnan(everyone[-1]):
        return math.nan, math.nan
    below, up_to = everyone.searchsorted(positives), everyone.searchsorted(positives, "right")
    rows, count = len(everyone), len(positives)
    precisions = (count - positives.searchsorted(positives)) / (rows - below)
    # A tie counts as half a win. The positives' wins over each other add up to count² / 2.
    wins = (int((below + up_to).sum()) - count**2) / 2
    return float(precisions.sum()) / count, wins / (count * (rows - count))


def regression(truth: np.ndarray, predicted: np.ndarray) -> Metrics:
    errors = predicted - truth
    squared, variance = float((errors**2).mean()), float(truth.var())
    return {
        "rmse": math.sqrt(squared),
        "mae": float(np.abs(errors).mean()),
        "r2": 1 - squared / variance if variance else math.nan,
    }


def calibration(predicted: np.ndarray, observed: np.ndarray, even: bool) -> list[list[float]]:
    """Rows of the mean prediction, the mean outcome and their count, from low to high.

    The bins are tenths of the rows, or with `even` of the way from 0 to 1.
    """
    steps = np.arange(1, CALIBRATION_BINS) / CALIBRATION_BINS
    bins = np.searchsorted(steps if even else np.quantile(predicted, steps), predicted)
    counts = np.bincount(bins)
    means = (
        np.bincount(bins, part)[counts > 0] / counts[counts > 0] for part in (predicted, observed)
    )
    return np.column_stack([*means, counts[counts > 0]]).tolist()


def calibration_error(bins: list[list[float]]) -> float:
    """The mean gap between prediction and outcome, over the bins that `calibration` gives."""
    predicted, observed, counts = np.array(bins).T
    return float(np.abs(predicted - observed) @ counts / counts.sum())
