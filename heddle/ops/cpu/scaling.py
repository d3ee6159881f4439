"""Columns through asinh. That of torch or the C library takes one value at a time."""

import numpy as np
import torch
from torch import Tensor

from heddle.ops.cpu.primitives import share
from heddle.ops.cpu.runtime import ParallelKernel, as_array, helper, task_count

_ROOT_OF_HALF = int(np.sqrt(0.5).view(np.int64))


@helper
def _log(value: float) -> float:
    """Of a finite number from 1 up, within 1e-10, in operations that vectorise."""
    bits = np.float64(value).view(np.int64)
    exponent = (bits - _ROOT_OF_HALF) >> 52
    rest = np.int64(bits - (exponent << 52)).view(np.float64)  # Within a root of 2 from 1.
    s = (rest - 1) / (rest + 1)
    t = s * s
    atanh = s * (1 + t * (1 / 3 + t * (1 / 5 + t * (1 / 7 + t * (1 / 9 + t * (1 / 11))))))
    return np.int32(exponent) * np.log(2) + 2 * atanh


@helper
def scale_row(row: np.ndarray, numbers: np.ndarray, most: float, out: np.ndarray) -> None:
    centre, scale, mean, gain = numbers[0], numbers[1], numbers[2], numbers[3]
    for at in range(np.uint64(len(row))):
        z = np.float64((row[at] - centre[at]) / scale[at])
        size = _log(abs(z) + np.sqrt(z * z + 1)) if abs(z) < np.inf else abs(z)
        value = ((-size if z < 0 else size) - mean[at]) * gain[at]
        out[at] = min(max(value, -most), most) if value == value else 0.0


@ParallelKernel
def _scale(
    task: int, tasks: int, rows: np.ndarray, numbers: np.ndarray, most: float, out: np.ndarray
) -> None:
    first, last = share(len(rows), task, tasks)
    for row in range(first, last):
        scale_row(rows[row], numbers, most, out[row])


def scale_columns(rows: Tensor, numbers: Tensor, most: float) -> Tensor:
    values = as_array(rows)
    out = np.empty(values.shape, values.dtype)
    _scale(task_count(values.size), values, as_array(numbers), float(most), out)
    return torch.from_numpy(out)
