"""From a reader's result to a data set: reverses, the CSC, and inputs that depend on degrees."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from heddle.data.dataset import Dataset, Features, RawGraph, RawNodes
from heddle.data.graph import Edges, Graph, Relation, build_graph
from heddle.errors import HeddleError, suggest
from heddle.ops.segments import segment_ids


def assemble(raw: RawGraph, drop: Sequence[str] = (), symmetric: Sequence[str] = ()) -> Dataset:
    """`drop` and `symmetric` name relations, as `data.drop_relations` and `data.symmetric` do."""
    dropped = find_relations(raw.edges, drop, "data.drop_relations")
    both_ways = raw.symmetric | find_relations(raw.edges, symmetric, "data.symmetric")
    edges: dict[Relation, Edges] = {}
    for relation, pairs in raw.edges.items():
        if relation in dropped:
            continue
        edges[relation] = _symmetrised(relation, pairs) if relation in both_ways else pairs
        if relation not in both_ways and relation not in raw.mirrored:
            edges[relation.flipped()] = pairs.flipped()
    graph = build_graph({name: nodes.count for name, nodes in raw.nodes.items()}, edges)
    return Dataset(
        graph,
        tuple(_features(graph, name, raw.nodes[name]) for name in graph.node_types),
        tuple(raw.nodes[name].ids for name in graph.node_types),
        raw.target,
        tuple(sorted(both_ways - dropped)),
        raw.encoders,
        raw.notes,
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
    src, dst = np.concatenate([edges.src, edges.dst]), np.concatenate([edges.dst, edges.src])
    span = int(src.max(initial=0)) + 1
    keys = src.astype(np.int64) * span + dst
    keys.sort()
    return Edges(*np.divmod(keys[np.diff(keys, prepend=-1) > 0], span))


def _features(graph: Graph, name: str, nodes: RawNodes) -> Features:
    dense, rows, num_embeddings = nodes.dense, None, 0
    if nodes.degrees:
        degrees = _log_degrees(graph, name, nodes.count)
        dense = degrees if dense is None else torch.cat([dense, degrees], dim=1)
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
