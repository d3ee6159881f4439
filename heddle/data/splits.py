"""Random splits into training, validation and test rows."""

import numpy as np

from heddle.data.dataset import TEST, TRAIN, VALID, Labels

HELD_OUT = 0.1  # The share of validation, and of test.


def random_split(strata: np.ndarray, seed: int) -> np.ndarray:
    """An 80/10/10 split within each stratum. Rows of stratum -1 stay unused."""
    rows = np.flatnonzero(strata >= 0)
    rows = np.random.default_rng(seed).permutation(rows)
    rows = rows[np.argsort(strata[rows], kind="stable")]
    # Dealing the sorted rows out in turn gives every stratum its share to within one row, and
    # keeps the totals right where there are many small strata.
    turn = np.arange(len(rows)) % round(1 / HELD_OUT)
    dealt = np.select([turn == 2, turn == 7], [VALID, TEST], TRAIN)
    sizes = np.bincount(strata[rows])
    dealt[sizes[strata[rows]] == 1] = TRAIN  # A class that training lacks cannot be predicted.
    split = np.zeros(len(strata), np.int8)
    split[rows] = dealt
    return split


def strata_of(labels: Labels) -> np.ndarray:
    """A row's class; its rarest class where it has several; one stratum for amounts."""
    values = labels.values.numpy()
    if labels.kind == "regression":
        return np.zeros(len(values), np.int64)
    if labels.kind == "multilabel":
        rarest_first = np.argsort(values.sum(axis=0), kind="stable")
        return values[:, rarest_first].argmax(axis=1)
    return values
