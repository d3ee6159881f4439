"""Many variants of one prediction's view, as one neighbourhood that the model runs on in one pass.

A variant gets its own copy of only the nodes that its changes reach, and shares the others.
"""

from collections.abc import Sequence

import numpy as np

from heddle.data.dataset import Dataset
from heddle.data.merged_runs import spans
from heddle.engine.neighbourhood import EdgeList, Neighbourhood
from heddle.features.inputs import NamedInput
from heddle.predict.explain.changes import LABEL, Cut, EdgeCell, NodeCell, Variant, blank
from heddle.predict.explain.view import View

Blanks = list[tuple[int, NamedInput]]  # Keys, each with a column to take away.


class Variants:
    """A *key* is `thing * count + variant`, for a node, an edge or a row. Variant 0 changes
    nothing, and its things stand in for those that another variant has not copied."""

    def __init__(self, view: View, variants: Sequence[Variant]) -> None:
        self.view, self.count = view, len(variants)
        cuts, count = [np.empty(0, np.int64)], self.count
        self.node_blanks: Blanks = []
        self.row_blanks: Blanks = []
        for number, changes in enumerate(variants):
            for change in changes:
                if isinstance(change, Cut):
                    cuts.append(change.edges * count + number)
                elif isinstance(change, NodeCell):
                    self.node_blanks.append((change.node * count + number, change.column))
                elif isinstance(change, EdgeCell):
                    key = view.edges.row[change.edge] * count + number
                    self.row_blanks.append((key, change.column))
        self.cuts = np.concatenate(cuts)
        nodes, rows = (
            np.array([key for key, _ in blanks], np.int64)
            for blanks in (self.node_blanks, self.row_blanks)
        )
        lists = list(zip(view.lists, view.numbers, strict=True))
        # A change reaches a seed's history through as many events as its longest path has steps.
        for edges, numbers in [*lists, *lists[-1:] * (view.history.depth - 1)]:
            touched = (edges.src, nodes), (numbers, self.cuts), (edges.row, rows)
            reached = [self._reached(edges.dst, *pair) for pair in touched]
            nodes = np.unique(np.concatenate([nodes, *reached]))
        self.nodes = np.union1d(np.arange(len(view.nodes)) * count, nodes)
        self.rows = np.union1d(np.arange(len(view.rows)) * count, rows)

    def _reached(self, dst: np.ndarray, things: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """The keys of the destinations of the edges whose thing has one of `keys`."""
        edges = np.flatnonzero(np.isin(things, keys // self.count))
        edges = edges[things[edges].argsort()]
        found, owners = _matches(things[edges], keys // self.count)
        return dst[edges[found]] * self.count + keys[owners] % self.count

    def _find(self, keys: np.ndarray, things: np.ndarray, variant: np.ndarray) -> np.ndarray:
        """The position of a variant's copy of each thing, or else that of the shared one."""
        shared = keys % self.count == 0
        wanted = things * self.count + variant
        found = np.broadcast_to(np.flatnonzero(shared)[things], wanted.shape).copy()
        is_copied = np.zeros(shared.sum(), bool)
        is_copied[keys[~shared] // self.count] = True
        maybe = np.broadcast_to(is_copied[things], wanted.shape)
        at = keys.searchsorted(wanted[maybe]).clip(max=len(keys) - 1)
        found[maybe] = np.where(keys[at] == wanted[maybe], at, found[maybe])
        return found

    @property
    def num_edges(self) -> int:
        copies = np.bincount(self.nodes // self.count)
        return sum(int(copies[edges.dst].sum()) for edges in self.view.lists)

    def neighbourhood(self) -> Neighbourhood:
        """Without the edges that are cut. Its seeds are each variant's first, then each second."""
        view, nodes = self.view, self.nodes // self.count
        *layers, events = map(self._copied, view.lists, view.numbers)
        seeds = self._find(self.nodes, view.seeds[:, None], np.arange(self.count)).ravel()
        time = None if view.time is None else view.time[nodes]
        rows = view.rows[self.rows // self.count]
        return Neighbourhood(view.nodes[nodes], time, rows, seeds, layers, events)

    def _copied(self, edges: EdgeList, numbers: np.ndarray) -> EdgeList:
        entries, dst = _matches(edges.dst, self.nodes // self.count)
        variant = (self.nodes % self.count)[dst]
        kept = ~np.isin(numbers[entries] * self.count + variant, self.cuts)
        edges, variant = edges.take(entries[kept]), variant[kept]
        src = self._find(self.nodes, edges.src, variant)
        return edges._replace(src=src, dst=dst[kept], row=self._find(self.rows, edges.row, variant))

    def blank_cells(self, dataset: Dataset) -> None:
        """In the neighbourhood's own copy of the features."""
        for key, column in self.node_blanks:
            number = dataset.graph.type_of(node := int(self.nodes.searchsorted(key)))
            blank(dataset.features[number], node - dataset.graph.type_starts[number], column)
        for key, column in self.row_blanks:
            row = int(self.rows.searchsorted(key))
            table = next(t for t in dataset.edge_tables if t.start <= row < t.start + t.count)
            blank(table.features, row - table.start, column)

    def unlabelled(self) -> list[int]:
        keys = [key for key, column in self.node_blanks if column.state.get("type") == LABEL]
        return self.nodes.searchsorted(keys).tolist()


def _matches(ascending: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each position that holds one of `wanted`, and which of them it is."""
    first = ascending.searchsorted(wanted)
    owners, positions = spans(first, ascending.searchsorted(wanted, side="right") - first)
    return positions, owners
