"""Shuffling some of a table's columns, to weigh them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from heddle.data.dataset import Columns, Features, TokenBags
from heddle.features.inputs import NamedInput
from heddle.ops.segments import offsets, segment_ids
from heddle.runtime import pieces


def shuffled(features: Features, inputs: Sequence[NamedInput]) -> Features:
    """The same table, in which each row has another row's cells in these columns."""

    def order(count: int) -> Tensor:
        return torch.randperm(count, generator=torch.Generator().manual_seed(0))

    def mixed(values: Tensor, columns: list[int]) -> Tensor:
        if not columns:
            return values
        others = order(len(values))

        def rows(span: slice) -> np.ndarray:
            block = values[span].clone()
            block[:, columns] = values[others[span, None], columns]
            return block.numpy()

        return torch.from_numpy(pieces.joined(map(rows, pieces.spans(len(values)))))

    def mixed_columns(part: Columns | None, columns: list[int]) -> Columns | None:
        return part and replace(part, values=mixed(part.values, columns))

    dense, bags = features.dense, features.tokens
    if bags and any(column.tokens for column in inputs):
        moves = torch.zeros(bags.vocabulary_size, dtype=torch.bool)
        for column in inputs:
            moves[column.tokens.start : column.tokens.stop] = True
        rows, count = segment_ids(bags.ptr, len(bags.tokens)).long(), len(bags.ptr) - 1
        rows = torch.where(moves[bags.tokens], order(count).argsort()[rows], rows)
        entries, ptr = rows.argsort(stable=True), offsets(rows.bincount(minlength=count))
        bags = TokenBags(ptr, bags.tokens[entries], bags.weights[entries], bags.vocabulary_size)
    return replace(
        features,
        dense=None if dense is None else mixed(dense, [at for c in inputs for at in c.dense]),
        tokens=bags,
        history_columns=mixed_columns(
            features.history_columns, [at for c in inputs for at in c.history_columns]
        ),
        dates=mixed_columns(features.dates, [at for c in inputs for at in c.dates]),
    )
