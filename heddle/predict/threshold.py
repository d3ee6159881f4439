"""`threshold=`: the same probabilities, decided at another cut."""

from numbers import Real
from typing import Any

from heddle.runtime.errors import HeddleError
from heddle.tasks.base import Task
from heddle.tasks.labelled import LabelledTask


def check_threshold(threshold: Any, head: dict[str, Any]) -> None:
    """`head` is the stored description, so this needs no data."""
    if threshold is None:
        return
    if isinstance(threshold, bool) or not (
        isinstance(threshold, Real) and 0 <= float(threshold) <= 1
    ):
        raise HeddleError(f"threshold={threshold!r}: must be a probability, from 0 to 1.")
    if head.get("kind") not in ("binary", "multilabel"):
        raise HeddleError(
            f"threshold={threshold}: only a run with two classes or tags has one. Leave it out."
        )


def at_threshold(task: Task, threshold: float | None) -> Task:
    if threshold is None or not isinstance(task, LabelledTask):
        return task
    return task.with_threshold(float(threshold))
