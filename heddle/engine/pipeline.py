"""A model with the data that feeds it."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from heddle.data.batch import Batch, EdgeInputs, fetch_inputs, send_block
from heddle.data.blocks import Sample
from heddle.data.dataset import Dataset
from heddle.data.edge_inputs import EdgeFetcher
from heddle.data.feature_tables import PlacedFeatures
from heddle.data.graph import Graph
from heddle.data.known_labels import HiddenLabels, KnownLabels, LabelTable
from heddle.data.placement import Placement
from heddle.data.pool import PooledSample
from heddle.data.sampler import NeighborSampler
from heddle.data.transfer import map_tensors, send
from heddle.engine.footprint import LayerCost, layer_costs
from heddle.engine.memory import JobMemory, MemoryEstimate
from heddle.features.history import History
from heddle.models.base import ModelShape
from heddle.models.gnn import Gnn
from heddle.ops.keys import stream_key
from heddle.runtime.ranks import ALONE, Ranks
from heddle.settings import Settings

ON_HOST = Placement()


@dataclass(frozen=True)
class _TrainingSample(Sample):
    hidden: HiddenLabels


@dataclass(frozen=True)
class Pipeline:
    """`dataset` and `label_table` stay on the host. The rest is where `placement` says.

    Build one with `of`. To swap one of its parts, use `dataclasses.replace`.
    """

    settings: Settings
    dataset: Dataset
    shape: ModelShape
    model: Gnn
    placement: Placement
    ranks: Ranks
    costs: tuple[LayerCost, ...]  # Of each layer. Inference sizes its chunks by them.
    known: KnownLabels | None  # With `model.label_input`.
    sharded: bool  # Whether each rank holds only a slice of the learned tables.
    features: tuple[PlacedFeatures, ...]
    sampler: NeighborSampler
    edges: EdgeFetcher | None
    history: History | None
    label_table: LabelTable | None

    @classmethod
    def of(
        cls,
        settings: Settings,
        dataset: Dataset,
        shape: ModelShape,
        model: Gnn,
        placement: Placement = ON_HOST,
        ranks: Ranks = ALONE,
        costs: tuple[LayerCost, ...] = (),
        known: KnownLabels | None = None,
        sharded: bool = False,
    ) -> Self:
        """Put the graph, the features and the labels on their devices."""
        labels = LabelTable.of(known, dataset) if known else None
        features = tuple(map(placement.place_features, dataset.features))
        return cls(
            *(settings, dataset, shape, model, placement, ranks, costs, known, sharded),
            features=with_labels(features, labels and labels.to(placement.graph)),
            sampler=make_sampler(settings, model, placement.place_graph(dataset.graph), known),
            edges=edge_fetcher(dataset, shape, model, placement),
            history=_history(dataset, shape),
            label_table=labels,
        )

    @staticmethod
    def estimate_memory(
        settings: Settings,
        dataset: Dataset,
        shape: ModelShape,
        model: Gnn,
        known: KnownLabels | None,
        seeds: int | None,
    ) -> tuple[tuple[LayerCost, ...], MemoryEstimate]:
        """Its `costs` and the whole job's needs, before it is built. `model` may be on the meta
        device. `seeds` is the most that one step has, or None where the model only predicts."""
        costs = layer_costs(model, dataset.graph.node_counts)
        if known:
            of_labels = known.edge_bytes(dataset.graph.node_counts[known.node_type])
            costs = replace(costs[0], edge=costs[0].edge + of_labels), *costs[1:]
        sampler = make_sampler(settings, model, dataset.graph, known)
        return costs, JobMemory(settings, dataset, shape, model, costs, sampler).estimate(seeds)

    @property
    def placed_labels(self) -> LabelTable | None:
        """`label_table` beside the graph, with the labels that are hidden at present."""
        return self.label_table and self.features[self.label_table.node_type].labels

    def on(self, dataset: Dataset, history: History | None = None) -> Self:
        """The same model and nodes, with other edges or features. What has not changed stays where
        it is. `history` saves building one, where the caller knows that the events are the same."""
        pairs = zip(dataset.features, self.dataset.features, self.features, strict=True)
        features = tuple(
            placed if new is old else self.placement.place_features(new)
            for new, old, placed in pairs
        )
        sampler, shape = self.sampler, self.shape
        if dataset.graph is not self.dataset.graph:
            graph = self.placement.place_graph(dataset.graph)
            sampler = make_sampler(self.settings, self.model, graph, self.known)
        return replace(
            self,
            dataset=dataset,
            features=with_labels(features, self.placed_labels),
            sampler=sampler,
            edges=edge_fetcher(dataset, shape, self.model, self.placement),
            history=history or _history(dataset, shape),
        )

    def without_fold(self, fold: int) -> Self:
        """The same model, with one fold of the training labels hidden."""
        labels = self.placed_labels and self.placed_labels.without_folds([fold])
        return replace(self, features=with_labels(self.features, labels))

    def seed_time(self, seeds: Tensor, time: Tensor | None) -> Tensor | None:
        """A timed model needs one. It is the data's last where the task gives none."""
        if time is None and self.history:
            return torch.full((len(seeds),), self.dataset.last_time or 0.0, dtype=torch.float64)
        return time

    def sample(
        self,
        seeds: Tensor,
        step: int,
        time: Tensor | None = None,
        exclude: Tensor | HiddenLabels | None = None,
    ) -> Sample:
        time = self.seed_time(seeds, time)
        if isinstance(exclude, HiddenLabels):
            return _TrainingSample(**vars(self.sampler.sample(seeds, step, time)), hidden=exclude)
        return self.sampler.sample(seeds, step, time, exclude)

    def _labels_for(self, sample: Sample) -> LabelTable | None:
        """A training step hides its items' labels, and any other sample the folds of its seeds."""
        labels = self.placed_labels
        if labels is None or self.label_table is None:
            return None
        if isinstance(sample, _TrainingSample):
            return labels.without_items(sample.hidden.items)
        folds = self.label_table.folds_of(sample.seeds, sample.seed_time)
        return labels.without_folds(folds[folds >= 0].unique().tolist())

    def fetch(self, sample: Sample, step: int) -> Batch:
        device, history = self.placement.compute, None
        features = with_labels(self.features, self._labels_for(sample))
        inputs, first = fetch_inputs(sample.blocks[0], features, self.model.needs, device)
        edge_inputs: tuple[EdgeInputs | None, ...]
        if isinstance(sample, PooledSample):
            edge_inputs, history = sample.edge_inputs, sample.history
        else:
            edge_inputs = tuple(
                self.edges(block) if self.edges else None for block in sample.blocks
            )
            if self.history and sample.seed_time is not None:
                found = self.history(sample.seeds, sample.seed_time)
                history = map_tensors(found, lambda part: send(part, device))
        return Batch(
            inputs,
            (first, *(send_block(block, device) for block in sample.blocks[1:])),
            edge_inputs,
            history,
            send(sample.seed_rows, device),
            stream_key("dropout", self.settings.seed, step * self.ranks.size + self.ranks.rank),
            sample,
        )

    def batch(
        self,
        seeds: Tensor,
        step: int,
        time: Tensor | None = None,
        exclude: Tensor | HiddenLabels | None = None,
    ) -> Batch:
        return self.fetch(self.sample(seeds, step, time, exclude), step)


def with_labels(
    features: tuple[PlacedFeatures, ...], labels: LabelTable | None
) -> tuple[PlacedFeatures, ...]:
    if labels is None:
        return features
    return tuple(
        replace(placed, labels=labels) if number == labels.node_type else placed
        for number, placed in enumerate(features)
    )


def _history(dataset: Dataset, shape: ModelShape) -> History | None:
    return History.open(dataset, shape.history) if shape.history else None


def edge_fetcher(
    dataset: Dataset, shape: ModelShape, model: Gnn, placement: Placement
) -> EdgeFetcher | None:
    if model.edges is None or shape.edges is None:
        return None
    return EdgeFetcher(dataset, shape.edges, placement, model.needs)


def make_sampler(
    settings: Settings, model: Gnn, graph: Graph, known: KnownLabels | None
) -> NeighborSampler:
    timed_labels = known is not None and known.known_at is not None
    if timed_labels and graph.time is None:  # So that each row of a sample keeps its seed's time.
        always = graph.source.new_full(graph.source.shape, -math.inf, dtype=torch.float64)
        graph = replace(graph, time=always)
    fanouts, needs = settings.sampler.for_layers(len(model.layers)), model.needs
    return NeighborSampler(
        graph,
        fanouts if needs.uses_edges else [0] * len(fanouts),
        scope=settings.sampler.fanout_scope,
        strategy=settings.sampler.strategy,
        oldest_first=needs.ordered,
        by_relation=needs.by_relation,
        with_edges=model.edges is not None or timed_labels,
        seed=settings.seed,
    )
