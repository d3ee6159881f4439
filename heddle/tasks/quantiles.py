"""`predict.quantiles`: a range beside the prediction of an amount."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from heddle.data.dataset import Labels
from heddle.tasks.labels import LabelHead
from heddle.tasks.outcomes import Metrics

MOST_SIZE = 30.0  # Of an amount on the head's scale.
TRIED_SHIFTS = 201


class QuantileHead(LabelHead):
    """Its first score is that of the `point` head, and each level has one more.

    Quantiles learn the pinball loss on asinh((y - centre) / spread). A rising function keeps every
    quantile, and this one stops a few huge amounts from setting the scale. Validation then chooses
    a shift for each level. Last, each row's quantiles are sorted, so that they never cross.
    """

    one_score, has_range = True, True
    centre: Tensor
    spread: Tensor
    least: Tensor
    starts: Tensor

    def __init__(self, point: LabelHead, levels: list[float]) -> None:
        super().__init__([])
        self.point, self.levels, self.in_channels = point, list(levels), 1 + len(levels)
        for name in ("kind", "metric_names", "forecast_metric", "probe_metric", "reads_rates"):
            setattr(self, name, getattr(point, name))
        for name, value in (("centre", 0.0), ("spread", 1.0), ("least", -math.inf)):
            self.register_buffer(name, torch.tensor(value, dtype=torch.float64))
        self.register_buffer("starts", torch.zeros(len(levels), dtype=torch.float64))
        self.threshold = torch.zeros(len(levels), dtype=torch.float64)  # Here it holds the shifts.

    def describe(self) -> dict[str, Any]:
        return self.point.describe() | {"quantiles": self.levels}

    def _sized(self, amounts: Tensor) -> Tensor:
        return ((amounts - float(self.centre)) / float(self.spread)).asinh()

    def _amounts(self, sizes: Tensor) -> Tensor:
        return float(self.centre) + float(self.spread) * sizes.clamp(-MOST_SIZE, MOST_SIZE).sinh()

    def _pinball(self, quantiles: Tensor, values: Tensor) -> Tensor:
        """`[rows, levels]`."""
        gaps, levels = values[:, None] - quantiles, quantiles.new_tensor(self.levels)
        return torch.maximum(levels * gaps, (levels - 1) * gaps)

    # Training

    def fit(self, values: Tensor, class_weights: Any, metric: str | None = None) -> None:
        self.point.fit(values, class_weights, metric)
        self.offset[:], self.scale[()] = self.point.offset, self.point.scale
        self.centre[()] = centre = values.median()
        distances = (values - centre).abs()
        self.spread[()] = distances[distances > 0].median() if distances.any() else 1.0
        self.least[()] = -math.inf if (values < 0).any() else 0.0
        self.starts[:] = torch.from_numpy(np.quantile(self._sized(values).numpy(), self.levels))

    def balance(self, values: Tensor) -> str:
        return self.point.balance(values)

    def adopt(self, labels: Labels) -> Tensor:
        return self.point.adopt(labels)

    def losses(self, outputs: Tensor, values: Tensor) -> Tensor:
        sizes = ((values - self.centre) / self.spread).asinh().to(outputs.dtype)
        pinball = self._pinball(outputs[:, 1:] + self.starts.to(outputs.dtype), sizes)
        return self.point.losses(outputs[:, :1], values) + 2 * pinball.mean(1)

    def scores(self, outputs: Tensor) -> Tensor:
        sizes = outputs[:, 1:].cpu().double() + self.starts.cpu()
        return torch.cat([self.point.scores(outputs[:, :1]), self._amounts(sizes)], 1)

    # Baselines and trees

    def constant(self, training: np.ndarray, metric: str, count: int) -> tuple[str, np.ndarray]:
        return self.point.constant(training, metric, count)

    def tree_objectives(self, metric: str) -> list[dict[str, Any]]:
        of_levels = [{"objective": "quantile", "alpha": level} for level in self.levels]
        return [*self.point.tree_objectives(metric), *of_levels]

    def tree_labels(self, labels: np.ndarray) -> np.ndarray:
        sizes = self._sized(torch.tensor(labels)).numpy()
        return np.vstack([self.point.tree_labels(labels), *[sizes] * len(self.levels)])

    def tree_weights(self, labels: np.ndarray) -> np.ndarray:
        return np.ones((self.in_channels, len(labels)))

    def tree_scores(self, raw: np.ndarray) -> Tensor:
        quantiles = self._amounts(torch.from_numpy(raw[:, 1:]))
        return torch.cat([self.point.tree_scores(raw[:, :1]), quantiles], 1)

    def calibration(self, scores: Tensor, values: Tensor) -> tuple[float, float]:
        return self.point.calibration(scores[:, :1], values)

    # Measuring

    def summed_loss(self, scores: Tensor, values: Tensor, weights: Tensor | None = None) -> float:
        pinball = 2 * self._pinball(self._sized(scores[:, 1:]), self._sized(values)).mean(1)
        own = pinball.sum() if weights is None else pinball @ weights.to(pinball.dtype)
        return self.point.summed_loss(scores[:, :1], values, weights) + float(own)

    def calibrate_range(self, truth: np.ndarray, scores: np.ndarray) -> None:
        """The shifts with the least pinball loss. Where no labels tie, that leaves a level's share
        of them below it. Where many are 0, it leaves a quantile at 0 rather than just above."""
        sizes = self._sized(torch.tensor(truth))
        quantiles, least = self._sized(torch.tensor(scores[:, 1:])), self._sized(self.least.cpu())
        for at, level in enumerate(self.levels):
            shares = level * np.linspace(0, 1, TRIED_SHIFTS)
            tried = np.quantile((sizes - quantiles[:, at]).numpy(), shares[::-1])
            gaps = (sizes - (quantiles[:, at] + shift).maximum(least) for shift in tried)
            losses = [float(torch.maximum(level * gap, (level - 1) * gap).sum()) for gap in gaps]
            self.threshold[at] = tried[np.argmin(losses)]

    def quantiles(self, scores: Tensor) -> Tensor:
        shifted = self._amounts(self._sized(scores[:, 1:]) + self.threshold.cpu())
        return shifted.clamp(min=float(self.least)).sort(1).values

    def range_metrics(self, truth: np.ndarray, scores: np.ndarray) -> Metrics:
        """`coverage` is the share of labels from the lowest quantile to the highest."""
        values, quantiles = torch.tensor(truth), self.quantiles(torch.tensor(scores))
        found = {"pinball": float(self._pinball(quantiles, values).mean())}
        if len(self.levels) > 1:
            inside = (quantiles[:, 0] <= values) & (values <= quantiles[:, -1])
            found["coverage"] = float(inside.double().mean())
        return found

    def decide(self, scores: np.ndarray, threshold: float | None = None) -> np.ndarray:
        return self.point.decide(scores)

    def metrics(self, truth: np.ndarray, scores: np.ndarray, predicted: np.ndarray) -> Metrics:
        return self.point.metrics(truth, scores[:, :1], predicted)

    def promised(self, scores: Tensor) -> Tensor:
        return scores[:, :1]

    # Answering

    def columns(self, scores: Tensor) -> dict[str, Any]:
        by_level = zip(self.levels, self.quantiles(scores).numpy().T.copy(), strict=True)
        return self.point.columns(scores[:, :1]) | {f"q{level}": cells for level, cells in by_level}

    def shown(self, values: Tensor) -> Any:
        return self.point.shown(values)
