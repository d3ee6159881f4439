"""Drawing in-edges uniformly, without replacement.

The graph is the CSC of `heddle.data.graph`: a node owns runs, and a run holds the node's in-edges
of one relation. A node's draw depends only on the key and the node.
"""

from typing import NamedTuple

import numpy as np
from numba import prange

from heddle.ops.cpu.primitives import mix, prefetch, share, share_segments
from heddle.ops.cpu.runtime import Kernel, helper


class Csc(NamedTuple):
    run_ptr: np.ndarray  # int64 [nodes + 1], each node's runs
    run_relation: np.ndarray  # int32 [runs]
    edge_ptr: np.ndarray  # int64 [runs + 1], each run's edges
    source: np.ndarray  # int32 or int64 [edges], global ids


@helper
def uniform(key: np.uint64, counter: int) -> float:
    """A number in [0, 1)."""
    return float(np.int64(mix(key, counter) >> np.uint64(11))) * 2.0**-53


@helper
def choose(
    key: np.uint64,
    first: int,
    total: int,
    count: int,
    scratch: np.ndarray,
    out: np.ndarray,
    at: int,
) -> None:
    """Write a uniform subset of `count` of the `total` positions from `first`, ascending."""
    start, stop = np.uint64(at), np.uint64(at + count)
    if count == total:
        for i in range(count):
            out[at + i] = first + i
        return
    # Floyd's algorithm, then a sort by rank. The inner loops vectorise and never branch.
    for i in range(count):
        out[at + i] = int(uniform(key, i) * (total - count + i + 1))
    for i in range(count):
        pick, seen = out[at + i], 0
        for j in range(start, np.uint64(at + i)):
            seen += scratch[j] == pick
        scratch[at + i] = total - count + i if seen else pick
    for i in range(count):
        pick, rank = scratch[at + i], 0
        for j in range(start, stop):
            rank += scratch[j] < pick
        out[at + rank] = first + pick


@helper
def prefetch_runs(csc: Csc, nodes: np.ndarray, i: int) -> None:
    """Ask for what the nodes after the i-th will read: first their offsets, then their runs."""
    prefetch(csc.run_ptr, nodes[min(i + 16, len(nodes) - 1)])
    run = csc.run_ptr[nodes[min(i + 8, len(nodes) - 1)]]
    prefetch(csc.edge_ptr, run)
    prefetch(csc.run_relation, run)


@helper
def _count_nodes(
    csc: Csc, nodes: np.ndarray, fanout: int, each: bool, degree: np.ndarray, span: tuple[int, int]
) -> None:
    for i in range(span[0], span[1]):
        prefetch_runs(csc, nodes, i)
        first, last = csc.run_ptr[nodes[i]], csc.run_ptr[nodes[i] + 1]
        stride = 1 if each else max(1, last - first)
        degree[i] = 0
        for run in range(first, last, stride):
            degree[i] += min(fanout, csc.edge_ptr[run + stride] - csc.edge_ptr[run])


@Kernel
def count(
    csc: Csc, nodes: np.ndarray, fanout: int, each: bool, degree: np.ndarray, tasks: int
) -> None:
    for task in prange(tasks):
        _count_nodes(csc, nodes, fanout, each, degree, share(len(nodes), task, tasks))


@helper
def _draw_nodes(
    csc: Csc,
    nodes: np.ndarray,
    fanout: int,
    each: bool,
    key: np.uint64,
    ptr: np.ndarray,
    picked: np.ndarray,
    scratch: np.ndarray,
    span: tuple[int, int],
) -> None:
    for i in range(span[0], span[1]):
        prefetch_runs(csc, nodes, i)
        first, last, at = csc.run_ptr[nodes[i]], csc.run_ptr[nodes[i] + 1], ptr[i]
        stride = 1 if each else max(1, last - first)
        for run in range(first, last, stride):
            start = csc.edge_ptr[run]
            total = csc.edge_ptr[run + stride] - start
            stream = mix(mix(key, nodes[i]), np.int64(csc.run_relation[run]))
            choose(stream, start, total, min(fanout, total), scratch, picked, at)
            at += min(fanout, total)


@Kernel
def draw(
    csc: Csc,
    nodes: np.ndarray,
    fanout: int,
    each: bool,
    key: np.uint64,
    ptr: np.ndarray,
    picked: np.ndarray,
    scratch: np.ndarray,
    tasks: int,
) -> None:
    for task in prange(tasks):
        span = share_segments(ptr, task, tasks)
        _draw_nodes(csc, nodes, fanout, each, key, ptr, picked, scratch, span)
