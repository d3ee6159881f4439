"""Members: whatever is fitted to a task's labels and scores its examples.

The GNN is one, and so is each baseline of the report. All are measured from their scores alone.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from heddle.engine.paths import open_inference
from heddle.engine.pipeline import Pipeline
from heddle.tasks.labelled import LabelledTask
from heddle.tasks.outcomes import Measure


class Member(ABC):
    task: LabelledTask
    threshold: float | None = None  # On its own scores. None is the one that the task's head keeps.

    @abstractmethod
    def scores(self, rows: Tensor) -> np.ndarray:
        """For these rows of the task's examples, as `LabelHead.condense` leaves them."""

    def measure(self, rows: Tensor, scores: np.ndarray | None = None) -> Measure:
        """Its metrics on any part of `rows`. Give their `scores` where they are at hand."""
        scores = self.scores(rows) if scores is None else scores
        return self.task.labels.measure(self.task.values[rows].numpy(), scores, self.threshold)


class GnnMember(Member):
    """The trained network, on the run's own pipeline or an altered one. Every rank must call it."""

    def __init__(self, task: LabelledTask, pipeline: Pipeline) -> None:
        self.task, self.pipeline = copy.copy(task), pipeline
        # An edge's own columns are read by the task. Its times stay those of the whole graph.
        self.task.examples = pipeline.dataset.examples  # type: ignore[misc, assignment]

    def whole_scores(self, rows: Tensor) -> Iterator[Tensor]:
        """The scores of every output, for one span of `rows` after another."""
        return (part for _, part in self.task.score_spans(open_inference(self.pipeline), rows))

    def scores(self, rows: Tensor) -> np.ndarray:
        condense = self.task.labels.condense
        return np.concatenate([condense(part.numpy()) for part in self.whole_scores(rows)])
