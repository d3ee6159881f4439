"""An estimate of a job's memory, made before anything large is allocated."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from heddle.data.dataset import Dataset
from heddle.host import size
from heddle.models.embedding import dense_parameters, learned_tables
from heddle.settings import Settings


@dataclass(frozen=True)
class MemoryEstimate:
    """In bytes."""

    graph: int
    features: int
    tables: int  # Learned tables, with Adam's two moments.
    layers: int  # With their gradients and moments.
    batch: int

    @property
    def total(self) -> int:
        return self.graph + self.features + self.tables + self.layers + self.batch

    def for_prediction(self) -> "MemoryEstimate":
        """Without gradients and moments."""
        return replace(self, tables=self.tables // 3, layers=self.layers // 4)

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {size(value)}" for name, value in vars(self).items())
        return f"{size(self.total)} ({parts})"


def estimate_memory(
    settings: Settings, dataset: Dataset, model: nn.Module, seeds: int
) -> MemoryEstimate:
    """`model` may be on the meta device. `seeds` is the most that one step has."""
    graph = dataset.graph
    fixed = [f.dense for f in dataset.features if f.dense is not None]
    tokens = [f.tokens for f in dataset.features if f.tokens is not None]
    tables = learned_tables(model)
    width = max(
        [settings.model.hidden_channels, *(t.shape[1] for t in fixed), *(t.width for t in tables)]
    )
    return MemoryEstimate(
        graph=sum(t.nbytes for t in vars(graph).values() if isinstance(t, torch.Tensor)),
        features=sum(t.nbytes for t in fixed)
        + sum(t.ptr.nbytes + 2 * t.tokens.nbytes for t in tokens),
        tables=3 * sum(table.nbytes for table in tables),
        layers=4 * sum(p.nbytes for p in dense_parameters(model)),
        batch=_batch_bytes(settings, dataset, seeds, width),
    )


def _batch_bytes(settings: Settings, dataset: Dataset, seeds: int, width: int) -> int:
    graph, target = dataset.graph, dataset.examples
    scores_links = settings.task.kind == "unsupervised" or (
        target is not None and not target.labels
    )
    if graph.num_nodes == 0:
        return 0
    some = torch.from_numpy(np.linspace(0, graph.num_nodes - 1, 4096).astype(np.int64))
    degrees = graph.in_degree(some).double()
    runs = (graph.run_ptr[some + 1] - graph.run_ptr[some]).double()
    # A neighbour is met in proportion to its degree.
    chance = (degrees + 1e-9) / (degrees + 1e-9).sum()
    nodes, total = float(seeds), 0.0
    for fanout in settings.sampler.for_layers(settings.model.num_layers):
        most = fanout * (runs if settings.sampler.fanout_scope == "relation" else runs.sign())
        drawn = degrees if fanout < 0 else degrees.minimum(most)
        edges = min(nodes * float(drawn @ chance), len(graph.source))
        bags = min(nodes * float(runs.minimum(drawn) @ chance), len(graph.run_relation))
        # A row for each bag and destination, in and out, and as many for the gradients.
        total += 24 * edges + 8 * (bags + nodes) * (width + settings.model.hidden_channels)
        nodes = min(nodes + edges, graph.num_nodes)
    if settings.task.negatives != "uniform" and scores_links:
        edges = min(settings.sampler.batch_size, seeds // 2)
        total += 13 * 2 * edges * max(seeds - 2 * edges, 2 * edges)  # Three score matrices, a mask.
    return int(total)


ADVICE = {
    "tables": "Lower model.embedding_channels, or in graph.yaml set `embedding: false` or "
    "`embedding: {min_degree: 5}` on the large node types.",
    "layers": "Lower model.hidden_channels, or share weights with model.num_bases.",
    "batch": "Lower sampler.batch_size, sampler.fanouts or "
    "model.hidden_channels; for links, use fewer negatives.",
    "pinned": "Use devices.features=cpu or disk, which the ranks share.",
}
