"""Inference on a loaded graph with some rows added or some edges removed, for one question."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from heddle.data.feature_tables import PlacedFeatures
from heddle.data.ids import IdIndex
from heddle.data.known_labels import LabelTable
from heddle.data.overlay import Overlay
from heddle.data.overlay_sampler import OverlaySampler
from heddle.data.placement import HOST
from heddle.data.stacked import patched, placed_with, stacked
from heddle.inference.layerwise import Inference
from heddle.inference.one_seed import OneSeed
from heddle.inference.pipeline import Pipeline, with_labels

FEW_EDGES = 1000  # To remove more than these, the graph is built again.


class LoadedInference(Inference):
    """That of a trained model, which answers many small questions."""

    @cached_property
    def _by_fold(self) -> dict[int, "LoadedInference"]:
        return {}

    def without_fold(self, fold: int) -> "LoadedInference":
        if fold not in self._by_fold:
            pipeline = self.pipeline.without_fold(fold)
            self._by_fold[fold] = LoadedInference(pipeline, remember=self.remember)
        return self._by_fold[fold]

    @cached_property
    def _one_seed(self) -> OneSeed | None:
        return OneSeed.of(self.pipeline)

    def in_spans(
        self, nodes: Tensor, *, hidden: bool = False, time: Tensor | None = None
    ) -> Iterator[tuple[slice, Tensor]]:
        if (out := self._of_one(nodes, hidden, time)) is not None:
            return iter([(slice(0, 1), out)])
        return super().in_spans(nodes, hidden=hidden, time=time)

    def __call__(
        self, nodes: Tensor, *, hidden: bool = False, time: Tensor | None = None
    ) -> Tensor:
        out = self._of_one(nodes, hidden, time)
        return super().__call__(nodes, hidden=hidden, time=time) if out is None else out

    def _of_one(self, nodes: Tensor, hidden: bool, time: Tensor | None) -> Tensor | None:
        if len(nodes) != 1 or self.graph.time is None or not self._one_seed:
            return None
        if (time := self.pipeline.seed_time(nodes, time)) is None:
            return None
        return self._one_seed(nodes.tolist()[0], time.tolist()[0], self._depth(hidden), hidden)

    @cached_property
    def _labelled_ids(self) -> IdIndex:
        return IdIndex(self.pipeline.known and self.pipeline.known.ids)

    def on(self, overlay: Overlay) -> "OverlaidInference":
        return OverlaidInference(_pipeline_on(self.pipeline, overlay, self._labelled_ids), self)

    def without(self, edges: Tensor) -> Inference:
        dataset, relations = self.pipeline.dataset, set(self.graph.relations)
        both_ways = all(r.flipped() in relations or r in dataset.symmetric for r in relations)
        if edges.shape[1] > FEW_EDGES or not (both_ways and dataset.by_id):
            return super().without(edges)
        overlay = Overlay.of(dataset).without(edges)
        return self.on(overlay) if len(overlay.touched) else self


class OverlaidInference(Inference):
    """It computes the rows that the overlay may change, and takes the others from `old`.

    It remembers nothing itself. Every relation must have a reverse, so that the nodes which a node
    reaches are those that reach it.
    """

    sampler: OverlaySampler

    def __init__(self, pipeline: Pipeline, old: LoadedInference) -> None:
        super().__init__(pipeline)
        self.old, self.overlay = old, self.sampler.overlay
        self._changed: list[np.ndarray] = []

    def without(self, edges: Tensor) -> Inference:
        return self.old.on(self.overlay.without(edges))

    def without_fold(self, fold: int) -> Inference:
        return OverlaidInference(self.pipeline.without_fold(fold), self.old.without_fold(fold))

    def _remembers(self, count: int) -> bool:
        return self.old.remember and count > 0

    def _chunks(self, nodes: Tensor, layer: int) -> tuple[Tensor, ...]:
        """Each node counts with its old edges."""
        if len(nodes) <= 1:
            return (nodes,)
        old = self._old_ids(nodes).clamp(min=0)
        return nodes.split(self._chunk_sizes(self.sampler.old_graph, old, layer))

    def _old_ids(self, nodes: Tensor) -> Tensor:
        return torch.from_numpy(self.overlay.runs.nodes.to_old(nodes.cpu().numpy())).to(nodes)

    def _from_remembered(self, nodes: Tensor, layer: int) -> Tensor:
        changed = self._may_change(nodes, layer)
        same = self._old_ids(nodes[~changed])
        table = self.old.table_with(same, layer)
        out, mask = torch.empty(len(nodes), table.shape[1]), changed.cpu()
        out[~mask] = table.index_select(0, same.to(table.device)).cpu()
        if mask.any():
            out[mask] = self._computed(nodes[changed], layer, HOST)
        return out

    def _as_features(self, nodes: Tensor, layer: int) -> tuple[PlacedFeatures, ...]:
        changed = self._may_change(nodes, layer)
        old = self.old._as_features(self._old_ids(nodes[~changed]), layer)
        if not changed.any():
            return old
        by_type = self.graph.split_by_type(nodes[changed])
        rows = self._computed(nodes[changed], layer, self.pipeline.placement.features)
        return tuple(map(patched, old, by_type, rows.split([len(ids) for ids in by_type])))

    def _may_change(self, nodes: Tensor, layer: int) -> Tensor:
        """Which of the nodes may have another row after this layer than they had."""
        ids, touched = nodes.cpu().numpy(), self.overlay.touched
        has_degrees = any(own.has_degrees for own in self.overlay.old.features)
        hops = (layer + has_degrees) * self.model.needs.uses_edges
        if hops and self._edge_count(ids) <= self._edge_count(touched):
            return torch.ones_like(nodes, dtype=torch.bool)  # That is less work than finding out.
        runs, self._changed = self.overlay.runs, self._changed or [touched]
        while len(self._changed) <= hops:
            last = self._changed[-1]
            self._changed.append(np.union1d(last, runs.all_edges(runs.runs_of(last)).source))
        return torch.from_numpy(np.isin(ids, self._changed[hops])).to(nodes.device)

    def _edge_count(self, nodes: np.ndarray) -> int:
        return int(self.overlay.runs.runs_of(nodes).length.sum())


def _pipeline_on(old: Pipeline, overlay: Overlay, labelled: IdIndex) -> Pipeline:
    """Its parts read the old one's, which stay where they are."""
    labels, placed = (_labels_on(table, overlay) for table in (old.label_table, old.placed_labels))
    # The labels are matched to the nodes again only if a new node is one that training labelled.
    if old.known and overlay.adds_any(overlay.graph.node_types[old.known.node_type], labelled):
        labels = LabelTable.of(old.known, overlay)
        placed = labels.to(old.placement.graph)
    features = (placed_with(own, *overlay.changed_inputs(n)) for n, own in enumerate(old.features))
    return replace(
        old,
        dataset=overlay,
        features=with_labels(tuple(features), placed),
        sampler=OverlaySampler(old.sampler, overlay),
        edges=old.edges and old.edges.overlaid(overlay),
        history=old.history and old.history.with_new_rows(overlay),
        label_table=labels,
    )


def _labels_on(table: LabelTable | None, overlay: Overlay) -> LabelTable | None:
    """The new nodes have none."""
    if table is None:
        return None
    ends = table.ptr[-1:].repeat(len(overlay.new_nodes[table.node_type].ids))
    start = overlay.graph.type_starts[table.node_type]
    return replace(table, start=start, ptr=stacked(table.ptr, ends))
