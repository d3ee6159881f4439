"""One training run, from settings to a finished run folder."""

import json
import logging
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, astuple, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from heddle.data.dataset import Dataset, NodeTarget
from heddle.data.load import load_dataset
from heddle.data.readers.base import Reader
from heddle.data.readers.registry import open_reader
from heddle.data.schema import GraphSchema
from heddle.errors import HeddleError, Stopped
from heddle.launcher import launcher, process_name, world_size
from heddle.models.build import ModelShape, build_model, with_model_inputs
from heddle.overrides import as_command
from heddle.ranks import ALONE, Ranks
from heddle.reporting.export import write_tables
from heddle.reporting.report import write_report
from heddle.reporting.trackers import Trackers, open_trackers, to_json
from heddle.settings import ReportSettings, Settings, TrackingSettings
from heddle.tasks.base import LOWER_IS_BETTER
from heddle.tasks.build import build_task
from heddle.training import folder as run_folder
from heddle.training.analysis import analyse
from heddle.training.checkpoint import Description, load_checkpoint, save_checkpoint
from heddle.training.devices import choose_matmul, choose_placement
from heddle.training.distributed import abandon_ranks, join_ranks
from heddle.training.inference import Inference
from heddle.training.memory import ADVICE, estimate_memory
from heddle.training.pipeline import Pipeline
from heddle.training.resume import Resumer
from heddle.training.summary import describe_graph
from heddle.training.trainer import Trainer

log = logging.getLogger(__name__)


def run_training(settings: Settings, reader: Reader | None = None) -> dict[str, Any]:
    """Returns the summary. `reader` stands in for the data that the settings name."""
    try:
        return _start(settings, reader)
    except BaseException as error:
        if not isinstance(error, Stopped):  # The ranks agree on that one.
            abandon_ranks()
        if isinstance(error, torch.OutOfMemoryError):
            advice = f"Try devices=host_features. {ADVICE['batch']}"
            raise HeddleError(f"The GPU ran out of memory. {advice}") from error
        raise


def _start(settings: Settings, reader: Reader | None) -> dict[str, Any]:
    started, parent = time.perf_counter(), launcher()
    if world_size() == 1 and not parent:
        run_folder.check_usable(settings)
    # Before the process group starts, so that no collective waits for a long build.
    dataset = load_dataset(reader or open_reader(settings.data), settings.data, settings.task.kind)
    ranks = join_ranks()
    trainer = build_trainer(settings, dataset, ranks)
    launchers = [name for name in ranks.gather(parent and process_name(parent)) if name]
    # The folder is made only now, so that a mistake in the data leaves it free for the next try.
    with ExitStack() as stack:
        claim = run_folder.claim_folder(settings, launchers)
        claimed = ranks.lead(lambda: stack.enter_context(claim))
        log.info("Run folder: %s", claimed.run_dir)
        path = settings.data.path and str(Path(settings.data.path).expanduser().resolve())
        settings = replace(
            settings,
            run_dir=claimed.run_dir,
            resume=claimed.resume,
            data=replace(settings.data, path=path),
        )
        return _run(settings, trainer, reader, started)


def _run(
    settings: Settings, trainer: Trainer, reader: Reader | None, started: float
) -> dict[str, Any]:
    folder, ranks, module = Path(str(settings.run_dir)), trainer.ranks, trainer.module
    if settings.trainer.evaluate:
        trainer.task.measure_untrained(Inference(trainer.pipeline))
    resumer = Resumer(trainer, folder)
    if settings.resume:
        resumer.restore()
    ranks.lead(lambda: run_folder.write_config(folder, settings))
    description, best = _describe(settings, trainer), folder / run_folder.BEST
    steps = range(trainer.progress.step, trainer.total_steps)

    def save_best() -> None:
        ranks.lead(lambda: save_checkpoint(best, description, module.state_dict()))

    def load_best() -> None:
        module.load_state_dict(load_checkpoint(best)[1])

    with closing(
        open_trackers(folder, asdict(settings), steps, trainer.metric)
        if ranks.leads
        else Trackers()
    ) as trackers:
        seconds = {"start_up": time.perf_counter() - started}
        with resumer.catching_signals():
            trainer.fit(trackers, save_best, resumer.after_step)
        resumer.save()
        if trainer.progress.best_step != trainer.progress.step:
            ranks.lead(load_best)
            ranks.copy_lead_(list(module.state_dict().values()))
        trained = time.perf_counter()
        summary = _finish(trainer, folder) | {"command": as_command(settings)}
        seconds |= trainer.progress.seconds | {
            "test_and_predictions": time.perf_counter() - trained
        }
        summary |= {"time": seconds, "seconds": time.perf_counter() - started}
        ranks.lead(lambda: run_folder.write_summary(folder, summary))
        trackers.summarise(summary | _report(settings, trainer, summary, reader))
    return json.loads(to_json(summary))


def _report(
    settings: Settings, trainer: Trainer, summary: dict[str, Any], reader: Reader | None
) -> dict[str, Any]:
    """Write the report if it is wanted, and return what went into it."""
    if not (settings.trainer.evaluate and settings.report.enabled):
        return {}
    folder, analysis = Path(summary["run_dir"]), analyse(trainer)
    if settings.report.mlp and "split" in analysis:
        log.info("Training the MLP to compare with.")
        model = replace(
            settings.model,
            kind="mlp",
            aggr="mean",
            num_bases=None,
            num_blocks=None,
            input="features",
        )
        quiet = replace(settings, tracking=TrackingSettings(), report=ReportSettings(enabled=False))
        rival = run_training(replace(quiet, model=model, run_dir=str(folder / "mlp")), reader)
        analysis["mlp"] = {k: v for k, v in rival[analysis["split"]].items() if v is not None}
    trainer.ranks.lead(lambda: write_report(folder, summary, analysis))
    log.info("Report: %s", folder / "report.html")
    return analysis


def build_trainer(settings: Settings, dataset: Dataset, ranks: Ranks = ALONE) -> Trainer:
    """Summarise the job, refuse one that cannot fit, and build all that its steps need."""
    dataset = with_model_inputs(dataset, settings.model)
    for line in (*(f"Note: {note}" for note in dataset.notes), *describe_graph(dataset)):
        log.info("%s", line)
    torch.manual_seed(settings.seed)
    task = build_task(settings, dataset, ranks)
    for line in task.summary():
        log.info("%s", line)

    shape, precision = ModelShape.of(dataset, task.head.in_channels), settings.trainer.precision
    with torch.device("meta"):
        outline = build_model(settings.model, shape)
    estimate = estimate_memory(settings, dataset, outline, task.seeds_per_step)
    log.info("Memory: about %s", estimate)
    placement = choose_placement(settings.devices, estimate, precision, ranks)
    backend = choose_matmul(settings.ops.segment_matmul, placement, precision)
    parameters = f"{sum(p.numel() for p in outline.parameters()):,}"
    log.info(
        "Model: %s with %s parameters; segment_matmul: %s", settings.model.kind, parameters, backend
    )
    if ranks.size > 1:
        items = f"{ranks.size * settings.sampler.batch_size:,}"
        log.info(
            "Ranks: %d, with %d threads each; %s items a step",
            ranks.size,
            torch.get_num_threads(),
            items,
        )
    # Made on the host, so that every placement starts from the same weights.
    model = build_model(settings.model, shape, backend)
    return Trainer(Pipeline.of(settings, dataset, model, placement, ranks), task)


def _describe(settings: Settings, trainer: Trainer) -> Description:
    dataset, task = trainer.pipeline.dataset, trainer.task
    schema = GraphSchema.of(dataset, settings.data.drop_relations)
    ids, split = pa.array([], pa.large_string()), torch.empty(0, dtype=torch.int8)
    target: dict[str, Any] = {}
    if isinstance(dataset.target, NodeTarget):
        target, split = {"node_type": dataset.target.node_type}, dataset.target.split
        ids = dataset.ids_of(dataset.target.node_type).filter((split > 0).numpy())
    elif dataset.target:
        relations = list(map(astuple, dataset.target.relations))
        target = {"relations": relations, "columns": dataset.target.columns}
    return Description(
        settings, schema, task.name, task.head.describe(), target, ids, split[split > 0]
    )


def _finish(trainer: Trainer, folder: Path) -> dict[str, Any]:
    """Test the best model and write its predictions. Returns the run's summary."""
    task, progress = trainer.task, trainer.progress
    test = {}
    if trainer.settings.evaluate:
        embed = Inference(trainer.pipeline)
        test = task.evaluate(embed, "test") if "test" in task.splits else {}
        tables = task.predictions(embed)
        if trainer.ranks.leads:
            write_tables(folder / task.output, tables)
        for _ in tables:  # The other ranks do their part of the inference.
            pass
    return {
        "valid": progress.best or {},
        "test": test,
        "task": task.name,
        "protocol": task.protocol or None,
        "metric": trainer.metric,
        "lower_is_better": trainer.metric in LOWER_IS_BETTER,
        "best_epoch": progress.best_step / trainer.loader.steps_per_epoch,
        "steps": progress.step,
        "parameters": sum(p.numel() for p in trainer.module.parameters()),
        "devices": str(trainer.pipeline.placement),
        "ranks": trainer.ranks.size,
        "run_dir": str(folder),
    }
