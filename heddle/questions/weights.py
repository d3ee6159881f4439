"""`predict.weight`: how much each example counts."""

import numpy as np
import torch
from torch import Tensor

from heddle.ingest.cells.numbers import numbers
from heddle.ingest.cells.table import Table
from heddle.ingest.spec.spec import PredictSpec


def read_example_weights(
    predict: PredictSpec, table: Table, rows: np.ndarray, used: np.ndarray
) -> Tensor | None:
    """Each example's, from its row of the table. Only the `used` examples need one."""
    if not (column := predict.weight):
        return None
    needed, found = np.unique(rows[used]), np.zeros(len(rows))
    if needed.max(initial=-1) >= len(table):
        problem = "some examples have no row here, and so no weight. Add them to the table."
        raise table.column_error(column, problem)
    table = table.take(needed)
    cells = numbers(table, column)[0]
    table.refuse(~(cells >= 0), column, "predict.weight needs a number from 0 up in this row.")
    if len(cells) and not cells.any():
        raise table.column_error(column, "predict.weight is 0 for every example.")
    found[used] = cells[needed.searchsorted(rows[used])]
    return torch.from_numpy(found)
