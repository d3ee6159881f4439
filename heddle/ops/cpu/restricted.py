"""Drawing neighbours under restrictions: a time limit, excluded edges, recency or weights.

A row may use a *window* of each of its node's runs: the edges up to the row's time, less the
excluded ones. Draws are edge positions, written in ascending order.
"""

import numpy as np

from heddle.ops.cpu.draws import choose, prefetch_runs, uniform
from heddle.ops.cpu.primitives import count_below, mix, share, share_segments
from heddle.ops.cpu.runtime import Kernel, ParallelKernel, helper
from heddle.ops.sampling_types import RECENT, UNIFORM, WEIGHTED, Csc, Rules


@helper
def _window(csc: Csc, rules: Rules, run: int, row: int) -> tuple[int, int]:
    start, stop = csc.edge_ptr[run], csc.edge_ptr[run + 1]
    if len(rules.row_time):
        stop = count_below(rules.edge_time, rules.row_time[row], start, stop, True)
    return start, stop


@helper
def _excluded_span(rules: Rules, start: int, stop: int, low: int, high: int) -> tuple[int, int]:
    """The part of `excluded[low:high]` that lies in [start, stop)."""
    low = count_below(rules.excluded, start, low, high, False)
    return low, count_below(rules.excluded, stop, low, high, False)


@helper
def _allowed(csc: Csc, rules: Rules, runs: tuple[int, int], row: int, gaps: tuple[int, int]) -> int:
    if len(rules.row_time) == 0:
        start, stop = csc.edge_ptr[runs[0]], csc.edge_ptr[runs[1]]
        low, high = _excluded_span(rules, start, stop, gaps[0], gaps[1])
        return stop - start - (high - low)
    total = 0
    for run in range(runs[0], runs[1]):
        start, stop = _window(csc, rules, run, row)
        low, high = _excluded_span(rules, start, stop, gaps[0], gaps[1])
        total += stop - start - (high - low)
    return total


@helper
def _is_one_window(rules: Rules, stride: int, gaps: tuple[int, int]) -> bool:
    """Whether a fanout draws from a single run, up to a time and with nothing excluded."""
    return len(rules.row_time) > 0 and stride == 1 and gaps[0] == gaps[1]


@helper
def _node_runs(
    csc: Csc, rules: Rules, node: int, each: bool
) -> tuple[int, int, int, tuple[int, int]]:
    """A node's runs, how many of them share one fanout, and its part of `excluded`."""
    first, last = csc.run_ptr[node], csc.run_ptr[node + 1]
    gaps = _excluded_span(rules, csc.edge_ptr[first], csc.edge_ptr[last], 0, len(rules.excluded))
    return first, last, 1 if each else max(1, last - first), gaps


@helper
def _count_rows(
    csc: Csc,
    rules: Rules,
    nodes: np.ndarray,
    fanout: int,
    each: bool,
    degree: np.ndarray,
    span: tuple[int, int],
) -> None:
    for row in range(span[0], span[1]):
        prefetch_runs(csc, nodes, row)
        first, last, stride, gaps = _node_runs(csc, rules, nodes[row], each)
        degree[row] = 0
        for run in range(first, last, stride):
            if _is_one_window(rules, stride, gaps):  # Only its first `fanout` edges can count.
                start, now = csc.edge_ptr[run], rules.row_time[row]
                stop = min(start + fanout, csc.edge_ptr[run + 1])
                degree[row] += count_below(rules.edge_time, now, start, stop, True) - start
            else:
                degree[row] += min(fanout, _allowed(csc, rules, (run, run + stride), row, gaps))


@ParallelKernel
def count(
    task: int,
    tasks: int,
    csc: Csc,
    rules: Rules,
    nodes: np.ndarray,
    fanout: int,
    each: bool,
    degree: np.ndarray,
) -> None:
    _count_rows(csc, rules, nodes, fanout, each, degree, share(len(nodes), task, tasks))


@helper
def _to_positions(
    csc: Csc,
    rules: Rules,
    run: int,
    row: int,
    gaps: tuple[int, int],
    picked: np.ndarray,
    span: tuple[int, int],
) -> None:
    """Turn ascending numbers among the allowed edges, from `run` on, into edge positions."""
    at, passed = span[0], 0
    if len(rules.row_time) == 0:  # The runs are whole, so they form one stretch.
        start = csc.edge_ptr[run]
        gap = low = count_below(rules.excluded, start, gaps[0], gaps[1], False)
        for at in range(span[0], span[1]):
            position = start + picked[at] + gap - low
            while gap < gaps[1] and rules.excluded[gap] <= position:
                gap, position = gap + 1, position + 1
            picked[at] = position
        return
    while at < span[1]:
        start, stop = _window(csc, rules, run, row)
        low, high = _excluded_span(rules, start, stop, gaps[0], gaps[1])
        size, gap = stop - start - (high - low), low
        while at < span[1] and picked[at] < passed + size:
            position = start + picked[at] - passed + gap - low
            while gap < high and rules.excluded[gap] <= position:
                gap, position = gap + 1, position + 1
            picked[at] = position
            at += 1
        run, passed = run + 1, passed + size


@helper
def _is_free(
    rules: Rules, edge: int, gaps: tuple[int, int], picked: np.ndarray, span: tuple[int, int]
) -> bool:
    """Neither excluded nor already among `picked[span]`."""
    low, high = _excluded_span(rules, edge, edge + 1, gaps[0], gaps[1])
    taken = 0
    for at in range(span[0], span[1]):
        taken += picked[at] == edge
    return low == high and taken == 0


@helper
def _draw_by_weight(
    csc: Csc,
    rules: Rules,
    runs: tuple[int, int],
    row: int,
    gaps: tuple[int, int],
    key: np.uint64,
    picked: np.ndarray,
    span: tuple[int, int],
) -> int:
    """Draw from the prefix sums, and again on a repeat, for a bounded number of tries.

    Returns where it stopped. One edge can hold nearly all the weight, so it may stop early.
    """
    sums, total, at = rules.weight_sums, 0.0, span[0]
    for run in range(runs[0], runs[1]):
        start, stop = _window(csc, rules, run, row)
        total += sums[stop] - sums[start]
    for attempt in range(4 * (span[1] - span[0])):
        left = uniform(key, attempt) * total
        for run in range(runs[0], runs[1]):
            start, stop = _window(csc, rules, run, row)
            if 0 <= left < sums[stop] - sums[start]:
                edge = count_below(sums, sums[start] + left, start + 1, stop, True) - 1
                if _is_free(rules, edge, gaps, picked, (span[0], at)):
                    picked[at] = edge
                    at += 1
                break
            left -= sums[stop] - sums[start]
        if at == span[1]:
            break
    return at


@helper
def _take_best(
    csc: Csc,
    rules: Rules,
    runs: tuple[int, int],
    row: int,
    gaps: tuple[int, int],
    key: np.uint64,
    picked: np.ndarray,
    scores: np.ndarray,
    slots: tuple[int, int, int],
) -> None:
    """Fill `picked[first:last]` with the best edges that `picked[begin:first]` lacks: the latest,
    or the winners of a race in which each edge's speed is its weight."""
    begin, first, last = slots
    filled = first
    for run in range(runs[0], runs[1]):
        start, stop = _window(csc, rules, run, row)
        for edge in range(stop - 1, start - 1, -1):
            if rules.strategy == RECENT:
                score = rules.edge_time[edge]
            else:
                weight = rules.weight_sums[edge + 1] - rules.weight_sums[edge]
                runner = edge
                if len(rules.row_key):
                    runner = np.int64(csc.run_relation[run]) << 40 | edge - start
                score = np.log1p(-uniform(mix(key, -1), runner)) / max(weight, 1e-300)
            if filled == last and score <= scores[last - 1]:
                if rules.strategy == RECENT:
                    break  # The rest of the run is older still.
            elif _is_free(rules, edge, gaps, picked, (begin, first)):
                filled = min(filled + 1, last)
                at = filled - 1
                while at > first and scores[at - 1] < score:
                    picked[at], scores[at] = picked[at - 1], scores[at - 1]
                    at -= 1
                picked[at], scores[at] = edge, score


@helper
def _sort(picked: np.ndarray, first: int, last: int) -> None:
    for i in range(first + 1, last):
        edge, at = picked[i], i
        while at > first and picked[at - 1] > edge:
            picked[at] = picked[at - 1]
            at -= 1
        picked[at] = edge


@helper
def _draw_rows(
    csc: Csc,
    rules: Rules,
    nodes: np.ndarray,
    fanout: int,
    each: bool,
    key: np.uint64,
    ptr: np.ndarray,
    picked: np.ndarray,
    scratch: np.ndarray,
    scores: np.ndarray,
    rows: tuple[int, int],
) -> None:
    for row in range(rows[0], rows[1]):
        prefetch_runs(csc, nodes, row)
        first, last, stride, gaps = _node_runs(csc, rules, nodes[row], each)
        at, keyed = ptr[row], len(rules.row_key) > 0
        own = mix(key, rules.row_key[row] if keyed else nodes[row])
        for run in range(first, last, stride):
            runs = run, run + stride
            total = _allowed(csc, rules, runs, row, gaps)
            end = at + min(fanout, total)
            stream = mix(own, np.int64(csc.run_relation[run]) * (each or not keyed))
            # A relation without times has no latest edges.
            stop = _window(csc, rules, run, row)[1] if keyed else csc.edge_ptr[run + 1]
            untimed = (
                rules.strategy == RECENT
                and (each if keyed else stride == 1)
                and rules.edge_time[stop - 1] == -np.inf
            )
            if rules.strategy == UNIFORM or untimed or end - at in (0, total):
                choose(stream, np.int64(0), total, end - at, scratch, picked[at:])
                _to_positions(csc, rules, run, row, gaps, picked, (at, end))
            elif rules.strategy == RECENT and _is_one_window(rules, stride, gaps):
                for slot in range(at, end):
                    picked[slot] = csc.edge_ptr[run] + total - (end - slot)
            else:
                drawn = at
                if rules.strategy == WEIGHTED:
                    drawn = _draw_by_weight(csc, rules, runs, row, gaps, stream, picked, (at, end))
                if drawn < end:
                    _take_best(
                        csc, rules, runs, row, gaps, stream, picked, scores, (at, drawn, end)
                    )
                _sort(picked, at, end)
            at = end


@ParallelKernel
def draw(
    task: int,
    tasks: int,
    csc: Csc,
    rules: Rules,
    nodes: np.ndarray,
    fanout: int,
    each: bool,
    key: np.uint64,
    ptr: np.ndarray,
    picked: np.ndarray,
    scratch: np.ndarray,
    scores: np.ndarray,
) -> None:
    rows = share_segments(ptr, task, tasks)
    _draw_rows(csc, rules, nodes, fanout, each, key, ptr, picked, scratch[task], scores, rows)


@Kernel
def locate(csc: Csc, edges: np.ndarray, sorted_runs: bool) -> np.ndarray:
    """The positions of all copies of (source, relation, destination) `edges`, a column each.

    The columns ascend by destination, relation and source.
    """
    found, sources, last = [], edges[0], 0
    while last < edges.shape[1]:
        first, relation, node = last, edges[1, last], edges[2, last]
        while last < edges.shape[1] and edges[1, last] == relation and edges[2, last] == node:
            last += 1
        end = csc.run_ptr[node + 1]
        run = count_below(csc.run_relation, relation, csc.run_ptr[node], end, False)
        if run == end or csc.run_relation[run] != relation:
            continue
        start, stop = csc.edge_ptr[run], csc.edge_ptr[run + 1]
        if sorted_runs:
            for source in sources[first:last]:
                edge = count_below(csc.source, source, start, stop, False)
                while edge < stop and csc.source[edge] == source:
                    found.append(edge)
                    edge += 1
        else:  # A run in order of time is read once, however many of the edges it holds.
            for edge in range(start, stop):
                at = count_below(sources, csc.source[edge], first, last, False)
                if at < last and sources[at] == csc.source[edge]:
                    found.append(edge)
    return np.array(found, np.int64)
