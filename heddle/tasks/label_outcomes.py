"""`Outcomes` for labels."""

import numpy as np
from torch import Tensor

from heddle.tasks.labels import LabelHead, class_counts
from heddle.tasks.outcomes import Metrics, Outcomes

MAX_CONFUSION_CLASSES = 50


def label_outcomes(
    head: LabelHead, scores: np.ndarray, values: Tensor, training: Tensor, degree: Tensor, unit: str
) -> Outcomes:
    """`scores` are the head's for rows with the labels `values`; `training` sets the baseline."""
    truth, classes, regression = values.numpy(), head.classes, head.kind == "regression"
    scores = head.condense(scores)
    chosen = scores > float(head.threshold)
    predicted = scores if head.kind == "multiclass" else chosen[:, 0].astype(np.int64)

    def measure(rows: np.ndarray) -> Metrics:
        return head.score_metrics(scores[rows], truth[rows])

    def baseline() -> Metrics:
        if regression:
            constant = training.mean().numpy()[None]
        else:
            shares = class_counts(training, len(classes)).numpy() / len(training)
            constant = shares[-head.in_channels :] - 0.5 + float(head.threshold)
        constant = head.condense(constant[None])
        return head.score_metrics(np.broadcast_to(constant, scores.shape), truth)

    def by_class() -> list[tuple[str, int, Metrics]]:
        if head.kind == "multilabel":
            counts = [truth.sum(0), chosen.sum(0), (truth & chosen).sum(0)]
        elif classes:
            parts = truth, predicted, truth[truth == predicted]
            counts = [np.bincount(part, minlength=len(classes)) for part in parts]
        else:
            return []
        return [
            (
                name,
                int(n),
                {"precision": hit / max(1, p), "recall": hit / n, "f1": 2 * hit / (n + p)},
            )
            for name, n, p, hit in zip(classes, *counts, strict=True)
            if n
        ]

    confusion = None
    if head.kind in ("multiclass", "binary") and (size := len(classes)) <= MAX_CONFUSION_CLASSES:
        confusion = (
            classes,
            np.bincount(truth * size + predicted, minlength=size**2).reshape(size, -1),
        )
    name = "Training mean" if regression else "Majority"
    cost = len(classes) if head.kind == "multilabel" else 1
    return Outcomes(
        unit, measure, degree.numpy(), name, baseline, by_class, "class", cost, confusion
    )
