"""Edges as examples: their times, hashes and columns, and the audit of their split."""

import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from heddle.data.dataset import SPLITS, TEST, TRAIN, Dataset, Examples
from heddle.data.graph import Graph
from heddle.data.hashing import mix
from heddle.tasks.base import ids_column


def just_before(time: Tensor) -> Tensor:
    """The latest time that a link at `time` may see: nothing from that moment on."""
    return torch.nextafter(time, time.new_tensor(-math.inf))


def edge_hashes(graph: Graph, examples: Examples, rows: Tensor, timed: bool) -> Tensor:
    """Of the ends' keys, the relation unless that may be the label, and with `timed` the time."""
    assert graph.node_key is not None
    edges = examples.edges[:, rows]
    src, dst = graph.node_key[edges[::2]].numpy().view(np.uint64)
    keys = mix(src + np.where((graph.reverses[edges[1]] == edges[1]).numpy(), dst, mix(dst)))
    if examples.labels is None:
        keys = mix(keys + edges[1].numpy().astype(np.uint64))
    if timed and examples.time is not None:
        keys += mix((examples.time[rows] + 0.0).numpy().view(np.uint64))
    return torch.from_numpy(keys.view(np.int64))


def under_all(edges: Tensor, relations: Tensor) -> Tensor:
    """The pairs of `[3, edges]` under each of the relations."""
    return torch.stack(torch.broadcast_tensors(edges[0], relations[:, None], edges[2])).flatten(1)


def edge_columns(
    dataset: Dataset, edges: Tensor, with_relation: bool = True
) -> dict[str, pa.Array]:
    columns = {"src": ids_column(dataset, edges[0])}
    if with_relation:
        names = pa.array([r.name for r in dataset.graph.relations], pa.string())
        columns["relation"] = names.take(edges[1].numpy())
    return columns | {"dst": ids_column(dataset, edges[2])}


def audit(dataset: Dataset, examples: Examples, protocol: str) -> Iterator[str]:
    """How much of the test split training has already met, and how much it cannot know."""
    graph, sizes = dataset.graph, examples.split.bincount(minlength=len(SPLITS)).tolist()
    yield "Split: " + ", ".join(f"{sizes[i]:,} {SPLITS[i]}" for i in (1, 2, 3, 0)) + " edges"
    yield f"Protocol: {protocol}"
    src, _, dst = examples.edges[:, examples.split == TEST]
    if len(src) == 0:
        return
    # Under any relation of the graph, and not only those to predict.
    known_src, relation, known_dst = graph.edge_list()
    forward = torch.tensor([not r.reverse for r in graph.relations])[relation]
    if examples.rolling and graph.time is not None:
        forward &= graph.time < examples.held_out_from
    pairs = (known_src * graph.num_nodes + known_dst)[forward].numpy()
    repeated, mirrored = (
        np.isin((a * graph.num_nodes + b).numpy(), pairs).sum() for a, b in ((src, dst), (dst, src))
    )
    seen = torch.zeros(graph.num_nodes, dtype=torch.bool)
    seen[examples.edges[::2, examples.split == TRAIN].flatten()] = True
    ends = torch.cat([src, dst]).unique()
    yield (
        f"Audit: of {len(src):,} test edges, {repeated:,} join a pair that training joins too, and "
        f"{mirrored:,} mirror one; {int((~seen[src] | ~seen[dst]).sum()):,} name one of "
        f"{int((~seen[ends]).sum()):,} nodes that no training edge names"
    )
