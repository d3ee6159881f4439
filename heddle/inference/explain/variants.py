"""Many variants of one prediction's view, as one small graph that the model runs on in one pass.

A variant gets its own copy of only the nodes that its changes reach, and shares the others. The
graph goes through the ordinary pipeline, so this needs nothing from a layer.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from heddle.data.batch import Needs
from heddle.data.blocks import Block, Sample
from heddle.data.dataset import Dataset, Features
from heddle.data.graph import Graph
from heddle.data.known_labels import LabelTable
from heddle.data.merged_runs import spans
from heddle.data.sampler import NeighborSampler
from heddle.features.inputs import NamedInput
from heddle.inference.explain.changes import Cut, EdgeCell, NodeCell, Variant, with_blanks
from heddle.inference.explain.labels import LABEL, labels_on
from heddle.inference.explain.view import View, Wires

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
        for wires in (*view.layers, view.events):
            touched = (wires.src, nodes), (wires.edge, self.cuts), (wires.row, rows)
            reached = [self._reached(wires.dst, *pair) for pair in touched]
            nodes = np.unique(np.concatenate([nodes, *reached]))
        self.nodes = np.union1d(np.arange(len(view.nodes)) * count, nodes)
        self.rows = np.union1d(np.arange(len(view.rows)) * count, rows)
        self.seeds = self._find(self.nodes, view.seeds[:, None], np.arange(count))

    def _reached(self, dst: np.ndarray, things: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """The keys of the destinations of the wires whose thing has one of `keys`."""
        wires = np.flatnonzero(np.isin(things, keys // self.count))
        wires = wires[things[wires].argsort()]
        found, owners = _matches(things[wires], keys // self.count)
        return dst[wires[found]] * self.count + keys[owners] % self.count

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
        return sum(int(copies[own.dst].sum()) for own in (*self.view.layers, self.view.events))

    def labels(self, real: LabelTable, graph: Graph) -> LabelTable:
        keys = [key for key, column in self.node_blanks if column.state.get("type") == LABEL]
        nodes = self.view.nodes[self.nodes // self.count]
        return labels_on(real, graph, nodes, self.nodes.searchsorted(keys).tolist())

    def dataset(self, real: Dataset, graph: Graph) -> Dataset:
        """`graph` is the one that was sampled. The result's has the edges that history sums."""
        nodes = self.view.nodes[self.nodes // self.count]
        by_type = pairwise(nodes.searchsorted(graph.type_starts))
        features = [
            _part(own, nodes - start, slice(*span), self.nodes, self.node_blanks)
            for own, start, span in zip(real.features, graph.type_starts, by_type, strict=False)
        ]
        rows, tables = self.view.rows[self.rows // self.count], []
        for table in real.edge_tables:
            first, last = rows.searchsorted([table.start, table.start + table.count]).tolist()
            own = _part(
                table.features, rows - table.start, slice(first, last), self.rows, self.row_blanks
            )
            tables.append(replace(table, start=first, count=last - first, features=own))
        counts = tuple(np.diff(nodes.searchsorted(graph.type_starts)).tolist())
        nothing = (None,) * len(counts)
        return replace(
            real,
            graph=self._graph(replace(graph, node_counts=counts), self.view.events),
            features=tuple(features),
            edge_tables=tuple(tables),
            ids=nothing,
            times=nothing,
            file_order=nothing,
            examples=None,
        )

    def _graph(self, like: Graph, wires: Wires) -> Graph:
        entries, dst = _matches(wires.dst, self.nodes // self.count)
        variant = (self.nodes % self.count)[dst]
        kept = ~np.isin(wires.edge[entries] * self.count + variant, self.cuts)
        entries, dst, variant = entries[kept], dst[kept], variant[kept]
        relation = wires.relation[entries]
        runs = np.flatnonzero(np.diff(dst, prepend=-1) | np.diff(relation, prepend=-1))
        return Graph(
            like.node_types,
            like.node_counts,
            like.relations,
            tuple(np.bincount(relation, minlength=len(like.relations)).tolist()),
            torch.from_numpy(dst[runs].searchsorted(np.arange(len(self.nodes) + 1))),
            torch.from_numpy(relation[runs]).int(),
            torch.from_numpy(np.append(runs, len(dst))),
            torch.from_numpy(self._find(self.nodes, wires.src[entries], variant)).int(),
            None if like.time is None else torch.from_numpy(wires.time[entries]),
            None,
            torch.from_numpy(self._find(self.rows, wires.row[entries], variant)).int(),
        )

    def sample(self, graph: Graph, time: float | None, needs: Needs, with_edges: bool) -> Sample:
        """Each layer takes all of its wires, so that no variant draws other neighbours.

        `graph` is that of `dataset`.
        """

        def times(count: int) -> Tensor | None:
            has_time = time is not None and graph.time is not None
            return torch.full((count,), time or 0.0, dtype=torch.float64) if has_time else None

        seeds = torch.from_numpy(self.seeds.ravel())
        nodes, seed_rows = seeds.unique(return_inverse=True)
        blocks: list[Block] = []
        for wires in reversed(self.view.layers):
            if blocks:
                bags, ids = zip(*(own.deduplicated() for own in blocks[0].bags), strict=True)
                blocks[0] = replace(blocks[0], bags=bags)
                nodes = torch.cat(list(map(torch.add, ids, graph.type_starts)))
            sampler = NeighborSampler(
                self._graph(graph, wires),
                [-1],
                by_relation=needs.by_relation,
                oldest_first=needs.ordered,
                with_edges=with_edges,
            )
            blocks.insert(0, sampler.hop(nodes, -1, row_time=times(len(nodes))))
        return Sample(tuple(blocks), seed_rows.int(), graph.type_starts, seeds, times(len(seeds)))


def _matches(ascending: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each position that holds one of `wanted`, and which of them it is."""
    first = ascending.searchsorted(wanted)
    owners, positions = spans(first, ascending.searchsorted(wanted, side="right") - first)
    return positions, owners


def _part(
    features: Features, rows: np.ndarray, span: slice, keys: np.ndarray, blanks: Blanks
) -> Features:
    """The features of the keys in `span`, which are those of one table."""
    places = keys.searchsorted([key for key, _ in blanks]).tolist()
    own = [
        (at - span.start, column)
        for at, (_, column) in zip(places, blanks, strict=True)
        if span.start <= at < span.stop
    ]
    return with_blanks(features, rows[span], own)
