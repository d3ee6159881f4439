"""Dropout from a counter-based hash, fused with ReLU."""

import numpy as np
from torch import Tensor

from heddle.ops.cpu.primitives import share
from heddle.ops.cpu.runtime import ParallelKernel, as_array, helper, in_float32, task_count


@helper
def mask_range(
    x: np.ndarray, gate: np.ndarray, p: float, key: int, out: np.ndarray, span: tuple[int, int]
) -> None:
    zero, scale = x.dtype.type(0), x.dtype.type(1 / (1 - p))
    threshold, ungated = np.uint32(p * 2**32), len(gate) == 0
    signs = x if ungated else gate
    for i in range(np.uint64(span[0]), np.uint64(span[1])):
        # MurmurHash3's finaliser, on 32 bits so that the loop vectorises.
        z = np.uint32(np.uint32(i) * np.uint32(0x9E3779B9) + np.uint32(key))
        z = np.uint32((z ^ (z >> np.uint32(16))) * np.uint32(0x85EBCA6B))
        z = np.uint32((z ^ (z >> np.uint32(13)) ^ np.uint32(key >> 32)) * np.uint32(0xC2B2AE35))
        dropped = np.uint32(z ^ (z >> np.uint32(16))) < threshold
        out[i] = zero if dropped | ((signs[i] <= zero) & ~ungated) else x[i] * scale


@ParallelKernel
def _mask(
    task: int, tasks: int, x: np.ndarray, gate: np.ndarray, p: float, key: int, out: np.ndarray
) -> None:
    mask_range(x, gate, p, key, out, share(len(x), task, tasks))


@in_float32
def mask(inputs: Tensor, gate: Tensor | None, p: float, key: int) -> Tensor:
    out = inputs.new_empty(inputs.shape)
    flat_gate = as_array(inputs.new_empty(0) if gate is None else gate).ravel()
    _mask(task_count(out.numel()), as_array(inputs).ravel(), flat_gate, p, key, out.numpy().ravel())
    return out
