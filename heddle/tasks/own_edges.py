"""Hiding a listed pair's own edge from that pair alone, so that the list changes no score."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from heddle.data.dataset import Dataset
from heddle.data.graph import Relation
from heddle.data.overlay import Overlay
from heddle.tasks.base import Embed
from heddle.tasks.edges import under_all

log = logging.getLogger(__name__)

MANY = 1000


class OwnEdges:
    """A pair that the graph joins already is scored without its edges of the `relations`.

    With `by_relation`, only an edge of the pair's own relation counts as joining it.
    """

    def __init__(self, dataset: Dataset, relations: Sequence[Relation], by_relation: bool) -> None:
        numbers = {relation: at for at, relation in enumerate(dataset.graph.relations)}
        self.relations = torch.tensor([numbers[relation] for relation in relations])
        self.dataset, self.by_relation = dataset, by_relation

    def views(self, embed: Embed, edges: Tensor) -> Iterator[tuple[Tensor, Embed]]:
        """Positions among `[3, edges]`, each group with the model on the graph that it sees."""
        if not len(self.relations) or not (is_joined := self._joined(edges)).any():
            yield torch.arange(edges.shape[1]), embed
            return
        if not is_joined.all():
            yield (~is_joined).nonzero()[:, 0], embed
        rows = is_joined.nonzero()[:, 0]
        keys, order = (edges[0, rows] * self.dataset.graph.num_nodes + edges[2, rows]).sort()
        sizes = keys.unique_consecutive(return_counts=True)[1].tolist()
        if len(sizes) > MANY:
            log.warning(
                "Note: %s pairs are in the graph, and each takes a pass without its own edge.",
                f"{len(sizes):,}",
            )
        for group in rows[order].split(sizes):
            yield group, embed.without(under_all(edges[:, group[:1]], self.relations))

    def _joined(self, edges: Tensor) -> Tensor:
        graph, (src, relation, dst) = self.dataset.graph, edges.numpy()
        overlay = self.dataset if isinstance(self.dataset, Overlay) else Overlay.of(self.dataset)
        kinds = len(graph.relations) if self.by_relation else 1
        nodes, place = np.unique(dst, return_inverse=True)
        runs = overlay.runs.runs_of(nodes)
        runs = runs.take(np.isin(runs.relation, self.relations.numpy()))
        found = overlay.runs.all_edges(runs)
        known = (found.row * kinds + runs.relation.repeat(runs.length) % kinds) * graph.num_nodes
        asked = (place * kinds + relation % kinds) * graph.num_nodes + src
        return torch.from_numpy(np.isin(asked, known + found.source))
