"""Metrics for labels. One that the rows leave undefined is NaN."""

import math

import numpy as np

from heddle.tasks.base import Metrics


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


def binary(truth: np.ndarray, scores: np.ndarray, predicted: np.ndarray) -> Metrics:
    hits, positives, chosen = (int(flags.sum()) for flags in (truth & predicted, truth, predicted))
    at_threshold = {
        "f1": 2 * hits / max(1, positives + chosen),
        "precision": hits / max(1, chosen),
        "recall": hits / max(1, positives),
    }
    return _ranking(truth[:, None], scores[:, None]) | multiclass(truth, predicted) | at_threshold


def multilabel(truth: np.ndarray, scores: np.ndarray, predicted: np.ndarray) -> Metrics:
    """Macro averages are over the classes that occur among the rows."""
    hits, both = (truth & predicted).sum(0), truth.sum(0) + predicted.sum(0)
    occurs = truth.any(0)
    return _ranking(truth, scores) | {
        "macro_f1": float((2 * hits[occurs] / both[occurs]).mean()) if occurs.any() else math.nan,
        "micro_f1": float(2 * hits.sum() / max(1, both.sum())),
    }


def _ranking(truth: np.ndarray, scores: np.ndarray) -> Metrics:
    from sklearn.metrics import average_precision_score, roc_auc_score

    mixed = np.flatnonzero(truth.any(0) & ~truth.all(0))
    return {
        name: float(np.mean([score(truth[:, c], scores[:, c]) for c in mixed] or math.nan))
        for name, score in (
            ("average_precision", average_precision_score),
            ("roc_auc", roc_auc_score),
        )
    }


def regression(truth: np.ndarray, predicted: np.ndarray) -> Metrics:
    errors = predicted - truth
    squared, variance = float((errors**2).mean()), float(truth.var())
    return {
        "rmse": math.sqrt(squared),
        "mae": float(np.abs(errors).mean()),
        "r2": 1 - squared / variance if variance else math.nan,
    }


def best_threshold(truth: np.ndarray, scores: np.ndarray) -> float:
    """The score above which calling a row positive gives the best F1."""
    from sklearn.metrics import precision_recall_curve

    precision, recall, levels = precision_recall_curve(truth.ravel(), scores.ravel())
    best = int((precision * recall / np.maximum(precision + recall, 1e-12))[:-1].argmax())
    # Halfway to the next score below, so that rounding cannot move a row across it.
    return float(levels[best] + (levels[best - 1] if best else levels[best] - 1)) / 2
