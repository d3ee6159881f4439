"""From a reader's result to a data set: reverses, the CSC, and inputs that depend on degrees."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from heddle.data.dataset import Dataset, EdgeChoice, Features, NodeTarget, RawGraph, RawNodes
from heddle.data.graph import Edges, Graph, Relation, build_graph
from heddle.data.holdout import hold_out
from heddle.data.mapped import first_not_finite, join_columns
from heddle.errors import HeddleError, suggest
from heddle.ops.segments import segment_ids


def assemble(
    raw: RawGraph, drop: Sequence[str] = (), symmetric: Sequence[str] = (), split_seed: int = 0
) -> Dataset:
    """`drop` and `symmetric` name relations, as `data.drop_relations` and `data.symmetric` do."""
    dropped = find_relations(raw.edges, drop, "data.drop_relations")
    both_ways = (raw.symmetric | find_relations(raw.edges, symmetric, "data.symmetric")) - dropped
    own = {r: _with_node_times(raw, r) for r in sorted(raw.edges) if r not in dropped}
    notes, held_out = list(raw.notes), None
    if isinstance(raw.target, EdgeChoice):
        held_out = hold_out(own, raw.target, both_ways, split_seed, notes)
        own = held_out.messages
    _refuse_future_degrees(raw)
    edges: dict[Relation, Edges] = {}
    for relation, pairs in own.items():
        edges[relation] = _symmetrised(relation, pairs) if relation in both_ways else pairs
        if relation not in both_ways and relation not in raw.mirrored:
            edges[relation.flipped()] = pairs.flipped()
    graph = build_graph({name: nodes.count for name, nodes in raw.nodes.items()}, edges)
    by_type = [raw.nodes[name] for name in graph.node_types]
    node_target = raw.target if isinstance(raw.target, NodeTarget) else None
    return Dataset(
        graph,
        tuple(_features(graph, name, raw.nodes[name]) for name in graph.node_types),
        tuple(nodes.ids for nodes in by_type),
        tuple(nodes.time for nodes in by_type),
        held_out.target(graph) if held_out else node_target,
        tuple(sorted(both_ways)),
        raw.encoders,
        tuple(notes),
    )


def with_feature_dtype(dataset: Dataset, dtype: str) -> Dataset:
    """Fixed features in float16, if `data.feature_dtype` asks for that."""
    if dtype == "auto":
        return dataset
    stored = []
    for name, features in zip(dataset.graph.node_types, dataset.features, strict=True):
        if (dense := features.dense) is not None:
            dense = join_columns([dense.numpy()], len(dense), np.float16)
            if (row := first_not_finite(dense.numpy())) is not None:
                raise HeddleError(
                    f"data.feature_dtype=float16: {name} '{dataset.ids_of(name)[row]}' has a value "
                    "beyond 65,504, the most that float16 holds. Scale it, or leave this key out."
                )
        stored.append(replace(features, dense=dense))
    return replace(dataset, features=tuple(stored))


def _with_node_times(raw: RawGraph, relation: Relation) -> Edges:
    """An edge exists no earlier than the nodes at its ends."""
    edges = raw.edges[relation]
    for name, ids in ((relation.src, edges.src), (relation.dst, edges.dst)):
        if (node_time := raw.nodes[name].time) is not None:
            time = node_time.numpy()[ids]
            edges = replace(
                edges, time=time if edges.time is None else np.maximum(time, edges.time)
            )
    return edges


def _refuse_future_degrees(raw: RawGraph) -> None:
    if isinstance(raw.target, NodeTarget) and raw.nodes[raw.target.node_type].time is not None:
        for name, nodes in raw.nodes.items():
            if nodes.degrees or nodes.embedding_min_degree:
                raise HeddleError(
                    f"nodes.{name}: `degrees` and `min_degree` count a node's edges of all times, "
                    f"which would show a timed {raw.target.node_type} its future. Remove them."
                )


def goes_by(relation: Relation, name: str) -> bool:
    """By its own name, by `src__name__dst`, or as `name:value` from a table of many relations."""
    triple = f"{relation.src}__{relation.name}__{relation.dst}"
    return name in (relation.name, triple) or relation.name.startswith(f"{name}:")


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


def _symmetrised(relation: Relation, edges: Edges) -> Edges:
    """Each pair once in each direction, whether the data lists one direction or both."""
    if relation.src != relation.dst:
        raise HeddleError(f"{relation} cannot be symmetric: its two ends have different types.")
    both = edges.take(np.tile(np.arange(len(edges)), 2))
    src, dst = np.concatenate([edges.src, edges.dst]), np.concatenate([edges.dst, edges.src])
    keys = [src.astype(np.int64) * (int(src.max(initial=0)) + 1) + dst]
    keys += [] if both.time is None else [both.time]  # At another time, a pair is another edge.
    order = np.lexsort(keys) if len(keys) > 1 else keys[0].argsort(kind="stable")
    first = np.ones(len(order), bool)
    first[1:] = np.any([key[order[1:]] != key[order[:-1]] for key in keys], axis=0)
    return replace(both, src=src, dst=dst).take(order[first])


def _features(graph: Graph, name: str, nodes: RawNodes) -> Features:
    dense, rows, num_embeddings = nodes.dense, None, 0
    if nodes.degrees:
        degrees = _log_degrees(graph, name, nodes.count)
        dense = join_columns([t.numpy() for t in (dense, degrees) if t is not None], nodes.count)
    if nodes.embedding_min_degree is not None:
        degree = graph.in_degree(torch.arange(nodes.count) + graph.start_of(name))
        chosen = degree >= nodes.embedding_min_degree
        rows = torch.where(chosen, chosen.cumsum(0) - 1, -1).int()
        num_embeddings = int(chosen.sum())
    if dense is None and nodes.tokens is None and rows is None:
        # With a constant input, the mere presence of such a neighbour still says something.
        dense = torch.ones(nodes.count, 1)
    return Features(dense, nodes.tokens, rows, num_embeddings, nodes.degrees)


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
