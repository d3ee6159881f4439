"""From a reader's result to a data set: reverses, the CSC, and inputs that depend on degrees."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from heddle.data.dataset import (
    Dataset,
    EdgeTable,
    EdgeTarget,
    Examples,
    Features,
    RawGraph,
    RawNodes,
)
from heddle.data.graph import LATE, Edges, Graph, Relation, build_graph
from heddle.data.mapped import first_not_finite, join_columns
from heddle.dataset.ordering import in_id_order, node_keys
from heddle.ops.segments import segment_ids
from heddle.questions import audits
from heddle.questions.known import with_known_labels
from heddle.questions.question import make_examples
from heddle.runtime import pieces
from heddle.runtime.errors import HeddleError, suggest


def assemble(
    raw: RawGraph,
    drop: Sequence[str] = (),
    symmetric: Sequence[str] = (),
    split_seed: int = 0,
) -> Dataset:
    """`drop` and `symmetric` name relations, as `data.drop_relations` and `data.symmetric` do.

    Nodes are numbered in the order of their ids, and get hashes of those as keys. With the reading
    `node_order: file` they keep their order, and their positions take the place of keys.
    """
    keys, file_order = None, dict[str, Tensor]()
    if raw.readings.get("node_order") != "file":
        raw, file_order = in_id_order(raw)
        keys = node_keys(raw.nodes)
    dropped = find_relations(raw.edges, drop, "data.drop_relations")
    refuse_unsafe(raw, dropped)
    both_ways = (raw.symmetric | find_relations(raw.edges, symmetric, "data.symmetric")) - dropped
    tables = edge_tables_of(raw)
    starts = {relation: table.start for table in tables for relation in table.relations}
    placed = {r: placed_edges(raw, r, starts.get(r)) for r in sorted(raw.edges) if r not in dropped}
    notes, warnings, target = list(raw.notes), list(raw.warnings), raw.target
    examples, placed = make_examples(raw, placed, both_ways, split_seed, keys, notes)
    if examples and examples.time is not None and target and (known := target.known_at) is not None:
        if examples.input_rows is not None:
            known = known[examples.input_rows - starts[examples.relations[0]]]
        examples = with_known_labels(examples, known, notes)
    if examples and examples.input_rows is not None and target and target.weight is not None:
        rows = examples.input_rows - starts[examples.relations[0]]
        examples = replace(examples, weight=target.weight[rows])
    by_type = dict(sorted(audits.without_future_degrees(examples, raw, warnings).items()))
    edges = in_both_directions(raw, placed, both_ways, bool(keys))
    graph = build_graph({name: nodes.count for name, nodes in raw.nodes.items()}, edges)
    if keys:
        in_order = np.concatenate([keys[name] for name in graph.node_types])
        graph = replace(graph, node_key=torch.from_numpy(in_order.view(np.int64)))

    if examples:
        examples = _on_graph(examples, graph, raw, starts)
        warnings += audits.isolated_nodes(examples, graph)
    last_time = last_time_of(raw, edges)
    if examples and last_time is not None and not (raw.readings.get("known") or {}).get("static"):
        warnings += audits.ignored_times(examples, warnings)
    # The graph may hold the held-out edges too, which `min_degree` must not count.
    until = target.rule.valid if isinstance(target, EdgeTarget) and target.horizon else None
    if examples and examples.rolling:
        until = np.nextafter(examples.held_out_from, -np.inf)
    return Dataset(
        graph,
        tuple(_features(graph, name, nodes, until) for name, nodes in by_type.items()),
        tuple(nodes.ids for nodes in by_type.values()),
        tuple(nodes.time for nodes in by_type.values()),
        examples,
        tuple(sorted(both_ways)),
        raw.encoders,
        tuple(notes),
        tuple(warnings),
        tables,
        raw.readings,
        tuple(file_order.get(name) for name in by_type),
        last_time,
        keys=raw.keys,
    )


def refuse_unsafe(raw: RawGraph, dropped: Collection[Relation] = ()) -> None:
    for relation in sorted(raw.unsafe.keys() & raw.edges.keys() - {*dropped}):
        raise HeddleError(raw.unsafe[relation])


def in_both_directions(
    raw: RawGraph, placed: dict[Relation, Edges], symmetric: Collection[Relation], by_weight: bool
) -> dict[Relation, Edges]:
    """As the graph holds them. `by_weight` keeps the heaviest copy of a symmetric edge."""
    edges: dict[Relation, Edges] = {}
    for relation, pairs in placed.items():
        if relation in symmetric:
            pairs = _symmetrised(relation, _heaviest_first(pairs) if by_weight else pairs)
        edges[relation] = pairs.as_known()
        if relation not in symmetric and relation not in raw.mirrored:
            edges[relation.flipped()] = pairs.flipped().as_known()
    return edges


def edge_tables_of(raw: RawGraph) -> tuple[EdgeTable, ...]:
    tables, start = [], 0
    for name, table in sorted(raw.edge_tables.items()):
        features = Features(
            table.dense, table.tokens, history_columns=table.history_columns, dates=table.dates
        )
        parts = table.relations, start, table.count, features, table.entry, table.known
        tables.append(EdgeTable(name, *parts))
        start += table.count
    return tuple(tables)


def _on_graph(
    examples: Examples, graph: Graph, raw: RawGraph, starts: dict[Relation, int]
) -> Examples:
    """Numbered as in the graph, and pairs with their own features."""
    if examples.node_type is not None:
        return replace(examples, subjects=examples.subjects + graph.start_of(examples.node_type))
    src, relation, dst = examples.subjects.numpy()
    subjects = graph.number_edges(examples.relations, relation, src, dst)
    inputs = next((t.pair_features for t in raw.edge_tables.values() if t.pair_features), None)
    if inputs is None or examples.input_rows is None:
        return replace(examples, subjects=subjects, input_rows=None)
    rows = examples.input_rows - starts[examples.relations[0]]
    return replace(examples, subjects=subjects, inputs=inputs, input_rows=rows)


def last_time_of(raw: RawGraph, edges: dict[Relation, Edges]) -> float | None:
    late = raw.late_relations  # A delay may reach far past the end of the data.
    times: list[Any] = [e.time for r, e in edges.items() if not {r, r.flipped()} & late]
    times += [nodes.time for nodes in raw.nodes.values()]
    last = max((float(t.max()) for t in times if t is not None and len(t)), default=-np.inf)
    return last if np.isfinite(last) else None


def with_feature_dtype(dataset: Dataset, dtype: str) -> Dataset:
    """Fixed features in float16, if `data.feature_dtype` asks for that."""
    if dtype == "auto":
        return dataset
    stored = []
    for name, features in zip(dataset.graph.node_types, dataset.features, strict=True):
        if (dense := features.dense) is not None:
            dense = in_float16(dense, name, partial(dataset.ids_of, name))
        stored.append(replace(features, dense=dense))
    return replace(dataset, features=tuple(stored))


def in_float16(dense: Tensor, node_type: str, ids: Callable[[], pa.Array]) -> Tensor:
    dense = join_columns([dense.numpy()], len(dense), np.float16)
    if (row := first_not_finite(dense.numpy())) is not None:
        raise HeddleError(
            f"data.feature_dtype=float16: {node_type} '{ids()[row]}' has a value "
            "beyond 65,504, the most that float16 holds. Scale it, or leave this key out."
        )
    return dense


def placed_edges(raw: RawGraph, relation: Relation, first_id: int | None) -> Edges:
    """A relation's edges with their ids, and the times from which they exist."""
    edges = raw.edges[relation]
    if edges.row is not None:
        row = None if first_id is None else pieces.spilled(edges.row.astype(np.int64) + first_id)
        edges = replace(edges, row=row)
    time = raw.edge_times(relation)
    return replace(edges, time=None if time is None else pieces.spilled(time))


def goes_by(relation: Relation, name: str) -> bool:
    """By its own name, by `src__name__dst`, or as `name:value` from a table of many relations.
    Late columns go by the name of their table too."""
    triple = f"{relation.src}__{relation.name}__{relation.dst}"
    return name in (relation.name, triple) or relation.name.startswith((f"{name}:", name + LATE))


def find_relations(
    relations: Collection[Relation], names: Sequence[str], key: str
) -> set[Relation]:
    found: set[Relation] = set()
    for name in names:
        matches = {r for r in relations if goes_by(r, name)}
        if not matches:
            known = sorted({relation.name for relation in relations})
            raise HeddleError(f"{key}: the graph has no relation '{name}'. {suggest(name, known)}")
        found |= matches
    return found


def _heaviest_first(edges: Edges) -> Edges:
    return edges if edges.weight is None else edges.take((-edges.weight).argsort(kind="stable"))


def _symmetrised(relation: Relation, edges: Edges) -> Edges:
    """The first copy of each pair in each direction, whether the data lists one or both."""
    if relation.src != relation.dst:
        raise HeddleError(f"{relation} cannot be symmetric: its two ends have different types.")
    if edges.known is not None:
        edges = replace(edges, time=edges.known.max(axis=1), known=None)
    both = edges.take(np.tile(np.arange(len(edges)), 2))
    src, dst = np.concatenate([edges.src, edges.dst]), np.concatenate([edges.dst, edges.src])
    keys = [src.astype(np.int64) * (int(src.max(initial=0)) + 1) + dst]
    keys += [] if both.time is None else [both.time]  # At another time, a pair is another edge.
    order = np.lexsort(keys) if len(keys) > 1 else keys[0].argsort(kind="stable")
    first = np.ones(len(order), bool)
    first[1:] = np.any([key[order[1:]] != key[order[:-1]] for key in keys], axis=0)
    return replace(both, src=src, dst=dst).take(order[first])


def _features(graph: Graph, name: str, nodes: RawNodes, until: float | None) -> Features:
    """`min_degree` counts the edges up to `until`."""
    dense, rows, num_embeddings = nodes.dense, None, 0
    if nodes.degrees:
        degrees = _log_degrees(graph, name, nodes.count)
        dense = join_columns([t.numpy() for t in (dense, degrees) if t is not None], nodes.count)
    if nodes.embedding_min_degree is not None:
        if nodes.embedding_min_degree and until is not None and graph.time is not None:
            graph = graph.keeping(graph.time <= until)
        degree = graph.in_degree(torch.arange(nodes.count) + graph.start_of(name))
        chosen = degree >= nodes.embedding_min_degree
        rows = torch.where(chosen, chosen.cumsum(0) - 1, -1).int()
        num_embeddings = int(chosen.sum())
    if dense is None and nodes.tokens is None and rows is None:
        # With a constant input, the mere presence of such a neighbour still says something.
        dense = torch.ones(nodes.count, 1)
    extras = nodes.degrees, nodes.history_columns, nodes.dates
    return Features(dense, nodes.tokens, rows, num_embeddings, *extras)


def without_edges(dataset: Dataset, edges: Tensor) -> Dataset:
    """Without any copy of `[3, edges]` or of their reverses, and with degrees counted again."""
    graph = dataset.graph

    def pairs(of: Tensor) -> Tensor:
        return of[0] * graph.num_nodes + of[2]

    gone, known = graph.with_reverses(edges), graph.edge_list()
    kept = torch.ones(known.shape[1], dtype=torch.bool)
    for relation in gone[1].unique():
        rows = (known[1] == relation).nonzero().squeeze(1)
        kept[rows] = ~torch.isin(pairs(known[:, rows]), pairs(gone[:, gone[1] == relation]))
    graph, features = graph.keeping(kept), list(dataset.features)
    for number, (name, inputs) in enumerate(zip(graph.node_types, dataset.features, strict=True)):
        if inputs.has_degrees and inputs.dense is not None:
            dense = inputs.dense.numpy()
            degrees = _log_degrees(graph, name, len(dense)).numpy()
            parts = [dense[:, : dense.shape[1] - degrees.shape[1]], degrees]
            recounted = join_columns(parts, len(dense), dense.dtype.type)
            features[number] = replace(inputs, dense=recounted)
    return replace(dataset, graph=graph, features=tuple(features))


def _log_degrees(graph: Graph, name: str, count: int) -> Tensor:
    """log(1 + degree), with a column for each relation that reaches the type."""
    reaches = torch.tensor([relation.dst == name for relation in graph.relations], dtype=torch.bool)
    start = graph.start_of(name)
    run_ptr = graph.run_ptr[start : start + count + 1]
    first, last = int(run_ptr[0]), int(run_ptr[-1])
    columns = (reaches.cumsum(0) - 1)[graph.run_relation[first:last]]
    degrees = torch.zeros(count, int(reaches.sum()))
    lengths = graph.edge_ptr[first : last + 1].diff()
    degrees[segment_ids(run_ptr, last - first), columns] = lengths.float().log1p()
    return degrees
