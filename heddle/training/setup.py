"""From settings and data to a trainer."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from heddle.data.dataset import Dataset
from heddle.data.edge_inputs import EdgeLayout
from heddle.data.huge_pages import move_to_huge_pages
from heddle.data.placement import HOST
from heddle.dataset.load import load_dataset
from heddle.dataset.readers.base import Reader
from heddle.engine import migrate
from heddle.engine.assembly import assemble_pipeline, job_of
from heddle.engine.pipeline import Pipeline
from heddle.engine.trained_rows import trained_rows
from heddle.features.history import HistoryLayout
from heddle.features.text.model import encoding_on
from heddle.ingest.read_options import ReadOptions
from heddle.models.base import ModelShape
from heddle.models.embedding import divided_among, learned_tables
from heddle.models.registry import with_model_inputs
from heddle.questions.audits import refuse_labels_alike
from heddle.runtime.errors import HeddleError, SuspectDataError
from heddle.runtime.host import memory_limit
from heddle.runtime.ranks import ALONE, Ranks
from heddle.settings import Settings
from heddle.tasks.base import Task
from heddle.tasks.registry import build_task
from heddle.training.history_choice import fit_history
from heddle.training.members import uses_trees
from heddle.training.resume import has_begun, stored_providers, stored_reading
from heddle.training.summary import describe_graph
from heddle.training.trainer import Trainer
from heddle.training.warm_start.old_run import OldRun
from heddle.training.warm_start.overlap import with_fresh_held_out_rows
from heddle.training.warm_start.weights import take_weights

log = logging.getLogger(__name__)

UNITS_IN_THE_PAST = 36  # Without a horizon, the training period is at most this many units.
MEMO_SHARE = 8  # The examples' history is kept in at most this part of the memory.
MEMO_BYTES = 1 << 28  # And in no more than this.
SCALER_SEEDS = 16_384
SCALER_STEPS = 16


def training_data(
    settings: Settings, reader: Reader, stored: dict[str, Any] | None = None
) -> Dataset:
    """`stored` stands in for this host's own `stored_reading`."""
    options = ReadOptions(
        settings.data.split_seed,
        settings.task.kind,
        history=settings.model.history,
        relative_dates=settings.model.ages,
    )
    if old_run := OldRun.of(settings):
        options = old_run.reading(options)
    if stored := stored_reading(settings) if stored is None else stored:
        readings = (options.readings or {}) | stored["readings"]
        encoders = stored["encoders"] or options.encoders
        options = replace(options, readings=readings, encoders=encoders, trains=True)
    reader = migrate.reader(reader, options.readings)
    with encoding_on(settings.devices.compute):
        try:  # First as a new run does, so that a resumed one finds its graph in the cache.
            dataset = load_dataset(reader, settings.data, options)
        except SuspectDataError:
            if not has_begun(settings):
                raise
            dataset = load_dataset(reader, settings.data, replace(options, accepts_suspect=True))
    if not has_begun(settings):
        if old_run:
            old_run.check_classes(dataset)
        if settings.task.kind != "unsupervised":
            refuse_labels_alike(dataset.examples)
    return with_fresh_held_out_rows(dataset, old_run) if old_run else dataset


def build_trainer(
    settings: Settings,
    dataset: Dataset,
    ranks: Ranks = ALONE,
    resumed: Path | None = None,
    providers: dict[str, Any] | None = None,
) -> Trainer:
    """Summarise the job, refuse one that cannot fit, and build all that its steps need.

    If the folder `resumed` has a state to go on from, its feature providers are not fitted again.
    Nor are any `providers`, which are as `providers_of` gives them.
    """
    dataset, old_run = with_model_inputs(dataset, settings.model), OldRun.of(settings)
    for line in (*(f"Note: {note}" for note in dataset.notes), *describe_graph(dataset)):
        log.info("%s", line)
    _warn(dataset.warnings, ranks)
    if providers is None:
        providers = ranks.lead(lambda: stored_providers(resumed, dataset)) if resumed else {}
    old_head = old_run.description.task.head if old_run and settings.model.pair_features else {}
    pairs = providers.get("pairs", old_head.get("provider"))
    job = replace(job_of(settings, ranks), pair_provider=pairs)
    torch.manual_seed(settings.seed)
    with divided_among(ranks):  # A head's table is made before it is known whether replicas fit.
        task = build_task(dataset, job)
    uses_trees(settings, task)
    for line in task.summary():
        log.info("%s", line)
    if old_run:
        old_run.check(task)
    shape = model_shape(settings, dataset, task, old_run, providers.get("nodes"), ranks)
    pipeline = assemble_pipeline(settings, dataset, shape, task.seeds_per_step, ranks)
    for table in () if pipeline.sharded else learned_tables(task.head):
        table.make_whole()
    on_host = pipeline.placement.features == HOST and pipeline.placement.storage is None
    move_to_huge_pages(pipeline.sampler.graph, dataset.features if on_host else ())
    if pipeline.history and dataset.examples:
        rows, room = dataset.examples.nodes.numel(), memory_limit() // (MEMO_SHARE * ranks.size)
        pipeline = replace(
            pipeline, history=pipeline.history.remembering(rows, min(room, MEMO_BYTES))
        )
    _fit_history_scalers(pipeline, task)
    if old_run:
        with divided_among(ranks):  # It makes other heads, to learn their shapes.
            take_weights(old_run, pipeline, task)
    if ranks.size > 1:
        items, threads = f"{ranks.size * settings.sampler.batch_size:,}", torch.get_num_threads()
        log.info("Ranks: %d, with %d threads each; %s items a step", ranks.size, threads, items)
    if pipeline.sharded:
        why = " (auto: replicas would not fit)" * (settings.devices.tables == "auto")
        log.info("Learned tables: sharded over the ranks%s", why)
    trainer = Trainer(pipeline, task)
    trainer.trained_before = trained_rows(old_run.description) if old_run else {}
    return trainer


def _warn(warnings: Sequence[str], ranks: Ranks) -> None:
    for warning in warnings if ranks.leads else ():
        log.warning("Warning: %s", warning)


def model_shape(
    settings: Settings,
    dataset: Dataset,
    task: Task,
    old_run: OldRun | None = None,
    providers: dict[str, Any] | None = None,
    ranks: Ranks = ALONE,
) -> ModelShape:
    """A warm start keeps the old unit of time and history, and a resumed run its `providers`."""
    model, unit, history = settings.model, None, None
    if model.is_timed:
        unit = unit_of_time(dataset, "model.history" if model.history else "model.ages")
        unit = (old_run and old_run.unit_of_time) or unit
        if providers:
            history = HistoryLayout.restore(providers)
        else:
            old = old_run.description if old_run else None
            history = ranks.lead(partial(fit_history, model, dataset, task, unit, old))
    edges = EdgeLayout.of(dataset, unit if model.ages else None)
    return ModelShape.of(dataset, task.head.in_channels, edges, history, task.head.reads_rates)


def unit_of_time(dataset: Dataset, key: str) -> float:
    """Windows and ages are measured in it. No time after the training examples has a say."""
    time, examples = dataset.graph.time, dataset.examples
    if time is None or not len(time) or time.max() == -np.inf:
        raise HeddleError(
            f"{key}=true needs edges with times. Give a `time` to some edges or nodes in "
            "graph.yaml, or set model.history=false model.ages=false."
        )
    if examples and examples.horizon:
        return examples.horizon
    time = time[time.isfinite()]
    last, step = time.max(), 0.0
    if examples and examples.time is not None and len(examples.rows["train"]):
        dates = examples.time[examples.rows["train"]].unique()
        last, step = dates[-1], float(dates.diff().median().nan_to_num(0, 0))
    return max(step, float(last - time.min()) / UNITS_IN_THE_PAST) or 1.0


def _fit_history_scalers(pipeline: Pipeline, task: Task) -> None:
    """On seeds as training sees them, from steps that are spread over all of its items."""
    if not (pipeline.history and pipeline.shape.history and pipeline.model.readout):
        return
    count = min(task.num_items, SCALER_SEEDS)
    items = torch.linspace(0, task.num_items - 1, count, dtype=torch.float64).long()
    found = []
    for part in items.chunk(SCALER_STEPS):
        request = task.request(part, -1)
        seeds, time = request.seeds, pipeline.seed_time(request.seeds, request.time)
        assert time is not None
        some = slice(None, None, len(seeds) * SCALER_STEPS // (4 * SCALER_SEEDS) + 1)
        found.append(pipeline.history(seeds[some], time[some]).by_type)
    readout, columns = pipeline.model.readout, pipeline.shape.history.columns
    by_type = zip(readout.scalers, readout.rates, columns, *found, strict=True)
    for scaler, rates, of_type, *rows in by_type:
        scaler.fit(rates(np.concatenate(rows)), of_type)
