"""Gradient-boosted trees on a matrix of columns, by scikit-learn."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

MAX_TREES = 900
MAX_ROUNDS = 300


@dataclass
class BoostedTrees:
    """Predicts an amount, or a probability for each class or tag. Each tag has its own model."""

    loss: str  # By scikit-learn's name.
    outputs: Callable[[Any, np.ndarray], np.ndarray]  # A fitted model's columns for some rows.
    prior: np.ndarray  # Each output's training mean, which stands where its label never varies.
    leaves: int
    models: dict[int, Any] = field(default_factory=dict)  # By the first output of each.
    scale: float = 1.0  # Amounts are learned in this unit, because the tolerance has none.

    def fit(
        self, matrix: np.ndarray, labels: np.ndarray, valid: tuple[np.ndarray, np.ndarray] | None
    ) -> None:
        """`valid` is a matrix and its labels, on which boosting stops early."""
        from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

        classifies = self.loss == "log_loss"
        estimator = HistGradientBoostingClassifier if classifies else HistGradientBoostingRegressor
        settings = self._settings(len(matrix), matrix.shape[1], validates=valid is not None)
        valid_matrix, valid_labels = valid or (matrix[:0], labels[:0])
        if not classifies:
            self.scale = float(np.abs(labels - self.prior).mean()) or 1.0
            # The absolute error's gradient is a sign, which stalls where many labels are equal.
            spread = 1e-6 * (self.loss == "absolute_error")
            labels = labels / self.scale + np.random.default_rng(0).normal(0, spread, len(labels))
            valid_labels = valid_labels / self.scale
        by_output = zip(np.atleast_2d(labels.T), np.atleast_2d(valid_labels.T), strict=True)
        for output, (seen, held) in enumerate(by_output):
            if seen.min() < seen.max():
                usable = np.isin(held, seen) | (not classifies)
                checks = {"X_val": valid_matrix[usable], "y_val": held[usable]}
                model = estimator(self.loss, early_stopping=bool(usable.any()), **settings)
                self.models[output] = model.fit(matrix, seen, **checks if usable.any() else {})

    def predict(self, matrix: np.ndarray) -> np.ndarray:
        expected = np.tile(self.prior, (len(matrix), 1))
        for first, model in self.models.items():
            columns = self.outputs(model, matrix)
            expected[:, first : first + columns.shape[1]] = columns * self.scale
        return expected

    def _settings(self, rows: int, columns: int, validates: bool) -> dict[str, Any]:
        rounds = min(MAX_ROUNDS if validates else MAX_ROUNDS // 3, MAX_TREES // len(self.prior))
        return {
            "max_iter": rounds,
            "learning_rate": max(0.1 if self.loss == "absolute_error" else 0.07, 8 / rounds),
            "max_leaf_nodes": self.leaves,
            "min_samples_leaf": int(np.clip(rows // 200, 3, 50)),
            "max_features": 0.3 if columns > 20 else 1.0,
            "l2_regularization": 1.0,
            "n_iter_no_change": max(3, rounds // 20),
            "tol": 1e-4,
            "random_state": 0,
        }
