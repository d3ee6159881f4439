"""What can be taken away from a prediction. Nodes and edges are numbered as in its `View`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from heddle.data.dataset import Columns, Features, TokenBags
from heddle.features.inputs import NamedInput
from heddle.ops.segments import select_segments

PAIR = 2  # In place of a seed's position, for the history of a pair.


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
class OwnCell:
    """Of the labelled edge itself."""

    column: NamedInput


@dataclass(frozen=True, eq=False)
class Statistics:
    """Some columns of a history. Without them, it has the average of training there."""

    of: int  # 0 or 1 for a seed, or `PAIR`.
    positions: tuple[int, ...]


Change = Cut | NodeCell | EdgeCell | OwnCell | Statistics
Variant = Sequence[Change]  # Changes that are made together.


def with_blanks(
    features: Features, rows: np.ndarray, blanks: Sequence[tuple[int, NamedInput]]
) -> Features:
    """Some rows of a table. `blanks` are positions among them, each with a column to take away.

    A number becomes the median of training. A category, tag or word becomes an unknown one.
    """
    index = torch.from_numpy(rows)

    def columns(own: Columns | None) -> Columns | None:
        return own and replace(own, values=own.values[index])

    dense, embedding_rows = (
        None if part is None else part.index_select(0, index)
        for part in (features.dense, features.embedding_rows)
    )
    bags, facts, dates = features.tokens, columns(features.facts), columns(features.dates)
    if bags:
        entries, ptr = select_segments(bags.ptr, index)
        bags = TokenBags(ptr, bags.tokens[entries], bags.weights[entries], bags.vocabulary_size)
    for row, column in blanks:
        if dense is not None:
            dense.numpy()[row, column.dense.start : column.dense.stop] = 0
        if bags and column.tokens:
            span = slice(*bags.ptr.numpy()[row : row + 2])
            tokens, weights = bags.tokens.numpy()[span], bags.weights.numpy()[span]
            weights[(tokens >= column.tokens.start) & (tokens < column.tokens.stop)] = 0
        for at in column.facts if facts else ():
            assert facts is not None
            is_number = facts.names[at] == column.name
            facts.values.numpy()[row, at] = column.state["scale"][0] if is_number else 0
        if dates:
            dates.values.numpy()[row, list(column.dates)] = np.nan
    return replace(
        features, dense=dense, tokens=bags, embedding_rows=embedding_rows, facts=facts, dates=dates
    )
