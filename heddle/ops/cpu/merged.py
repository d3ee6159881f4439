"""Looking up the edges of a few nodes, in a graph as it is or with edits (data/merged_runs.py)."""

from typing import Any, NamedTuple

import numpy as np

from heddle.ops.cpu.primitives import count_below
from heddle.ops.cpu.runtime import Kernel, helper


class GraphArrays(NamedTuple):
    """The fields of a `Graph`. One that it lacks is empty."""

    run_ptr: Any
    run_relation: Any
    edge_ptr: Any
    source: Any
    time: Any
    edge_id: Any
    weight_sums: Any


class Edits(NamedTuple):
    nodes: Any  # int64 [2, types + 1], where each type starts in the old graph and in the new
    edge_ids: Any  # The same for the edge tables.
    gone: Any  # int64, the ascending positions of the old edges that are removed
    skips: Any  # For each of those, how many edges stay before it.
    keys: Any  # int64 [4, new edges]: destination, relation, source and edge id
    places: Any  # int64 [new edges], within their merged runs
    amounts: Any  # float64 [2, new edges]: time and weight


@helper
def _moved(starts: np.ndarray, number: int, origin: int) -> Any:
    """A number of row `origin` in the other row's ranges, or -1 if it has none there."""
    if number < 0:
        return np.int64(-1)
    at = count_below(starts[origin], number, np.int64(0), starts.shape[1] - 1, np.bool_(True)) - 1
    moved = number - starts[origin, at] + starts[1 - origin, at]
    return moved if moved < starts[1 - origin, at + 1] else np.int64(-1)


@Kernel
def list_edges(
    graph: GraphArrays,
    nodes: np.ndarray,
    ptr: np.ndarray,
    positions: np.ndarray,
    keys: np.ndarray,
    time: np.ndarray,
) -> None:
    """For each node's ascending `positions`: the row, relation, source and edge id, and time."""
    for row in range(len(nodes)):
        run = graph.run_ptr[nodes[row]]
        for at in range(ptr[row], ptr[row + 1]):
            edge = positions[at]
            while graph.edge_ptr[run + 1] <= edge:
                run += 1
            keys[0, at], keys[1, at], keys[2, at] = row, graph.run_relation[run], graph.source[edge]
            keys[3, at] = graph.edge_id[edge] if len(graph.edge_id) else -1
            time[at] = graph.time[edge] if len(graph.time) else -np.inf


@Kernel
def find_runs(
    graph: GraphArrays, edits: Edits, nodes: np.ndarray, now: np.ndarray, only: int, out: np.ndarray
) -> int:
    """Fill `out` as `Runs.table`, as far as it has room. Returns how many runs there are.

    `now` may be empty. With `only` from 0 up, other relations are left out.
    """
    dst, relations, count = edits.keys[0], edits.keys[1], 0
    zero, yes, no = np.int64(0), np.bool_(True), np.bool_(False)
    for row in range(len(nodes)):
        known = _moved(edits.nodes, nodes[row], np.int64(1))
        run, runs = (graph.run_ptr[known], graph.run_ptr[known + 1]) if known >= 0 else (0, 0)
        first = count_below(dst, nodes[row], zero, len(dst), no)
        end = count_below(dst, nodes[row], first, len(dst), yes)
        while run < runs or first < end:
            relation = np.int64(graph.run_relation[run]) if run < runs else relations[first]
            relation = min(relation, relations[first]) if first < end else relation
            start = stop = zero
            if run < runs and graph.run_relation[run] == relation:
                start, stop, run = graph.edge_ptr[run], graph.edge_ptr[run + 1], run + 1
            following = last = count_below(relations, relation, first, end, yes)
            if only < 0 or relation == only:
                if len(now) and len(graph.time):
                    stop = count_below(graph.time, now[row], start, stop, yes)
                    last = count_below(edits.amounts[0], now[row], first, last, yes)
                start -= count_below(edits.gone, start, zero, len(edits.gone), no)
                stop -= count_below(edits.gone, stop, zero, len(edits.gone), no)
                length = stop - start + last - first
                if length and count < len(out):
                    found = out[count]
                    found[0], found[1], found[2] = row, relation, start
                    found[3], found[4], found[5] = first, last, length
                count += length > 0
            first = following
    return count


@Kernel
def find_edges(
    graph: GraphArrays,
    edits: Edits,
    runs: np.ndarray,
    places: np.ndarray,
    keys: np.ndarray,
    amounts: np.ndarray,
) -> None:
    """For an edge of each run by its place there: the source and edge id, and time and weight."""
    zero, yes, no = np.int64(0), np.bool_(True), np.bool_(False)
    for at in range(len(places)):
        start, first, last = runs[at, 2], runs[at, 3], runs[at, 4]
        new = count_below(edits.places, places[at], first, last, no)
        if new < last and edits.places[new] == places[at]:
            keys[0, at], keys[1, at] = edits.keys[2, new], edits.keys[3, new]
            amounts[0, at], amounts[1, at] = edits.amounts[0, new], edits.amounts[1, new]
            continue
        edge = start + places[at] - (new - first)
        edge += count_below(edits.skips, edge, zero, len(edits.skips), yes)
        keys[0, at] = _moved(edits.nodes, np.int64(graph.source[edge]), zero)
        row = np.int64(graph.edge_id[edge]) if len(graph.edge_id) else np.int64(-1)
        keys[1, at] = _moved(edits.edge_ids, row, zero)
        amounts[0, at] = graph.time[edge] if len(graph.time) else -np.inf
        sums = graph.weight_sums
        amounts[1, at] = sums[edge + 1] - sums[edge] if len(sums) else 1.0
