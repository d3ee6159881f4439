"""One fit: a model that is trained on one data set's training rows, and kept in a folder."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from heddle.engine.checkpoint import BEST, SUMMARY, read_tensors
from heddle.engine.paths import open_inference
from heddle.models.embedding import count_parameters
from heddle.reporting.export import write_tables
from heddle.reporting.trackers import Trackers, open_trackers
from heddle.settings import Settings
from heddle.tasks.base import LOWER_IS_BETTER
from heddle.training.resume import Resumer
from heddle.training.stored_weights import load_weights, save_model
from heddle.training.trainer import Trainer


class Fit:
    """Every rank makes one and calls its methods. The first alone touches the files.

    Args:
        settings: Those to store with the model.
        resumes: Whether to go on from the state in `folder`.
    """

    def __init__(self, settings: Settings, trainer: Trainer, folder: Path, resumes: bool) -> None:
        self.settings, self.trainer, self.folder = settings, trainer, folder
        self.ranks, self.resumes = trainer.ranks, resumes
        if settings.trainer.evaluate:
            trainer.task.measure_untrained(open_inference(trainer.pipeline))
        self.resumer = Resumer(trainer, folder)
        if resumes:
            self.resumer.restore()
        self.description = trainer.describe(settings)

    def open_trackers(self, dashboards: bool = True, replay: bool = False) -> Trackers:
        """With `replay`, the dashboards first get the records of the steps already taken."""
        if not self.ranks.leads:
            return Trackers()
        config = asdict(self.settings) if dashboards else None
        steps = range(self.trainer.progress.step, self.trainer.total_steps)
        return open_trackers(self.folder, config, steps, self.trainer.metric, replay)

    def train(self, trackers: Trackers, watch: Callable[[], None] = lambda: None) -> None:
        """Take the steps that are left, and save the state. `watch` runs after each step."""

        def after_step() -> None:
            self.resumer.after_step()
            watch()

        with self.resumer.signals.deferred():
            self.trainer.fit(trackers, self._write_best, after_step)
        self.resumer.save()

    def _write_best(self) -> None:
        module, step = self.trainer.module, self.trainer.progress.step
        save_model(self.folder / BEST, self.description, module, step, self.ranks)
        if self.ranks.leads:  # It was that of another model.
            (self.folder / SUMMARY).unlink(missing_ok=True)

    def take_up_best(self) -> None:
        """Give every rank the weights of best.pt, and make the progress describe those.

        After a kill, best.pt may be from a later step than the state that the run resumed from.
        """
        trainer, progress, stored = self.trainer, self.trainer.progress, dict[str, Any]()
        if progress.best_step == progress.step and not (self.resumes or trainer.settings.average):
            return

        def read() -> int | None:
            stored.update(read_tensors(self.folder / BEST, lazily=True))
            return stored["step"]  # None where it is not known.

        step = self.ranks.lead(read)
        load_weights(trainer.module, stored.get("weights", {}), self.ranks)
        if trainer.validates and step != progress.best_step:
            progress.best, progress.best_step = trainer.measure(), step or progress.best_step

    def test(self) -> dict[str, Any]:
        """Test the present weights, and write their predictions. Returns the fit's summary."""
        trainer, test = self.trainer, {}
        task, progress, pipeline = trainer.task, trainer.progress, trainer.pipeline
        if trainer.settings.evaluate:
            embed = open_inference(pipeline)
            test = task.evaluate(embed, "test") if "test" in task.splits else {}
            tables = task.predictions(embed)
            if self.ranks.leads:
                write_tables(self.folder / task.output, tables)
            for _ in tables:  # The other ranks do their part of the inference.
                pass
        return {
            "valid": progress.best or {},
            "test": test,
            "task": task.name,
            "protocol": task.protocol or None,
            "warnings": list(pipeline.dataset.warnings),
            "threshold": task.threshold,
            "metric": trainer.metric,
            "lower_is_better": trainer.metric in LOWER_IS_BETTER,
            "best_epoch": progress.best_step / trainer.loader.steps_per_epoch,
            "steps": progress.step,
            "parameters": count_parameters(trainer.module),
            "devices": str(pipeline.placement),
            "ranks": self.ranks.size,
            "tables": "sharded" if pipeline.sharded else "replicated",
            "run_dir": str(self.folder),
        }
