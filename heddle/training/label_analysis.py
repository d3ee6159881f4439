"""A task with labels, measured on a bounded number of rows and set beside its baselines."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from heddle.engine.pipeline import Pipeline
from heddle.tasks.labelled import LabelledTask
from heddle.tasks.metrics import calibration, calibration_error
from heddle.tasks.outcomes import Measure, Outcomes
from heddle.training import breakdowns
from heddle.training.baselines import BaselineData, Constant, Member, Model, fit_baselines
from heddle.training.flat_table import flat_table
from heddle.training.weak_spots import weak_spots

MAX_TEST_ROWS = 50_000
MAX_TRAINING_ROWS = 50_000
MAX_TRAINING_ROWS_BY_CLASS = 15_000  # Where each round of boosting grows several trees.
MAX_VALID_ROWS = 10_000
MAX_WEIGHING_ROWS = 4000
# Rows times classes. Every tag's score is kept and resampled, and every class's is computed.
MAX_TAG_SCORES = 1 << 22
MAX_WEIGHING_SCORES = 1 << 25
FEWEST_GROUPS = 30


class LabelAnalysis:
    """Every rank must make one, and call what else runs the model: `measure` and `valid_value`."""

    def __init__(self, task: LabelledTask, pipeline: Pipeline, split: str, metric: str) -> None:
        self.task, self.pipeline, self.split, self.metric = task, pipeline, split, metric
        self.head, self.examples = task.labels, task.examples
        self.rows = self.sample(split, MAX_TEST_ROWS)
        self.truth = task.values[self.rows].numpy()
        self.scores, self.promised = self._predict()

    def sample(self, split: str, most: int, scored: bool = True) -> Tensor:
        """In a random order, so that any first part of it is a sample too."""
        if scored and self.head.has_tags:
            most = min(most, MAX_TAG_SCORES // self.head.in_channels)
        rows = self.examples.rows[split]
        return rows[np.random.default_rng(0).permutation(len(rows))[:most]]

    def _predict(self) -> tuple[np.ndarray, np.ndarray]:
        """The model's condensed scores, and what they promise: an amount, or a probability."""
        scores, promised = [], []
        for part in Model(self.task, self.pipeline).whole_scores(self.rows):
            scores.append(self.head.condense(part.numpy()))
            promised.append(self.head.promised(part))
        return np.concatenate(scores), torch.cat(promised).numpy()

    def outcomes(self) -> Outcomes:
        task, rows = self.task, self.rows
        training = task.values[self.examples.rows["train"]]
        time = None if self.examples.time is None else self.examples.time[rows]
        degree = breakdowns.degrees(task.dataset.graph, self.examples.nodes[0, rows], time)
        found = self.head.outcomes(self.scores, task.values[rows], training, degree, task.unit)
        constant = Constant(task, self.metric)
        return replace(found, baseline_name=constant.name, baseline=self.measure_of(constant))

    def measure(self, pipeline: Pipeline) -> Measure:
        return self._measure(pipeline, self.rows)

    def _measure(self, altered: Pipeline, rows: Tensor) -> Measure:
        """An altered history is quickest if its first question has all of the rows."""
        if altered.history and (subjects := self.task.subjects(rows)).time is not None:
            time = subjects.time.expand(subjects.ends.shape)
            altered.history(subjects.ends.flatten(), time.flatten().contiguous())
        return Model(self.task, altered).measure(rows)

    def measure_of(self, baseline: Member) -> Measure:
        """For a rare tag, tied scores have a lower average precision than random ones, so a model
        that knows nothing would beat a constant. So a baseline's ties are broken at random."""
        scores = baseline.scores(self.rows)
        if self.head.has_tags and self.metric == "average_precision":
            scores = scores - 1e-9 * np.random.default_rng(0).random(scores.shape)
        return baseline.measure(self.rows, scores)

    @cached_property
    def weighing_rows(self) -> Tensor:
        return self.sample(
            "valid", min(MAX_WEIGHING_ROWS, MAX_WEIGHING_SCORES // self.head.in_channels)
        )

    def valid_value(self, pipeline: Pipeline) -> float:
        rows = self.weighing_rows
        return self._measure(pipeline, rows)(np.arange(len(rows)))[self.metric]

    def groups(self) -> np.ndarray:
        """The rows of one node resemble each other, so the bootstrap draws them together."""
        groups = np.unique(self.examples.nodes[0, self.rows].numpy(), return_inverse=True)[1]
        return groups if groups.max() + 1 >= FEWEST_GROUPS else np.arange(len(groups))

    def baselines(self) -> tuple[dict[str, Member], list[str]]:
        most = MAX_TRAINING_ROWS if self.head.in_channels == 1 else MAX_TRAINING_ROWS_BY_CLASS
        validates = "valid" in self.task.splits
        train = self.sample("train", most, scored=False)
        valid = self.sample("valid" if validates else "train", MAX_VALID_ROWS)
        data = BaselineData(self.task, self.metric, train, valid, self.rows)
        table = flat_table(self.pipeline, self.examples, data.rows)
        baselines, notes = fit_baselines(data, table)
        for rows, split, what in (
            (train, "train", "the baselines learn from"),
            (valid, "valid", "the baselines are tuned on"),
            (self.rows, self.split, "this page measures everything on"),
        ):
            if len(rows) < (count := len(self.examples.rows[split])):
                notes.append(
                    f"To save time, {what} a random {len(rows):,} of the {count:,} {split} rows."
                )
        if not validates:
            notes.append("There are no validation rows, so the baselines choose on training rows.")
        return baselines, notes

    def sections(self, measures: dict[str, Measure], baseline: Member | None) -> dict[str, Any]:
        """Results by date, calibration and lift. `baseline` is the one in the headline."""
        head = self.head
        observed = head.observed(self.truth, self.scores).ravel()
        # Nearly all of the tags' probabilities are close to zero, so their bins are of even width.
        bins = calibration(self.promised.ravel(), observed, even=head.has_tags)
        record: dict[str, Any] = {"calibration": bins, "kind": head.kind}
        if head.classes:
            record["calibration_error"] = calibration_error(bins)
        if self.examples.time is not None:
            groups = breakdowns.periods(
                self.pipeline.dataset, self.examples.time[self.rows].numpy()
            )
            record["by_date"] = breakdowns.by_group(groups, measures, self.metric)
            record["weak_periods"] = weak_spots(measures["model"], self.truth, groups, self.metric)
        if head.positive is not None:
            record["positive"] = head.positive
        if head.threshold_probability is not None and self.truth.any():
            truth, flagged = (
                part.reshape(self.scores.shape)
                for part in (self.truth > 0, head.decide(self.scores))
            )
            record["trade_off"] = breakdowns.trade_off(truth, self.scores, flagged)
        record["aim"] = head.rule.aim()
        if head.one_score and self.truth.min() >= 0 < self.truth.max():
            mean, tops = float(self.truth.mean()), breakdowns.top_means
            theirs = tops(baseline.scores(self.rows)[:, 0], self.truth) if baseline else []
            record["lift"] = [
                (percent, count, found, found / mean, theirs[at][2] / mean if theirs else None)
                for at, (percent, count, found) in enumerate(tops(self.scores[:, 0], self.truth))
            ]
        return record
