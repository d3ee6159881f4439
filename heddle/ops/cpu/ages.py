"""The encoding of how long ago things happened, summed over bags."""

import numpy as np
import torch
from torch import Tensor

from heddle.ops.cpu.primitives import share_segments
from heddle.ops.cpu.runtime import ParallelKernel, as_array, helper, task_count


@helper
def _add_ages(
    times: np.ndarray,
    ptr: np.ndarray,
    now: np.ndarray,
    scales: np.ndarray,
    out: np.ndarray,
    span: tuple[int, int],
) -> None:
    for bag in range(span[0], span[1]):
        for column in range(times.shape[1]):
            for at in range(len(scales)):
                total = 0.0
                for entry in range(ptr[bag], ptr[bag + 1]):
                    age = now[bag] - times[entry, column]
                    total += age / (abs(age) + scales[at]) if abs(age) < np.inf else 0.0
                out[bag, column * len(scales) + at] = total


@ParallelKernel
def _age_sums(
    task: int,
    tasks: int,
    times: np.ndarray,
    ptr: np.ndarray,
    now: np.ndarray,
    scales: np.ndarray,
    out: np.ndarray,
) -> None:
    _add_ages(times, ptr, now, scales, out, share_segments(ptr, task, tasks))


def age_sums(times: Tensor, ptr: Tensor, now: Tensor, scales: Tensor) -> Tensor:
    out = torch.empty(len(now), times.shape[1] * len(scales))
    arrays = map(as_array, (times, ptr, now, scales, out))
    _age_sums(task_count(times.numel() * len(scales) * 4), *arrays)
    return out
