"""A made-up provider. test_providers.py only adds this folder to those of the providers."""

from dataclasses import dataclass

import numpy as np
import torch

from heddle.data.graph import Relation
from heddle.features.provider import ColumnRecord, Provider
from heddle.features.providers.event_statistics import timed_relations

WINDOW = 2.0


@dataclass(frozen=True)
class DistinctNeighbours(Provider):
    kind = "distinct_neighbours"

    relation: Relation
    window: float

    @classmethod
    def fit(cls, joins, node_type):
        relations = timed_relations(joins.dataset.graph, node_type)
        return [cls(joins.unit, relation, WINDOW) for relation in sorted(relations)]

    @property
    def columns(self):
        return [ColumnRecord("distinct neighbours", (self.relation,), self.window)]

    def open(self, dataset):
        graph = dataset.graph

        def read(nodes, time):
            ids = torch.from_numpy(nodes + graph.start_of(self.relation.dst))
            edges = dataset.edges_into(graph.relations.index(self.relation), ids)
            age = time[edges.row] - edges.time
            inside = (age >= 0) & (age < self.window * self.unit)
            pairs = np.unique(np.stack([edges.row, edges.source])[:, inside], axis=1)
            return np.bincount(pairs[0], minlength=len(nodes))[:, None]

        return read
