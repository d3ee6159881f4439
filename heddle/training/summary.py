"""What the user reads before training starts."""

import torch

from heddle.data.dataset import Dataset, Features

MAX_LINES = 12


def describe_graph(dataset: Dataset) -> list[str]:
    graph = dataset.graph
    lonely = (graph.run_ptr.diff() == 0).split(list(graph.node_counts))
    types = [
        f"  {name}: {count:,} nodes, {int(torch.sum(isolated)):,} isolated; {_inputs(features)}"
        for name, count, isolated, features in zip(
            graph.node_types, graph.node_counts, lonely, dataset.features, strict=True
        )
    ]
    by_relation = zip(graph.edge_counts, graph.relations, strict=True)
    sizes = sorted(((count, r) for count, r in by_relation if not r.reverse), reverse=True)
    relations = [f"  {relation}: {count:,} edges" for count, relation in sizes]
    return [
        f"Graph: {graph.num_nodes:,} nodes, {sum(n for n, _ in sizes):,} edges in {len(sizes):,} "
        f"relations ({len(graph.relations):,} with reverses)",
        *_shortened(types),
        *_shortened(relations),
    ]


def _inputs(features: Features) -> str:
    parts = []
    if features.dense is not None:
        parts.append(f"{features.dense.shape[1]:,} fixed inputs")
    if features.tokens is not None:
        parts.append(f"{features.tokens.vocabulary_size:,} distinct tokens")
    if features.embedding_rows is not None:
        parts.append(f"{features.num_embeddings:,} learned embeddings")
    return ", ".join(parts)


def _shortened(lines: list[str]) -> list[str]:
    if len(lines) <= MAX_LINES:
        return lines
    return [*lines[: MAX_LINES - 1], f"  and {len(lines) - MAX_LINES + 1:,} more"]
