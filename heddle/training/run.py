"""One training run, from settings to a finished run folder."""

import json
import logging
from collections.abc import Collection
from contextlib import ExitStack, closing
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from heddle.inference.checkpoint import BEST, read_tensors
from heddle.inference.out_of_memory import memory_advice
from heddle.inference.output import joins_a_table
from heddle.inference.paths import open_inference
from heddle.ingest.readers.base import Reader
from heddle.ingest.readers.registry import open_reader
from heddle.models.base import LayerSettings
from heddle.models.embedding import count_parameters
from heddle.models.registry import ModelSettings
from heddle.overrides import as_command
from heddle.reporting.export import write_tables
from heddle.reporting.report import write_report
from heddle.reporting.trackers import Trackers, open_trackers, to_json
from heddle.runtime.errors import HeddleError, Stopped
from heddle.runtime.launcher import restarter, world_size
from heddle.settings import ReportSettings, Settings, TrackingSettings
from heddle.tasks.base import LOWER_IS_BETTER
from heddle.training import budget
from heddle.training import folder as run_folder
from heddle.training.analysis import analyse
from heddle.training.budget import Budget
from heddle.training.distributed import abandon_ranks, join_ranks
from heddle.training.ledger import Ledger
from heddle.training.refresh.origin import keep_origin
from heddle.training.resume import Resumer, follows_ids
from heddle.training.search import Search
from heddle.training.setup import build_trainer, training_data
from heddle.training.signals import hand_to_submitit
from heddle.training.stored_weights import load_weights, save_model
from heddle.training.trainer import Trainer

log = logging.getLogger(__name__)


def check_run_dir(settings: Settings) -> None:
    """Call this before any slow work. A job that may be a restart checks its folder later."""
    if world_size() == 1 and not restarter():
        run_folder.check_usable(settings)


@memory_advice("training")
def run_training(
    settings: Settings, reader: Reader | None = None, named: Collection[str] = ()
) -> dict[str, Any]:
    """Returns the summary.

    Args:
        reader: Stands in for the data that the settings name.
        named: The keys that the user gave. `model=auto` keeps them, even at their default values.
    """
    try:
        return _start(settings, reader, named)
    except Stopped as stop:  # The ranks agree on this one.
        hand_to_submitit(stop.signal)
        raise
    except BaseException:
        abandon_ranks()
        raise


def _start(settings: Settings, reader: Reader | None, named: Collection[str]) -> dict[str, Any]:
    started = budget.clock()
    check_run_dir(settings)
    # Before the process group starts, so that no collective waits for a long build.
    reader, folder = reader or open_reader(settings.data), Path(settings.run_dir or "").expanduser()
    _keep_out_of_tables(settings, reader)
    by_id = follows_ids(folder) if settings.resume else True
    dataset = training_data(settings, reader, by_id)
    ranks = join_ranks()
    if (leads := ranks.gather(by_id)[0]) != by_id:  # Only the first host need have the run folder.
        dataset = training_data(settings, reader, leads)
    work: Trainer | Search
    if settings.model.kind == "auto":
        limit = Budget(settings.trainer.budget_minutes, started, ranks)
        work = Search(settings, named, reader, dataset, limit)
    else:
        work = build_trainer(settings, dataset, ranks)
    del dataset  # A search may replace it.
    launchers = [name for name in ranks.gather(restarter()) if name]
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
        if isinstance(work, Search):
            return _run(*work.run(settings), reader, started, work.budget)
        return _run(settings, work, reader, started)


def _keep_out_of_tables(settings: Settings, reader: Reader) -> None:
    """A table that is a folder or a glob would take in the files of the run, or of the cache."""
    written = {
        "run_dir": (settings.run_dir, "predictions.parquet"),
        "data.cache_dir": (settings.data.cache_dir, "graph.lock"),
    }
    for key, (folder, name) in written.items():
        if folder and (reason := joins_a_table(Path(folder, name).expanduser(), reader)):
            raise HeddleError(f"{key}={folder}: {reason}. Choose another folder.")


def _run(
    settings: Settings,
    trainer: Trainer,
    reader: Reader,
    started: float,
    limit: Budget | None = None,
) -> dict[str, Any]:
    """After a search, which gives its `limit`, the folder holds the winner's training."""
    folder, ranks, module = Path(str(settings.run_dir)), trainer.ranks, trainer.module
    if settings.trainer.evaluate:
        trainer.task.measure_untrained(open_inference(trainer.pipeline))
    resumer, continues = Resumer(trainer, folder), settings.resume or limit is not None
    if continues:
        resumer.restore()
    ranks.lead(lambda: run_folder.write_config(folder, settings))
    ranks.lead(lambda: keep_origin(settings))
    description = trainer.describe(settings)
    steps = range(trainer.progress.step, trainer.total_steps)

    def write_best() -> None:
        save_model(folder / BEST, description, module, trainer.progress.step, ranks)
        if ranks.leads:  # It was that of another model.
            (folder / run_folder.SUMMARY).unlink(missing_ok=True)

    trackers = Trackers()
    if ranks.leads:
        unseen = limit is not None and not run_folder.is_finished(folder)
        trackers = open_trackers(folder, asdict(settings), steps, trainer.metric, unseen)
    with closing(trackers), memory_advice("training"):  # Trackers get the real exit status.
        seconds = {"search" if limit else "start_up": budget.clock() - started}
        with resumer.signals.deferred():
            trainer.fit(trackers, write_best, resumer.after_step)
        resumer.save()
        is_last = trainer.progress.best_step == trainer.progress.step
        if continues or settings.trainer.average or not is_last:
            _take_up_best(trainer, folder)
        trained = budget.clock()
        command = as_command(settings, reader.recipe)
        summary = _finish(trainer, folder) | {"command": command}
        if ledger := ranks.lead(lambda: Ledger.read(folder)):
            summary["search"] = ledger.summary()
        seconds |= {} if limit else trainer.progress.seconds  # Those are part of the search.
        seconds |= {"test_and_predictions": budget.clock() - trained}
        summary |= {"time": seconds, "seconds": budget.clock() - started}
        ranks.lead(lambda: run_folder.write_summary(folder, summary))
        trackers.summarise(summary | _report(settings, trainer, summary, reader, limit))
    return json.loads(to_json(summary))


def _take_up_best(trainer: Trainer, folder: Path) -> None:
    """Give every rank the weights of best.pt, and make the progress describe those.

    After a kill, best.pt may be from a later step than the state that the run resumed from.
    """
    progress, stored = trainer.progress, dict[str, Any]()

    def read() -> int | None:
        stored.update(read_tensors(folder / BEST, lazily=True))
        return stored.get("step")  # Format 1 does not say.

    step = trainer.ranks.lead(read)
    load_weights(trainer.module, stored.get("weights", {}), trainer.ranks)
    if trainer.validates and step != progress.best_step:
        progress.best, progress.best_step = trainer.measure(), step or progress.best_step


def _report(
    settings: Settings,
    trainer: Trainer,
    summary: dict[str, Any],
    reader: Reader,
    limit: Budget | None,
) -> dict[str, Any]:
    """Write the report if it is wanted, and return what went into it."""
    if not (settings.trainer.evaluate and settings.report.enabled):
        return {}
    folder, analysis = Path(summary["run_dir"]), analyse(trainer, limit)
    if settings.report.mlp and "split" in analysis:
        log.info("Training the MLP to compare with.")
        shared: Any = {key.name: getattr(settings.model, key.name) for key in fields(LayerSettings)}
        model = replace(ModelSettings(**shared | {"kind": "mlp"}), history=False, label_input=False)
        quiet = replace(settings, tracking=TrackingSettings(), report=ReportSettings(enabled=False))
        place = str(folder / run_folder.RIVAL)
        rival = run_training(replace(quiet, model=model, run_dir=place, init_from=None), reader)
        analysis["mlp"] = {k: v for k, v in rival[analysis["split"]].items() if v is not None}
    trainer.ranks.lead(lambda: write_report(folder, summary, analysis))
    log.info("Report: %s", folder / "report.html")
    return analysis


def _finish(trainer: Trainer, folder: Path) -> dict[str, Any]:
    """Test the best model and write its predictions. Returns the run's summary."""
    task, progress = trainer.task, trainer.progress
    test = {}
    if trainer.settings.evaluate:
        embed = open_inference(trainer.pipeline)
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
        "warnings": list(trainer.pipeline.dataset.warnings),
        "threshold": task.threshold,
        "metric": trainer.metric,
        "lower_is_better": trainer.metric in LOWER_IS_BETTER,
        "best_epoch": progress.best_step / trainer.loader.steps_per_epoch,
        "steps": progress.step,
        "parameters": count_parameters(trainer.module),
        "devices": str(trainer.pipeline.placement),
        "ranks": trainer.ranks.size,
        "tables": "sharded" if trainer.pipeline.sharded else "replicated",
        "run_dir": str(folder),
    }
