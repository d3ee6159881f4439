"""How many of a row's scores lie above a level, and how many on it."""

import numpy as np
import torch
from torch import Tensor

from heddle.ops.cpu.primitives import share
from heddle.ops.cpu.runtime import ParallelKernel, as_array, task_count


@ParallelKernel
def _count(
    task: int, tasks: int, scores: np.ndarray, rows: np.ndarray, levels: np.ndarray, out: np.ndarray
) -> None:
    first, last = share(len(rows), task, tasks)
    for at in range(first, last):
        row, level, above, tied = scores[rows[at]], levels[at], np.int32(0), np.int32(0)
        for column in range(len(row)):
            above = np.int32(above + (row[column] > level))
            tied = np.int32(tied + (row[column] == level))
        out[0, at], out[1, at] = above, tied


def above_and_tied(scores: Tensor, rows: Tensor, levels: Tensor) -> Tensor:
    """int32 `[2, levels]`, for each of the `levels` in its row of `scores`."""
    out = torch.empty(2, len(rows), dtype=torch.int32)
    _count(task_count(len(rows) * scores.shape[1]), *map(as_array, (scores, rows, levels, out)))
    return out
