"""A model with the data that feeds it."""

from dataclasses import dataclass

from torch import Tensor

from heddle.data.batch import Batch, make_batch
from heddle.data.dataset import Dataset
from heddle.data.sampler import NeighborSampler, Sample
from heddle.models.gnn import Gnn
from heddle.ops.keys import stream_key
from heddle.settings import Settings


@dataclass(frozen=True)
class Pipeline:
    settings: Settings
    dataset: Dataset
    model: Gnn
    sampler: NeighborSampler

    @staticmethod
    def of(settings: Settings, dataset: Dataset, model: Gnn) -> "Pipeline":
        fanouts = settings.sampler.for_layers(len(model.layers))
        sampler = NeighborSampler(
            dataset.graph,
            fanouts if model.uses_edges else [0] * len(fanouts),
            scope=settings.sampler.fanout_scope,
            strategy=settings.sampler.strategy,
            oldest_first=model.sequential,
            by_relation=model.batch_format.by_relation,
            seed=settings.seed,
        )
        return Pipeline(settings, dataset, model, sampler)

    def batch(
        self, seeds: Tensor, step: int, time: Tensor | None = None, exclude: Tensor | None = None
    ) -> Batch:
        return self.fetch(self.sampler.sample(seeds, step, time, exclude), step)

    def fetch(self, sample: Sample, step: int) -> Batch:
        key = stream_key("dropout", self.settings.seed, step)
        return make_batch(sample, self.dataset.features, self.model.batch_format, key)
