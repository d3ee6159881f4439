"""`Outcomes` for labels."""

import numpy as np
from torch import Tensor

from heddle.tasks.labels import LabelHead
from heddle.tasks.outcomes import Outcomes


def label_outcomes(
    head: LabelHead, scores: np.ndarray, values: Tensor, training: Tensor, degree: Tensor, unit: str
) -> Outcomes:
    """`scores` are for rows with the labels `values`. The `training` labels set the baseline."""
    truth, predicted = values.numpy(), head.decide(scores)
    name, constant = head.constant(training.numpy(), head.metric_names[0], len(truth))
    confusion = head.confusion(truth, predicted)
    return Outcomes(
        unit,
        head.measure(truth, scores),
        degree.numpy(),
        name,
        head.measure(truth, constant, 0.5),
        lambda: head.by_class(truth, predicted),
        "class",
        head.kept_columns,
        None if confusion is None else (head.classes, confusion),
    )
