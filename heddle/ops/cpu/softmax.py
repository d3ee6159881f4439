"""The softmax of each segment of rows, column by column."""

import numpy as np
from torch import Tensor

from heddle.ops.cpu.primitives import share_segments
from heddle.ops.cpu.runtime import ParallelKernel, as_array, helper, in_float32, task_count


@helper
def _normalise(scores: np.ndarray, out: np.ndarray, start: int, stop: int, column: int) -> None:
    """The sum is in float64, since a hub's is long."""
    largest, total = scores.dtype.type(-np.inf), 0.0
    for entry in range(start, stop):
        largest = max(largest, scores[entry, column])
    for entry in range(start, stop):
        out[entry, column] = np.exp(scores[entry, column] - largest)
        total += out[entry, column]
    scale = scores.dtype.type(1 / total)
    for entry in range(start, stop):
        out[entry, column] *= scale


@helper
def _softmax_segments(
    scores: np.ndarray, ptr: np.ndarray, out: np.ndarray, segments: tuple[int, int]
) -> None:
    for segment in range(segments[0], segments[1]):
        for column in range(scores.shape[1]):
            _normalise(scores, out, ptr[segment], ptr[segment + 1], column)


@ParallelKernel
def _softmax(task: int, tasks: int, scores: np.ndarray, ptr: np.ndarray, out: np.ndarray) -> None:
    _softmax_segments(scores, ptr, out, share_segments(ptr, task, tasks))


@in_float32
def softmax(scores: Tensor, ptr: Tensor) -> Tensor:
    out = scores.new_empty(scores.shape)
    _softmax(task_count(16 * scores.numel()), as_array(scores), as_array(ptr), out.numpy())
    return out
