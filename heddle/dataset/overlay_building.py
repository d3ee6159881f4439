"""From the small graph of a request's rows to an `Overlay` on the whole."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import torch

from heddle.data.dataset import Dataset, EdgeTable, Features, RawGraph
from heddle.data.graph import Graph
from heddle.data.ids import IdIndex
from heddle.data.merged_runs import GrownRanges, NewEdges
from heddle.data.overlay import NewNodes, Overlay, edge_id_starts
from heddle.data.stacked import extended, rows_of, stacked
from heddle.dataset.assemble import assemble, with_feature_dtype
from heddle.dataset.ordering import content_keys, place_among
from heddle.ops.cpu.sampling import offsets


class ChangesOldRows(Exception):
    """The new rows do more than add to the graph, so it must be built again from all its tables."""


@dataclass(frozen=True)
class NewPart:
    """New nodes and edges, with the old nodes that they name."""

    graph: RawGraph
    listed: Mapping[str, tuple[int, int]]  # By type, as in `NewNodes`.


def overlay_of(old: Dataset, part: NewPart, embedded: Mapping[str, IdIndex]) -> Overlay:
    """`embedded` has the ids of each learned table's rows. Raises `ChangesOldRows`."""
    graph, overlay, raw = old.graph, Overlay.of(old), part.graph
    plain = {k: replace(v, degrees=False, embedding_min_degree=None) for k, v in raw.nodes.items()}
    small = assemble(replace(raw, nodes=plain, symmetric=frozenset(old.symmetric) & set(raw.edges)))
    assert small.graph.node_key is not None

    new_nodes, times, features = list(overlay.new_nodes), list(old.times), list(old.features)
    counts = list(graph.node_counts)
    # For each node of `small`: its type, its id within it, and how it sorts among the old nodes.
    types, within = np.empty((2, small.graph.num_nodes), np.int64)
    order = np.empty(small.graph.num_nodes)
    for small_type, name in enumerate(small.graph.node_types):
        number, nodes = graph.node_types.index(name), small.listed(name)
        found = old.find(name, small.ids_at(nodes))
        types[nodes.numpy()], within[nodes.numpy()] = number, found
        order[nodes.numpy()] = graph.type_starts[number] + found
        if len(new := nodes[torch.from_numpy(found < 0)]):
            ids, rows = small.ids_at(new), new - small.graph.start_of(name)
            within[new.numpy()] = counts[number] + np.arange(len(new))
            places = [place_among(old.ids_of(name), text) for text in ids.to_pylist()]
            order[new.numpy()] = graph.type_starts[number] + np.array(places) - 0.5
            added = _node_features(small, small_type, rows, old)
            if name in embedded:
                added = replace(added, embedding_rows=torch.from_numpy(embedded[name].find(ids)))
            features[number] = extended(features[number], added)
            keys = small.graph.node_key[new].numpy()
            new_nodes[number] = NewNodes(ids, keys, part.listed.get(name))
            if (time := old.times[number]) is not None:
                times[number] = stacked(time, small.time_of(name, new))  # type: ignore[arg-type]
            counts[number] += len(new)

    tables, edge_ids = _tables_with(old, {table.name: table for table in small.edge_tables})
    starts = offsets(np.array(counts))
    new_edges = _placed_edges(old, small, starts[types] + within, order, edge_ids)
    runs = replace(
        overlay.runs,
        nodes=GrownRanges(overlay.runs.nodes.starts, starts),
        edge_ids=GrownRanges(overlay.runs.edge_ids.starts, edge_id_starts(tables)),
        new=new_edges,
    )
    edge_counts = graph.edge_counts + np.bincount(
        new_edges.relation, minlength=len(graph.relations)
    )
    return replace(
        overlay,
        graph=replace(
            overlay.graph, node_counts=tuple(counts), edge_counts=tuple(edge_counts.tolist())
        ),
        features=tuple(features),
        times=tuple(times),
        edge_tables=tables,
        last_time=max((t for t in (old.last_time, small.last_time) if t is not None), default=None),
        keys=_keys_with(old, small),
        runs=runs,
        new_nodes=tuple(new_nodes),
    )


def _keys_with(old: Dataset, small: Dataset) -> tuple[tuple[str, pa.Array, pa.Array], ...]:
    keys = {name: (values, ids) for name, values, ids in old.keys}
    for name, values, ids in small.keys:
        if len(values):
            before, owners = keys[name]
            keys[name] = pa.concat_arrays([before, values]), pa.concat_arrays([owners, ids])
    return tuple((name, *columns) for name, columns in keys.items())


def _node_features(small: Dataset, number: int, rows: torch.Tensor, old: Dataset) -> Features:
    """In the form of the old ones, with zeros for any degrees."""
    name = small.graph.node_types[number]
    like = old.features[old.graph.node_types.index(name)]
    if like.dense is not None and like.dense.dtype == torch.float16:
        only = tuple(f if at == number else Features() for at, f in enumerate(small.features))
        small = with_feature_dtype(replace(small, features=only), "float16")
    features = rows_of(small.features[number], rows)
    if like.dense is None or not like.has_degrees:
        return features
    dense = like.dense.new_zeros(len(rows), like.dense.shape[1])
    if features.dense is not None:
        width = dense.shape[1] - sum(r.dst == name for r in old.graph.relations)
        dense[:, :width] = features.dense[:, :width]
    return replace(features, dense=dense)


def _tables_with(
    old: Dataset, added: Mapping[str, EdgeTable]
) -> tuple[tuple[EdgeTable, ...], np.ndarray]:
    """The edge tables, and the id in those of each edge id of the `added` ones."""
    tables, ids, start = [], [np.empty(0, np.int64)], 0
    for table in old.edge_tables:
        new = added.get(table.name, EdgeTable(table.name, (), 0, 0, Features()))
        features = extended(table.features, new.features)
        tables.append(replace(table, start=start, count=table.count + new.count, features=features))
        ids.append(start + table.count + np.arange(new.count))
        start += tables[-1].count
    return tuple(tables), np.concatenate(ids)


def _placed_edges(
    old: Dataset, small: Dataset, numbers: np.ndarray, order: np.ndarray, edge_ids: np.ndarray
) -> NewEdges:
    """`numbers` and `order` are those of the nodes of `small`."""
    known = {relation: number for number, relation in enumerate(old.graph.relations)}
    src, small_relation, dst = small.graph.edge_list().numpy()
    edges = small.graph.edges_at(dst, np.arange(len(dst)))
    relation = np.array([known[r] for r in small.graph.relations], np.int64)[small_relation]
    parts = relation, order[dst], order[src], edges.time
    found = [_place(old.graph, *edge) for edge in zip(*(p.tolist() for p in parts), strict=True)]
    start, position, end, shares_time = np.array(found, np.int64).reshape(-1, 4).T
    is_copy = np.zeros(len(dst), bool)
    if len(rows := np.flatnonzero(position < end)):
        keys = _tie_keys(small, rows)
        is_copy[rows] = np.array([r in old.symmetric for r in old.graph.relations])[relation[rows]]
        if (keys != _tie_keys(old, position[rows]))[is_copy[rows]].any():
            raise ChangesOldRows  # A symmetric edge is kept once.
        position[rows] = _after_ties(old, keys, position[rows], end[rows])
    new = NewEdges(
        numbers[dst],
        relation,
        numbers[src],
        edges.time,
        edges.weight,
        edge_ids[edges.edge_id],
        start,
        position,
        shares_time > 0,
    )
    rows = np.lexsort((new.relation, new.dst))
    return new.take(rows[~is_copy[rows]])


def _place(
    graph: Graph, relation: int, dst: float, source: float, time: float
) -> tuple[int, int, int, bool]:
    """Where a new edge's run starts, the range of old edges in it with the same time and source,
    and whether any has its time. A run is sorted by time, source, weight and content."""
    first, last = (0, 0) if dst % 1 else graph.run_ptr.numpy()[int(dst) : int(dst) + 2]
    run, end = _equal_range(graph.run_relation, relation, first, last)
    if run == end:
        return 0, 0, 0, False
    low, high = start, _ = graph.edge_ptr.numpy()[run : run + 2]
    low, high = _equal_range(graph.time, time, low, high)
    return start, *_equal_range(graph.source, source, low, high), low < high


def _equal_range(
    ascending: torch.Tensor | None, value: float, low: int, high: int
) -> tuple[int, int]:
    if ascending is None:
        return low, high
    values = ascending.numpy()
    return bisect_left(values, value, low, high), bisect_right(values, value, low, high)


def _tie_keys(dataset: Dataset, positions: np.ndarray) -> np.ndarray:
    """The weight and the content of some edges. Prefix sums have rounded the weights."""
    edges = dataset.graph.edges_at(positions, positions)
    keys = np.zeros(len(positions), [("weight", np.float32), ("content", np.uint64)])
    keys["weight"] = edges.weight
    for table in dataset.edge_tables:
        rows = edges.edge_id - table.start
        if (here := (rows >= 0) & (rows < table.count)).any():
            features = rows_of(table.features, torch.from_numpy(rows[here]))
            if (content := content_keys(features, int(here.sum()))) is not None:
                keys["content"][here] = content
    return keys


def _after_ties(old: Dataset, keys: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """`bisect_right` by `_tie_keys`, for all edges at once. It changes `low` and `high`."""
    while len(rows := np.flatnonzero(low < high)):
        middle = (low[rows] + high[rows]) // 2
        new, found = keys[rows], _tie_keys(old, middle)
        same_weight = new["weight"] == found["weight"]
        before = np.where(
            same_weight, new["content"] < found["content"], new["weight"] < found["weight"]
        )
        high[rows[before]], low[rows[~before]] = middle[before], middle[~before] + 1
    return low
