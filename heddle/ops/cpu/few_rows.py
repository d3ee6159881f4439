"""A model's steps on a few rows, where a call of torch would cost more than its work.

A `norm` is `[2, width]`, the weight and the bias of a layer norm, or has no rows.
"""

import numpy as np

from heddle.ops.cpu.runtime import Kernel, helper
from heddle.ops.cpu.scaling import scale_row

# What a node does with its messages: it adds them, or takes each relation's mean, or that of all.
SUM, MEAN_OF_BAG, MEAN_OF_ALL = range(3)


@helper
def _add_scaled(row: np.ndarray, factor: float, out: np.ndarray) -> None:
    for at in range(np.uint64(len(out))):
        out[at] += factor * row[at]


@helper
def _add_product(row: np.ndarray, weight: np.ndarray, first: int, out: np.ndarray) -> None:
    """`out += row @ weight[first : first + len(row)]`."""
    for at in range(len(row)):
        if row[at] != 0:  # Half are, after a ReLU.
            _add_scaled(weight[first + at], row[at], out)


@helper
def _activate(row: np.ndarray, norm: np.ndarray, eps: float) -> None:
    if len(norm):
        mean = variance = 0.0
        for at in range(len(row)):
            mean += row[at]
        mean /= len(row)
        for at in range(len(row)):
            variance += (row[at] - mean) * (row[at] - mean)
        gain = 1 / np.sqrt(variance / len(row) + eps)
        for at in range(len(row)):
            row[at] = (row[at] - mean) * gain * norm[0, at] + norm[1, at]
    for at in range(len(row)):
        row[at] = 0 if row[at] < 0 else row[at]


@Kernel
def layer(
    below: np.ndarray,
    types: np.ndarray,
    dst: np.ndarray,
    relation: np.ndarray,
    edge_inputs: np.ndarray,
    weight: np.ndarray,
    of_type: np.ndarray,
    of_relation: np.ndarray,
    reduce: int,
    scratch: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add a layer's sum to `out`. `below` has the rows of `out`, and then each edge's source.
    Edges come by `dst` and then by `relation`.

    A type has `(first, width)` in `of_type`: so many rows of `weight`, and then its bias.
    A relation has `(first, width, edge width)`: the rows for its sources, and then for its edges.
    """
    count, edge = len(out), 0
    for row in range(count):
        first, width = of_type[types[row], 0], of_type[types[row], 1]
        _add_product(below[row, :width], weight, first, out[row])
        _add_scaled(weight[first + width], np.float32(1), out[row])
        start = stop = edge
        while stop < len(dst) and dst[stop] == row:
            stop += 1
        while edge < stop:
            kind, end = relation[edge], edge
            while end < stop and relation[end] == kind:
                end += 1
            share = np.float32(1)
            if reduce != SUM:
                share = np.float32(1 / (end - edge if reduce == MEAN_OF_BAG else stop - start))
            first, width = of_relation[kind, 0], of_relation[kind, 1]
            bag = scratch[: width + of_relation[kind, 2]]
            for at in range(len(bag)):
                bag[at] = 0
            for at in range(edge, end):
                _add_scaled(below[count + at], share, bag[:width])
                _add_scaled(edge_inputs[at], share, bag[width:])
            _add_product(bag, weight, first, out[row])
            edge = end


@Kernel
def add_products(rows: np.ndarray, weight: np.ndarray, out: np.ndarray) -> None:
    """`out += rows @ weight[:-1] + weight[-1]`."""
    for row in range(len(rows)):
        _add_product(rows[row], weight, np.int64(0), out[row])
        _add_scaled(weight[-1], np.float32(1), out[row])


@Kernel
def activate(rows: np.ndarray, norm: np.ndarray, eps: float) -> None:
    """`relu(layer_norm(rows))`, in place."""
    for row in range(len(rows)):
        _activate(rows[row], norm, eps)


@Kernel
def add_tokens(
    table: np.ndarray, tokens: np.ndarray, weights: np.ndarray, rows: np.ndarray, out: np.ndarray
) -> None:
    """`out[rows] += table[tokens] * weights`, where `rows` may repeat."""
    for at in range(len(tokens)):
        _add_scaled(table[tokens[at]], weights[at], out[rows[at]])


@Kernel
def encode_ages(times: np.ndarray, now: np.ndarray, scales: np.ndarray, out: np.ndarray) -> None:
    """As `age_sums` with each row of `times` as a bag, into the first columns of `out`."""
    for row in range(len(times)):
        for column in range(times.shape[1]):
            age = now[row] - times[row, column]
            for at in range(len(scales)):
                value = age / (abs(age) + scales[at]) if abs(age) < np.inf else 0.0
                out[row, column * len(scales) + at] = value


@Kernel
def scale(rows: np.ndarray, numbers: np.ndarray, most: float) -> None:
    """`Scaler.forward` on the first columns, in place."""
    for row in range(len(rows)):
        values = rows[row, : numbers.shape[1]]
        scale_row(values, numbers, most, values)
