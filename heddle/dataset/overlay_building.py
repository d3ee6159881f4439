"""From the small graph of a request's rows to an `Overlay` on the whole."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from heddle.data.dataset import Dataset, EdgeTable, Features, RawGraph, RawNodes
from heddle.data.graph import Edges, Relation
from heddle.data.ids import IdIndex
from heddle.data.merged_runs import GrownRanges, MergedRuns, NewEdges, arrays_of
from heddle.data.overlay import NewNodes, Overlay, edge_id_starts
from heddle.data.stacked import extended, rows_of, stacked
from heddle.dataset.assemble import (
    edge_tables_of,
    in_both_directions,
    in_float16,
    last_time_of,
    placed_edges,
    refuse_unsafe,
)
from heddle.dataset.ordering import content_keys, id_rank, node_keys, place_among
from heddle.ops.cpu.merged import GraphArrays
from heddle.ops.cpu.sampling import offsets


class ChangesOldRows(Exception):
    """The new rows do more than add to the graph, so it must be built again from all its tables."""


@dataclass(frozen=True)
class NewPart:
    """New nodes and edges, with the old nodes that they name."""

    graph: RawGraph
    listed: Mapping[str, tuple[int, int]]  # By type, as in `NewNodes`.


class _Numbers(NamedTuple):
    """For each node of one type in the new part."""

    within: np.ndarray  # Its id within the type.
    order: np.ndarray  # How it sorts among the old global ids. That of a new one is not whole.


def overlay_of(old: Dataset, part: NewPart, embedded: Mapping[str, IdIndex]) -> Overlay:
    """`embedded` has the ids of each learned table's rows. Raises `ChangesOldRows`."""
    graph, overlay, raw = old.graph, Overlay.of(old), part.graph
    refuse_unsafe(raw)
    new_nodes, times, features = list(overlay.new_nodes), list(old.times), list(old.features)
    counts, numbers = list(graph.node_counts), dict[str, _Numbers]()
    for name, nodes in raw.nodes.items():
        assert nodes.ids is not None
        number, found = graph.node_types.index(name), old.find(name, nodes.ids)
        numbers[name] = _Numbers(found, found + float(graph.type_starts[number]))
        if len(new := (found < 0).nonzero()[0]):
            ids, rows = nodes.ids.take(new), torch.from_numpy(new)
            found[new] = counts[number] + np.arange(len(new))
            numbers[name].order[new] = graph.type_starts[number] + _places(old.ids_of(name), ids)
            added = _node_features(name, nodes, rows, old)
            if name in embedded:
                added = replace(added, embedding_rows=torch.from_numpy(embedded[name].find(ids)))
            features[number] = extended(features[number], added)
            keys = node_keys({name: RawNodes(len(ids), ids)})[name].view(np.int64)
            new_nodes[number] = NewNodes(ids, keys, part.listed.get(name))
            if (time := old.times[number]) is not None:
                times[number] = stacked(time, nodes.time[rows])  # type: ignore[index]
            counts[number] += len(new)

    starts = offsets(np.array(counts))
    tables, added_tables = _tables_with(old, edge_tables_of(raw))
    edges = _directed_edges(raw, added_tables, {*old.symmetric})
    new_edges = _placed_edges(old, edges, added_tables, numbers, starts)
    runs = MergedRuns(
        graph,
        GrownRanges(overlay.runs.nodes.starts, starts),
        GrownRanges(overlay.runs.edge_ids.starts, edge_id_starts(tables)),
        new_edges,
        overlay.runs.gone,
    )
    edge_counts = np.bincount(new_edges.relation, minlength=len(graph.relations))
    edge_counts += graph.edge_counts
    last_times = old.last_time, last_time_of(raw, edges)
    return replace(
        overlay,
        graph=replace(
            overlay.graph, node_counts=tuple(counts), edge_counts=tuple(edge_counts.tolist())
        ),
        features=tuple(features),
        times=tuple(times),
        edge_tables=tables,
        last_time=max((time for time in last_times if time is not None), default=None),
        keys=_keys_with(old, raw),
        runs=runs,
        new_nodes=tuple(new_nodes),
    )


def _places(old: pa.Array, new: pa.Array) -> np.ndarray:
    """Numbers that sort the `new` ids among each other, and among the positions of the `old`."""
    texts = new.to_pylist()
    ranks = np.argsort(sorted(range(len(texts)), key=lambda at: id_rank(texts[at])))
    return np.array([place_among(old, text) for text in texts]) - 1 + (ranks + 1) / (len(new) + 1)


def _keys_with(old: Dataset, raw: RawGraph) -> tuple[tuple[str, pa.Array, pa.Array], ...]:
    keys = {name: (values, ids) for name, values, ids in old.keys}
    for name, values, ids in raw.keys:
        if len(values):
            before, owners = keys[name]
            keys[name] = pa.concat_arrays([before, values]), pa.concat_arrays([owners, ids])
    return tuple((name, *columns) for name, columns in keys.items())


def _node_features(name: str, nodes: RawNodes, rows: torch.Tensor, old: Dataset) -> Features:
    """In the form of the old ones, with zeros for any degrees."""
    like, dense = old.features[old.graph.node_types.index(name)], nodes.dense
    if dense is None:  # The constant input of a type that has no other.
        dense = torch.ones(nodes.count, 1)
    elif like.dense is not None and like.dense.dtype == torch.float16:
        dense = in_float16(dense, name, lambda: nodes.ids)
    given = Features(dense, nodes.tokens, history_columns=nodes.history_columns, dates=nodes.dates)
    features = rows_of(given, rows)
    if like.dense is None or not like.has_degrees:
        return features
    dense = like.dense.new_zeros(len(rows), like.dense.shape[1])
    width = dense.shape[1] - sum(r.dst == name for r in old.graph.relations)
    dense[:, :width] = features.dense[:, :width]  # type: ignore[index]
    return replace(features, dense=dense)


def _tables_with(
    old: Dataset, added: Sequence[EdgeTable]
) -> tuple[tuple[EdgeTable, ...], list[EdgeTable]]:
    """The edge tables with the `added` rows, and those rows alone under their ids there."""
    tables, placed, start, by_name = [], [], 0, {table.name: table for table in added}
    for table in old.edge_tables:
        if new := by_name.get(table.name):
            placed.append(replace(new, start=start + table.count))
            features = extended(table.features, new.features)
            table = replace(table, count=table.count + new.count, features=features)
        tables.append(table if table.start == start else replace(table, start=start))
        start += table.count
    return tuple(tables), placed


def _directed_edges(
    raw: RawGraph, tables: Sequence[EdgeTable], symmetric: set[Relation]
) -> dict[Relation, Edges]:
    """As `assemble` gives them to the graph, between the nodes of `raw`."""
    edges, by_relation = {}, {r: table for table in tables for r in table.relations}
    for relation in raw.edges:
        table = by_relation.get(relation)
        edges[relation] = found = placed_edges(raw, relation, table and table.start)  # type: ignore[arg-type]
        has_copies = len(set(zip(found.src.tolist(), found.dst.tolist(), strict=True))) < len(found)
        if table and found.row is not None and (has_copies or relation in symmetric):
            edges[relation] = found.take(_contents(tables, found.row).argsort(kind="stable"))
    return in_both_directions(raw, edges, symmetric, by_weight=True)


def _placed_edges(
    old: Dataset,
    edges: dict[Relation, Edges],
    tables: Sequence[EdgeTable],
    numbers: dict[str, _Numbers],
    starts: np.ndarray,
) -> NewEdges:
    """`tables` have the edges' rows, and `starts` the first global id of each type."""
    graph, count, at = old.graph, sum(map(len, edges.values())), 0
    ids, amounts = np.empty((4, count), np.int64), np.empty((4, count))
    for name, part in edges.items():
        span, (to, of) = slice(at, at := at + len(part)), (numbers[name.dst], numbers[name.src])
        ids[0, span] = to.within[part.dst] + starts[graph.node_types.index(name.dst)]
        ids[1, span] = graph.relations.index(name)
        ids[2, span] = of.within[part.src] + starts[graph.node_types.index(name.src)]
        ids[3, span] = -1 if part.row is None else part.row
        amounts[0, span], amounts[1, span] = to.order[part.dst], of.order[part.src]
        amounts[2, span] = -np.inf if part.time is None else part.time
        amounts[3, span] = 1 if part.weight is None else part.weight
    order = np.lexsort((amounts[3], amounts[1], amounts[2], ids[1], ids[0]))
    (dst, relation, src, edge_id), amounts = ids.take(order, 1), amounts.take(order, 1)
    arrays, time, weight = arrays_of(graph), amounts[2], amounts[3]
    each = zip(relation.tolist(), *amounts[:3].tolist(), strict=True)
    found = np.array([_place(arrays, *edge) for edge in each], np.int64).reshape(-1, 4)
    start, position, end, shares_time = found.T.copy()
    new = NewEdges(dst, relation, src, time, weight, edge_id, start, position, shares_time > 0)
    if not len(rows := (position < end).nonzero()[0]):
        return new
    keys, is_copy = _tie_keys(tables, edge_id[rows], weight[rows]), np.zeros(count, bool)
    is_copy[rows] = np.array([r in old.symmetric for r in graph.relations])[relation[rows]]
    if (keys != _old_tie_keys(old, position[rows]))[is_copy[rows]].any():
        raise ChangesOldRows  # A symmetric edge is kept once.
    position[rows] = _after_ties(old, keys, position[rows], end[rows])
    return new.take(~is_copy)


def _place(
    graph: GraphArrays, relation: int, dst: float, source: float, time: float
) -> tuple[int, int, int, bool]:
    """Where a new edge's run starts, the range of old edges in it with the same time and source,
    and whether any has its time. A run is sorted by time, source, weight and content."""
    first, last = (0, 0) if dst % 1 else graph.run_ptr[int(dst) : int(dst) + 2].tolist()
    run, end = _equal_range(graph.run_relation, relation, first, last)
    if run == end:
        return 0, 0, 0, False
    low, high = start, _ = graph.edge_ptr[run : run + 2].tolist()
    low, high = _equal_range(graph.time, time, low, high)
    return start, *_equal_range(graph.source, source, low, high), low < high


def _equal_range(ascending: np.ndarray, value: float, low: int, high: int) -> tuple[int, int]:
    if not len(ascending):  # The graph has no times.
        return low, high
    values = ascending.data
    return bisect_left(values, value, low, high), bisect_right(values, value, low, high)


def _contents(tables: Sequence[EdgeTable], edge_ids: np.ndarray) -> np.ndarray:
    """The `content_keys` of some edges."""
    keys = np.zeros(len(edge_ids), np.uint64)
    for table in tables:
        rows = edge_ids - table.start
        if (here := (rows >= 0) & (rows < table.count)).any():
            features = rows_of(table.features, torch.from_numpy(rows[here]))
            if (content := content_keys(features, int(here.sum()))) is not None:
                keys[here] = content
    return keys


def _tie_keys(tables: Sequence[EdgeTable], edge_ids: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The weight and the content of some edges. Prefix sums have rounded the old weights."""
    keys = np.zeros(len(edge_ids), [("weight", np.float32), ("content", np.uint64)])
    keys["weight"], keys["content"] = weight, _contents(tables, edge_ids)
    return keys


def _old_tie_keys(old: Dataset, positions: np.ndarray) -> np.ndarray:
    edges = old.graph.edges_at(positions, positions)
    return _tie_keys(old.edge_tables, edges.edge_id, edges.weight)


def _after_ties(old: Dataset, keys: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """`bisect_right` by `_tie_keys`, for all edges at once. It changes `low` and `high`."""
    while len(rows := np.flatnonzero(low < high)):
        middle = (low[rows] + high[rows]) // 2
        new, found = keys[rows], _old_tie_keys(old, middle)
        same_weight = new["weight"] == found["weight"]
        before = np.where(
            same_weight, new["content"] < found["content"], new["weight"] < found["weight"]
        )
        high[rows[before]], low[rows[~before]] = middle[before], middle[~before] + 1
    return low
