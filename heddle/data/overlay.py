"""A data set with new nodes and edges laid over it, for one question. The old one does not change.

New nodes come after the old ones of their type, and new rows after the old ones of their edge
table. Edges lie in the order that a graph built with them would have, so draws are the same.

It only answers lookups, for tasks and history. A model runs on a `Neighbourhood` of it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from heddle.data.dataset import Dataset, EdgeTable, Features
from heddle.data.graph import Graph, InEdges, Relation
from heddle.data.ids import IdIndex, take
from heddle.data.merged_runs import GrownRanges, MergedRuns, NewEdges
from heddle.data.stacked import rows_of
from heddle.ops.cpu.sampling import offsets

_NOTHING = torch.empty(0, dtype=torch.int64)


@dataclass(frozen=True)
class NewNodes:
    """Of one type. Those that its table lists come first, in its order."""

    ids: pa.Array
    keys: np.ndarray  # As `Graph.node_key`.
    listed: tuple[int, int] | None = None  # How many old and new nodes the table lists.


@dataclass(frozen=True)
class Overlay(Dataset):
    """Its `graph` numbers nodes and relations, but holds no edges: those are in `runs`. Its
    `features` and `edge_tables` can only have their rows looked up."""

    old: Dataset
    runs: MergedRuns
    new_nodes: tuple[NewNodes, ...]  # For each type.

    @staticmethod
    def of(old: Dataset) -> "Overlay":
        """With nothing new."""
        graph, none = old.graph, np.empty(0, np.int64)
        nodes, rows = np.array(graph.type_starts), edge_id_starts(old.edge_tables)
        runs = MergedRuns(
            graph, GrownRanges(nodes, nodes), GrownRanges(rows, rows), NewEdges.none(), none
        )
        nothing = NewNodes(pa.array([], pa.large_string()), none)
        parts = {field.name: getattr(old, field.name) for field in fields(Dataset)}
        parts["graph"] = _without_runs(graph)
        return Overlay(**parts, old=old, runs=runs, new_nodes=(nothing,) * len(graph.node_types))

    def without(self, edges: Tensor) -> "Overlay":
        """As `without_edges`."""
        return replace(self, runs=self.runs.without(self.graph.with_reverses(edges).numpy()))

    @cached_property
    def touched(self) -> np.ndarray:
        """The nodes that are new, or have gained or lost an edge, in ascending order."""
        return np.unique(np.concatenate([self._new, self.runs.new.dst, self.runs.shortened]))

    @cached_property
    def grown(self) -> set[Relation]:
        """The relations that have gained an edge."""
        return {self.graph.relations[number] for number in set(self.runs.new.relation.tolist())}

    @cached_property
    def _new(self) -> np.ndarray:
        by_type = zip(self.graph.type_starts[1:], self.new_nodes, strict=True)
        return np.concatenate([np.arange(end - len(new.ids), end) for end, new in by_type])

    def _new_ids(self, node_type: str) -> pa.Array:
        return self.new_nodes[self.graph.node_types.index(node_type)].ids

    def adds_any(self, node_type: str, ids: IdIndex) -> bool:
        return len(new := self._new_ids(node_type)) > 0 and bool((ids.find(new) >= 0).any())

    def ids_of(self, node_type: str) -> pa.Array:
        return pa.concat_arrays([self.old.ids_of(node_type), self._new_ids(node_type)])

    def find(self, node_type: str, ids: pa.Array, key: str | None = None) -> np.ndarray:
        ids = self.ids_by_key(key, ids) if key else ids
        found = self.old.find(node_type, ids)
        if (found >= 0).all():
            return found
        new = IdIndex(self._new_ids(node_type)).find(ids)
        return np.where(new < 0, found, new + len(self.old.ids_of(node_type)))

    def ids_at(self, nodes: Tensor) -> pa.Array:
        old = self.runs.nodes.to_old(nodes.numpy())
        found = take(self.old.all_ids, np.maximum(old, 0))
        if (old >= 0).all():
            return found
        new = pa.concat_arrays([nodes.ids for nodes in self.new_nodes])
        at = self._new.searchsorted(nodes.numpy()).clip(max=len(new) - 1)
        return pc.if_else(old < 0, new.take(at), found)

    def keys_at(self, nodes: np.ndarray) -> np.ndarray:
        """As `Graph.node_key`."""
        assert self.old.graph.node_key is not None
        keys = self.old.graph.node_key.numpy()[old := self.runs.nodes.to_old(nodes)]
        if np.count_nonzero(is_new := old < 0):
            new = np.concatenate([added.keys for added in self.new_nodes])
            keys[is_new] = new[self._new.searchsorted(nodes[is_new])]
        return keys

    def edges_into(self, relation: int, nodes: Tensor) -> InEdges:
        return self.runs.all_edges(self.runs.runs_of(nodes.numpy(), only=relation))

    def listed(self, node_type: str) -> Tensor:
        """Nodes that only edges name follow those of the table, in the order of their ids."""
        new = self.new_nodes[self.graph.node_types.index(node_type)]
        first = self.graph.start_of(node_type)
        old = self.old.listed(node_type) - self.old.graph.start_of(node_type) + first
        if new.listed is None:
            return old
        added, (a, b) = torch.arange(len(new.ids)) + first + len(old), new.listed
        rest = torch.cat([old[a:], added[b:]])
        order = pc.sort_indices(self.ids_at(rest)).to_numpy().astype(np.int64)
        return torch.cat([old[:a], added[:b], rest[order]])


def node_features(dataset: Dataset, node_type: int, nodes: np.ndarray) -> Features:
    """A copy of the rows of some global ids of one type. An overlay's degrees are counted again."""
    graph = dataset.graph
    ids = torch.from_numpy(nodes - graph.type_starts[node_type])
    features = rows_of(dataset.features[node_type], ids)
    if isinstance(dataset, Overlay) and features.has_degrees and features.dense is not None:
        touched = np.flatnonzero(np.isin(nodes, dataset.touched))
        runs = dataset.runs.runs_of(nodes[touched])
        reaches = np.array([r.dst == graph.node_types[node_type] for r in graph.relations])
        degrees = features.dense.numpy()[:, features.dense.shape[1] - reaches.sum() :]
        degrees[touched] = 0
        counts = torch.from_numpy(runs.length).float().log1p().numpy()
        degrees[touched[runs.row], reaches.cumsum()[runs.relation] - 1] = counts
    return features


def edge_id_starts(tables: Sequence[EdgeTable]) -> np.ndarray:
    return offsets(np.array([table.count for table in tables], int))


def _without_runs(graph: Graph) -> Graph:
    """Its arrays are empty, so that code which should read an overlay's `runs` fails at once."""
    parts = {field.name: getattr(graph, field.name) for field in fields(graph)}
    emptied: dict[str, Any] = {k: _NOTHING for k, v in parts.items() if isinstance(v, Tensor)}
    return Graph(**parts | emptied)
