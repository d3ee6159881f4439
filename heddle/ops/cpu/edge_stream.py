"""Walking the edges that one query sees, a few hundred at a time, so that none is stored."""

from typing import Any

import numpy as np
import torch

from heddle.ops.cpu.runtime import as_array, helper
from heddle.ops.path_types import Adjacency, QueryRows, SeenEdges

CHUNK = 512
ROW_COST = 8  # Starting on a node takes about as long as passing over this many edges.


def side_arrays(side: Adjacency) -> tuple[np.ndarray, ...]:
    """Unsigned indices spare Numba its check for negative ones."""
    ptr, neighbour, relation, time, hidden = map(as_array, vars(side).values())
    return ptr, neighbour.view(np.uint32), relation.view(np.uint32), time, hidden


def scratch(edges: SeenEdges) -> tuple[np.ndarray, np.ndarray]:
    """For each task: a slot for each node, and room for a chunk of (row, edge) pairs."""
    tasks = max(1, min(torch.get_num_threads(), len(edges.until)))
    slots = np.zeros((tasks, len(edges.incoming.ptr) - 1), np.uint32)
    return slots, np.empty((tasks, 2, CHUNK), np.uint64)


def walk_arrays(edges: SeenEdges, sources: QueryRows, targets: QueryRows) -> tuple[Any, ...]:
    """The first arguments of a kernel that walks the edges between sources and targets."""
    sides = side_arrays(edges.incoming), side_arrays(edges.outgoing)
    rows = [(as_array(end.ptr), as_array(end.nodes).view(np.uint32)) for end in (sources, targets)]
    return *sides, as_array(edges.until), *rows, *scratch(edges)


@helper
def next_edges(
    side: Any,
    nodes: np.ndarray,
    end: int,
    until: float,
    slots: np.ndarray,
    wanted: int,
    cursor: tuple[int, int, int],
    chunk: np.ndarray,
) -> tuple[Any, tuple[int, int, int]]:
    """Fill `chunk` with edges of `nodes[:end]` whose neighbour's slot is `wanted` or more.

    Returns their count, which is 0 at the end, and the next cursor. The first is (row, 0, 0).
    """
    ptr, neighbour, _, time, hidden = side
    row, edge, passed = cursor
    count = np.uint64(0)
    while row < end and count < CHUNK // 2:
        node = nodes[row]
        edge, last = max(edge, ptr[node]), ptr[node + 1]
        while hidden[passed] < edge:
            passed += 1
        stop = min(last, hidden[passed], edge + CHUNK // 2)
        for at in range(np.uint64(edge), np.uint64(stop)):
            chunk[0, count], chunk[1, count] = row, at  # Written always, to spare a branch.
            keeps = slots[neighbour[at]] >= wanted
            count += np.uint64(keeps & (time[at] <= until) if len(time) else keeps)
        edge = stop + (stop < last and stop == hidden[passed])
        row += edge == last
    return np.int64(count), (row, edge, passed)


@helper
def walk_cost(side: Any, rows: Any, query: int) -> int:
    ptr, (starts, nodes) = side[0], rows
    cost = 0
    for row in range(starts[query], starts[query + 1]):
        cost += ptr[nodes[row] + 1] - ptr[nodes[row]] + ROW_COST
    return cost


@helper
def set_slots(slots: np.ndarray, rows: Any, query: int, filled: bool) -> None:
    """Each of a query's nodes gets its row plus one, or else zero again."""
    starts, nodes = rows
    for row in range(starts[query], starts[query + 1]):
        slots[nodes[row]] = (row + 1) * filled
