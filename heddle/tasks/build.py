"""The task that the settings and the data ask for."""

from heddle.data.dataset import TRAIN, Dataset, NodeTarget
from heddle.errors import HeddleError
from heddle.ranks import ALONE, Ranks
from heddle.settings import Settings
from heddle.tasks.base import Task
from heddle.tasks.edge_values import EdgeValueTask
from heddle.tasks.link import LinkTask
from heddle.tasks.node import NodeTask
from heddle.tasks.unsupervised import UnsupervisedTask


def build_task(settings: Settings, dataset: Dataset, ranks: Ranks = ALONE) -> Task:
    task = _implied_task(settings, dataset, ranks)
    if settings.task.kind not in ("auto", task.name):
        raise HeddleError(
            f"task={settings.task.kind} does not fit the data, which calls for {task.name}. "
            "Leave `task` out, or change `predict` in graph.yaml."
        )
    settings.task.refuse_unused_keys(task.name)
    return task


def _implied_task(settings: Settings, dataset: Dataset, ranks: Ranks) -> Task:
    target = dataset.target
    if settings.task.kind == "unsupervised":
        return UnsupervisedTask(dataset, settings)
    if target is None:
        raise HeddleError(
            "The data does not say what to predict. Add `predict: {node: TYPE, column: LABEL}` to "
            "graph.yaml; for RDF set data.labels.train, .id and .column; for PyG set `y`. "
            "task=link_prediction and task=unsupervised need no labels."
        )
    if not (target.split == TRAIN).any():
        raise HeddleError("The train split is empty. Mark some labelled rows as train.")
    if isinstance(target, NodeTarget):
        return NodeTask(dataset, target, settings)
    if target.labels:
        return EdgeValueTask(dataset, target, target.labels, settings)
    return LinkTask(dataset, target, settings, ranks)
