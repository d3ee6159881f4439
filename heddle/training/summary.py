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
    own = [(n, r) for r, n in zip(graph.relations, graph.edge_counts, strict=True) if not r.reverse]
    relations = [f"  {relation}: {count:,} edges" for count, relation in sorted(own, reverse=True)]
    return [
        f"Graph: {graph.num_nodes:,} nodes, {sum(n for n, _ in own):,} edges in {len(own):,} "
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
