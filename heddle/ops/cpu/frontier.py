"""Which nodes each query reaches, and which of those a later layer needs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from heddle.ops.cpu.edge_stream import (
    next_edges,
    scratch,
    set_slots,
    side_arrays,
    walk_arrays,
    walk_cost,
)
from heddle.ops.cpu.primitives import count_below, lowest_bit
from heddle.ops.cpu.runtime import Kernel, ParallelKernel, as_array, helper
from heddle.ops.path_types import Adjacency, QueryRows, SeenEdges
from heddle.ops.segments import offsets

# Chances are whole numbers, so that their sums do not depend on the order of the nodes.
CERTAIN = 1 << 42
DEGREE_BITS = 20


@helper
def _seen_between(side: Any, low: int, high: int, until: float) -> int:
    """How many of the edges at these positions a query sees."""
    time, hidden = side[3], side[4]
    first, last = (
        count_below(hidden, low, 0, len(hidden), False),
        count_below(hidden, high, 0, len(hidden), False),
    )
    if len(time) == 0:
        return high - low - (last - first)
    count = 0
    for edge in range(low, high):
        count += time[edge] <= until
    for at in range(first, last):
        count -= time[hidden[at]] <= until
    return count


@helper
def _flag(flags: np.ndarray, node: int) -> None:
    flags[node >> np.uint32(6)] |= np.uint64(1) << np.uint64(node & 63)


@helper
def _take_flagged(flags: np.ndarray, nodes: np.ndarray) -> int:
    """List the flagged nodes in order, and clear their flags."""
    count = 0
    for at in range(len(flags)):
        word, flags[at] = flags[at], 0
        while word:
            nodes[count] = 64 * at + lowest_bit(word)
            word &= word - np.uint64(1)
            count += 1
    return count


@helper
def _threshold(keys: np.ndarray, count: int, cap: int) -> int:
    """The lowest that leaves at most `cap` keys at or above it."""
    low, high = 0, (2 * CERTAIN << DEGREE_BITS) - 1 >> 1
    while low < high:
        middle, kept = low + (high - low) // 2, 0
        for at in range(np.uint64(count)):
            kept += keys[at] >= middle
        if kept == cap:
            return middle
        low, high = (middle + 1, high) if kept > cap else (low, middle)
    return low


@helper
def _reach_query(
    side: Any,
    anchor: int,
    until: float,
    caps: np.ndarray,
    slots: np.ndarray,
    chunk: np.ndarray,
    flags: np.ndarray,
    found: np.ndarray,
    chances: np.ndarray,
    nodes: np.ndarray,
    hops: np.ndarray,
) -> int:
    """A reached node's slot holds its hop plus one."""
    ptr, neighbour, chance, keys = side[0], side[1], chances[0], chances[1]
    nodes[0], slots[anchor], chance[anchor] = anchor, 1, CERTAIN // 2
    start, end = 0, 1
    for hop in range(len(caps)):
        for row in range(start, end):
            node = nodes[row]
            chance[node] //= max(1, _seen_between(side, ptr[node], ptr[node + 1], until))
        cursor = start, 0, 0
        while cursor[0] < end:
            count, cursor = next_edges(side, nodes, end, until, slots, 0, cursor, chunk)
            for at in range(np.uint64(count)):
                node = neighbour[chunk[1, at]]
                is_new = slots[node] == 0
                chance[node] += chance[nodes[chunk[0, at]]] * is_new
                flags[node >> np.uint32(6)] |= np.uint64(is_new) << np.uint64(node & 63)
        count, least = _take_flagged(flags, found), 0
        if count > caps[hop]:
            for at in range(count):
                node = found[at]
                degree = _seen_between(side, ptr[node], ptr[node + 1], until)
                keys[at] = chance[node] << DEGREE_BITS | min(degree, (1 << DEGREE_BITS) - 1)
            least = _threshold(keys, count, caps[hop])
        start = end
        for at in range(count):
            if least == 0 or keys[at] >= least:
                nodes[end], slots[found[at]] = found[at], hop + 2
                end += 1
            else:
                chance[found[at]] = 0
    for row in range(end):
        _flag(flags, nodes[row])
    for row in range(_take_flagged(flags, nodes)):
        node = nodes[row]
        hops[row], slots[node], chance[node] = slots[node] - 1, 0, 0
    return end


@ParallelKernel
def _reach(
    task: int,
    tasks: int,
    side: Any,
    anchors: np.ndarray,
    until: np.ndarray,
    caps: np.ndarray,
    slots: np.ndarray,
    chunks: np.ndarray,
    flags: np.ndarray,
    found: np.ndarray,
    chances: np.ndarray,
    nodes: np.ndarray,
    hops: np.ndarray,
    counts: np.ndarray,
) -> None:
    for q in range(task, len(anchors), tasks):
        counts[q] = _reach_query(
            side,
            anchors[q],
            until[q],
            caps,
            slots[task],
            chunks[task],
            flags[task],
            found[task],
            chances[task],
            nodes[q],
            hops[q],
        )


def reach(edges: SeenEdges, anchors: Tensor, caps: list[int]) -> tuple[QueryRows, Tensor]:
    """The nodes that each anchor reaches in `len(caps)` hops, and the hop of each.

    Where a hop finds more new nodes than its cap, it keeps those that a random walk outward most
    likely ends on, and among equals those with most edges. Nodes that tie at the cap are all left
    out, so that no id has a say.
    """
    slots, chunks = scratch(edges)
    tasks, total = slots.shape
    shape = len(anchors), min(total, 1 + sum(caps))
    nodes, hops = np.empty(shape, np.uint32), np.empty(shape, np.int8)
    counts = np.empty(len(anchors), np.int64)
    _reach(
        tasks,
        *(side_arrays(edges.outgoing), as_array(anchors), as_array(edges.until)),
        *(np.array(caps, np.int64), slots, chunks),
        np.zeros((tasks, total // 64 + 1), np.uint64),
        np.empty((tasks, total), np.uint32),
        np.zeros((tasks, 2, total), np.int64),
        *(nodes, hops, counts),
    )
    filled = np.arange(shape[1]) < counts[:, None]
    found = torch.from_numpy(nodes.view(np.int32)[filled])
    return QueryRows(offsets(torch.from_numpy(counts)), found), torch.from_numpy(hops[filled])


@helper
def _match_query(
    query: int,
    incoming: Any,
    outgoing: Any,
    sources: Any,
    targets: Any,
    until: float,
    slots: np.ndarray,
    chunk: np.ndarray,
    same: np.ndarray,
    used: np.ndarray,
) -> None:
    set_slots(slots, sources, query, True)
    for row in range(targets[0][query], targets[0][query + 1]):
        same[row] = np.int64(slots[targets[1][row]]) - 1
    set_slots(slots, sources, query, False)
    if len(used) == 0:
        return
    pulls = walk_cost(incoming, targets, query) <= walk_cost(outgoing, sources, query)
    side, walked, others = (incoming, targets, sources) if pulls else (outgoing, sources, targets)
    set_slots(slots, others, query, True)
    cursor, end = (walked[0][query], 0, 0), walked[0][query + 1]
    while cursor[0] < end:
        count, cursor = next_edges(side, walked[1], end, until, slots, 1, cursor, chunk)
        for at in range(np.uint64(count)):
            other = np.uint64(slots[side[1][chunk[1, at]]]) - np.uint64(1)
            used[other if pulls else chunk[0, at]] = True
    set_slots(slots, others, query, False)


@ParallelKernel
def _match(
    task: int,
    tasks: int,
    incoming: Any,
    outgoing: Any,
    until: np.ndarray,
    sources: Any,
    targets: Any,
    slots: np.ndarray,
    chunks: np.ndarray,
    same: np.ndarray,
    used: np.ndarray,
) -> None:
    for query in range(task, len(until), tasks):
        slot, chunk, at = slots[task], chunks[task], until[query]
        _match_query(query, incoming, outgoing, sources, targets, at, slot, chunk, same, used)


def match_rows(
    edges: SeenEdges, sources: QueryRows, targets: QueryRows, find_used: bool
) -> tuple[np.ndarray, np.ndarray]:
    """For each target, the source row of the same node, or -1. With `find_used`, also a flag for
    each source that has an edge to a target."""
    same, used = np.empty(len(targets), np.int64), np.zeros(len(sources) * find_used, np.bool_)
    walk = walk_arrays(edges, sources, targets)
    _match(len(walk[-1]), *walk, same, used)
    return same, used


@Kernel
def _count_runs(
    side: Any,
    run_ptr: np.ndarray,
    edge_ptr: np.ndarray,
    nodes: np.ndarray,
    until: np.ndarray,
    ptr: np.ndarray,
    relations: np.ndarray,
    counts: np.ndarray,
) -> None:
    time, hidden, size = side[3], side[4], 0
    for row in range(len(nodes)):
        node = nodes[row]
        passed = count_below(hidden, side[0][node], 0, len(hidden), False)
        for run in range(run_ptr[node], run_ptr[node + 1]):
            low, high = edge_ptr[run], edge_ptr[run + 1]
            stop = count_below(time, until[row], low, high, True) if len(time) else high
            count = stop - low
            while hidden[passed] < high:
                count -= hidden[passed] < stop
                passed += 1
            relations[size], counts[size] = side[2][low], count
            size += count > 0
        ptr[row + 1] = size


def count_runs(
    incoming: Adjacency, run_ptr: Tensor, edge_ptr: Tensor, nodes: Tensor, until: Tensor
) -> tuple[Tensor, ...]:
    """A bag for each node, as of its time: `ptr`, the relations that reach it, and how often."""
    room = int((run_ptr[nodes + 1] - run_ptr[nodes]).sum())
    ptr, relations = np.zeros(len(nodes) + 1, np.int64), np.empty(room, np.int32)
    counts = np.empty(room, np.float32)
    given = map(as_array, (run_ptr, edge_ptr, nodes, until))
    _count_runs(side_arrays(incoming), *given, ptr, relations, counts)
    return tuple(map(torch.from_numpy, (ptr, relations[: ptr[-1]], counts[: ptr[-1]])))


@Kernel
def _find_edges(side: Any, triples: np.ndarray, found: np.ndarray) -> int:
    ptr, neighbour, relation, count = side[0], side[1], side[2], 0
    for at in range(triples.shape[1]):
        other, wanted, node = triples[0, at], triples[1, at], triples[2, at]
        for edge in range(np.uint64(ptr[node]), np.uint64(ptr[node + 1])):
            if neighbour[edge] == other and (wanted < 0 or relation[edge] == wanted):
                if count < len(found):
                    found[count] = edge
                count += 1
    return count


def find_edges(side: Adjacency, triples: Tensor) -> np.ndarray:
    """The positions of all copies of (neighbour, relation, node) columns. Relation -1 is any."""
    found = np.empty(0, np.int64)
    while (count := _find_edges(side_arrays(side), as_array(triples), found)) > len(found):
        found = np.empty(count, np.int64)
    return found
