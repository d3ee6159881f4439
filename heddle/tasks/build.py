"""The task that the settings and the data ask for."""

from heddle.data.dataset import Dataset
from heddle.errors import HeddleError
from heddle.settings import Settings
from heddle.tasks.base import Task
from heddle.tasks.node import NodeTask


def build_task(settings: Settings, dataset: Dataset) -> Task:
    if dataset.target is None:
        raise HeddleError(
            "The data does not say what to predict. Add `predict: {node: TYPE, column: LABEL}` to "
            "graph.yaml; for RDF set data.labels.train, .id and .column; for PyG set `y`."
        )
    task = NodeTask(dataset, dataset.target, settings.task)
    if settings.task.kind not in ("auto", task.name):
        raise HeddleError(
            f"task={settings.task.kind} does not fit the data, whose labels call for {task.name}. "
            "Leave `task` out, or change `predict` in graph.yaml."
        )
    return task
