"""What the tasks with a label on each example share."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
from torch import Tensor

from heddle.tasks.base import Embed, Task
from heddle.tasks.label_kinds import RegressionHead, TotalHead, label_head
from heddle.tasks.labels import LabelHead, LabelOptions
from heddle.tasks.outcomes import Metrics, Outcomes

# The scores of some rows, one span after another, so that they need not all fit in memory.
ScoreSpans = Iterable[tuple[slice, Tensor]]
SKEWED = 0.2  # Amounts are totals if their median misses their mean by this share of their size.


class LabelledTask(Task):
    Options = LabelOptions
    unit: str  # What an example is, in the plural.
    labels: LabelHead

    @abstractmethod
    def output_spans(self, embed: Embed, rows: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """The network's outputs for one span of the examples' `rows` after another."""

    def score_spans(self, embed: Embed, rows: Tensor) -> ScoreSpans:
        return ((span, self.labels.scores(part)) for span, part in self.output_spans(embed, rows))

    def explained(self, outputs: Tensor) -> tuple[Tensor, str | None]:
        return self.labels.explained(self.labels.scores(outputs).double())

    @property
    def is_forecast(self) -> bool:
        return self.examples.listed and self.examples.time is not None

    def fitted_labels(self) -> LabelHead:
        """A forecast is trained on the loss that suits its metric."""
        labels = self.examples.labels
        assert labels is not None
        values = labels.values[self.examples.rows["train"]]
        head = label_head(labels.kind, list(labels.classes))
        if self.is_forecast and not labels.classes:
            head = self._amounts_head(values)
        metric = (self.job.metric or head.forecast_metric) if self.is_forecast else None
        head.fit(values, self.job.options.class_weights, metric)
        return head

    def _amounts_head(self, values: Tensor) -> LabelHead:
        """A table of labels does not say that it holds sums or counts, but its skew shows it."""
        readings = self.dataset.readings
        asked = readings.get("question", {}).get("predict", {}).get("keys", {})
        adds_up = asked.get("forecast.aggregate") in ("sum", "count", "count_distinct")
        is_skewed = (values.mean() - values.median()).abs() > SKEWED * values.abs().mean()
        if not readings.get("totals", adds_up or is_skewed):
            return RegressionHead([])
        if self.job.metric == "mae":
            return RegressionHead([], signed=bool((values < 0).any()))
        return TotalHead([])

    @cached_property
    def metric_names(self) -> tuple[str, ...]:  # type: ignore[override]
        usual = self.labels.forecast_metric
        first = [usual] if usual and self.is_forecast else []
        return tuple(dict.fromkeys([*first, *self.labels.metric_names, "loss"]))

    @cached_property
    def values(self) -> Tensor:
        assert self.examples.labels is not None
        return (
            self.labels.adopt(self.examples.labels) if self.stored else self.examples.labels.values
        )

    @property
    def threshold(self) -> float | None:
        return self.labels.threshold_probability

    def _condensed(self, spans: ScoreSpans, rows: Tensor) -> tuple[np.ndarray, float]:
        """The condensed scores of the rows, and their summed loss."""
        head, kept, loss = self.labels, np.empty(0), 0.0
        for span, scores in spans:
            part = head.condense(scores.numpy())
            if span.start == 0:
                kept = np.empty((len(rows), *part.shape[1:]), part.dtype)
            kept[span] = part
            loss += head.summed_loss(scores, self.values[rows[span]])
        return kept, loss

    def evaluate(self, embed: Embed, split: str) -> Metrics:
        return self.evaluate_scores(self.score_spans(embed, self.examples.rows[split]), split)

    def evaluate_scores(self, spans: ScoreSpans, split: str) -> Metrics:
        """The metrics of any scores of a split. In training, validation chooses the threshold."""
        head, rows = self.labels, self.examples.rows[split]
        (scores, loss), truth = self._condensed(spans, rows), self.values[rows].numpy()
        tunes = split == "valid" and not self.stored
        if tunes and (threshold := head.best_threshold(truth, scores)) is not None:
            head.threshold.fill_(threshold)
        return head.metrics(truth, scores, head.decide(scores)) | {"loss": loss / len(rows)}

    def outcomes(self, embed: Embed, split: str) -> Outcomes:
        rows, training = (self.examples.rows[name] for name in (split, "train"))
        scores, _ = self._condensed(self.score_spans(embed, rows), rows)
        degree = self.dataset.graph.in_degree(self.examples.nodes[0, rows])
        values = self.values[rows], self.values[training]
        return self.labels.outcomes(scores, *values, degree, self.unit)

    def describe_labels(self) -> str:
        return self.labels.balance(self.values[self.examples.rows["train"]])
