"""The sum of the leaves that each row reaches in many decision trees."""

from typing import NamedTuple

import numpy as np

from heddle.ops.cpu.runtime import ParallelKernel, helper, task_count

BLOCK_ROWS = 64  # These stay in the cache while one tree after another is walked.


class Forest(NamedTuple):
    """The nodes of all trees. A leaf is its own child. Tree t adds to output `t % outputs`."""

    roots: np.ndarray  # int64 [trees]
    depths: np.ndarray  # int64 [trees]
    column: np.ndarray  # int32 [nodes]
    threshold: np.ndarray  # float64 [nodes]. A value goes left if it is at most this.
    children: np.ndarray  # int32 [nodes, 3]: left, right, and where NaN goes
    value: np.ndarray  # float64 [nodes], of the leaves


@helper
def _walk(forest: Forest, matrix: np.ndarray, out: np.ndarray, at: np.ndarray, start: int) -> None:
    """A block's rows descend together and without branches, so that their loads overlap."""
    count = min(BLOCK_ROWS, len(matrix) - start)
    for tree in range(len(forest.roots)):
        for row in range(count):
            at[row] = forest.roots[tree]
        for _ in range(forest.depths[tree]):
            for row in range(count):
                node = at[row]
                cell = matrix[start + row, forest.column[node]]
                at[row] = forest.children[
                    node, (cell > forest.threshold[node]) + 2 * (cell != cell)
                ]
        output = tree % out.shape[1]
        for row in range(count):
            out[start + row, output] += forest.value[at[row]]


@ParallelKernel
def _sums(
    task: int, tasks: int, forest: Forest, matrix: np.ndarray, out: np.ndarray, scratch: np.ndarray
) -> None:
    for start in range(task * BLOCK_ROWS, len(matrix), tasks * BLOCK_ROWS):
        _walk(forest, matrix, out, scratch[task], start)


def leaf_sums(forest: Forest, matrix: np.ndarray, outputs: int) -> np.ndarray:
    """float64 `[rows, outputs]`."""
    out = np.zeros((len(matrix), outputs))
    scratch = np.empty((task_count(len(matrix) * len(forest.roots)), BLOCK_ROWS), np.uint32)
    _sums(len(scratch), forest, np.require(matrix, np.float32, ["C", "W"]), out, scratch)
    return out
