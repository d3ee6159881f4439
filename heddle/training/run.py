"""One training run, from settings to a finished run folder."""

import json
import logging
from collections.abc import Collection
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from heddle.data.dataset import Dataset
from heddle.dataset.readers.base import Reader
from heddle.dataset.readers.registry import open_reader
from heddle.engine.checkpoint import is_finished
from heddle.engine.out_of_memory import memory_advice
from heddle.overrides import with_values
from heddle.reporting.report import write_report
from heddle.reporting.trackers import to_json
from heddle.runtime.errors import HeddleError, Stopped
from heddle.runtime.files import absolute_with_links
from heddle.runtime.launcher import restarter, world_size
from heddle.runtime.ranks import Ranks
from heddle.settings import Settings
from heddle.training import budget
from heddle.training import folder as run_folder
from heddle.training.analysis import analyse
from heddle.training.backtest import backtest, origins_of
from heddle.training.distributed import abandon_ranks, join_ranks
from heddle.training.fit import Fit
from heddle.training.plan import FitPlan, SingleFit
from heddle.training.refit import refit, undo_refit
from heddle.training.resume import stored_defaults, stored_reading
from heddle.training.search import Search
from heddle.training.search_state import SearchState
from heddle.training.segments import entries_with_columns, measure_segments, read_segments
from heddle.training.setup import training_data
from heddle.training.signals import hand_to_submitit
from heddle.training.warm_start.old_run import keep_initial_weights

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
    reader = reader or open_reader(settings.data)
    settings, dataset, ranks = open_job(settings, reader, named)
    plan: FitPlan
    if settings.model.kind == "auto":
        plan = Search(settings, named, reader, dataset, ranks, started)
    else:
        plan = SingleFit(settings, dataset, ranks, started)
    del dataset  # A search may replace it.
    return carry_out(plan, settings, reader, ranks, started)


def open_job(
    settings: Settings, reader: Reader, named: Collection[str]
) -> tuple[Settings, Dataset, Ranks]:
    """The settings as a resumed run needs them, the data, and the ranks.

    The data is read before the process group starts, so that no collective waits for a long build.
    """
    _keep_out_of_tables(settings, reader)
    found_here = stored_defaults(settings, reader.recipe, named), stored_reading(settings)
    dataset = training_data(with_values(settings, found_here[0]), reader, found_here[1])
    ranks = join_ranks()
    defaults, reading = ranks.lead(lambda: found_here)  # Only its host need have the run folder.
    settings = with_values(settings, defaults)
    if (defaults, reading) != found_here:
        dataset = training_data(settings, reader, reading)
    _refuse_what_cannot_be_measured(settings, reader, dataset)
    return settings, dataset, ranks


def _refuse_what_cannot_be_measured(settings: Settings, reader: Reader, dataset: Dataset) -> None:
    """These are needed only after training, which would be too late to learn of a mistake."""
    rule, examples = settings.task.threshold, dataset.examples
    if rule.key and examples and not len(examples.rows["valid"]):
        raise rule.error(rule.key, "validation chooses it, and this split has no valid rows.")
    entries_with_columns(settings, reader, dataset)
    origins_of(settings, reader, dataset)


def carry_out(
    plan: FitPlan, settings: Settings, reader: Reader, ranks: Ranks, started: float
) -> dict[str, Any]:
    """Claim the run's folder, and fill it. Returns the summary."""
    _keep_out_of_tables(settings, reader)
    launchers = [name for name in ranks.gather(restarter()) if name]
    # The folder is made only now, so that a mistake in the data leaves it free for the next try.
    with ExitStack() as stack:
        claim = run_folder.claim_folder(settings, launchers)
        claimed = ranks.lead(lambda: stack.enter_context(claim))
        log.info("Run folder: %s", claimed.run_dir)
        path = settings.data.path and str(absolute_with_links(settings.data.path))
        settings = replace(
            settings,
            run_dir=claimed.run_dir,
            resume=claimed.resume,
            data=replace(settings.data, path=path),
        )
        return _fill_folder(plan, settings, reader, started)


def _keep_out_of_tables(settings: Settings, reader: Reader) -> None:
    """A table that is a folder or a glob would take in the files of the run, or of the cache."""
    written = {
        "run_dir": (settings.run_dir, "predictions.parquet"),
        "data.cache_dir": (settings.data.cache_dir, "graph.lock"),
    }
    for key, (folder, name) in written.items():
        if folder and (reason := reader.joins_a_table(Path(folder, name).expanduser())):
            raise HeddleError(f"{key}={folder}: {reason}. Choose another folder.")


def _fill_folder(
    plan: FitPlan, settings: Settings, reader: Reader, started: float
) -> dict[str, Any]:
    graph = run_folder.graph_text(settings)  # Now, since it may be edited during a long search.
    fit = plan.choose(settings)
    settings, folder, ranks = fit.settings, fit.folder, fit.ranks
    ranks.lead(lambda: run_folder.write_config(folder, settings))
    ranks.lead(lambda: run_folder.write_graph(folder, graph))
    ranks.lead(lambda: keep_initial_weights(settings))
    ranks.lead(lambda: undo_refit(folder))
    segments = read_segments(settings, reader, fit.trainer.pipeline.dataset)
    trackers = fit.open_trackers(replay=plan.replays and not is_finished(folder))
    # Trackers get the real exit status.
    with closing(trackers), memory_advice("training"), ExitStack() as stack:
        chosen = budget.clock()
        fit.train(trackers)
        fit.take_up_best()
        stepped = budget.clock()
        stack.enter_context(fit.with_final_weights())
        fit.complete()
        joined, again = budget.clock(), refit(fit)
        tested = again if again and settings.trainer.refit == "valid" else fit
        if tested is not fit:
            stack.enter_context(tested.with_final_weights())
        trained = budget.clock()
        summary = fit.test(tested) | {"command": plan.command(settings, reader.recipe)}
        summary["threshold"] = (again or fit).trainer.task.threshold  # That of the stored model.
        summary |= measure_segments(tested.trainer, segments)
        if search := ranks.lead(lambda: SearchState.read(folder)):
            summary["search"] = search.summary()
        testing = {"test_and_predictions": budget.clock() - trained}
        fitting = {"trees": joined - stepped} if fit.members else {}
        fitting |= {"refit": trained - joined} if again else {}
        summary["time"] = plan.times(fit, chosen - started) | fitting | testing
        backtest(fit, reader, summary, carry_out)
        summary["seconds"] = budget.clock() - started
        ranks.lead(lambda: run_folder.write_summary(folder, summary))
        reports = settings.trainer.evaluate and settings.report.enabled
        analysis = _report(plan, fit, tested, summary, reader) if reports else {}
        trackers.summarise(summary | analysis)
    return json.loads(to_json(summary))


def _report(
    plan: FitPlan, fit: Fit, tested: Fit, summary: dict[str, Any], reader: Reader
) -> dict[str, Any]:
    """Write the report, and return what went into it."""
    analysis = analyse(tested.trainer, plan.budget, fit.trainer)
    for name, settings in plan.comparisons(fit).items() if "split" in analysis else ():
        log.info("Training the %s to compare with.", name.upper())
        metrics = run_training(settings, reader)[analysis["split"]]
        analysis[name] = {key: value for key, value in metrics.items() if value is not None}
    fit.ranks.lead(lambda: write_report(fit.folder, summary, analysis))
    log.info("Report: %s", fit.folder / "report.html")
    return analysis
