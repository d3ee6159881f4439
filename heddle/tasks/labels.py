"""The head for labels: its loss, metrics and output columns, for each kind of label."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from heddle.data.dataset import Labels
from heddle.errors import HeddleError, suggest
from heddle.ops.cpu.sampling import offsets
from heddle.tasks import metrics
from heddle.tasks.base import Head, Metrics

MAX_PROBABILITY_COLUMNS = 50
TOP_CLASSES = 5


class LabelHead(Head):
    """Outputs are logits, or a regression's value in standard deviations from the mean."""

    offset: Tensor
    scale: Tensor
    threshold: Tensor
    class_weights: Tensor

    def __init__(self, kind: str, classes: list[str]) -> None:
        super().__init__()
        self.kind, self.classes = kind, classes
        self.in_channels = len(classes) if kind in ("multiclass", "multilabel") else 1
        self.register_buffer("offset", torch.zeros(self.in_channels, dtype=torch.float64))
        self.register_buffer("scale", torch.ones((), dtype=torch.float64))
        self.register_buffer("threshold", torch.zeros((), dtype=torch.float64))  # On the logit.
        self.register_buffer("class_weights", torch.ones(len(classes)))

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind, "classes": self.classes}

    def fit(self, values: Tensor, class_weights: Any) -> None:
        """Take the scale, the prior and the class weights from the training labels."""
        if self.kind == "regression":
            if class_weights is not None:
                raise HeddleError("task.class_weights: a regression has no classes.")
            self.offset[0], self.scale[()] = values.mean(), float(values.std(correction=0)) or 1.0
            return
        counts = class_counts(values, len(self.classes)).clamp(min=1)
        rest = (len(values) - counts).clamp(min=1)
        if class_weights == "balanced":
            multilabel = self.kind == "multilabel"
            self.class_weights[:] = (rest if multilabel else len(values) / len(counts)) / counts
        elif class_weights:
            for name, weight in class_weights.items():
                self.class_weights[self._class_number(name)] = weight
        # Starting at the prior spares a rare class many steps of learning only its rarity.
        weighted = counts * self.class_weights
        if self.kind == "binary":
            self.offset[0] = (weighted[1] / weighted[0]).log()
        elif self.kind == "multilabel":
            self.offset[:] = (weighted / rest).log()

    def _class_number(self, name: Any) -> int:
        if str(name) not in self.classes:
            hint = suggest(name, self.classes)
            raise HeddleError(f"task.class_weights: there is no class '{name}'. {hint}")
        return self.classes.index(str(name))

    def loss(self, outputs: Tensor, *targets: Tensor) -> Tensor:
        (values,) = targets
        weights = self.class_weights
        if self.kind == "multiclass":
            return functional.cross_entropy(outputs, values, weights, reduction="sum")
        if self.kind == "regression":
            standard = ((values - self.offset) / self.scale).to(outputs.dtype)
            return functional.mse_loss(outputs[:, 0], standard, reduction="sum")
        logits = outputs + self.offset.to(outputs.dtype)
        if self.kind == "binary":
            return functional.binary_cross_entropy_with_logits(
                logits[:, 0], values.float(), weights.index_select(0, values), reduction="sum"
            )
        total = functional.binary_cross_entropy_with_logits(
            logits, values.float(), pos_weight=weights, reduction="sum"
        )
        return total / len(self.classes)

    def scores(self, outputs: Tensor) -> Tensor:
        """Logits, or values in the label's own units, on the host."""
        if self.kind == "multiclass":
            return outputs.cpu()
        return outputs.cpu().double() * self.scale.cpu() + self.offset.cpu()

    def choose_threshold(self, outputs: Tensor, values: Tensor) -> None:
        if self.kind in ("binary", "multilabel") and values.any():
            best = metrics.best_threshold(values.numpy(), self.scores(outputs).numpy())
            self.threshold.fill_(best)

    def metrics(self, outputs: Tensor, values: Tensor) -> Metrics:
        loss = float(self.loss(outputs.to(self.device), values.to(self.device))) / len(values)
        return self.score_metrics(self.scores(outputs).numpy(), values.numpy()) | {"loss": loss}

    def score_metrics(self, scores: np.ndarray, truth: np.ndarray) -> Metrics:
        if self.kind == "multiclass":
            return metrics.multiclass(truth, scores.argmax(1))
        if self.kind == "regression":
            return metrics.regression(truth, scores[:, 0])
        chosen = scores > float(self.threshold)
        if self.kind == "binary":
            return metrics.binary(truth.astype(bool), scores[:, 0], chosen[:, 0])
        return metrics.multilabel(truth, scores, chosen)

    def columns(self, outputs: Tensor) -> dict[str, Any]:
        """`prediction`, and for classes `confidence` and the probabilities."""
        scores, names = self.scores(outputs), pa.array(self.classes, pa.string())
        if self.kind == "regression":
            return {"prediction": scores[:, 0].numpy()}
        if self.kind == "multiclass":
            probabilities = scores.softmax(1)
            confidence, best = probabilities.max(1)
            prediction = names.take(best.numpy())
        else:
            chosen, probabilities = scores > float(self.threshold), scores.sigmoid()
            confidence = torch.where(chosen, probabilities, 1 - probabilities).amin(1)
            if self.kind == "binary":
                probabilities = torch.cat([(-scores).sigmoid(), probabilities], dim=1)
                prediction = names.take(chosen[:, 0].long().numpy())
            else:
                ptr = offsets(chosen.sum(1).numpy()).astype(np.int32)
                prediction = pa.ListArray.from_arrays(
                    ptr, names.take(chosen.nonzero()[:, 1].numpy())
                )
        columns = {"prediction": prediction, "confidence": confidence.numpy()}
        if len(names) <= MAX_PROBABILITY_COLUMNS:
            by_class = zip(self.classes, probabilities.T.contiguous().numpy(), strict=True)
            return columns | {f"probability_{name}": column for name, column in by_class}
        top = probabilities.topk(TOP_CLASSES)
        for rank in range(TOP_CLASSES):
            columns[f"class_{rank + 1}"] = names.take(top.indices[:, rank].numpy())
            columns[f"probability_{rank + 1}"] = top.values[:, rank].numpy()
        return columns


def class_counts(values: Tensor, classes: int) -> Tensor:
    return values.sum(0) if values.dim() == 2 else values.bincount(minlength=classes)


def describe_labels(labels: Labels, rows: Tensor) -> str:
    """The balance of the training labels."""
    values = labels.values[rows]
    if labels.kind == "regression":
        low, middle, high = np.quantile(values.numpy(), [0, 0.5, 1])
        return f"regression, from {low:.4g} to {high:.4g} with median {middle:.4g}"
    shares, order = (class_counts(values, len(labels.classes)) / len(values)).sort(
        descending=True, stable=True
    )
    parts = [f"{labels.classes[c]} {share:.1%}" for c, share in zip(order, shares, strict=True)]
    shown = parts if len(parts) <= 6 else [*parts[:3], "...", *parts[-2:]]
    return f"{labels.kind}, {len(parts)} classes: {', '.join(shown)}"
