"""What a kind of label is: its loss, its metrics, its output and its objective for trees.

All but the loss work on *scores*, `[rows, in_channels]`: log-odds, logits, or amounts in the
label's own units. So whatever scores examples is measured and answered by the same code.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from heddle.data.dataset import Labels
from heddle.models.trees import Rows, Trees, fit_trees
from heddle.runtime.errors import HeddleError
from heddle.runtime.options import setting
from heddle.tasks.base import Head, TaskOptions
from heddle.tasks.outcomes import Measure, Metrics, Outcomes
from heddle.tasks.thresholds import ThresholdRule

MAX_TREES = 1800  # Of all classes or tags together.


@dataclass
class LabelOptions(TaskOptions):
    class_weights: Any = setting(
        None, "`balanced`, or a weight for some classes, as `'{fraud: 20}'`."
    )
    threshold: ThresholdRule = field(default_factory=ThresholdRule)

    def check(self) -> None:
        weights = self.class_weights
        given = isinstance(weights, dict) and all(
            isinstance(weight, int | float) and 0 < weight < math.inf for weight in weights.values()
        )
        if weights not in (None, "balanced") and not given:
            raise self.error("class_weights", "expected balanced, or {class: positive number}.")


class LabelHead(Head):
    """label_kinds.py has a subclass for each kind. All keep the same buffers, which is how
    checkpoints hold them."""

    kind: ClassVar[str]  # The name under which `Labels` and checkpoints store it.
    metric_names: ClassVar[tuple[str, ...]]
    forecast_metric: ClassVar[str | None] = None  # By which forecasts are usually compared.
    probe_metric: ClassVar[str] = "accuracy"  # For a linear probe of embeddings.
    one_score: ClassVar[bool] = False  # Whether one number ranks the rows.
    has_tags: ClassVar[bool] = False  # Whether a row may have several classes.
    has_range: ClassVar[bool] = False  # Whether it gives quantiles too.
    noun: ClassVar[str] = "classes"
    rule = ThresholdRule()  # For training. A checkpoint keeps only the threshold that it gave.
    # In training: the logarithm of how much likelier a positive row is to be drawn than another.
    oversampling = 0.0
    offset: Tensor
    scale: Tensor
    threshold: Tensor
    class_weights: Tensor

    def __init__(self, classes: list[str]) -> None:
        super().__init__()
        self.classes, self.in_channels = classes, 1 if self.one_score else len(classes)
        self.register_buffer("offset", torch.zeros(self.in_channels, dtype=torch.float64))
        self.register_buffer("scale", torch.ones((), dtype=torch.float64))
        self.register_buffer("threshold", torch.zeros((), dtype=torch.float64))  # On the logit.
        self.register_buffer("class_weights", torch.ones(len(classes)))

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind, "classes": self.classes}

    @property
    def positive(self) -> str | None:
        """The class that the one score is about, where there are two."""
        return None

    # Training

    def fit(self, values: Tensor, class_weights: Any, metric: str | None = None) -> None:
        """Take the scale, the prior and the class weights from the training labels. With a
        `metric`, choose the loss that suits it."""
        raise NotImplementedError

    def balance(self, values: Tensor) -> str:
        """How some labels are distributed, in a phrase."""
        raise NotImplementedError

    def adopt(self, labels: Labels) -> Tensor:
        """The values of newer labels, numbered as this head's classes are."""
        if labels.kind != self.kind:
            raise HeddleError(
                f"The model predicts {self.kind} labels, and these are {labels.kind}."
            )
        return labels.values

    def losses(self, outputs: Tensor, values: Tensor) -> Tensor:
        """Of each row."""
        raise NotImplementedError

    def loss(self, outputs: Tensor, *targets: Any) -> Tensor:
        """The targets are the labels and, where examples have them, their weights."""
        losses, weights = self.losses(outputs, targets[0]), (*targets, None)[1]
        return (losses if weights is None else losses * weights.to(losses)).sum()

    def scores(self, outputs: Tensor) -> Tensor:
        """The network's outputs as scores, on the host."""
        return outputs.cpu().double() * self.scale.cpu() + self.offset.cpu()

    # Baselines and trees

    def constant(self, training: np.ndarray, metric: str, count: int) -> tuple[str, np.ndarray]:
        """The name of the best guess that ignores the inputs, and its condensed scores for `count`
        rows. For classes those are probabilities, so their threshold is 0.5."""
        raise NotImplementedError

    def targets(self, labels: np.ndarray) -> Any:
        """`[rows, in_channels]` of numbers, sparse where a row has several. Their means are the
        expected amount, or the probabilities."""
        return labels.astype(float)[:, None]

    def tree_objective(self, metric: str) -> dict[str, Any]:
        """The loss of boosted trees, in LightGBM's parameters."""
        raise NotImplementedError

    def tree_objectives(self, metric: str) -> list[dict[str, Any]]:
        """Of each of `tree_labels`."""
        return [self.tree_objective(metric)] * (self.in_channels if self.has_tags else 1)

    def tree_labels(self, labels: np.ndarray) -> np.ndarray:
        """`[sets, rows]`, as the trees learn them. Each tag has a set of trees of its own."""
        return np.atleast_2d(labels.T)

    def tree_weights(self, labels: np.ndarray) -> np.ndarray:
        """Of each of `tree_labels`."""
        return np.ones(np.atleast_2d(labels.T).shape)

    def tree_scores(self, raw: np.ndarray) -> Tensor:
        """The trees' outputs as scores."""
        return self.scores(torch.from_numpy(raw))

    def fit_trees(
        self,
        matrix: np.ndarray,
        labels: np.ndarray,
        weights: np.ndarray | None,
        valid: tuple[np.ndarray, ...] | None,
        metric: str,
        rounds: Sequence[int] = (),
        most_rounds: int = 600,
        **parameters: Any,
    ) -> tuple[Trees, ...]:
        """`valid` is a matrix, its labels and any weights. Without it, `rounds` may give each set's
        size."""

        def sets(matrix: np.ndarray, labels: np.ndarray, weights: Any = None) -> list[Rows]:
            weighted = self.tree_weights(labels) * (1 if weights is None else weights)
            return [
                Rows(matrix, *of) for of in zip(self.tree_labels(labels), weighted, strict=True)
            ]

        most = max(1, min(most_rounds, MAX_TREES // self.in_channels))
        parameters["learning_rate"] = min(0.5, max(parameters.get("learning_rate", 0.05), 8 / most))
        train, held = sets(matrix, labels, weights), sets(*valid) if valid else []
        return tuple(
            fit_trees(
                train=rows,
                valid=check,
                rounds=size or (most if check else most // 4 + 1),
                **objective | parameters,
            )
            for objective, rows, check, size in zip_longest(
                self.tree_objectives(metric), train, held, rounds
            )
        )

    def calibration(self, scores: Tensor, values: Tensor) -> tuple[float, float]:
        """The slope and shift that make validation's scores fit its labels, as far as so many rows
        of one period can be trusted."""
        return 1.0, 0.0

    # Measuring

    def summed_loss(self, scores: Tensor, values: Tensor, weights: Tensor | None = None) -> float:
        outputs = ((scores.to(self.device) - self.offset) / self.scale).float()
        return float(self.loss(outputs, values.to(self.device), weights))

    def calibrate_range(self, truth: np.ndarray, scores: np.ndarray) -> None:
        """Fit the quantiles to validation's rows, in a head that `has_range`."""

    def range_metrics(self, truth: np.ndarray, scores: np.ndarray) -> Metrics:
        return {}

    def condense(self, scores: np.ndarray) -> np.ndarray:
        """As little of some rows' scores as the metrics need."""
        return scores

    def best_threshold(self, truth: np.ndarray, scores: np.ndarray) -> float | None:
        """None for a kind that has no threshold, or where the rows cannot choose one."""
        return None

    @property
    def threshold_probability(self) -> float | None:
        return None

    def decide(self, scores: np.ndarray, threshold: float | None = None) -> np.ndarray:
        """The predicted labels, in the form of the true ones. `threshold` replaces the head's."""
        raise NotImplementedError

    def metrics(self, truth: np.ndarray, scores: np.ndarray, predicted: np.ndarray) -> Metrics:
        raise NotImplementedError

    def measure(
        self, truth: np.ndarray, scores: np.ndarray, threshold: float | None = None
    ) -> Measure:
        """The metrics of any rows of these scores."""
        scores = self.condense(scores)
        predicted = self.decide(scores, threshold)
        return lambda rows: self.metrics(truth[rows], scores[rows], predicted[rows])

    def outcomes(
        self, scores: np.ndarray, values: Tensor, training: Tensor, degree: Tensor, unit: str
    ) -> Outcomes:
        """`scores` are for rows with the labels `values`. The `training` ones set the baseline."""
        truth, predicted = values.numpy(), self.decide(scores)
        name, constant = self.constant(training.numpy(), self.metric_names[0], len(truth))
        confusion = self.confusion(truth, predicted)
        return Outcomes(
            unit,
            self.measure(truth, scores),
            degree.numpy(),
            name,
            self.measure(truth, constant, 0.5),
            lambda: self.by_class(truth, predicted),
            "class",
            self.in_channels if self.has_tags else 1,
            None if confusion is None else (self.classes, confusion),
        )

    def by_class(self, truth: np.ndarray, predicted: np.ndarray) -> list[tuple[str, int, Metrics]]:
        """Each class that occurs, with its count and its metrics."""
        return []

    def confusion(self, truth: np.ndarray, predicted: np.ndarray) -> np.ndarray | None:
        """`[true, predicted]` counts, where each row has one of a few classes."""
        return None

    def promised(self, scores: Tensor) -> Tensor:
        """The amount or probability that calibration compares with `observed`."""
        return scores

    def observed(self, truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
        return truth

    # Answering

    def columns(self, scores: Tensor) -> dict[str, Any]:
        """`prediction`, and for classes `confidence` and the probabilities."""
        raise NotImplementedError

    def shown(self, values: Tensor) -> pa.Array:
        """Labels as the user knows them."""
        raise NotImplementedError

    def explained(self, scores: Tensor) -> tuple[Tensor, str | None]:
        """The number of each row that an explanation follows: an amount, or the log-odds of the
        class that is returned with it. That is the positive one, or the first row's likeliest."""
        if self.one_score:
            return scores[:, 0], self.positive
        best = int(scores[0].argmax())
        return scores[:, best], self.classes[best]
