"""Adam on some rows of a table, in place and in one pass."""

import numpy as np
from torch import Tensor

from heddle.ops.cpu.primitives import prefetch_row, share
from heddle.ops.cpu.runtime import ParallelKernel, as_array, helper, task_count


@helper
def _update_rows(
    state: tuple[np.ndarray, np.ndarray, np.ndarray],
    rows: np.ndarray,
    grad: np.ndarray,
    constants: np.ndarray,
    span: tuple[int, int],
) -> None:
    table, mean, square = state
    step, rate1, rate2 = constants[0], constants[1], constants[2]
    eps, decay = constants[3], constants[4]
    for i in range(span[0], span[1]):
        coming = rows[min(i + 4, len(rows) - 1)]
        prefetch_row(table, coming)
        prefetch_row(mean, coming)
        prefetch_row(square, coming)
        row = rows[i]
        for column in range(table.shape[1]):
            g = grad[i, column] + decay * table[row, column]
            m = mean[row, column] + rate1 * (g - mean[row, column])
            v = square[row, column] + rate2 * (g * g - square[row, column])
            mean[row, column], square[row, column] = m, v
            table[row, column] -= step * m / (np.sqrt(v) + eps)


@ParallelKernel
def _update(
    task: int,
    tasks: int,
    table: np.ndarray,
    mean: np.ndarray,
    square: np.ndarray,
    rows: np.ndarray,
    grad: np.ndarray,
    constants: np.ndarray,
) -> None:
    _update_rows((table, mean, square), rows, grad, constants, share(len(rows), task, tasks))


def adam_rows(
    table: Tensor,
    mean: Tensor,
    square: Tensor,
    rows: Tensor,
    grad: Tensor,
    *,
    step_size: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
) -> None:
    """Update distinct `rows` of a contiguous table and its two moments, as `SparseAdam` does."""
    constants = table.new_tensor([step_size, 1 - betas[0], 1 - betas[1], eps, weight_decay])
    arrays = [as_array(t) for t in (table, mean, square, rows, grad, constants)]
    _update(task_count(grad.numel()), *arrays)
