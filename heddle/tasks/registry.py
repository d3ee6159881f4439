"""The tasks, by the name that `task=` gives them."""

from dataclasses import replace
from typing import TYPE_CHECKING

from heddle.data.dataset import TRAIN, Dataset
from heddle.runtime.errors import HeddleError
from heddle.runtime.options import all_kinds, own_kind
from heddle.tasks import edge_values, link, link_forecast, node, unsupervised
from heddle.tasks.base import Job, Task, TaskOptions, TaskState
from heddle.tasks.labels import LabelOptions
from heddle.tasks.pairs import PairTask
from heddle.tasks.timed_links.task import TimedLinkTask

TASKS: dict[str, type[Task]] = {
    "node_classification": node.NodeTask,
    "node_regression": node.NodeTask,
    "link_prediction": link.LinkTask,
    "link_forecast": link_forecast.LinkForecastTask,
    "edge_classification": edge_values.EdgeValueTask,
    "edge_regression": edge_values.EdgeValueTask,
    "unsupervised": unsupervised.UnsupervisedTask,
}
_OPTIONS = {name: task.Options for name, task in TASKS.items()}

if TYPE_CHECKING:

    class TaskSettings(link.LinkOptions, LabelOptions): ...
else:
    TaskSettings = all_kinds(f"{__name__}.TaskSettings", TaskOptions, _OPTIONS, default="auto")


def build_task(dataset: Dataset, job: Job, state: TaskState | None = None) -> Task:
    """`job.options` are the `TaskSettings`. A `state` gives a trained model's task again."""
    name = state.name if state else _name_for(dataset, job.options.kind)
    options = own_kind(replace(job.options, kind=name), _OPTIONS)
    if job.paths and not issubclass(TASKS[name], PairTask):
        raise HeddleError(
            f"model=paths scores pairs of nodes, and task={name} asks about single ones. Choose "
            "another model, or give graph.yaml a `predict: {edge: ...}`."
        )
    kind = TimedLinkTask if _ranks_candidates(name, dataset, job, state) else TASKS[name]
    return kind(name, dataset, replace(job, options=options), state)


def _ranks_candidates(name: str, dataset: Dataset, job: Job, state: TaskState | None) -> bool:
    if not (job.pair_features and name.startswith("link_")):
        return False
    if state:
        return state.target["timed"]
    return dataset.examples is not None and TimedLinkTask.fits(name, dataset.examples)


def _name_for(dataset: Dataset, wanted: str) -> str:
    examples = dataset.examples
    if wanted == "unsupervised":
        return wanted
    if examples is None:
        raise HeddleError(
            "The data does not say what to predict. Add `predict: {node: TYPE, column: LABEL}` to "
            "graph.yaml; for RDF set data.labels.train, .id and .column; for PyG set `y`. "
            "task=link_prediction and task=unsupervised need no labels."
        )
    if not (examples.split == TRAIN).any():
        raise HeddleError("The train split is empty. Mark some labelled rows as train.")
    if wanted in TASKS and TASKS[wanted].fits(wanted, examples):
        return wanted
    name = next(name for name, task in TASKS.items() if task.fits(name, examples))
    if wanted != "auto" and (wanted, name) != ("link_prediction", "link_forecast"):
        raise HeddleError(
            f"task={wanted} does not fit the data, which calls for {name}. "
            "Leave `task` out, or change `predict` in graph.yaml."
        )
    return name
