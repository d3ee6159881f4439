"""Small steps of inference on a few rows, where a call of torch would cost more than its work."""

import numpy as np

from heddle.ops.cpu.primitives import count_below
from heddle.ops.cpu.runtime import Kernel
from heddle.ops.sampling_types import Csc


@Kernel
def hop_rows(
    csc: Csc,
    ptr: np.ndarray,
    positions: np.ndarray,
    relations: int,
    starts: np.ndarray,
    is_mean: bool,
    nodes: np.ndarray,
    kinds: np.ndarray,
    shares: np.ndarray,
) -> None:
    """Fill in a `Hop` of predict/one_seed.py, whose `nodes` start with its destinations."""
    count = len(ptr) - 1
    for dst in range(count):
        kinds[dst] = relations + count_below(starts, nodes[dst], 0, len(starts), True) - 1
        shares[dst, dst], first = 1, ptr[dst]
        for run in range(csc.run_ptr[nodes[dst]], csc.run_ptr[nodes[dst] + 1]):
            last = first
            while last < ptr[dst + 1] and positions[last] < csc.edge_ptr[run + 1]:
                last += 1
            for edge in range(first, last):
                nodes[count + edge] = csc.source[positions[edge]]
                kinds[count + edge] = csc.run_relation[run]
                shares[dst, count + edge] = 1 / (last - first) if is_mean else 1
            first = last


@Kernel
def encode_ages(times: np.ndarray, now: float, scales: np.ndarray, out: np.ndarray) -> None:
    """As `age_sums`, with each of the flat `times` as a bag."""
    for entry in range(len(times)):
        age = now - times[entry]
        for at in range(len(scales)):
            out[entry, at] = age / (abs(age) + scales[at]) if abs(age) < np.inf else 0.0


@Kernel
def normalise(rows: np.ndarray, weight: np.ndarray, bias: np.ndarray, eps: float) -> None:
    """`relu(layer_norm(rows))`, in place."""
    width = rows.shape[1]
    for row in range(len(rows)):
        mean = variance = 0.0
        for at in range(width):
            mean += rows[row, at] / width
        for at in range(width):
            variance += (rows[row, at] - mean) * (rows[row, at] - mean) / width
        gain = 1 / np.sqrt(variance + eps)
        for at in range(width):
            rows[row, at] = max((rows[row, at] - mean) * gain * weight[at] + bias[at], 0.0)


@Kernel
def scale(row: np.ndarray, numbers: np.ndarray, most: float) -> None:
    """`Scaler.forward`, in place."""
    for at in range(len(row)):
        tamed = np.arcsinh((row[at] - numbers[0, at]) / numbers[1, at])
        value = (tamed - numbers[2, at]) * numbers[3, at]
        row[at] = min(max(value, -most), most) if value == value else 0.0
