"""What the tasks on edges share: training items, exclusion, and the audit of a split."""

import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from heddle.data.dataset import SPLITS, TEST, TRAIN, Dataset, EdgeTarget
from heddle.data.graph import Graph
from heddle.tasks.base import ROWS_PER_TABLE, Embed


def just_before(time: Tensor) -> Tensor:
    """The latest time that a link at `time` may see: nothing from that moment on."""
    return torch.nextafter(time, time.new_tensor(-math.inf))


def reverse_numbers(dataset: Dataset) -> Tensor:
    """Each relation's reverse. A symmetric relation is its own."""
    numbers = {relation: number for number, relation in enumerate(dataset.graph.relations)}
    return torch.tensor([numbers.get(r.flipped(), number) for r, number in numbers.items()])


def with_reverses(edges: Tensor, reverses: Tensor) -> Tensor:
    return torch.cat([edges, torch.stack([edges[2], reverses[edges[1]], edges[0]])], dim=1)


def embedded_pairs(
    edges: Tensor, embed: Embed, time: Tensor | None
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Chunks of edges with the embeddings of their two ends: as they were just before each edge's
    time, or without times on the whole graph."""
    chunks = edges.split(ROWS_PER_TABLE, dim=1)
    if time is None:
        nodes, rows = edges[::2].unique(return_inverse=True)
        table = embed(nodes)
        for chunk, ends in zip(chunks, rows.split(ROWS_PER_TABLE, dim=1), strict=True):
            yield chunk, table[ends[0]], table[ends[1]]
        return
    for chunk, moment in zip(chunks, just_before(time).split(ROWS_PER_TABLE), strict=True):
        yield chunk, embed(chunk[0], time=moment), embed(chunk[2], time=moment)


def node_ids(dataset: Dataset) -> pa.ChunkedArray:
    """The user's id for each global id."""
    return pa.chunked_array([dataset.ids_of(name) for name in dataset.graph.node_types])


def edge_columns(
    dataset: Dataset, edges: Tensor, with_relation: bool = True
) -> dict[str, pa.Array]:
    ids, names = node_ids(dataset), pa.array([r.name for r in dataset.graph.relations])
    src, relation, dst = edges.numpy()
    columns = {"src": ids.take(src), "relation": names.take(relation), "dst": ids.take(dst)}
    return {k: v.cast(pa.string()) for k, v in columns.items() if with_relation or k != "relation"}


def type_range(graph: Graph, node_type: str) -> Tensor:
    number = graph.node_types.index(node_type)
    return torch.arange(*graph.type_starts[number : number + 2])


def audit(dataset: Dataset, target: EdgeTarget, protocol: str) -> Iterator[str]:
    """How much of the test split training has already met, and how much it cannot know."""
    graph, sizes = dataset.graph, target.split.bincount(minlength=len(SPLITS)).tolist()
    yield "Split: " + ", ".join(f"{sizes[i]:,} {SPLITS[i]}" for i in (1, 2, 3, 0)) + " edges"
    yield f"Protocol: {protocol}"
    src, _, dst = target.edges[:, target.split == TEST]
    if len(src) == 0:
        return
    # Under any relation of the graph, and not only those to predict.
    known_src, relation, known_dst = graph.edge_list()
    own = torch.tensor([not r.reverse for r in graph.relations])[relation]
    pairs = (known_src * graph.num_nodes + known_dst)[own].numpy()
    repeated, mirrored = (
        np.isin((a * graph.num_nodes + b).numpy(), pairs).sum() for a, b in ((src, dst), (dst, src))
    )
    seen = torch.zeros(graph.num_nodes, dtype=torch.bool)
    seen[target.edges[::2, target.split == TRAIN].flatten()] = True
    ends = torch.cat([src, dst]).unique()
    yield (
        f"Audit: of {len(src):,} test edges, {repeated:,} join a pair that training joins too, and "
        f"{mirrored:,} mirror one; {int((~seen[src] | ~seen[dst]).sum()):,} name one of "
        f"{int((~seen[ends]).sum()):,} nodes that no training edge names"
    )
