"""What the tasks with a label on each example share."""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from heddle.data.dataset import Dataset
from heddle.models.trees import Trees
from heddle.runtime.errors import HeddleError
from heddle.tasks.base import Embed, Job, Task, TaskState, table_spans
from heddle.tasks.blend import Blend, MemberScores
from heddle.tasks.epochs import Epoch, recency
from heddle.tasks.label_kinds import RegressionHead, TotalHead, label_head
from heddle.tasks.labels import LabelHead, LabelOptions
from heddle.tasks.metrics import calibration, calibration_error
from heddle.tasks.outcomes import Metrics, Outcomes
from heddle.tasks.quantiles import QuantileHead
from heddle.tasks.tree_inputs import Subjects, TreeInputs

# The scores of some rows, one span after another, so that they need not all fit in memory.
ScoreSpans = Iterable[tuple[slice, Tensor]]
MAX_TARGETS = 32  # Boosting grows a tree for each class or tag in every round.
TREE_ROWS = 200_000  # Times the classes or tags. Of more, trees learn from a sample.
COMMON_ROWS = 3  # For each row of a rare class, trees learn from about so many of the other.
WATCHED_RARE_ROWS = 600  # A sample of validation keeps about so many rows of the rarer class.
# On few rows, which kind of trees does best is too noisy to choose, so these are averaged.
FORESTS: tuple[dict[str, Any], ...] = (
    {"num_leaves": 15},
    {"num_leaves": 4, "learning_rate": 0.08},
    {"num_leaves": 6, "learning_rate": 0.08, "extra_trees": True},
)
MOST_ROWS_FOR_FORESTS = 50_000
FEW_ROWS = 20_000  # No sample is smaller than this.
SKEWED = 0.2  # Amounts are totals if their median misses their mean by this share of their size.


class LabelledTask(Task):
    Options = LabelOptions
    unit: str  # What an example is, in the plural.
    labels: LabelHead

    def __init__(self, name: str, dataset: Dataset, job: Job, state: TaskState | None) -> None:
        super().__init__(name, dataset, job, state)
        self._kept: tuple[Any, Tensor, Tensor] | None = None  # See `keep_outputs`.
        self.member_thresholds: dict[str, Tensor] = {}  # From validation, as the blend's own is.

    @abstractmethod
    def output_spans(self, embed: Embed, rows: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """The network's outputs for one span of the examples' `rows` after another."""

    @abstractmethod
    def subjects(self, rows: Tensor) -> Subjects:
        """Some of the examples, as evaluation sees them."""

    def score_spans(self, embed: Embed, rows: Tensor) -> ScoreSpans:
        return self.blended(embed, self.subjects(rows), partial(self._outputs_once, embed, rows))

    def keep_outputs(self, pipeline: Any) -> None:
        """The weights are final, so the test, the predictions and the report can share one pass.
        That pays where examples have times, since each then has a neighbourhood of its own."""
        count, width = len(self.examples.split), self.labels.in_channels
        if self.job.epoch_size and not self.job.label_input and width <= MAX_TARGETS:
            self._kept = pipeline, torch.empty(count, width), torch.zeros(count, dtype=torch.bool)

    def _outputs_once(self, embed: Any, rows: Tensor) -> ScoreSpans:
        if self._kept is None or self._kept[0] is not embed.pipeline:
            return self.output_spans(embed, rows)
        _, outputs, known = self._kept
        if len(missing := rows[~known[rows]]):
            for span, part in self.output_spans(embed, missing):
                outputs[missing[span]] = part.cpu()
            known[missing] = True
        return ((span, outputs[rows[span]]) for span in table_spans(len(rows), outputs.shape[1]))

    def blended(
        self, embed: Embed, subjects: Subjects, outputs: Callable[[], ScoreSpans]
    ) -> Iterator[tuple[slice, Tensor]]:
        """The model's scores. `outputs` runs the GNN on the same subjects."""
        count, width = subjects.ends.shape[1], self.labels.in_channels
        if not count:
            yield slice(0, 0), self.labels.scores(torch.empty(0, width))
            return
        spans: Iterable[tuple[slice, Any]] = ((span, None) for span in table_spans(count, width))
        for span, part in outputs() if self._runs_gnn else spans:
            yield span, self._mixed(part, partial(subjects.tree_inputs, embed, span))

    @property
    def _runs_gnn(self) -> bool:
        return self.blend is None or self.blend.weight < 1

    def _mixed(self, outputs: Tensor | None, inputs: Callable[[], TreeInputs]) -> Any:
        blend, gnn = self.blend, None if outputs is None else self.labels.scores(outputs)
        if blend is None:
            return gnn
        if not blend.weight:
            return blend.mix(gnn, None)
        columns = inputs()
        raw = blend.raw_scores(columns.matrix(**blend.inputs), columns.time)
        return blend.mix(gnn, self.labels.tree_scores(raw))

    def variant_scores(
        self, outputs: Callable[[], Tensor], inputs: Callable[[], TreeInputs]
    ) -> Tensor:
        return self._mixed(outputs() if self._runs_gnn else None, inputs)

    def explained(self, scores: Tensor) -> tuple[Tensor, str | None]:
        return self.labels.explained(scores.double())

    @property
    def has_trees(self) -> bool:
        return not self.job.paths

    @property
    def wants_trees(self) -> bool:
        is_timed = self.job.timed_model and self.examples.time is not None
        return self.has_trees and is_timed and self.labels.in_channels <= MAX_TARGETS

    def fit_trees(
        self, embed: Any, splits: tuple[str, ...] = ("train",), like: Blend | None = None
    ) -> Blend:
        head, pipeline = self.labels, embed.pipeline
        rows, weights = self._tree_sample(splits)
        labels, columns = self.values[rows].numpy(), self.subjects(rows).tree_inputs(embed)
        inputs = like.inputs if like else {"tokens": columns.telling_tokens(head.targets(labels))}
        matrix, valid = columns.matrix(**inputs), None
        del columns
        if not like and pipeline.settings.trainer.evaluate and "valid" in self.splits:
            rows, held_weights = self._tree_sample(("valid",), thins=False)
            held = self.subjects(rows).tree_inputs(embed).matrix(**inputs)
            valid = held, self.values[rows].numpy(), held_weights
        rounds = [math.ceil(1.2 * trees.rounds) for trees in like.trees] if like else []
        metric, seed = self.job.metric or self.metric_names[0], self.job.seed % 2**31
        are_few = len(self.training_rows) * head.in_channels**2 <= MOST_ROWS_FOR_FORESTS
        kinds = FORESTS[: like.forests if like else None if are_few else 1]
        trees: list[Trees] = []
        for kind, sizes in zip(kinds, np.reshape(rounds, (len(kinds), -1)).tolist(), strict=True):
            trees += head.fit_trees(
                matrix, labels, weights, valid, metric, sizes, seed=seed, **kind
            )
        return Blend(tuple(trees), inputs, forests=len(kinds))

    def _tree_sample(
        self, splits: tuple[str, ...], thins: bool = True
    ) -> tuple[Tensor, np.ndarray]:
        """Rows, and how much each stands for. With `thins`, a common class gives up most of its
        rows, and later rows count for more, as in an epoch."""
        rows = torch.cat([self.examples.rows[split] for split in splits])
        if (time := self.examples.time) is not None and time[rows].isfinite().any():
            rows = rows[time[rows].isfinite()]  # Any other is in its own history.
        most = max(FEW_ROWS, TREE_ROWS // self.labels.in_channels)
        labels = self.values[rows].numpy() if thins and self.labels.positive is not None else None
        weights, groups = np.ones(len(rows)), np.zeros(len(rows), int) if labels is None else labels
        if thins and time is not None:
            weights = recency(time[rows].numpy(), labels, self.job.epoch_size)
        if labels is not None:
            most = min(
                most // 2, max(FEW_ROWS, COMMON_ROWS * np.bincount(labels, minlength=2).min())
            )
        sizes, sums = np.bincount(groups)[groups], np.bincount(groups, weights)[groups]
        chance = np.where(sizes <= most, 1.0, np.minimum(1.0, most * weights / sums))
        kept = np.random.default_rng(self.job.seed).random(len(rows)) < chance
        weights = (weights / chance * (1 if self.weights is None else self.weights[rows].numpy()))[
            kept
        ]
        return rows[torch.from_numpy(kept)], weights / weights.mean()

    def member_scores(self, embed: Embed, blend: Blend, split: str) -> MemberScores:
        return _KeptScores(self, embed, split, blend)

    @cached_property
    def training_rows(self) -> Tensor:
        return self.examples.rows["train"]

    @cached_property
    def epoch(self) -> Epoch:
        """A model that reads labels hides them by item, so each of its items keeps its row."""
        size = None if self.job.label_input else self.job.epoch_size
        classes = None if self.labels.positive is None else self.values
        return Epoch.of(self.training_rows, size, classes, self.examples.time, self.job.seed)

    @property
    def num_items(self) -> int:
        return self.epoch.size

    def rows_of_step(self, items: Tensor, step: int) -> Tensor:
        self.labels.oversampling = self.epoch.oversampling
        return self.epoch.rows(items, step)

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
        if levels := self._asked.get("quantiles"):
            head = QuantileHead(head, levels)
        metric = (self.job.metric or head.forecast_metric) if self.is_forecast else None
        head.fit(values, self.job.options.class_weights, metric)
        head.rule = rule = self.job.options.threshold
        if rule.key and head.threshold_probability is None:
            problem = f"only two classes or tags have a threshold, and this label is {head.kind}."
            raise rule.error(rule.key, problem)
        return head

    @property
    def _asked(self) -> dict[str, Any]:
        """The keys of `predict`."""
        return self.dataset.readings.get("question", {}).get("predict", {}).get("keys", {})

    def _amounts_head(self, values: Tensor) -> LabelHead:
        """A table of labels does not say that it holds sums or counts, but its skew shows it."""
        adds_up = self._asked.get("forecast.aggregate") in ("sum", "count", "count_distinct")
        is_skewed = (values.mean() - values.median()).abs() > SKEWED * values.abs().mean()
        if not self.dataset.readings.get("totals", adds_up or is_skewed):
            return RegressionHead([])
        if self.job.metric == "mae":
            return RegressionHead([], signed=bool((values < 0).any()))
        return TotalHead([])

    @cached_property
    def metric_names(self) -> tuple[str, ...]:  # type: ignore[override]
        usual = self.labels.forecast_metric
        is_event = (self.dataset.readings.get("known") or {}).get("label") and self.labels.classes
        first = [usual] if usual and (self.is_forecast or is_event) else []
        return tuple(dict.fromkeys([*first, *self.labels.metric_names, "loss"]))

    @property
    def default_metric(self) -> str:
        """Of all the metrics, only the loss knows the examples' weights and the quantiles."""
        is_plain = self.weights is None and not self.labels.has_range
        return self.metric_names[0] if is_plain else "loss"

    @cached_property
    def weights(self) -> Tensor | None:
        """How much each example counts. Those of training have the mean 1."""
        if (weights := self.examples.weight) is None:
            return None
        for split, rows in self.examples.rows.items():
            if len(rows) and not weights[rows].any():
                raise HeddleError(f"predict.weight is 0 in every row of the {split} split.")
        return weights / (weights[rows].mean() if len(rows := self.training_rows) else 1)

    def weights_of(self, rows: Tensor) -> tuple[Tensor, ...]:
        """To follow the other targets of a loss. It is empty where examples have no weights."""
        return () if self.weights is None else (self.weights[rows].float(),)

    def in_proportion(self, rows: Tensor) -> np.ndarray:
        """As many positions among `rows` as there are rows, each as often as its weight asks."""
        if self.weights is None:
            return np.arange(len(rows))
        ends = self.weights[rows].numpy().cumsum()
        return ends.searchsorted((np.arange(len(rows)) + 0.5) / len(rows) * ends[-1])

    @cached_property
    def values(self) -> Tensor:
        assert self.examples.labels is not None
        return (
            self.labels.adopt(self.examples.labels) if self.stored else self.examples.labels.values
        )

    @property
    def threshold(self) -> float | None:
        return self.labels.threshold_probability

    def with_threshold(self, probability: float) -> Self:
        """A copy, so that the next question gets the stored threshold again."""
        other = copy.copy(self)
        other.labels = copy.deepcopy(self.labels)
        other.labels.threshold.fill_(torch.tensor(probability, dtype=torch.float64).logit())
        return other

    def _condensed(self, spans: ScoreSpans, rows: Tensor) -> tuple[np.ndarray, float]:
        """The condensed scores of the rows, and their mean loss."""
        head, kept, loss = self.labels, np.empty(0), 0.0
        for span, scores in spans:
            part = head.condense(scores.numpy())
            if span.start == 0:
                kept = np.empty((len(rows), *part.shape[1:]), part.dtype)
            kept[span] = part
            loss += head.summed_loss(scores, self.values[rows[span]], *self.weights_of(rows[span]))
        return kept, loss / (len(rows) if self.weights is None else float(self.weights[rows].sum()))

    def evaluate(self, embed: Embed, split: str) -> Metrics:
        return self.evaluate_scores(self.score_spans(embed, self.examples.rows[split]), split)

    @cached_property
    def _watched_rows(self) -> Tensor:
        """Where epochs are samples, so is validation, as far as each class keeps enough rows."""
        rows, most = self.examples.rows["valid"], (self.job.epoch_size or math.inf) / 2
        if self.labels.positive is not None and len(rows):
            rare = int(self.values[rows].bincount(minlength=2).min())
            most = max(most, WATCHED_RARE_ROWS * len(rows) / max(1, rare))
        if len(rows) <= 1.5 * most:
            return rows
        return rows[np.sort(np.random.default_rng(0).permutation(len(rows))[: int(most)]).tolist()]

    @property
    def validates_on_sample(self) -> bool:
        return len(self._watched_rows) < len(self.examples.rows["valid"])

    def validate(self, embed: Embed) -> Metrics:
        rows = self._watched_rows
        return self.evaluate_scores(self.score_spans(embed, rows), "valid", rows)

    def evaluate_scores(self, spans: ScoreSpans, split: str, rows: Tensor | None = None) -> Metrics:
        """The metrics of any scores of a split. In training, validation chooses the threshold."""
        head, rows = self.labels, self.examples.rows[split] if rows is None else rows
        (scores, loss), truth = self._condensed(spans, rows), self.values[rows].numpy()
        tunes = split == "valid" and not self.stored
        if tunes and (threshold := head.best_threshold(truth, scores)) is not None:
            head.threshold.fill_(threshold)
        if tunes and head.has_range:
            head.calibrate_range(truth[drawn := self.in_proportion(rows)], scores[drawn])
        found = head.metrics(truth, scores, head.decide(scores))
        found |= head.range_metrics(truth, scores) | {"loss": loss}
        if self.blend and head.positive is not None:
            promised = head.promised(torch.from_numpy(scores[:, 0])).numpy()
            found["calibration_error"] = calibration_error(calibration(promised, truth, even=False))
        return found

    def outcomes(self, embed: Embed, split: str) -> Outcomes:
        rows = self.examples.rows[split]
        return self.outcomes_of(self.score_spans(embed, rows), rows)

    def outcomes_of(self, spans: ScoreSpans, rows: Tensor) -> Outcomes:
        scores, training = self._condensed(spans, rows)[0], self.examples.rows["train"]
        degree = self.dataset.graph.in_degree(self.examples.nodes[0, rows])
        values = self.values[rows], self.values[training]
        return self.labels.outcomes(scores, *values, degree, self.unit)

    def describe_labels(self) -> str:
        return self.labels.balance(self.values[self.examples.rows["train"]])


class _KeptScores(MemberScores):
    task: LabelledTask

    def __init__(self, task: LabelledTask, embed: Embed, split: str, blend: Blend) -> None:
        super().__init__(task, embed, split)
        self.rows = task.examples.rows[split]

        def alone(weight: float) -> Tensor:
            member = task.with_blend(replace(blend, weight=weight, slope=1.0, shift=0.0))
            return torch.cat([part for _, part in member.score_spans(embed, self.rows)])

        self.gnn, self.trees = alone(0.0) if blend.weight < 1 else None, alone(1.0)

    def _spans(self, blend: Blend) -> ScoreSpans:
        return [(slice(0, len(self.rows)), blend.mix(self.gnn, self.trees))]

    def metrics(self, blend: Blend, member: str | None = None) -> Metrics:
        task = self.task.with_blend(blend)
        if member:  # It has its own threshold, and leaves the model's as it is.
            task.labels = copy.deepcopy(task.labels)
            task.labels.threshold.copy_(task.member_thresholds.get(member, task.labels.threshold))
        found = task.evaluate_scores(self._spans(blend), self.split)
        if member:
            task.member_thresholds[member] = task.labels.threshold.clone()
        return found

    def outcomes(self, blend: Blend) -> Outcomes:
        self.metrics(blend)  # For its threshold.
        drawn = self.task.in_proportion(self.rows)
        scores = blend.mix(self.gnn, self.trees)[drawn]
        return self.task.outcomes_of([(slice(0, len(drawn)), scores)], self.rows[drawn])

    def calibrated(self, blend: Blend) -> Blend:
        scores = replace(blend, slope=1.0, shift=0.0).mix(self.gnn, self.trees)
        drawn = self.task.in_proportion(self.rows)
        slope, shift = self.task.labels.calibration(
            scores[drawn], self.task.values[self.rows[drawn]]
        )
        return replace(blend, slope=slope, shift=shift)
