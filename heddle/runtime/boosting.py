"""The one call of LightGBM. This file imports no torch, so that a helper process can run it."""

from typing import Any, NamedTuple

import numpy as np


class Rows(NamedTuple):
    """What trees learn from, or are validated on."""

    matrix: np.ndarray  # float32 [rows, columns], with NaN where there is no value
    labels: np.ndarray  # [rows]
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None  # For ranking: how many rows each query has, in their order.
    start: np.ndarray | None = None  # The raw scores that the trees add to. They do not keep them.


def boost(
    parameters: dict[str, Any], train: Rows, valid: Rows | None, rounds: int, patience: int
) -> str:
    """The trees as LightGBM's text, up to the round that did best on `valid`."""
    import lightgbm

    def dataset(rows: Rows, like: Any = None) -> Any:
        extra: Any = {"weight": rows.weights, "group": rows.groups, "init_score": rows.start}
        return lightgbm.Dataset(rows.matrix, rows.labels, like, **extra)

    training = dataset(train)
    checks = [dataset(valid, training)] if valid else []
    stops: Any = [lightgbm.early_stopping(patience, verbose=False) for _ in checks]
    return lightgbm.train(parameters, training, rounds, checks, callbacks=stops).model_to_string()
