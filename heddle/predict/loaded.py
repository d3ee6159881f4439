"""Inference for a loaded run: on its graph as it is, or with rows added or edges removed."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from heddle.data.ids import IdIndex
from heddle.data.known_labels import LabelTable
from heddle.data.merged_runs import Draw
from heddle.data.overlay import Overlay
from heddle.data.placement import HOST
from heddle.engine.layerwise import Inference, collect, run_layer
from heddle.engine.neighbourhood import Neighbourhood, numbered
from heddle.engine.pipeline import Pipeline
from heddle.predict.few_seeds import MOST_SEEDS, FewSeeds

FEW_EDGES = 1000  # To remove more than these, the graph is built again.


class _FewSeedsFirst(Inference):
    """It takes the short path wherever that serves."""

    few_seeds: FewSeeds | None
    _draws: Callable[[int, bool], list[Draw]]

    def in_spans(
        self, nodes: Tensor, *, hidden: bool = False, time: Tensor | None = None
    ) -> Iterator[tuple[slice, Tensor]]:
        if (out := self._of_few_timed(nodes, hidden, time)) is not None:
            return iter([(slice(0, out.shape[0]), out)])
        return super().in_spans(nodes, hidden=hidden, time=time)

    def __call__(
        self, nodes: Tensor, *, hidden: bool = False, time: Tensor | None = None
    ) -> Tensor:
        out = self._of_few_timed(nodes, hidden, time)
        return super().__call__(nodes, hidden=hidden, time=time) if out is None else out

    def on_device(self, nodes: Tensor, time: Tensor | None = None) -> Tensor:
        out = self._of_few_timed(nodes, False, time)
        return super().on_device(nodes, time) if out is None else out

    def _of_few_timed(self, nodes: Tensor, hidden: bool, time: Tensor | None) -> Tensor | None:
        if self.graph.time is None or (time := self.pipeline.seed_time(nodes, time)) is None:
            return None
        return self._of_few(nodes, time, self._depth(hidden), hidden)

    def _of_few(
        self, nodes: Tensor, time: Tensor | None, depth: int, hidden: bool = False
    ) -> Tensor | None:
        if not (0 < nodes.shape[0] <= MOST_SEEDS and self.few_seeds):
            return None
        now = None if time is None else time.numpy().astype(np.float64)
        draws = self._draws(depth, time is not None)
        return self.few_seeds(self.pipeline, nodes.numpy().astype(np.int64), now, draws, hidden)


class LoadedInference(_FewSeedsFirst):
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
    def few_seeds(self) -> FewSeeds | None:  # type: ignore[override]
        return FewSeeds.of(self.pipeline)

    @cached_property
    def _draws(self) -> Callable[[int, bool], list[Draw]]:  # type: ignore[override]
        return cache(self.draws)

    def _computed(self, nodes: Tensor, layer: int, device: torch.device) -> Tensor:
        out = self._of_few(nodes, None, layer + 1)
        return super()._computed(nodes, layer, device) if out is None else out

    @cached_property
    def _labelled_ids(self) -> IdIndex:
        return IdIndex(self.pipeline.known and self.pipeline.known.ids)

    def on(self, overlay: Overlay) -> "EditedInference":
        old = self.pipeline
        labels, history = old.label_table, old.history and old.history.with_new_rows(overlay)
        if labels and old.known:
            labels = replace(labels, start=overlay.graph.type_starts[labels.node_type])
            if overlay.adds_any(overlay.graph.node_types[labels.node_type], self._labelled_ids):
                labels = LabelTable.of(old.known, overlay)  # A node of training has come back.
        edited = replace(old, dataset=overlay, history=history, label_table=labels)
        return EditedInference(edited, overlay, self)

    def without(self, edges: Tensor) -> Inference:
        dataset, relations = self.pipeline.dataset, set(self.graph.relations)
        both_ways = all(r.flipped() in relations or r in dataset.symmetric for r in relations)
        if edges.shape[1] > FEW_EDGES or not (both_ways and dataset.graph.node_key is not None):
            return super().without(edges)
        overlay = Overlay.of(dataset).without(edges)
        return self.on(overlay) if len(overlay.touched) else self


class EditedInference(_FewSeedsFirst):
    """Runs the model on neighbourhoods of an overlay. Its pipeline's sampler and placed features
    are still those of the loaded graph, so it never samples or fetches through them.

    Timed seeds take their whole neighbourhood. Other nodes go one layer at a time, and each row
    that the edits cannot change comes from `loaded`, so an untouched hub's edges are not read.
    Every relation must have a reverse, so that the nodes which a node reaches also reach it.
    """

    def __init__(self, pipeline: Pipeline, overlay: Overlay, loaded: LoadedInference) -> None:
        super().__init__(pipeline)
        self.overlay, self.loaded = overlay, loaded
        self.few_seeds, self._draws = loaded.few_seeds, loaded._draws

    @cached_property
    def _changed(self) -> list[np.ndarray]:
        """The nodes within 0, 1, ... hops of an edit, as far as they have been needed."""
        return [self.overlay.touched]

    def without(self, edges: Tensor) -> Inference:
        return self.loaded.on(self.overlay.without(edges))

    def without_fold(self, fold: int) -> Inference:
        pipeline = self.pipeline.without_fold(fold)
        return EditedInference(pipeline, self.overlay, self.loaded.without_fold(fold))

    def _timed_rows(self, nodes: Tensor, time: Tensor, depth: int, hidden: bool) -> Tensor:
        whole = self.pipeline
        around = Neighbourhood.extract(self.overlay, nodes, time, self.draws(depth, timed=True))
        history = whole.history(nodes, time) if whole.history else None
        small = around.pipeline(whole, around.dataset(whole))
        return self.model(around.batch(small, history), hidden)

    def _last_layer(
        self, nodes: Tensor, depth: int, device: torch.device
    ) -> Callable[[Tensor], Tensor]:
        return lambda some: self.rows_after(some, depth - 1)

    def rows_after(self, nodes: Tensor, layer: int) -> Tensor:
        if (out := self._of_few(nodes, None, layer + 1)) is not None:
            return out
        ids = nodes.cpu().numpy()
        changed = self._may_change(ids, layer)
        out = torch.empty(len(ids), self.model.layers[layer].shape.out_channels)
        if not changed.all():
            out[~changed] = self.loaded.rows_after(self._old_ids(ids[~changed]), layer)
        if changed.any():
            out[changed] = self._computed_again(ids[changed], layer)
        return out

    def _computed_again(self, nodes: np.ndarray, layer: int) -> Tensor:
        whole, draws = self.pipeline, self.draws(layer + 1, timed=False)[:1]
        # In sizing the chunks, each node counts with its old edges.
        sizes = [len(chunk) for chunk in self._chunks(self._old_ids(nodes).clamp(min=0), layer)]
        chunks = torch.from_numpy(nodes).split(sizes)

        @lru_cache(1)  # Most questions have one chunk, and then it is drawn only once.
        def extract(at: int) -> Neighbourhood:
            return Neighbourhood.extract(self.overlay, chunks[at], None, draws)

        if layer:  # The layer below is computed once for all chunks, which may share a hub.
            reached, places = numbered([extract(at).nodes for at in range(len(chunks))])
            below = self.rows_after(torch.from_numpy(reached), layer - 1)

        def rows(at: int) -> Tensor:
            around = extract(at)
            inputs = below.index_select(0, torch.from_numpy(places[at])) if layer else None
            small = around.pipeline(whole, around.dataset(whole, inputs))
            features = small.features
            if layer:  # Only the first layer reads labels.
                features = tuple(replace(placed, labels=None) for placed in features)
            return run_layer(small, layer, around.sample(small).blocks[0], features)

        return collect(whole, map(rows, range(len(chunks))), len(nodes), HOST)

    def _old_ids(self, nodes: np.ndarray) -> Tensor:
        return torch.from_numpy(self.overlay.runs.nodes.to_old(nodes)).to(self.graph.device)

    def _may_change(self, nodes: np.ndarray, layer: int) -> np.ndarray:
        """Which of the nodes may have another row after this layer than they had."""
        runs = self.overlay.runs
        has_degrees = any(features.has_degrees for features in self.overlay.features)
        hops = (layer + has_degrees) * self.model.needs.uses_edges
        if hops and self._edge_count(nodes) <= self._edge_count(self.overlay.touched):
            return np.ones(len(nodes), bool)  # That is less work than finding out.
        while len(self._changed) <= hops:
            last = self._changed[-1]
            self._changed.append(np.union1d(last, runs.all_edges(runs.runs_of(last)).source))
        return np.isin(nodes, self._changed[hops])

    def _edge_count(self, nodes: np.ndarray) -> int:
        return int(self.overlay.runs.runs_of(nodes).length.sum())
