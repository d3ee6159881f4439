"""What the tasks with a label on each example share."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property

import numpy as np
from torch import Tensor

from heddle.tasks.base import Embed, Metrics, Task, table_spans
from heddle.tasks.label_outcomes import label_outcomes
from heddle.tasks.labels import LabelHead, LabelOptions, describe_labels, label_head
from heddle.tasks.outcomes import Outcomes


class LabelledTask(Task):
    Options = LabelOptions
    unit: str  # What an example is, in the plural.
    labels: LabelHead

    @abstractmethod
    def outputs(self, embed: Embed, rows: Tensor) -> Tensor:
        """What `labels` takes, for some rows of the examples."""

    def output_spans(self, embed: Embed, rows: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """`outputs`, for one span of `rows` after another."""
        outputs = self.outputs(embed, rows)
        return ((span, outputs[span]) for span in table_spans(*outputs.shape))

    @property
    def is_forecast(self) -> bool:
        return self.examples.listed and self.examples.time is not None

    def fitted_labels(self) -> LabelHead:
        """A forecast that is measured by its absolute error is trained on that."""
        labels = self.examples.labels
        assert labels is not None
        absolute = (
            labels.kind == "regression" and self.is_forecast and self.job.metric in (None, "mae")
        )
        head = label_head(
            labels.kind, list(labels.classes), **{"absolute": True} if absolute else {}
        )
        head.fit(labels.values[self.examples.rows["train"]], self.job.options.class_weights)
        return head

    @cached_property
    def metric_names(self) -> tuple[str, ...]:  # type: ignore[override]
        """Forecasts are compared by ROC AUC and absolute error, so those come first for them."""
        names = (*self.labels.metric_names, "loss")
        first = [name for name in names if self.is_forecast and name in ("roc_auc", "mae")]
        return tuple(dict.fromkeys([*first, *names]))

    @cached_property
    def values(self) -> Tensor:
        assert self.examples.labels is not None
        return (
            self.labels.adopt(self.examples.labels) if self.stored else self.examples.labels.values
        )

    @property
    def threshold(self) -> float | None:
        return self.labels.threshold_probability

    def _scored(self, embed: Embed, rows: Tensor) -> tuple[np.ndarray, float]:
        """The condensed scores of the rows, and their summed loss."""
        head, scores, loss = self.labels, np.empty(0), 0.0
        for span, outputs in self.output_spans(embed, rows):
            own = head.condense(head.scores(outputs).numpy())
            if span.start == 0:
                scores = np.empty((len(rows), *own.shape[1:]), own.dtype)
            scores[span] = own
            loss += head.summed_loss(outputs, self.values[rows[span]])
        return scores, loss

    def evaluate(self, embed: Embed, split: str) -> Metrics:
        rows = self.examples.rows[split]
        (scores, loss), truth = self._scored(embed, rows), self.values[rows].numpy()
        if split == "valid" and not self.stored:
            self.labels.choose_threshold(scores, truth)
        return self.labels.score_metrics(scores, truth) | {"loss": loss / len(rows)}

    def outcomes(self, embed: Embed, split: str) -> Outcomes:
        rows, training = (self.examples.rows[name] for name in (split, "train"))
        scores, _ = self._scored(embed, rows)
        degree = self.dataset.graph.in_degree(self.examples.nodes[0, rows])
        values = self.values[rows], self.values[training]
        return label_outcomes(self.labels, scores, *values, degree, self.unit)

    def describe_labels(self) -> str:
        assert self.examples.labels is not None
        return describe_labels(self.examples.labels, self.examples.rows["train"])
