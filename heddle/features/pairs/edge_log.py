"""All edges of a graph in order of time, and the lists of them that pair features read."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from heddle.data.dataset import Dataset
from heddle.data.hashing import mix
from heddle.data.merged_runs import spans
from heddle.data.overlay import Overlay
from heddle.ops.cpu.pairs import EdgeLists, decayed_counts, group_order


class Lists(NamedTuple):
    by_source: EdgeLists
    by_target: EdgeLists  # With a list for each relation.
    by_relation: EdgeLists


@dataclass(frozen=True)
class EdgeLog:
    """Edges of one time lie in the order of a hash of their ids, so that neither the order of the
    rows nor the numbers of the nodes decide which are the latest."""

    source: np.ndarray
    relation: np.ndarray
    target: np.ndarray
    time: np.ndarray
    keys: np.ndarray  # As `Graph.node_key`.
    num_relations: int

    @staticmethod
    def of(dataset: Dataset) -> "EdgeLog":
        graph = dataset.graph
        source, relation, target = graph.edge_list().numpy()
        time = np.full(len(source), -np.inf) if graph.time is None else graph.time.numpy()
        keys = np.arange(graph.num_nodes) if graph.node_key is None else graph.node_key.numpy()
        return EdgeLog(source, relation, target, time, keys, len(graph.relations))._sorted_from(0)

    def with_new_rows(self, overlay: Overlay) -> "EdgeLog":
        """Only the edges from the earliest new one on are sorted again."""
        new, renumbered = overlay.runs.new, overlay.runs.nodes.from_old
        merged = EdgeLog(
            np.r_[renumbered(self.source), new.source],
            np.r_[self.relation, new.relation],
            np.r_[renumbered(self.target), new.dst],
            np.r_[self.time, new.time],
            overlay.keys_at(np.arange(overlay.graph.num_nodes)),
            self.num_relations,
        )
        return merged._sorted_from(int(self.time.searchsorted(new.time.min(initial=np.inf))))

    def _sorted_from(self, start: int) -> "EdgeLog":
        edges = self.source, self.relation, self.target, self.time
        source, relation, target, time = (part[start:] for part in edges)
        keys = self.keys.view(np.uint64)
        order = np.lexsort((mix(keys[source] + mix(keys[target] + relation.view(np.uint64))), time))
        parts: list[np.ndarray] = [np.r_[part[:start], part[start:][order]] for part in edges]
        return EdgeLog(parts[0], parts[1], parts[2], parts[3], self.keys, self.num_relations)

    def lists(self, lives: np.ndarray) -> Lists:
        nodes = len(self.keys)

        def laid_out(ptr: np.ndarray, order: np.ndarray, lists: np.ndarray) -> EdgeLists:
            time = self.time[order]
            sums = decayed_counts(lists, time[: len(lists)], lives)
            relation = self.relation[order].astype(np.int32)
            return EdgeLists(ptr, order, self.target[order], relation, time, sums)

        ptr, order = group_order(self.source, nodes)
        by_source = laid_out(ptr, order, self.source[order])
        ptr, order = group_order(self.relation, self.num_relations)
        by_relation = laid_out(ptr, order, order[:0])
        ptr, within = group_order(by_relation.target, nodes)
        order = order[within]
        runs = self.target[order] * self.num_relations + self.relation[order]
        return Lists(by_source, laid_out(ptr, order, runs), by_relation)


def edges_between(
    by_source: EdgeLists, sources: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The position of a pair, and the place in `by_source` of each edge that joins it."""
    distinct = np.unique(sources)
    first = by_source.ptr[distinct]
    owner, places = spans(first, by_source.ptr[distinct + 1] - first)
    nodes = len(by_source.ptr)
    keys = distinct[owner] * nodes + by_source.target[places]
    order, wanted = keys.argsort(kind="stable"), sources * nodes + targets
    low, high = (keys[order].searchsorted(wanted, side) for side in ("left", "right"))
    pair, found = spans(low, high - low)
    return pair, places[order[found]]
