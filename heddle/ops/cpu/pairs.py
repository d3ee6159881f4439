"""The history of pairs, and the search for the targets that are worth scoring.

A query is (source, relation, time). It reads its source's edges, and walks on along a bounded
number of the latest edges. So its cost does not follow the number of possible targets.
tests/features/pair_reference.py computes the same columns plainly.
"""

import threading
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from heddle.ops.cpu.primitives import count_below
from heddle.ops.cpu.runtime import Kernel, helper

LIVES = 4
# A tally of some edges: their count, that at each half-life, and the ages of the last and first.
TALLY = LIVES + 3
LAST, FIRST = LIVES + 1, LIVES + 2
WALKS = 3  # Edges weigh by the second half-life, by the last, and by their order alone.
ORDER_LIFE = 16  # In edges.
# Where each part begins among a pair's columns. A tally for each channel follows the last.
SOURCE_ALL, SOURCE_OWN, TARGET_ALL, TARGET_OWN = range(0, 4 * TALLY, TALLY)
SOURCE_TIMES, TARGET_LATELY, RELATION, SHARES = range(4 * TALLY, 4 * TALLY + 4)
TWO_STEPS = SHARES + LIVES + 1
ITEMS = TWO_STEPS + 2 * WALKS
ITEM_LIVES = (np.inf, 10.0, 3.0, 3.0)  # In targets. The last is for the second table.
CHANNELS = ITEMS + len(ITEM_LIVES)
LATEST_ITEMS = (128, 12)  # How many of a source's targets each table is asked about.
# What a query gathers for each node that it meets. The walks of each length follow.
_OWN, _OTHER, _STEPS = 0, 1, 2
_ITEMS = _STEPS + 3 * WALKS
_IS_READ = _ITEMS + len(ITEM_LIVES)
# The ways to find candidates, each as the first and the number of those values. Popularity follows.
_WAYS = (
    (_OWN, 1),
    (_OTHER, 1),
    (_STEPS + WALKS, WALKS),
    (_STEPS + 2 * WALKS, WALKS),
    (_ITEMS, 3),
    (_ITEMS + 3, 1),
)
_POPULAR = len(_WAYS)
_TURNS = (0, 1, _POPULAR, 4, 0, 2, 3, 5, _POPULAR, 4)


class EdgeLists(NamedTuple):
    """Edges in groups. Those of one relation lie in order of time."""

    ptr: Any  # int64 [groups + 1]
    edge: Any  # int64 [edges], each one's number in order of time
    target: Any  # int64 [edges]
    relation: Any  # int32 [edges]
    time: Any  # float64 [edges]
    sums: Any  # float32 [edges, LIVES], the decayed count of its list just after each edge


class Rules(NamedTuple):
    lives: Any  # float64 [LIVES]
    unit: float  # Of the ages, and the window of `TARGET_LATELY`.
    fanout: int  # A walk leaves a node by so many of its latest edges, from so many nodes a step.
    popular_among: int  # Popular targets are looked for among so many of a relation's latest edges.
    repeats: bool
    reverses: Any  # int64 [relations]
    channels: Any  # int64 [relations], from 2 up. Channel 0 is the query's own, and 1 its reverse.
    targets: Any  # int64 [relations, 2], the range of the nodes that each leads to
    known_from: Any  # float64 [nodes], from when each may be a candidate


class ItemTables(NamedTuple):
    """Two tables of how much a link to one target speaks for a link to another."""

    relations: Any  # bool [relations], those whose links they are about
    row: Any  # int64 [nodes], or -1
    targets: Any  # int64 [2, rows, entries], or -1
    weights: Any  # float32 [2, rows, entries]


class Asked(NamedTuple):
    """Queries. Each has `given` targets to describe, and `hidden` edges, by ascending number."""

    source: Any
    relation: Any
    time: Any
    exists_by: Any  # Candidates must be known by this time. NaN takes any given target.
    given_ptr: Any
    given: Any
    hidden_ptr: Any
    hidden: Any


class _Met(NamedTuple):
    """The nodes that one query has met, in that order."""

    size: Any  # int64 [1]
    nodes: Any
    place: Any  # int64 [nodes], one more than each node's position in `nodes`, or 0
    values: Any  # float32 [nodes, _IS_READ + 1]
    row: Any  # int64 [nodes], among the query's rows, or -1


class _Query(NamedTuple):
    source: int
    relation: int
    now: float
    exists_by: float
    hidden: Any


class _Work(NamedTuple):
    """Room that one query after another uses."""

    strengths: Any  # For each node that was met,
    allowed: Any  # and whether it may be a candidate.
    best: Any  # For each way to find candidates: its best nodes,
    kept: Any
    sizes: Any  # how many it has,
    cursors: Any  # and how many were taken.
    taken: Any  # The weights and the target of each edge of a step.
    weights: Any  # As `_weigh` fills them.
    of_source: Any  # The columns that all of a query's rows share.


class Described(NamedTuple):
    ptr: Any  # Each query's rows.
    found: Any  # How many of them were found, and not only given.
    targets: Any
    columns: Any


@Kernel
def group_order(keys: np.ndarray, groups: int) -> tuple[np.ndarray, np.ndarray]:
    """The `ptr` and the order of a stable counting sort."""
    ptr, order = np.zeros(groups + 2, np.int64), np.empty(len(keys), np.int64)
    for key in keys:
        ptr[key + 2] += 1
    for group in range(groups):
        ptr[group + 2] += ptr[group + 1]
    for at, key in enumerate(keys):
        order[ptr[key + 1]] = at
        ptr[key + 1] += 1
    return ptr[:-1], order


@helper
def _decay(age: float, life: float) -> float:
    """An edge without a time has an infinite age, or none, and counts only in plain counts."""
    return np.exp2(-age / life) if age < 40 * life else 0.0


@Kernel
def decayed_counts(lists: np.ndarray, time: np.ndarray, lives: np.ndarray) -> np.ndarray:
    """`EdgeLists.sums`. Neighbours with the same number in `lists` are of one list."""
    sums, running = np.empty((len(time), LIVES), np.float32), np.zeros(LIVES)
    for at in range(len(time)):
        gap = time[at] - time[at - 1] if at and lists[at] == lists[at - 1] else np.inf
        for life in range(LIVES):
            running[life] = 1 + running[life] * (1.0 if gap == 0 else _decay(gap, lives[life]))
            sums[at, life] = running[life]
    return sums


@helper
def _is_hidden(hidden: np.ndarray, edge: int) -> bool:
    if not len(hidden):
        return False
    at = count_below(hidden, edge, np.int64(0), len(hidden), np.bool_(False))
    return at < len(hidden) and hidden[at] == edge


@helper
def _known(lists: EdgeLists, low: int, high: int, now: float) -> int:
    return count_below(lists.time, now, low, high, np.bool_(True))


@helper
def _weigh(age: float, lives: np.ndarray, weights: np.ndarray) -> None:
    """`weights` ends with the age that it holds the weights of."""
    if age != weights[LIVES]:
        for life in range(LIVES):
            weights[life] = _decay(age, lives[life])
        weights[LIVES] = age


@helper
def _count(weights: np.ndarray, out: np.ndarray, start: int) -> None:
    """Add an edge to a tally. Edges come oldest first."""
    out[start] += 1
    for life in range(LIVES):
        out[start + 1 + life] += weights[life]
    if weights[LIVES] < np.inf:
        out[start + LAST] = weights[LIVES]
        out[start + FIRST] = max(out[start + FIRST], weights[LIVES])


@helper
def _tally(
    lists: EdgeLists,
    span: tuple[int, int],
    now: float,
    rules: Rules,
    hidden: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
) -> int:
    """Of one list, into the start of `out`. Returns how many of its edges are of the last unit."""
    low, high = span[0], _known(lists, span[0], span[1], now)
    since = _known(lists, low, high, now - rules.unit)
    lately = high - since
    if len(hidden):
        for at in range(low, high):
            if _is_hidden(hidden, lists.edge[at]):
                lately -= at >= since
            else:
                _weigh(now - lists.time[at], rules.lives, weights)
                _count(weights, out, np.int64(0))
    elif high > low:
        out[0] = high - low
        if lists.time[high - 1] > -np.inf:
            _weigh(now - lists.time[high - 1], rules.lives, weights)
            for life in range(LIVES):
                out[1 + life] = lists.sums[high - 1, life] * weights[life]
            first = low if lists.time[low] > -np.inf else _known(lists, low, high, -np.inf)
            out[LAST], out[FIRST] = weights[LIVES], now - lists.time[first]
    return lately


@helper
def _meet(met: _Met, node: int) -> int:
    if not met.place[node]:
        at = met.size[0]
        met.size[0] = met.place[node] = at + 1
        met.nodes[at], met.row[at] = node, -1
        for column in range(met.values.shape[1]):
            met.values[at, column] = 0
    return met.place[node] - 1


@helper
def _step(
    edges: EdgeLists,
    met: _Met,
    at: int,
    step: int,
    now: float,
    rules: Rules,
    hidden: np.ndarray,
    taken: np.ndarray,
) -> None:
    """Pass what has reached one node on along its latest edges, in proportion to their weights.
    One more unit of weight leads nowhere, so a node whose edges are all old passes on little."""
    low = edges.ptr[met.nodes[at]]
    edge, count = _known(edges, low, edges.ptr[met.nodes[at] + 1], now), 0
    age, short, long, by_order = -1.0, 0.0, 0.0, 1.0
    of_short, of_long, of_order = 1.0, 1.0, 1.0
    while edge > low and count < rules.fanout:
        edge -= 1
        if _is_hidden(hidden, edges.edge[edge]):
            continue
        if now - edges.time[edge] != age:
            age = now - edges.time[edge]
            short, long = _decay(age, rules.lives[1]), _decay(age, rules.lives[LIVES - 1])
        taken[count, 0], taken[count, 1], taken[count, 2] = short, long, by_order
        taken[count, WALKS] = _meet(met, edges.target[edge])
        of_short, of_long, of_order = of_short + short, of_long + long, of_order + by_order
        by_order *= 0.5 ** (1 / ORDER_LIFE)
        count += 1
    column = _STEPS + step * WALKS
    for walk, total in enumerate((of_short, of_long, of_order)):
        share = (met.values[at, column - WALKS + walk] if step else 1.0) / total
        for edge in range(count):
            met.values[np.uint64(taken[edge, WALKS]), column + walk] += share * taken[edge, walk]


@helper
def _spread_items(
    edges: EdgeLists, span: tuple[int, int], items: ItemTables, hidden: np.ndarray, met: _Met
) -> None:
    """Add up the tables' rows of a source's latest distinct targets."""
    count = 0
    for edge in range(span[1] - 1, span[0] - 1, -1):
        row = items.row[edges.target[edge]]
        if row < 0 or not items.relations[edges.relation[edge]]:
            continue
        at = met.place[edges.target[edge]] - 1
        if _is_hidden(hidden, edges.edge[edge]) or met.values[at, _IS_READ]:
            continue
        met.values[at, _IS_READ] = 1
        slow, fast = _decay(float(count), ITEM_LIVES[1]), _decay(float(count), ITEM_LIVES[2])
        for table in range(1 + (count < LATEST_ITEMS[1])):
            for entry in range(items.targets.shape[2]):
                target, weight = items.targets[table, row, entry], items.weights[table, row, entry]
                if target < 0:
                    continue
                at = _meet(met, target)
                met.values[at, _ITEMS + 2 + table] += weight * fast
                if not table:
                    met.values[at, _ITEMS] += weight
                    met.values[at, _ITEMS + 1] += weight * slow
        if (count := count + 1) == LATEST_ITEMS[0]:
            break


@helper
def _largest(values: np.ndarray, names: np.ndarray, out: np.ndarray, kept: np.ndarray) -> int:
    """Fill `out` with the names of the largest values above zero. Of equals, the first wins."""
    count, least = 0, np.float32(0)
    for at in range(len(values) if len(out) else 0):
        if values[at] > least:
            place = min(count, len(out) - 1)
            while place and kept[place - 1] < values[at]:
                kept[place], out[place] = kept[place - 1], out[place - 1]
                place -= 1
            kept[place], out[place] = values[at], names[at]
            count = min(count + 1, len(out))
            least = kept[count - 1] if count == len(out) else least
    return count


@helper
def _is_candidate(met: _Met, node: int, query: _Query, rules: Rules) -> bool:
    if not rules.targets[query.relation, 0] <= node < rules.targets[query.relation, 1]:
        return False
    is_linked = met.place[node] > 0 and met.values[met.place[node] - 1, _OWN] > 0
    exists = rules.known_from[node] <= query.exists_by
    return exists and node != query.source and (rules.repeats or not is_linked)


@helper
def _strengths(met: _Met, column: int, width: int, out: np.ndarray) -> None:
    for at in range(len(out)):
        out[at] = 0
        for part in range(column, column + width):
            out[at] += met.values[at, part]


@helper
def _list(met: _Met, node: int, targets: np.ndarray, rows: int) -> int:
    """Give a node a row of the output, unless it has one. Returns the number of rows."""
    at = _meet(met, node)
    if met.row[at] >= 0:
        return rows
    met.row[at], targets[rows] = rows, node
    return rows + 1


@helper
def _popular(
    edges: EdgeLists, relation: int, now: float, rules: Rules, met: _Met, strengths: np.ndarray
) -> int:
    """Meet the targets of a relation's latest edges, which count more if of the last unit."""
    low = edges.ptr[relation]
    high = _known(edges, low, edges.ptr[relation + 1], now)
    for edge in range(high - 1, max(low, high - rules.popular_among) - 1, -1):
        at = _meet(met, edges.target[edge])
        met.values[at, 0] += 1.0 if edges.time[edge] > now - rules.unit else 1 / 16
    _strengths(met, np.int64(0), np.int64(1), strengths[: met.size[0]])
    return met.size[0]


@helper
def _forget(met: _Met) -> None:
    for at in range(met.size[0]):
        met.place[met.nodes[at]] = 0
    met.size[0] = 0


@helper
def _read_source(
    edges: EdgeLists, span: tuple[int, int], query: _Query, rules: Rules, met: _Met, work: _Work
) -> None:
    """Tally the source's edges, and meet their targets."""
    weights, out, last = work.weights, work.of_source, np.nan
    for column in range(len(out)):
        out[column] = 0
    for edge in range(span[0], span[1]):
        if _is_hidden(query.hidden, edges.edge[edge]):
            continue
        _weigh(query.now - edges.time[edge], rules.lives, weights)
        _count(weights, out, np.int64(SOURCE_ALL))
        at, is_own = _meet(met, edges.target[edge]), edges.relation[edge] == query.relation
        met.values[at, _OWN if is_own else _OTHER] += weights[1] + weights[2] + weights[3] + 0.01
        if is_own:
            _count(weights, out, np.int64(SOURCE_OWN))
            out[SOURCE_TIMES] += edges.time[edge] != last
            last = edges.time[edge]


@helper
def _walk(edges: EdgeLists, query: _Query, rules: Rules, met: _Met, work: _Work) -> None:
    """Three steps from the source. Each leaves from the nodes that the last one reached most."""
    origin, count, nodes = _meet(met, query.source), np.int64(1), work.best[0]
    nodes[0] = query.source
    for step in range(3):
        if step:
            strengths = work.strengths[: met.size[0]]
            _strengths(met, _STEPS + (step - 1) * WALKS, np.int64(WALKS), strengths)
            strengths[origin] = 0
            count = _largest(strengths, met.nodes, nodes[: rules.fanout], work.kept)
        for place in range(count):
            at = met.place[nodes[place]] - 1
            _step(edges, met, at, step, query.now, rules, query.hidden, work.taken)


@helper
def _choose(query: _Query, rules: Rules, met: _Met, work: _Work, out: np.ndarray) -> int:
    """List candidates until `out` is full. The ways to find them take turns. Returns how many."""
    strengths = work.strengths[: met.size[0]]
    count: Any = np.int64(0)
    for at in range(len(strengths)):
        work.allowed[at] = _is_candidate(met, met.nodes[at], query, rules)
    for way in range(_POPULAR):
        _strengths(met, _WAYS[way][0], _WAYS[way][1], strengths)
        for at in range(len(strengths)):
            strengths[at] *= work.allowed[at]
        work.sizes[way] = _largest(strengths, met.nodes, work.best[way][: len(out)], work.kept)
    for way in range(len(work.cursors)):
        work.cursors[way] = 0
    for turn in range(4 * len(out) * len(_TURNS)):
        way = _TURNS[turn % len(_TURNS)]
        if count == len(out):
            break
        if work.cursors[way] < work.sizes[way]:
            node = work.best[way, work.cursors[way]]
            work.cursors[way] += 1
            if _is_candidate(met, node, query, rules):
                count = _list(met, node, out, count)
    for node in range(rules.targets[query.relation, 0], rules.targets[query.relation, 1]):
        if count == len(out):  # Where too few were found, any others fill up.
            break
        if _is_candidate(met, node, query, rules):
            count = _list(met, node, out, count)
    return count


@helper
def _tally_pairs(
    edges: EdgeLists,
    span: tuple[int, int],
    query: _Query,
    rules: Rules,
    met: _Met,
    weights: np.ndarray,
    columns: np.ndarray,
) -> None:
    """Add each of the source's edges to a channel of its target's row."""
    for edge in range(span[0], span[1]):
        if _is_hidden(query.hidden, edges.edge[edge]):
            continue
        row, other = met.row[met.place[edges.target[edge]] - 1], edges.relation[edge]
        if row >= 0:
            channel = 1 if other == rules.reverses[query.relation] else rules.channels[other]
            _weigh(query.now - edges.time[edge], rules.lives, weights)
            _count(weights, columns[row], CHANNELS + TALLY * channel * (other != query.relation))


@helper
def _tally_target(
    by_source: EdgeLists,
    by_target: EdgeLists,
    node: int,
    query: _Query,
    rules: Rules,
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    span = by_source.ptr[node], by_source.ptr[node + 1]
    _tally(by_source, span, query.now, rules, query.hidden, weights, out[TARGET_ALL:])
    first, stop = by_target.ptr[node], by_target.ptr[node + 1]
    span = (
        count_below(by_target.relation, query.relation, first, stop, np.bool_(False)),
        count_below(by_target.relation, query.relation, first, stop, np.bool_(True)),
    )
    lately = _tally(by_target, span, query.now, rules, query.hidden, weights, out[TARGET_OWN:])
    out[TARGET_LATELY], out[RELATION] = lately, query.relation


@helper
def _finish(of_source: np.ndarray, gathered: np.ndarray, unit: float, out: np.ndarray) -> None:
    """Complete a row that has its target's and its pair's tallies."""
    for column in range(TARGET_ALL):
        out[column] = of_source[column]
    out[SOURCE_TIMES] = of_source[SOURCE_TIMES]
    out[SHARES] = out[CHANNELS] / (1 + out[SOURCE_TIMES])
    for life in range(1, LIVES + 1):
        out[SHARES + life] = out[CHANNELS + life] / (1 + out[SOURCE_OWN + life])
    for walk in range(WALKS):
        degree = out[TARGET_ALL + (2, LIVES, 0)[walk]]
        for step in range(2):
            reached = gathered[_STEPS + (step + 1) * WALKS + walk]
            out[TWO_STEPS + step * WALKS + walk] = reached / np.sqrt(1 + degree)
    for column in range(len(ITEM_LIVES)):
        out[ITEMS + column] = gathered[_ITEMS + column]
    for first, stop in ((0, SOURCE_TIMES), (CHANNELS, len(out))):
        for tally in range(first, stop, TALLY):
            has_times = out[tally + LIVES] > 0 or out[tally + FIRST] > 0
            for age in range(tally + LAST, tally + TALLY):
                out[age] = out[age] / unit if has_times else np.nan


@helper
def _describe(
    by_source: EdgeLists,
    by_target: EdgeLists,
    by_relation: EdgeLists,
    rules: Rules,
    items: ItemTables,
    asked: Asked,
    wanted: int,
    met: _Met,
    work: _Work,
    out: Described,
) -> None:
    for at in range(len(asked.source)):
        source, relation, now = asked.source[at], asked.relation[at], asked.time[at]
        hidden = asked.hidden[asked.hidden_ptr[at] : asked.hidden_ptr[at + 1]]
        query = _Query(source, relation, now, asked.exists_by[at], hidden)
        is_alike = at > 0 and relation == asked.relation[at - 1] and now == asked.time[at - 1]
        if wanted and not (is_alike or (at == 0 and work.sizes[_POPULAR] > 0)):
            count = _popular(by_relation, relation, now, rules, met, work.strengths)
            best = work.best[_POPULAR][: 4 * wanted]
            work.sizes[_POPULAR] = _largest(work.strengths[:count], met.nodes, best, work.kept)
            _forget(met)
        low = by_source.ptr[source]
        span = low, _known(by_source, low, by_source.ptr[source + 1], now)
        _read_source(by_source, span, query, rules, met, work)
        _walk(by_source, query, rules, met, work)
        _spread_items(by_source, span, items, hidden, met)

        targets, columns = out.targets[out.ptr[at] :], out.columns[out.ptr[at] :]
        out.found[at] = rows = _choose(query, rules, met, work, targets[:wanted]) if wanted else 0
        for entry in range(asked.given_ptr[at], asked.given_ptr[at + 1]):
            node = asked.given[entry]
            if np.isnan(query.exists_by) or _is_candidate(met, node, query, rules):
                rows = _list(met, node, targets, rows)
        out.ptr[at + 1] = out.ptr[at] + rows
        _tally_pairs(by_source, span, query, rules, met, work.weights, columns)
        for row in range(rows):
            node = targets[row]
            _tally_target(by_source, by_target, node, query, rules, work.weights, columns[row])
            _finish(work.of_source, met.values[met.place[node] - 1], rules.unit, columns[row])
        _forget(met)


@Kernel
def _describe_all(arguments: tuple) -> None:
    """All the work is in helpers. They count no references, and so compile far sooner."""
    _describe(*arguments)


_room = threading.local()


def _room_for(nodes: int) -> tuple[_Met, np.ndarray, np.ndarray]:
    """The arrays with a place for each node. A thread keeps them, since a query leaves them clean,
    so that one question's cost does not follow the size of the graph."""
    if getattr(_room, "nodes", -1) < nodes:
        size, met, place, row = (np.zeros(count, np.int64) for count in (1, nodes, nodes, nodes))
        whole = _Met(size, met, place, np.empty((nodes, _IS_READ + 1), np.float32), row)
        _room.parts, _room.nodes = (
            (whole, np.zeros(nodes, np.float32), np.zeros(nodes, bool)),
            nodes,
        )
    return _room.parts


def describe_pairs(
    lists: tuple[EdgeLists, EdgeLists, EdgeLists],
    rules: Rules,
    items: ItemTables,
    asked: Asked,
    wanted: int,
    width: int,
    popular: np.ndarray | None = None,
) -> tuple[Described, np.ndarray]:
    """Find `wanted` candidates for each query, add its given ones, and fill a row for each.

    `lists` go by source, by target and by relation. Sort the queries by time and relation, and
    they share the `popular` targets. The last query's are returned, and the first's may be given.
    """
    nodes, queries = len(rules.known_from), len(asked.source)
    rows, most = wanted * queries + len(asked.given), max(4 * wanted, rules.fanout)
    integers, floats = partial(np.zeros, dtype=np.int64), partial(np.zeros, dtype=np.float32)
    met, strengths, allowed = _room_for(nodes)
    work = _Work(
        strengths,
        allowed,
        integers((_POPULAR + 1, most)),
        floats(most),
        integers(_POPULAR + 1),
        integers(_POPULAR + 1),
        np.zeros((rules.fanout, WALKS + 1)),
        np.full(LIVES + 1, np.nan),
        floats(TARGET_LATELY),
    )
    out = Described(integers(queries + 1), integers(queries), integers(rows), floats((rows, width)))
    if popular is not None:
        work.sizes[_POPULAR], work.best[_POPULAR, : len(popular)] = len(popular), popular
    _describe_all((*lists, rules, items, asked, wanted, met, work, out))
    out = out._replace(targets=out.targets[: out.ptr[-1]], columns=out.columns[: out.ptr[-1]])
    return out, work.best[_POPULAR, : work.sizes[_POPULAR]]
