"""One hop of neighbour sampling, from a frontier of nodes to bags grouped by segment.

The bags of a segment come out in frontier order, so the thread count changes nothing.
"""

from typing import NamedTuple

import numpy as np
from numba import prange

from heddle.ops.cpu import draws, restricted
from heddle.ops.cpu.draws import Csc, prefetch_runs
from heddle.ops.cpu.primitives import prefetch, share_segments
from heddle.ops.cpu.runtime import Kernel, helper, task_count


class SampledBags(NamedTuple):
    source: np.ndarray  # [edges], global ids
    bag_ptr: np.ndarray  # int64 [bags + 1], each bag's sources
    segment_ptr: np.ndarray  # int64 [segments + 1], each segment's bags
    dst_bags: np.ndarray  # int32 [bags], bag numbers in frontier order
    dst_ptr: np.ndarray  # int64 [frontier + 1], each frontier node's part of `dst_bags`
    degree: np.ndarray  # int64 [frontier], edges drawn


@helper
def _run_of(edge_ptr: np.ndarray, edge: int, low: int, high: int) -> int:
    """The run in [low, high) that holds an edge."""
    while high - low > 1:
        middle = (low + high) // 2
        if edge_ptr[middle] <= edge:
            low = middle
        else:
            high = middle
    return low


@helper
def _group_nodes(
    csc: Csc,
    nodes: np.ndarray,
    segment_of: np.ndarray,
    ptr: np.ndarray,
    picked: np.ndarray,
    segments: np.ndarray,
    node_bags: np.ndarray,
    totals: np.ndarray,
    span: tuple[int, int],
) -> None:
    for i in range(span[0], span[1]):
        prefetch_runs(csc, nodes, i)
        run, last = csc.run_ptr[nodes[i]], csc.run_ptr[nodes[i] + 1]
        previous, bags, entry = -1, 0, ptr[i]
        while entry < ptr[i + 1]:
            run, first = _run_of(csc.edge_ptr, picked[entry], run, last), entry
            segment, stop = segment_of[csc.run_relation[run]], csc.edge_ptr[run + 1]
            while entry < ptr[i + 1] and picked[entry] < stop:
                segments[entry] = segment
                entry += 1
            bags += segment != previous
            totals[segment, 0] += segment != previous
            totals[segment, 1] += entry - first
            previous = segment
        node_bags[i] = bags


@Kernel
def _group(
    csc: Csc,
    nodes: np.ndarray,
    segment_of: np.ndarray,
    ptr: np.ndarray,
    picked: np.ndarray,
    segments: np.ndarray,
    node_bags: np.ndarray,
    totals: np.ndarray,
) -> None:
    for task in prange(len(totals)):
        span = share_segments(ptr, task, len(totals))
        _group_nodes(csc, nodes, segment_of, ptr, picked, segments, node_bags, totals[task], span)


@helper
def _place_nodes(
    source: np.ndarray,
    ptr: np.ndarray,
    picked: np.ndarray,
    segments: np.ndarray,
    cursors: np.ndarray,
    out: SampledBags,
    span: tuple[int, int],
) -> None:
    for i in range(span[0], span[1]):
        previous, slot = -1, out.dst_ptr[i]
        for entry in range(ptr[i], ptr[i + 1]):
            prefetch(source, picked[min(entry + 48, len(picked) - 1)])
            segment = segments[entry]
            if segment != previous:
                out.bag_ptr[cursors[segment, 0]] = cursors[segment, 1]
                out.dst_bags[slot] = cursors[segment, 0]
                cursors[segment, 0] += 1
                previous, slot = segment, slot + 1
            out.source[cursors[segment, 1]] = source[picked[entry]]
            cursors[segment, 1] += 1


@Kernel
def _place(
    source: np.ndarray,
    ptr: np.ndarray,
    picked: np.ndarray,
    segments: np.ndarray,
    cursors: np.ndarray,
    out: SampledBags,
) -> None:
    for task in prange(len(cursors)):
        span = share_segments(ptr, task, len(cursors))
        _place_nodes(source, ptr, picked, segments, cursors[task], out, span)


def offsets(counts: np.ndarray) -> np.ndarray:
    """The int64 `ptr` of segments with these lengths."""
    ptr = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=ptr[1:])
    return ptr


def draw_edges(
    csc: Csc, nodes: np.ndarray, fanout: int, each: bool, key: int, rules: restricted.Rules | None
) -> tuple[np.ndarray, np.ndarray]:
    """Up to `fanout` in-edges (-1: all) for each of `nodes`, or for `each` of its relations.

    Returns each node's `ptr`, and the edges' positions, ascending for each node.
    """
    if fanout < 0 or fanout > len(csc.source):
        fanout = len(csc.source)
    tasks = task_count(len(nodes) * 64)
    kernels, graph = (draws, [csc]) if rules is None else (restricted, [csc, rules])
    degree = np.empty(len(nodes), np.int64)
    kernels.count(*graph, nodes, fanout, each, degree, tasks)
    ptr = offsets(degree)
    picked = np.empty(ptr[-1], np.int64)
    scratch = [np.empty_like(picked), *([np.empty(ptr[-1])] if rules else [])]
    kernels.draw(*graph, nodes, fanout, each, np.uint64(key), ptr, picked, *scratch, tasks)
    return ptr, picked


def group_into_bags(
    csc: Csc,
    nodes: np.ndarray,
    ptr: np.ndarray,
    picked: np.ndarray,
    segment_of: np.ndarray,
    num_segments: int,
    edge_time: np.ndarray | None = None,
) -> SampledBags:
    """A node's edges of one segment form a bag, which `edge_time` puts in order, oldest first.

    `segment_of` maps each relation to its segment, and never decreases.
    """
    tasks = task_count(len(picked) * 4)
    segments, node_bags = np.empty(len(picked), np.int32), np.empty(len(nodes), np.int64)
    # Bags and edges by task and segment. Spare segments keep tasks off each other's cache lines.
    totals = np.zeros((tasks, num_segments + 8, 2), np.int64)
    _group(csc, nodes, segment_of, ptr, picked, segments, node_bags, totals)
    degree = np.diff(ptr)
    if edge_time is not None:
        rows = np.repeat(np.arange(len(nodes)), degree)
        picked = picked[np.lexsort((edge_time[picked], segments, rows))]

    by_segment = totals.transpose(1, 0, 2).reshape(-1, 2)
    starts = (by_segment.cumsum(0) - by_segment).reshape(-1, tasks, 2)
    dst_ptr = offsets(node_bags)
    out = SampledBags(
        source=np.empty(ptr[-1], csc.source.dtype),
        bag_ptr=np.empty(dst_ptr[-1] + 1, np.int64),
        segment_ptr=starts[: num_segments + 1, 0, 0].copy(),
        dst_bags=np.empty(dst_ptr[-1], np.int32),
        dst_ptr=dst_ptr,
        degree=degree,
    )
    out.bag_ptr[-1] = ptr[-1]
    _place(csc.source, ptr, picked, segments, starts.transpose(1, 0, 2).copy(), out)
    return out
