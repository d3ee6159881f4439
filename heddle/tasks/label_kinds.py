"""The kinds of label: an amount, a total, one of several classes, one of two, and any tags."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from heddle.data.dataset import Labels
from heddle.data.ids import take
from heddle.ops.cpu.sampling import offsets
from heddle.runtime.errors import HeddleError, suggest
from heddle.tasks import metrics
from heddle.tasks.labels import LabelHead
from heddle.tasks.outcomes import Metrics
from heddle.tasks.quantiles import QuantileHead

MAX_PROBABILITY_COLUMNS = 50
MAX_CONFUSION_CLASSES = 50
TOP_CLASSES = 5
MOST_LOGIT = 20.0  # Trees give a class that training lacks a far lower one.
# Before validation is seen, how far a calibration is expected to move: a total's logarithm, the
# logarithm of the logits' slope, and the mean logit.
LEVEL_DRIFT, SLOPE_DRIFT, LOGIT_DRIFT = 0.1, 0.25, 0.15
TRUSTED_ROWS = 2000  # More rows of one period say no more about the next.
# A total's unit, as a share of its mean size. Below it, a signed total's link is nearly linear.
TOTAL_UNIT = 1 / 8
LEAST_TOTAL = 1e-3  # In that unit. It stands in for 0, which has no logarithm.
MOST_LOG = 30.0


class RegressionHead(LabelHead):
    """Its output counts standard deviations from the mean. With `absolute` it learns the median.
    Unless it is `signed`, it never predicts less than 0."""

    kind, one_score = "regression", True
    metric_names: ClassVar[tuple[str, ...]] = ("rmse", "mae", "r2")
    forecast_metric, probe_metric = "mae", "rmse"

    def __init__(self, classes: list[str], absolute: bool = False, signed: bool = True) -> None:
        super().__init__(classes)
        self.absolute, self.signed = absolute, signed

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"absolute": self.absolute, "signed": self.signed}

    def fit(self, values: Tensor, class_weights: Any, metric: str | None = None) -> None:
        if class_weights is not None:
            raise HeddleError("task.class_weights: a regression has no classes.")
        self.absolute = metric == "mae"
        self.offset[0], self.scale[()] = values.mean(), float(values.std(correction=0)) or 1.0
        if self.absolute:  # A few large amounts must not set the scale of all the others.
            self.offset[0] = median = values.median()
            self.scale[()] = float((values - median).abs().mean()) or 1.0

    def balance(self, values: Tensor) -> str:
        low, middle, high = np.quantile(values.numpy(), [0, 0.5, 1])
        return f"{self.kind}, from {low:.4g} to {high:.4g} with median {middle:.4g}"

    def adopt(self, labels: Labels) -> Tensor:
        return super().adopt(labels if labels.classes else replace(labels, kind=self.kind))

    def scores(self, outputs: Tensor) -> Tensor:
        return super().scores(outputs) if self.signed else super().scores(outputs).clamp(min=0)

    def losses(self, outputs: Tensor, values: Tensor) -> Tensor:
        standard = ((values - self.offset) / self.scale).to(outputs.dtype)
        distance = functional.l1_loss if self.absolute else functional.mse_loss
        return distance(outputs[:, 0], standard, reduction="none")

    def constant(self, training: np.ndarray, metric: str, count: int) -> tuple[str, np.ndarray]:
        if metric == "mae":
            return "Training median", np.full((count, 1), np.median(training))
        return "Training mean", np.full((count, 1), training.mean())

    def tree_objective(self, metric: str) -> dict[str, Any]:
        return {"objective": "l1" if metric == "mae" else "l2"}

    def tree_labels(self, labels: np.ndarray) -> np.ndarray:
        return (labels[None] - float(self.offset)) / float(self.scale)

    def decide(self, scores: np.ndarray, threshold: float | None = None) -> np.ndarray:
        return scores[:, 0]

    def metrics(self, truth: np.ndarray, scores: np.ndarray, predicted: np.ndarray) -> Metrics:
        return metrics.regression(truth, predicted)

    def columns(self, scores: Tensor) -> dict[str, Any]:
        return {"prediction": scores[:, 0].numpy()}

    def shown(self, values: Tensor) -> pa.Array:
        return pa.array(values.numpy())


class TotalHead(RegressionHead):
    """A sum or a count. It learns the mean, so that predictions add up, however skewed the labels.

    The output z stands for exp(z), and the loss is the Poisson deviance. If sums may be negative,
    it stands for exp(z) - exp(-z). With F as the integral of either function, the loss is
    F(z) - y z plus a constant, so its gradient is the prediction less the label y.
    """

    kind, metric_names, forecast_metric = "total", ("deviance", "rmse", "mae", "r2"), "deviance"
    reads_rates = True

    def fit(self, values: Tensor, class_weights: Any, metric: str | None = None) -> None:
        super().fit(values, class_weights)
        self.signed = bool((values < 0).any())
        self.scale[()] = TOTAL_UNIT * float(values.abs().mean()) or 1.0
        self.offset[0] = self._link(values.mean() / self.scale)

    def balance(self, values: Tensor) -> str:
        return f"{super().balance(values)} and mean {values.mean():.4g}"

    def _link(self, amounts: Tensor) -> Tensor:
        return (amounts / 2).asinh() if self.signed else amounts.clamp(min=LEAST_TOTAL).log()

    def _deviances(self, logs: Tensor, amounts: Tensor) -> Tensor:
        """Half of each row's, in the head's unit."""
        best = self._link(amounts)
        if self.signed:
            return 2 * (logs.cosh() - best.cosh()) - amounts * (logs - best)
        return logs.exp() - best.exp() - amounts.clamp(min=0) * (logs - best)

    def _summed_deviance(self, scores: Tensor, values: Tensor, weights: Any = None) -> float:
        unit = float(self.scale)
        deviances = self._deviances(self._link(scores / unit), values / unit)
        return float((deviances if weights is None else deviances * weights).sum())

    def losses(self, outputs: Tensor, values: Tensor) -> Tensor:
        logs = (outputs[:, 0] + self.offset.to(outputs.dtype)).clamp(-MOST_LOG, MOST_LOG)
        return TOTAL_UNIT * self._deviances(logs, (values / self.scale).to(logs.dtype))

    def summed_loss(self, scores: Tensor, values: Tensor, weights: Tensor | None = None) -> float:
        return TOTAL_UNIT * self._summed_deviance(scores[:, 0], values, weights)

    def scores(self, outputs: Tensor) -> Tensor:
        logs = (outputs.cpu().double() + self.offset.cpu()).clamp(-MOST_LOG, MOST_LOG)
        return self.scale.cpu() * (2 * logs.sinh() if self.signed else logs.exp())

    def tree_objective(self, metric: str) -> dict[str, Any]:
        if self.signed:
            return {"objective": "l2"}
        # LightGBM's default of 0.7 halves each step. Skewed labels need a limit on it instead.
        return {"objective": "poisson", "poisson_max_delta_step": 0.1, "max_delta_step": 2.0}

    def tree_labels(self, labels: np.ndarray) -> np.ndarray:
        amounts = labels[None] / float(self.scale)
        return amounts if self.signed else amounts.clip(min=LEAST_TOTAL)

    def tree_scores(self, raw: np.ndarray) -> Tensor:
        return torch.from_numpy(float(self.scale) * (raw if self.signed else np.exp(raw)))

    def calibration(self, scores: Tensor, values: Tensor) -> tuple[float, float]:
        """Validation's total may be off by chance or by its season, so it counts half at most."""
        predicted = float(scores.sum())
        if self.signed or not (predicted > 0 and values.sum() > 0):
            return 1.0, 0.0
        variance = float((values - scores[:, 0]).square().sum()) / predicted**2
        gap = np.clip(math.log(float(values.sum()) / predicted), -0.3, 0.3)
        return math.exp(gap * LEVEL_DRIFT**2 / (2 * LEVEL_DRIFT**2 + variance)), 0.0

    def metrics(self, truth: np.ndarray, scores: np.ndarray, predicted: np.ndarray) -> Metrics:
        half = self._summed_deviance(torch.tensor(predicted), torch.tensor(truth))
        deviance = 2 * float(self.scale) * half / len(truth)
        return {"deviance": deviance} | super().metrics(truth, scores, predicted)


class _ClassHead(LabelHead):
    def fit(self, values: Tensor, class_weights: Any, metric: str | None = None) -> None:
        counts = torch.from_numpy(self._counts(values.numpy())).clamp(min=1)
        if class_weights == "balanced":
            self.class_weights[:] = self._balanced(counts, len(values))
        elif class_weights:
            for name, weight in class_weights.items():
                if str(name) not in self.classes:
                    hint = suggest(name, self.classes)
                    raise HeddleError(f"task.class_weights: there is no class '{name}'. {hint}")
                self.class_weights[self.classes.index(str(name))] = weight
        self._start_at_prior(counts, len(values))

    def _counts(self, labels: np.ndarray) -> np.ndarray:
        return np.bincount(labels, minlength=len(self.classes))

    def _hits(self, truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return truth[truth == predicted]

    def _balanced(self, counts: Tensor, rows: int) -> Tensor:
        return rows / len(counts) / counts

    def _start_at_prior(self, counts: Tensor, rows: int) -> None:
        """That spares a rare class many steps of learning only its rarity."""

    def balance(self, values: Tensor) -> str:
        shares = self._counts(values.numpy()) / len(values)
        parts = [f"{self.classes[c]} {shares[c]:.1%}" for c in np.argsort(-shares, kind="stable")]
        shown = parts if len(parts) <= 6 else [*parts[:3], "...", *parts[-2:]]
        return f"{self.kind}, {len(parts)} classes: {', '.join(shown)}"

    def _numbers(self, labels: Labels) -> Tensor:
        """This head's number for each class of `labels`. Those that it lacks follow its own."""
        numbers = {name: number for number, name in enumerate(self.classes)}
        return torch.tensor([numbers.setdefault(name, len(numbers)) for name in labels.classes])

    def constant(self, training: np.ndarray, metric: str, count: int) -> tuple[str, np.ndarray]:
        shares = self._counts(training)[-self.in_channels :] / len(training)
        (row,) = self.condense(shares[None])
        return "Majority", np.broadcast_to(row, (count, *row.shape))

    def tree_weights(self, labels: np.ndarray) -> np.ndarray:
        weights = self.class_weights.cpu().numpy()
        return np.where(labels, weights, 1).T if self.has_tags else weights[labels][None]

    def tree_scores(self, raw: np.ndarray) -> Tensor:
        return torch.from_numpy(raw.clip(-MOST_LOGIT, MOST_LOGIT))

    def calibration(self, scores: Tensor, values: Tensor) -> tuple[float, float]:
        """Platt scaling, with a prior that leaves the scores as they are."""
        from scipy.optimize import minimize

        centre, trust = float(scores.mean()), min(1.0, TRUSTED_ROWS / len(scores))

        def line(point: np.ndarray) -> tuple[float, float]:
            slope = math.exp(SLOPE_DRIFT * point[0])
            return slope, float(centre * (1 - slope) + LOGIT_DRIFT * point[1])

        def cost(point: np.ndarray) -> float:
            slope, shift = line(point)
            return trust * self.summed_loss(slope * scores + shift, values) + point @ point / 2

        options = {"initial_simplex": [[0, 0], [1, 0], [0, 1]], "xatol": 0.01, "fatol": 0.01}
        return line(minimize(cost, np.zeros(2), method="Nelder-Mead", options=options).x)

    def by_class(self, truth: np.ndarray, predicted: np.ndarray) -> list[tuple[str, int, Metrics]]:
        counts = map(self._counts, (truth, predicted, self._hits(truth, predicted)))
        return [
            (name, int(true), metrics.of_counts(true, chosen, hits))
            for name, true, chosen, hits in zip(self.classes, *counts, strict=True)
            if true
        ]

    def confusion(self, truth: np.ndarray, predicted: np.ndarray) -> np.ndarray | None:
        if self.has_tags or (size := len(self.classes)) > MAX_CONFUSION_CLASSES:
            return None
        return np.bincount(truth * size + predicted, minlength=size**2).reshape(size, -1)

    def shown(self, values: Tensor) -> pa.Array:
        return take(self._names, values.numpy())

    @cached_property
    def _names(self) -> pa.Array:
        return pa.array(self.classes, pa.string())

    def _class_columns(self, chosen: Tensor, confidence: Tensor, chances: Tensor) -> dict[str, Any]:
        columns = {"prediction": self.shown(chosen), "confidence": confidence.numpy()}
        if len(self.classes) <= MAX_PROBABILITY_COLUMNS:
            by_class = zip(self.classes, chances.numpy().T.copy(), strict=True)
            return columns | {f"probability_{name}": column for name, column in by_class}
        top = chances.topk(TOP_CLASSES)
        for rank in range(TOP_CLASSES):
            columns[f"class_{rank + 1}"] = self._names.take(top.indices[:, rank].numpy())
            columns[f"probability_{rank + 1}"] = top.values[:, rank].numpy()
        return columns


class MulticlassHead(_ClassHead):
    kind, metric_names = "multiclass", ("accuracy", "macro_f1")

    def losses(self, outputs: Tensor, values: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, values, self.class_weights, reduction="none")

    def adopt(self, labels: Labels) -> Tensor:
        labels = replace(labels, kind=self.kind) if labels.kind == BinaryHead.kind else labels
        return self._numbers(labels)[super().adopt(labels)]

    def scores(self, outputs: Tensor) -> Tensor:
        return outputs.cpu()

    def targets(self, labels: np.ndarray) -> Any:
        from scipy import sparse

        parts = np.ones(len(labels)), labels, np.arange(len(labels) + 1)
        return sparse.csr_array(parts, shape=(len(labels), len(self.classes)))

    def tree_objective(self, metric: str) -> dict[str, Any]:
        return {"objective": "multiclass", "num_class": len(self.classes)}

    def summed_loss(self, scores: Tensor, values: Tensor, weights: Tensor | None = None) -> float:
        """A class that the model lacks counts as an error, and leaves the loss undefined."""
        if (values >= len(self.classes)).any():
            return math.nan
        return float(self.loss(scores.to(self.device).float(), values.to(self.device), weights))

    def condense(self, scores: np.ndarray) -> np.ndarray:
        """Each row's best class. Scores that are condensed already stay as they are."""
        return scores.argmax(1) if scores.ndim == 2 else scores

    def decide(self, scores: np.ndarray, threshold: float | None = None) -> np.ndarray:
        return self.condense(scores)

    def metrics(self, truth: np.ndarray, scores: np.ndarray, predicted: np.ndarray) -> Metrics:
        return metrics.multiclass(truth, predicted)

    def promised(self, scores: Tensor) -> Tensor:
        return scores.softmax(1).amax(1)

    def observed(self, truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
        return self.decide(scores) == truth

    def columns(self, scores: Tensor) -> dict[str, Any]:
        probabilities = scores.softmax(1)
        confidence, best = probabilities.max(1)
        return self._class_columns(best, confidence, probabilities)

    def explained(self, scores: Tensor) -> tuple[Tensor, str | None]:
        logits, name = super().explained(scores)
        others = scores.index_fill(1, scores[0].argmax(), -torch.inf)
        return logits - others.logsumexp(1), name


class _ThresholdHead(_ClassHead):
    """Each output is the log-odds of one class, which is predicted above a threshold."""

    forecast_metric = "roc_auc"

    def tree_objective(self, metric: str) -> dict[str, Any]:
        return {"objective": "binary"}

    def best_threshold(self, truth: np.ndarray, scores: np.ndarray) -> float | None:
        return self.rule.choose(truth.reshape(scores.shape), scores)

    @property
    def threshold_probability(self) -> float:
        return float(self.threshold.sigmoid())

    def decide(self, scores: np.ndarray, threshold: float | None = None) -> np.ndarray:
        return scores > (float(self.threshold) if threshold is None else threshold)

    def promised(self, scores: Tensor) -> Tensor:
        return scores.sigmoid()


class BinaryHead(_ThresholdHead):
    kind, one_score = "binary", True
    metric_names = (
        *("average_precision", "roc_auc"),
        *("accuracy", "macro_f1", "f1", "precision", "recall"),
    )

    @property
    def positive(self) -> str:
        return self.classes[1]

    def _start_at_prior(self, counts: Tensor, rows: int) -> None:
        weighted = counts * self.class_weights
        self.offset[0] = (weighted[1] / weighted[0]).log()

    def losses(self, outputs: Tensor, values: Tensor) -> Tensor:
        logits = outputs + (self.offset + self.oversampling).to(outputs.dtype)
        return functional.binary_cross_entropy_with_logits(
            logits[:, 0],
            values.float(),
            self.class_weights.index_select(0, values),
            reduction="none",
        )

    def summed_loss(self, scores: Tensor, values: Tensor, weights: Tensor | None = None) -> float:
        return super().summed_loss(scores - self.oversampling, values, weights)

    def adopt(self, labels: Labels) -> Tensor:
        if not set(labels.classes) <= set(self.classes):
            found, known = (", ".join(names[:5]) for names in (labels.classes, self.classes))
            raise HeddleError(f"The model's classes are {known}, and these labels have {found}.")
        return self._numbers(labels)[super().adopt(labels)]

    def decide(self, scores: np.ndarray, threshold: float | None = None) -> np.ndarray:
        return super().decide(scores[:, 0], threshold)

    def metrics(self, truth: np.ndarray, scores: np.ndarray, predicted: np.ndarray) -> Metrics:
        return metrics.binary(truth.astype(bool), scores[:, 0], predicted)

    def columns(self, scores: Tensor) -> dict[str, Any]:
        """In NumPy, whose calls cost less on the one row that a server asks about."""
        chosen = self.decide(scores.numpy())
        both = np.exp(-np.logaddexp(0, scores.numpy() * (1, -1)))
        parts = chosen.astype(np.int64), np.where(chosen, both[:, 1], both[:, 0]), both
        return self._class_columns(*map(torch.from_numpy, parts))


class MultilabelHead(_ThresholdHead):
    kind, metric_names = "multilabel", ("average_precision", "roc_auc", "macro_f1", "micro_f1")
    probe_metric, has_tags, noun = "micro_f1", True, "tags"

    def _counts(self, labels: np.ndarray) -> np.ndarray:
        return labels.sum(0)

    def _hits(self, truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return truth & predicted

    def _balanced(self, counts: Tensor, rows: int) -> Tensor:
        return (rows - counts).clamp(min=1) / counts

    def _start_at_prior(self, counts: Tensor, rows: int) -> None:
        self.offset[:] = (counts * self.class_weights / (rows - counts).clamp(min=1)).log()

    def losses(self, outputs: Tensor, values: Tensor) -> Tensor:
        logits = outputs + self.offset.to(outputs.dtype)
        return functional.binary_cross_entropy_with_logits(
            logits, values.float(), pos_weight=self.class_weights, reduction="none"
        ).mean(1)

    def adopt(self, labels: Labels) -> Tensor:
        """Tags that the model lacks are not measured."""
        values, numbers = super().adopt(labels), self._numbers(labels)
        known = numbers < len(self.classes)
        adopted = values.new_zeros(len(values), len(self.classes))
        adopted[:, numbers[known]] = values[:, known]
        return adopted

    def targets(self, labels: np.ndarray) -> Any:
        from scipy import sparse

        return sparse.csr_array(labels).astype(float)

    def metrics(self, truth: np.ndarray, scores: np.ndarray, predicted: np.ndarray) -> Metrics:
        return metrics.multilabel(truth, scores, predicted)

    def columns(self, scores: Tensor) -> dict[str, Any]:
        chosen, probabilities = torch.from_numpy(self.decide(scores.numpy())), scores.sigmoid()
        confidence = torch.where(chosen, probabilities, 1 - probabilities).amin(1)
        return self._class_columns(chosen, confidence, probabilities)

    def shown(self, values: Tensor) -> pa.Array:
        ptr = offsets(values.numpy().sum(1)).astype(np.int32)
        return pa.ListArray.from_arrays(ptr, super().shown(values.nonzero()[:, 1]))


LABEL_KINDS: dict[str, type[LabelHead]] = {
    head.kind: head
    for head in (RegressionHead, TotalHead, MulticlassHead, BinaryHead, MultilabelHead)
}


def label_head(
    kind: str, classes: list[str], quantiles: list[float] | None = None, **options: Any
) -> LabelHead:
    head = LABEL_KINDS[kind](classes, **options)
    return QuantileHead(head, quantiles) if quantiles else head
