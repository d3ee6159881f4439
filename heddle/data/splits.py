"""Splits into training, validation and test rows."""

import numpy as np

from heddle.data.dataset import SPLITS, TEST, TRAIN, VALID, Labels, SplitRule
from heddle.errors import HeddleError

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


def time_split(time: np.ndarray, rule: SplitRule, groups: np.ndarray | None = None) -> np.ndarray:
    """The latest rows are held out, overall or within each group. Equal times stay together."""
    groups = np.zeros(len(time), np.int64) if groups is None else groups
    ordered = time[np.lexsort((time, groups))]
    sizes = np.bincount(groups)[groups]
    ends = np.bincount(groups).cumsum()[groups]
    held = np.maximum(1, np.round(HELD_OUT * sizes)).astype(np.int64)
    earliest = ordered[ends - sizes]

    def after(count: np.ndarray) -> np.ndarray:
        """Among the group's last `count` rows, or tied with one; its earliest time stays behind."""
        return (time >= ordered[np.maximum(ends - count, ends - sizes)]) & (time > earliest)

    test = after(held) if rule.test is None else time >= rule.test
    if rule.valid is not None:
        valid = time >= rule.valid
    else:
        valid = after(held + np.bincount(groups, test).astype(np.int64)[groups])
    return np.select([test, valid], [TEST, VALID], TRAIN).astype(np.int8)


def require_all_splits(split: np.ndarray, what: str) -> None:
    for part in (TRAIN, VALID, TEST):
        if not (split == part).any():
            raise HeddleError(
                f"predict.split: splitting the {what} leaves the {SPLITS[part]} split empty. "
                "It needs more rows, or other `valid` and `test` dates."
            )
