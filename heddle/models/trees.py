"""Gradient-boosted trees on a matrix of columns.

    trees = fit_trees("binary", Rows(matrix, labels), Rows(held_matrix, held_labels))
    log_odds = Trees(trees.text)(new_matrix)[:, 0]

LightGBM fits them, and they are stored as its text. A kernel of ours scores them, so prediction
does not wait for LightGBM's import, which brings scikit-learn and pandas with it.
"""

import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from heddle.ops.cpu.forest import Forest, leaf_sums
from heddle.runtime.boosting import Rows, boost
from heddle.runtime.errors import HeddleError
from heddle.runtime.helper_process import call_in_helper

THREADED_CELLS = 200_000  # On a smaller matrix, threads cost more than they save.
_GOES_LEFT, _KNOWS_NAN = 2, 8  # Bits of a split's `decision_type`.


@dataclass(frozen=True)
class Trees:
    text: str

    def __call__(self, matrix: np.ndarray) -> np.ndarray:
        """float64 `[rows, outputs]` of raw scores, such as log-odds."""
        if matrix.shape[1] != self.width:
            raise HeddleError(f"The trees read {self.width} columns, and got {matrix.shape[1]}.")
        return leaf_sums(self._forest, matrix, self.outputs)

    @cached_property
    def width(self) -> int:
        return int(self._sections[0]["max_feature_idx"]) + 1

    @cached_property
    def outputs(self) -> int:
        return int(self._sections[0]["num_tree_per_iteration"])

    @property
    def rounds(self) -> int:
        return (len(self._sections) - 1) // self.outputs

    @property
    def gains(self) -> np.ndarray:
        """How much of the training loss the splits on each column took away."""
        columns, gains = (self._numbers(key) for key in ("split_feature", "split_gain"))
        return np.bincount(columns.astype(np.int64), gains, self.width)

    @cached_property
    def _sections(self) -> list[dict[str, str]]:
        """The keys of the header, and then those of each tree."""
        parts = self.text.partition("\nend of trees")[0].split("\nTree=")
        return [dict(line.partition("=")[::2] for line in part.split("\n")) for part in parts]

    def _numbers(self, key: str) -> np.ndarray:
        return np.array(" ".join(tree[key] for tree in self._sections[1:]).split(), np.float64)

    @cached_property
    def _forest(self) -> Forest:
        """All splits come first, and then all leaves. LightGBM writes leaf i as the child ~i."""
        leaves = self._numbers("num_leaves").astype(np.int64)
        first_split = (leaves - 1).cumsum() - (leaves - 1)
        first_leaf = (leaves - 1).sum() + leaves.cumsum() - leaves
        tree = np.arange(len(leaves)).repeat(leaves - 1)
        left, right = (
            np.where(child < 0, first_leaf[tree] - 1 - child, first_split[tree] + child)
            for child in map(self._numbers, ("left_child", "right_child"))
        )
        threshold, kind = self._numbers("threshold"), self._numbers("decision_type").astype(int)
        # A split that met no NaN in training takes one for zero.
        nan_left = np.where(kind & _KNOWS_NAN, kind & _GOES_LEFT, threshold >= 0)
        children = np.arange(len(tree) + leaves.sum(), dtype=np.int32)[:, None].repeat(3, 1)
        children[: len(tree)] = np.column_stack([left, right, np.where(nan_left, left, right)])
        column = np.pad(self._numbers("split_feature"), (0, leaves.sum())).astype(np.int32)
        value = np.pad(self._numbers("leaf_value"), (len(tree), 0))
        threshold = np.pad(threshold, (0, leaves.sum()))
        inside = np.isin(children, range(len(value))).all() and len(threshold) == len(value)
        if not (inside and np.isin(column, range(self.width)).all() and len(column) == len(value)):
            raise HeddleError("The stored trees are damaged.")  # The kernel trusts its indices.
        height = np.zeros(len(value), np.int64)
        for _ in range(leaves.max(initial=1) - 1):
            height[: len(tree)] = 1 + height[children[: len(tree), :2]].max(1)
        roots = np.where(leaves > 1, first_split, first_leaf)
        return Forest(roots, height[roots], column, threshold, children, value)


def fit_trees(
    objective: str,
    train: Rows,
    valid: Rows | None = None,
    rounds: int = 600,
    patience: int = 30,
    **parameters: Any,
) -> Trees:
    """`objective` and `parameters` go by LightGBM's names. With `valid`, boosting ends after
    `patience` rounds without a gain. The same rows give the same trees on any number of threads."""
    rows, columns = train.matrix.shape
    defaults = {
        "objective": objective,
        "learning_rate": 0.05,
        "num_leaves": 15,
        "min_data_in_leaf": int(np.clip(rows // 200, 3, 100)),
        "feature_fraction": 0.3 if columns > 20 else 1.0,
        "lambda_l2": 1.0,
        "max_bin": 63,
        "feature_pre_filter": False,
        "deterministic": True,
        "force_col_wise": True,
        "num_threads": torch.get_num_threads() if rows * columns > THREADED_CELLS else 1,
        "verbosity": -1,
    }
    arguments = defaults | parameters, train, valid, rounds, patience
    # On Linux, LightGBM shares the OpenMP that torch has loaded. On macOS it would load a second.
    return Trees(
        call_in_helper(boost, *arguments) if sys.platform == "darwin" else boost(*arguments)
    )
