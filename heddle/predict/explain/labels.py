"""Under `model.label_input`, a node's training labels are one more of its columns."""

from typing import cast

import torch

from heddle.data.dataset import TRAIN
from heddle.data.known_labels import MOST_DEVIATIONS, MOST_LABELS
from heddle.predict.explain.cells import beyond, rounded
from heddle.tasks.base import Case
from heddle.tasks.labelled import LabelledTask

LABEL = "label"  # The `type` in that column's state.


def labels_text(case: Case, node: int) -> str:
    """Those of a node that the prediction reads, the latest last."""
    table, task = case.embed.pipeline.label_table, cast(LabelledTask, case.task)
    assert task.stored is not None
    rows = torch.arange(*table.ptr[node - table.start :][:2].tolist())
    if table.times is not None and case.time is not None:
        rows = rows[table.times[table.keys[rows] % len(table.times)] <= case.time]
    head, bags, items = task.labels, table.tokens, table.items[rows[-MOST_LABELS:]].tolist()
    if head.classes:
        found = (bags.tokens[bags.ptr[item] : bags.ptr[item + 1]].tolist() for item in items)
        names = ([head.classes[at] for at in bag if at < len(head.classes)] for bag in found)
        return ", ".join(map("|".join, names))
    mean, deviation = float(head.offset), float(head.scale)
    if task.stored.labels is not None:  # A forecast's head is centred on the median.
        trained = task.stored.labels[task.stored.split == TRAIN]
        mean, deviation = float(trained.mean()), float(trained.std(correction=0)) or 1.0
    error = deviation * torch.finfo(bags.weights.dtype).eps
    return ", ".join(
        rounded(mean + deviation * scaled, error) + beyond(scaled, MOST_DEVIATIONS)
        for scaled in bags.weights[bags.ptr[items]].tolist()
    )
