"""From settings and data to a pipeline. Training and prediction both assemble it here."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from heddle.data.dataset import Dataset
from heddle.data.known_labels import KnownLabels, LabelTable
from heddle.engine.checkpoint import split_labels
from heddle.engine.devices import choose_matmul, choose_placement
from heddle.engine.out_of_memory import ADVICE
from heddle.engine.paths import PathPipeline, path_limits
from heddle.engine.pipeline import Pipeline
from heddle.engine.sharding import choose_holders
from heddle.models.base import ModelShape
from heddle.models.embedding import divided_among, place_module
from heddle.models.gnn import Gnn
from heddle.models.label_term import LabelShape
from heddle.models.outline import outlined
from heddle.models.registry import build_model
from heddle.runtime.errors import HeddleError
from heddle.runtime.ranks import ALONE, Ranks
from heddle.settings import Settings
from heddle.tasks.base import Job

log = logging.getLogger(__name__)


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
        settings.model.reads_labels,
        path_limits(settings),
        has_network=settings.model.has_network,
        pair_features=settings.model.pair_features,
        epoch_size=settings.sampler.epoch_size,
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
    weights, known = (None, None) if weights is None else split_labels(weights)
    if weights is None:
        known = KnownLabels.of(dataset) if settings.model.reads_labels else None
        for reason in settings.model.idle_options() if ranks.leads else ():
            log.warning("Note: %s", reason)
    if known:
        shape = replace(shape, labels=LabelShape(known.node_type, known.tokens.vocabulary_size))
    outline = _outline(settings, shape)
    kind = PathPipeline if path_limits(settings) else Pipeline
    seeds = seeds_per_step if weights is None else None
    costs, estimate = kind.estimate_memory(settings, dataset, shape, outline, known, seeds)
    holders, estimate = choose_holders(settings, estimate, ranks)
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
    with outlined() if from_outline else torch.device("cpu"), divided_among(holders):
        model = build_model(settings.model, shape, backend)
    if weights is not None:
        try:
            model.load_state_dict(weights, assign=from_outline)
        except RuntimeError as error:
            raise HeddleError(f"The checkpoint's weights do not fit its model: {error}") from error
    place_module(model, placement.features, placement.compute)
    pipeline = kind.of(
        settings, dataset, shape, model, placement, ranks, costs, known, holders.size > 1
    )
    if pipeline.label_table and weights is not None:
        log.warning("Note: %s", _stored_labels_note(pipeline.label_table))
    return pipeline


def _stored_labels_note(table: LabelTable) -> str:
    stored, found = len(table.groups), len(table.items)
    lost = f" {stored - found:,} of them are of ids that this data lacks." * (found < stored)
    return (
        f"model.label_input: the model reads the {stored:,} training labels stored with the run, "
        f"matched by id, and no label from this data.{lost}"
    )


def _outline(settings: Settings, shape: ModelShape) -> Gnn:
    """The model without memory for its weights."""
    try:
        with outlined():
            return build_model(settings.model, shape)
    except RuntimeError as error:
        if "overflow" not in str(error).lower():
            raise
        raise HeddleError(f"The model has too many weights to count. {ADVICE['layers']}") from error
