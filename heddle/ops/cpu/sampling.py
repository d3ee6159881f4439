"""One hop of neighbour sampling, from a frontier of nodes to bags grouped by segment.

The graph is the CSC of `heddle.data.graph`: a node owns runs, and a run holds the node's in-edges
of one relation. A node's draw depends only on the key and the node, and the bags of a segment
come out in frontier order, so the thread count changes nothing.
"""

from typing import NamedTuple

import numpy as np
from numba import prange

from heddle.ops.cpu.primitives import mix, prefetch, share, share_segments
from heddle.ops.cpu.runtime import Kernel, helper, task_count


class Csc(NamedTuple):
    run_ptr: np.ndarray  # int64 [nodes + 1], each node's runs
    run_relation: np.ndarray  # int32 [runs]
    edge_ptr: np.ndarray  # int64 [runs + 1], each run's edges
    source: np.ndarray  # int32 or int64 [edges], global ids


class SampledBags(NamedTuple):
    source: np.ndarray  # [edges], global ids
    bag_ptr: np.ndarray  # int64 [bags + 1], each bag's sources
    segment_ptr: np.ndarray  # int64 [segments + 1], each segment's bags
    dst_bags: np.ndarray  # int32 [bags], bag numbers in frontier order
    dst_ptr: np.ndarray  # int64 [frontier + 1], each frontier node's part of `dst_bags`
    degree: np.ndarray  # int64 [frontier], edges drawn


@helper
def _below(key: np.uint64, counter: int, bound: int) -> int:
    """A uniform integer in [0, bound)."""
    return int(np.int64(mix(key, counter) >> np.uint64(11)) * 2.0**-53 * bound)


@helper
def _choose(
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
    else:
        # Floyd's algorithm, then a sort by rank. Both inner loops vectorise and never branch.
        for i in range(count):
            top = total - count + i
            pick, seen = _below(key, i, top + 1), 0
            for j in range(start, np.uint64(at + i)):
                seen += scratch[j] == pick
            scratch[at + i] = top if seen else pick
        for i in range(count):
            pick, rank = scratch[at + i], 0
            for j in range(start, stop):
                rank += scratch[j] < pick
            out[at + rank] = first + pick


@helper
def _count_nodes(
    csc: Csc, nodes: np.ndarray, fanout: int, each: bool, degree: np.ndarray, span: tuple[int, int]
) -> None:
    for i in range(span[0], span[1]):
        first, last = csc.run_ptr[nodes[i]], csc.run_ptr[nodes[i] + 1]
        if each:
            degree[i] = 0
            for run in range(first, last):
                degree[i] += min(fanout, csc.edge_ptr[run + 1] - csc.edge_ptr[run])
        else:
            degree[i] = min(fanout, csc.edge_ptr[last] - csc.edge_ptr[first])


@Kernel
def _count(
    csc: Csc, nodes: np.ndarray, fanout: int, each: bool, degree: np.ndarray, tasks: int
) -> None:
    for task in prange(tasks):
        _count_nodes(csc, nodes, fanout, each, degree, share(len(nodes), task, tasks))


@helper
def _draw_node(
    csc: Csc,
    node: int,
    fanout: int,
    each: bool,
    key: np.uint64,
    picked: np.ndarray,
    scratch: np.ndarray,
    at: int,
) -> None:
    first, last = csc.run_ptr[node], csc.run_ptr[node + 1]
    stride = 1 if each else max(1, last - first)
    for run in range(first, last, stride):
        start = csc.edge_ptr[run]
        total = csc.edge_ptr[run + stride] - start
        count = min(fanout, total)
        stream = mix(mix(key, node), np.int64(csc.run_relation[run]))
        _choose(stream, start, total, count, scratch, picked, at)
        at += count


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
def _draw_nodes(
    csc: Csc,
    nodes: np.ndarray,
    fanout: int,
    each: bool,
    key: np.uint64,
    segment_of: np.ndarray,
    ptr: np.ndarray,
    picked: np.ndarray,
    segments: np.ndarray,
    node_bags: np.ndarray,
    totals: np.ndarray,
    span: tuple[int, int],
) -> None:
    for i in range(span[0], span[1]):
        # `segments` is not yet written for this node, so it serves as the draw's scratch space.
        _draw_node(csc, nodes[i], fanout, each, key, picked, segments, ptr[i])
        run, last = csc.run_ptr[nodes[i]], csc.run_ptr[nodes[i] + 1]
        previous, bags = -1, 0
        for entry in range(ptr[i], ptr[i + 1]):
            if picked[entry] >= csc.edge_ptr[run + 1]:
                run = _run_of(csc.edge_ptr, picked[entry], run + 1, last)
            segment = segment_of[csc.run_relation[run]]
            segments[entry] = segment
            bags += segment != previous
            totals[segment, 0] += segment != previous
            totals[segment, 1] += 1
            previous = segment
        node_bags[i] = bags


@Kernel
def _draw(
    csc: Csc,
    nodes: np.ndarray,
    fanout: int,
    each: bool,
    key: np.uint64,
    segment_of: np.ndarray,
    ptr: np.ndarray,
    picked: np.ndarray,
    segments: np.ndarray,
    node_bags: np.ndarray,
    totals: np.ndarray,
) -> None:
    for task in prange(len(totals)):
        span = share_segments(ptr, task, len(totals))
        _draw_nodes(
            csc, nodes, fanout, each, key, segment_of, ptr,
            picked, segments, node_bags, totals[task], span,
        )  # fmt: skip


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


def sample_bags(
    csc: Csc,
    nodes: np.ndarray,
    fanout: int,
    each_relation: bool,
    key: int,
    segment_of: np.ndarray,
    num_segments: int,
) -> SampledBags:
    """Draw up to `fanout` in-edges (-1: all) for each of `nodes`, without replacement.

    `segment_of` maps each relation to its segment and never decreases. A node's edges of one
    segment form a bag.
    """
    if fanout < 0 or fanout > len(csc.source):
        fanout = len(csc.source)
    tasks = task_count(len(nodes) * 64)
    degree = np.empty(len(nodes), np.int64)
    _count(csc, nodes, fanout, each_relation, degree, tasks)
    ptr = offsets(degree)

    picked, segments = np.empty((2, ptr[-1]), np.int64)
    node_bags = np.empty(len(nodes), np.int64)
    # Bags and edges by task and segment. Spare segments keep tasks off each other's cache lines.
    totals = np.zeros((tasks, num_segments + 8, 2), np.int64)
    _draw(
        csc, nodes, fanout, each_relation, np.uint64(key), segment_of, ptr,
        picked, segments, node_bags, totals,
    )  # fmt: skip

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
