"""From a frontier to its bags, in two passes over parts of the frontier.

The first is the only one that reads the graph. It draws a row while the graph's lines for the next
rows, and the sources of the last ones, are on their way from memory, and lists the bags row by row.
The second moves those into the order of segments. Within a segment they stay in frontier order, so
the number of parts changes nothing.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import uint64 as u  # An unsigned index saves Numba's test for a negative one.

from heddle.ops.cpu.draws import choose
from heddle.ops.cpu.primitives import lowest_bit, mix, prefetch, share_segments, take_ticket
from heddle.ops.cpu.runtime import Kernel, ParallelKernel, helper
from heddle.ops.sampling_types import Csc, Numbering, SampledBags

AHEAD = 4  # Rows between two reads of which the second depends on the first.
WAITING = 256  # Picks whose sources have been asked for, but not yet read.


class Picks(NamedTuple):
    """Which edges the rows take: those `given`, or with a `fanout` above 0 a uniform draw."""

    ptr: Any  # int64 [rows + 1], each row's part of `given`, or room for its draw
    given: Any  # int64, ascending positions for each row
    fanout: int
    each: bool
    key: np.uint64


class ByRow(NamedTuple):
    """What the first pass leaves. A part's edges and bags start at its first row's `Picks.ptr`."""

    source: Any  # [room], global ids
    position: Any  # int64 [room], or empty
    bag_end: Any  # int64 [room], where in `source` each bag ends
    bag_segment: Any  # int32 [room]
    bags: Any  # int64 [rows]
    degree: Any  # int64 [rows]
    totals: Any  # int64 [parts, segments or more, 2], bags and edges


@helper
def _look_ahead(csc: Csc, nodes: np.ndarray, row: int) -> None:
    """Ask for the later rows' offsets, for the runs of nearer ones, and for the nearest's edges."""
    last = len(nodes) - 1
    prefetch(csc.run_ptr, nodes[u(min(row + 3 * AHEAD, last))])
    node = nodes[u(min(row + 2 * AHEAD, last))]
    for run in (csc.run_ptr[u(node)], csc.run_ptr[u(node + 1)]):
        prefetch(csc.edge_ptr, run)
        prefetch(csc.run_relation, run)
    node = nodes[u(min(row + AHEAD, last))]
    prefetch(csc.source, csc.edge_ptr[u(csc.run_ptr[u(node)])])


@helper
def _draw_row(
    csc: Csc, picks: Picks, node: int, first: int, last: int, scratch: np.ndarray, out: np.ndarray
) -> int:
    stride, own, count = 1 if picks.each else last - first, mix(picks.key, node), 0
    for run in range(first, last, stride):
        start = csc.edge_ptr[u(run)]
        total = csc.edge_ptr[u(run + stride)] - start
        stream = mix(own, np.int64(csc.run_relation[u(run)]))
        choose(stream, start, total, min(picks.fanout, total), scratch, out[count:])
        count += min(picks.fanout, total)
    return count


@helper
def _find_runs(csc: Csc, first: int, last: int, edges: np.ndarray, runs: np.ndarray) -> None:
    """A search for all `edges` at once, which has no branch that depends on them."""
    for i in range(len(edges)):
        prefetch(csc.source, edges[i])
        runs[i] = first
    size = last - first
    while size > 1:
        half = size >> 1
        for i in range(len(edges)):
            runs[i] += half * (csc.edge_ptr[u(runs[i] + half)] <= edges[i])
        size -= half


@helper
def _read_sources(csc: Csc, edges: np.ndarray, count: int, entry: int, out: ByRow) -> None:
    for i in range(count):
        out.source[u(entry + i)] = csc.source[u(edges[i])]
    for i in range(count if len(out.position) else 0):
        out.position[u(entry + i)] = edges[i]


@helper
def _list_part(
    csc: Csc,
    nodes: np.ndarray,
    picks: Picks,
    segment_of: np.ndarray,
    out: ByRow,
    scratch: np.ndarray,
    part: int,
) -> None:
    rows = share_segments(picks.ptr, part, len(out.totals))
    begin = entry = bag = picks.ptr[rows[0]]
    edges, runs, waiting = scratch[0], scratch[1], 0
    for row in range(rows[0], rows[1]):
        _look_ahead(csc, nodes, row)
        first, last = csc.run_ptr[u(nodes[row])], csc.run_ptr[u(nodes[row] + 1)]
        start, stop = csc.edge_ptr[u(first)], csc.edge_ptr[u(last)]
        count, first_bag, previous = picks.ptr[row + 1] - picks.ptr[row], bag, -1
        if stop - start <= count:  # It takes all of its edges.
            count = stop - start
            for run in range(first, last):
                if csc.edge_ptr[u(run)] == csc.edge_ptr[u(run + 1)]:
                    continue
                segment = segment_of[u(csc.run_relation[u(run)])]
                bag, previous = bag + (segment != previous), segment
                out.bag_end[u(bag - 1)] = entry + csc.edge_ptr[u(run + 1)] - start
                out.bag_segment[u(bag - 1)] = segment
            for edge in range(start, stop, WAITING):
                size = min(WAITING, stop - edge)
                for i in range(size):
                    edges[u(waiting + i)] = edge + i
                waiting, entry = waiting + size, entry + size
                if size == WAITING:
                    _read_sources(csc, edges, waiting, entry - waiting, out)
                    waiting = 0
        elif count:
            if picks.fanout:
                count = _draw_row(csc, picks, nodes[row], first, last, scratch[2], edges[waiting:])
            else:
                for i in range(count):
                    edges[u(waiting + i)] = picks.given[u(picks.ptr[row] + i)]
            _find_runs(csc, first, last, edges[waiting : waiting + count], runs)
            runs[count] = -1
            # The ends are gathered first, so that no store's address waits for each pick's loads.
            for word in range(0, count, 64):
                ends: Any = 0  # A bit for the last pick of each run.
                for i in range(min(64, count - word)):
                    ends |= np.int64(runs[u(word + i)] != runs[u(word + i + 1)]) << i
                while ends:
                    at, ends = word + lowest_bit(ends), ends & (ends - 1)
                    segment = segment_of[u(csc.run_relation[u(runs[u(at)])])]
                    bag, previous = bag + (segment != previous), segment
                    out.bag_end[u(bag - 1)], out.bag_segment[u(bag - 1)] = entry + at + 1, segment
            waiting, entry = waiting + count, entry + count
        if waiting >= WAITING:
            _read_sources(csc, edges, waiting, entry - waiting, out)
            waiting = 0
        out.bags[row], out.degree[row] = bag - first_bag, count
    _read_sources(csc, edges, waiting, entry - waiting, out)
    totals, entry = out.totals[part], begin
    for own in range(begin, bag):
        segment, end = u(out.bag_segment[u(own)]), out.bag_end[u(own)]
        totals[segment, 0] += 1
        totals[segment, 1] += end - entry
        entry = end


@ParallelKernel
def list_by_row(
    task: int,
    tasks: int,
    csc: Csc,
    nodes: np.ndarray,
    picks: Picks,
    segment_of: np.ndarray,
    out: ByRow,
    scratch: np.ndarray,
    tickets: np.ndarray,
) -> None:
    """`scratch` is zeros: `[tasks, 3, 2 * WAITING + the most picks of a row]`."""
    part = take_ticket(tickets)
    while part < len(out.totals):
        _list_part(csc, nodes, picks, segment_of, out, scratch[task], part)
        part = take_ticket(tickets)


@Kernel
def lay_out(listed: ByRow, numbering: Numbering, out: SampledBags, shifts: np.ndarray) -> None:
    """Turn `totals` into the places where each part starts, and fill in the offsets that follow.

    `shifts` gets each segment's type, and that type's first edge and first id.
    """
    bags = edges = segment = 0
    for number in range(len(numbering.type_starts) - 1):
        first_edge = edges
        while segment < len(shifts) and numbering.type_of[segment] == number:
            shifts[segment, 0], shifts[segment, 1] = number, first_edge
            shifts[segment, 2] = numbering.type_starts[number]
            for part in range(len(listed.totals)):
                own = listed.totals[part, segment]
                own[0], own[1], bags, edges = bags, edges, bags + own[0], edges + own[1]
            segment += 1
            out.segment_ptr[0, segment], out.segment_ptr[1, segment] = bags, edges
        out.bag_ptr[bags + number] = edges - first_edge


@helper
def _place_part(
    ptr: np.ndarray, listed: ByRow, shifts: np.ndarray, out: SampledBags, part: int
) -> None:
    rows, cursors = share_segments(ptr, part, len(listed.totals)), listed.totals[part]
    entry = own = ptr[rows[0]]
    for row in range(rows[0], rows[1]):
        for slot in range(out.dst_ptr[row], out.dst_ptr[row + 1]):
            segment, length = u(listed.bag_segment[u(own)]), listed.bag_end[u(own)] - entry
            bag, edge, first_id = cursors[segment, 0], cursors[segment, 1], shifts[segment, 2]
            out.bag_ptr[u(bag + shifts[segment, 0])] = edge - shifts[segment, 1]
            out.bag_dst[u(bag)], out.dst_bags[u(slot)] = row, bag
            for i in range(length):
                out.source[u(edge + i)] = listed.source[u(entry + i)] - first_id
            for i in range(length if len(out.position) else 0):
                out.position[u(edge + i)] = listed.position[u(entry + i)]
            cursors[segment, 0], cursors[segment, 1] = bag + 1, edge + length
            entry, own = entry + length, own + 1


@ParallelKernel
def place(
    task: int,
    tasks: int,
    ptr: np.ndarray,
    listed: ByRow,
    shifts: np.ndarray,
    out: SampledBags,
    tickets: np.ndarray,
) -> None:
    part = take_ticket(tickets)
    while part < len(listed.totals):
        _place_part(ptr, listed, shifts, out, part)
        part = take_ticket(tickets)
