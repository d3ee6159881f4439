"""A model with the data that feeds it."""

from dataclasses import dataclass, replace

from torch import Tensor

from heddle.data.batch import Batch, make_batch
from heddle.data.dataset import Dataset, Features
from heddle.data.graph import Graph
from heddle.data.placement import Placement
from heddle.data.sampler import NeighborSampler, Sample
from heddle.models.embedding import place_module
from heddle.models.gnn import Gnn
from heddle.ops.keys import stream_key
from heddle.ranks import ALONE, Ranks
from heddle.settings import Settings


@dataclass(frozen=True)
class Pipeline:
    """`dataset` stays on the host, for the tasks. The rest is where `placement` says."""

    settings: Settings
    dataset: Dataset
    model: Gnn
    sampler: NeighborSampler
    features: tuple[Features, ...]
    placement: Placement
    ranks: Ranks

    @staticmethod
    def of(
        settings: Settings,
        dataset: Dataset,
        model: Gnn,
        placement: Placement = Placement(),  # noqa: B008 (it is frozen)
        ranks: Ranks = ALONE,
    ) -> "Pipeline":
        place_module(model, placement.features, placement.compute)
        sampler = _sampler(settings, placement.place_graph(dataset.graph), model)
        features = tuple(map(placement.place_features, dataset.features))
        return Pipeline(settings, dataset, model, sampler, features, placement, ranks)

    def on_graph(self, graph: Graph) -> "Pipeline":
        """The same model and features with other edges."""
        sampler = _sampler(self.settings, self.placement.place_graph(graph), self.model)
        return replace(self, dataset=replace(self.dataset, graph=graph), sampler=sampler)

    def batch(
        self, seeds: Tensor, step: int, time: Tensor | None = None, exclude: Tensor | None = None
    ) -> Batch:
        return self.fetch(self.sampler.sample(seeds, step, time, exclude), step)

    def fetch(self, sample: Sample, step: int) -> Batch:
        key = stream_key("dropout", self.settings.seed, step * self.ranks.size + self.ranks.rank)
        return make_batch(sample, self.features, self.model.batch_format, key, self.placement)


def _sampler(settings: Settings, graph: Graph, model: Gnn) -> NeighborSampler:
    fanouts = settings.sampler.for_layers(len(model.layers))
    return NeighborSampler(
        graph,
        fanouts if model.uses_edges else [0] * len(fanouts),
        scope=settings.sampler.fanout_scope,
        strategy=settings.sampler.strategy,
        oldest_first=model.sequential,
        by_relation=model.batch_format.by_relation,
        seed=settings.seed,
    )
