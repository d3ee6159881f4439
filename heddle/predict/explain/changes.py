"""What can be taken away from a prediction. Nodes and edges are numbered as in its `View`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from heddle.data.dataset import Features
from heddle.features.inputs import NamedInput

PAIR = 2  # In place of a seed's position, for the history of a pair.
# Under `model.label_input`, a node's training labels are one more column, with this `type`.
LABEL = "label"
IDENTITY = NamedInput("id")  # A node's learned embedding, as a column.
TYPICAL = "typical"  # In a column's state: the value that stands in for its cell.


@dataclass(frozen=True, eq=False)
class Cut:
    edges: np.ndarray


@dataclass(frozen=True, eq=False)
class NodeCell:
    node: int
    column: NamedInput


@dataclass(frozen=True, eq=False)
class EdgeCell:
    edge: int
    column: NamedInput


@dataclass(frozen=True, eq=False)
class PairCell:
    """Of the labelled edge itself."""

    column: NamedInput


@dataclass(frozen=True, eq=False)
class Statistics:
    """Some columns of a history, and the values that stand in for them."""

    of: int  # 0 or 1 for a seed, or `PAIR`.
    positions: tuple[int, ...]
    typical: np.ndarray | None = None  # Of all its columns. Without it, they are undefined.


Change = Cut | NodeCell | EdgeCell | PairCell | Statistics
Variant = Sequence[Change]  # Changes that are made together.


@dataclass(frozen=True, eq=False)
class Swap:
    """An edge leads to a typical neighbour, in place of its real one."""

    edge: int
    changes: Variant


def blank(features: Features, row: int, column: NamedInput) -> None:
    """Take a cell away, in place. A number becomes the median of training. A category, tag or word
    becomes an unknown one."""
    if column is IDENTITY and features.embedding_rows is not None:
        features.embedding_rows[row] = -1
    if features.dense is not None and column.dense:
        span = slice(column.dense.start, column.dense.stop)
        features.dense.numpy()[row, span] = column.state.get(TYPICAL, 0)
    if (bags := features.tokens) and column.tokens:
        span = slice(*bags.ptr.numpy()[row : row + 2])
        tokens, weights = bags.tokens.numpy()[span], bags.weights.numpy()[span]
        weights[(tokens >= column.tokens.start) & (tokens < column.tokens.stop)] = 0
    if summed := features.history_columns:
        for at in column.history_columns:
            is_number = summed.names[at] == column.name
            summed.values.numpy()[row, at] = column.state["scale"][0] if is_number else 0
    if features.dates and column.dates:
        features.dates.values.numpy()[row, list(column.dates)] = column.state.get(TYPICAL, np.nan)
