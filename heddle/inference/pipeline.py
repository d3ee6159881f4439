"""A model with the data that feeds it. Training and prediction both assemble it here."""

import logging
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from heddle.data.batch import Batch, fetch_inputs, send_block
from heddle.data.blocks import Sample
from heddle.data.dataset import Dataset
from heddle.data.edge_inputs import EdgeFetcher
from heddle.data.feature_tables import PlacedFeatures
from heddle.data.graph import Graph
from heddle.data.history import History
from heddle.data.placement import Placement
from heddle.data.sampler import NeighborSampler
from heddle.data.transfer import map_tensors, send
from heddle.inference.devices import choose_matmul, choose_placement
from heddle.inference.footprint import LayerCost, layer_costs
from heddle.inference.memory import ADVICE, estimate_memory
from heddle.models.base import ModelShape
from heddle.models.embedding import place_module
from heddle.models.gnn import Gnn
from heddle.models.registry import build_model
from heddle.ops.keys import stream_key
from heddle.runtime.errors import HeddleError
from heddle.runtime.ranks import ALONE, Ranks
from heddle.settings import Settings
from heddle.tasks.base import Job

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pipeline:
    """`dataset` stays on the host, for the tasks. The rest is where `placement` says."""

    settings: Settings
    dataset: Dataset
    shape: ModelShape
    model: Gnn
    placement: Placement = field(default_factory=Placement)
    ranks: Ranks = ALONE
    costs: tuple[LayerCost, ...] = ()  # Of each layer. Inference sizes its chunks by them.

    @cached_property
    def features(self) -> tuple[PlacedFeatures, ...]:
        return tuple(map(self.placement.place_features, self.dataset.features))

    @cached_property
    def sampler(self) -> NeighborSampler:
        return _sampler(self.settings, self.model, self.placement.place_graph(self.dataset.graph))

    @cached_property
    def edges(self) -> EdgeFetcher | None:
        if self.model.edges is None or self.shape.edges is None:
            return None
        each_edge = self.model.needs.each_edge
        return EdgeFetcher(self.dataset, self.shape.edges, self.placement, each_edge)

    @cached_property
    def history(self) -> History | None:
        return History(self.dataset, self.shape.history) if self.shape.history else None

    def prepared(self) -> "Pipeline":
        """With all parts on their devices, before a loader's thread or stream reads them."""
        _ = self.features, self.sampler, self.edges, self.history
        return self

    def on(self, dataset: Dataset) -> "Pipeline":
        """The same model on other edges. Features that have not changed stay where they are."""
        other = replace(self, dataset=dataset)
        pairs = zip(dataset.features, self.dataset.features, self.features, strict=True)
        vars(other)["features"] = tuple(
            placed if new is old else self.placement.place_features(new)
            for new, old, placed in pairs
        )
        return other

    def seed_time(self, seeds: Tensor, time: Tensor | None) -> Tensor | None:
        """A timed model needs one. It is the data's last where the task gives none."""
        if time is None and self.history:
            return torch.full((len(seeds),), self.dataset.last_time or 0.0, dtype=torch.float64)
        return time

    def sample(
        self, seeds: Tensor, step: int, time: Tensor | None = None, exclude: Tensor | None = None
    ) -> Sample:
        return self.sampler.sample(seeds, step, self.seed_time(seeds, time), exclude)

    def fetch(self, sample: Sample, step: int) -> Batch:
        device, history = self.placement.compute, None
        inputs, first = fetch_inputs(sample.blocks[0], self.features, self.model.needs, device)
        if self.history and sample.seed_time is not None:
            found = self.history(sample.seeds, sample.seed_time)
            history = map_tensors(found, lambda part: send(part, device))
        return Batch(
            inputs,
            (first, *(send_block(block, device) for block in sample.blocks[1:])),
            tuple(self.edges(block) if self.edges else None for block in sample.blocks),
            history,
            send(sample.seed_rows, device),
            stream_key("dropout", self.settings.seed, step * self.ranks.size + self.ranks.rank),
            sample,
        )

    def batch(
        self, seeds: Tensor, step: int, time: Tensor | None = None, exclude: Tensor | None = None
    ) -> Batch:
        return self.fetch(self.sample(seeds, step, time, exclude), step)


def _sampler(settings: Settings, model: Gnn, graph: Graph) -> NeighborSampler:
    fanouts, needs = settings.sampler.for_layers(len(model.layers)), model.needs
    return NeighborSampler(
        graph,
        fanouts if needs.uses_edges else [0] * len(fanouts),
        scope=settings.sampler.fanout_scope,
        strategy=settings.sampler.strategy,
        oldest_first=needs.ordered,
        by_relation=needs.by_relation,
        with_edges=model.edges is not None,
        seed=settings.seed,
    )


def job_of(settings: Settings, ranks: Ranks = ALONE) -> Job:
    return Job(
        settings.task,
        settings.model.hidden_channels,
        settings.sampler.batch_size,
        settings.seed,
        settings.data.split_seed,
        settings.trainer.metric,
        settings.model.is_timed,
        ranks,
    )


def assemble_pipeline(
    settings: Settings,
    dataset: Dataset,
    shape: ModelShape,
    seeds_per_step: int,
    ranks: Ranks = ALONE,
    weights: dict[str, Tensor] | None = None,
) -> Pipeline:
    """Refuse a job that cannot fit, choose its devices, and build its model: a new one to train, or
    with `weights` a trained one."""
    outline = _outline(settings, shape)
    costs = layer_costs(outline, dataset.graph.node_counts)
    sampler = _sampler(settings, outline, dataset.graph)
    seeds = seeds_per_step if weights is None else None
    estimate = estimate_memory(settings, dataset, shape, outline, costs, sampler, seeds)
    precision = settings.trainer.precision
    placement = choose_placement(settings.devices, estimate, precision, ranks)
    log.info(
        "Memory: about %s",
        replace(estimate, features=0) if placement.storage == "disk" else estimate,
    )
    backend = choose_matmul(settings.ops.segment_matmul, placement, precision)
    parameters = f"{sum(p.numel() for p in outline.parameters()):,}"
    log.info(
        "Model: %s with %s parameters; segment_matmul: %s", settings.model.kind, parameters, backend
    )
    # New weights are made on the host, so that every placement starts from the same ones.
    from_outline = weights is not None and not outline.foreign
    with torch.device("meta" if from_outline else "cpu"):
        model = build_model(settings.model, shape, backend)
    if weights is not None:
        try:
            model.load_state_dict(weights, assign=from_outline)
        except RuntimeError as error:
            raise HeddleError(f"The checkpoint's weights do not fit its model: {error}") from error
    place_module(model, placement.features, placement.compute)
    return Pipeline(settings, dataset, shape, model, placement, ranks, costs).prepared()


def _outline(settings: Settings, shape: ModelShape) -> Gnn:
    """The model without memory for its weights."""
    try:
        with torch.device("meta"):
            return build_model(settings.model, shape)
    except RuntimeError as error:
        if "overflow" not in str(error).lower():
            raise
        raise HeddleError(f"The model has too many weights to count. {ADVICE['layers']}") from error
