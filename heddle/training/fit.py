"""One fit: a model that is trained on one data set's training rows, and kept in a folder."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from heddle.engine.checkpoint import BEST, SUMMARY, read_tensors
from heddle.engine.paths import open_inference
from heddle.models.embedding import count_parameters
from heddle.reporting.export import write_tables
from heddle.reporting.trackers import Trackers, open_trackers
from heddle.settings import Settings
from heddle.tasks.base import LOWER_IS_BETTER
from heddle.tasks.labelled import LabelledTask
from heddle.tasks.outcomes import Metrics
from heddle.tasks.thresholds import carried_over
from heddle.training.baselines import Model
from heddle.training.members import Members, uses_trees
from heddle.training.resume import Resumer
from heddle.training.stored_weights import load_weights, save_model
from heddle.training.trainer import Trainer

log = logging.getLogger(__name__)

CARRYING_SCORES = 20_000  # From which a refit's threshold is matched to the first fit's.


class Fit:
    """Every rank makes one and calls its methods. The first alone touches the files.

    Args:
        settings: Those to store with the model.
        resumes: Whether to go on from the state in `folder`.
    """

    def __init__(self, settings: Settings, trainer: Trainer, folder: Path, resumes: bool) -> None:
        self.settings, self.trainer, self.folder = settings, trainer, folder
        self.ranks, self.resumes = trainer.ranks, resumes
        trainer.measure_untrained()
        self.resumer = Resumer(trainer, folder)
        if resumes:
            self.resumer.restore()
        self.description = trainer.describe(settings)
        self.members = Members(trainer) if uses_trees(settings, trainer.task) else None
        self._whole_validation: Metrics | None = None  # Where training saw only a sample of it.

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

        if self.trainer.has_network:
            with self.resumer.signals.deferred():
                self.trainer.fit(trackers, self.write_best, after_step)
        self.resumer.save()

    def write_best(self) -> None:
        """The present weights, with any trees."""
        trainer, state = self.trainer, replace(self.description.task, blend=self.trainer.task.blend)
        description = replace(self.description, task=state)
        save_model(
            self.folder / BEST, description, trainer.module, trainer.progress.best_step, self.ranks
        )
        if self.ranks.leads:  # It was that of another model.
            (self.folder / SUMMARY).unlink(missing_ok=True)

    def take_up_best(self) -> None:
        """Give every rank the weights of best.pt, and make the progress describe those.

        After a kill, best.pt may be from a later step than the state that the run resumed from.
        """
        trainer, progress, stored = self.trainer, self.trainer.progress, dict[str, Any]()
        is_present = progress.best_step == progress.step and not trainer.settings.average
        if not trainer.has_network or (is_present and not self.resumes):
            return

        def read() -> int | None:
            stored.update(read_tensors(self.folder / BEST, lazily=True))
            return stored["step"]  # None where it is not known.

        step = self.ranks.lead(read)
        load_weights(trainer.module, stored.get("weights", {}), self.ranks)
        if trainer.validates and step != progress.best_step:
            progress.best, progress.best_step = trainer.measure(), step or progress.best_step

    @contextmanager
    def with_final_weights(self) -> Iterator[None]:
        """Within this they must not change, so the task may score each example only once."""
        self.trainer.task.keep_outputs(self.trainer.pipeline)
        try:
            yield
        finally:
            self.trainer.task.keep_outputs(None)

    def complete(self) -> None:
        """Blend in any trees, choose the threshold on all validation rows, and store the model."""
        trainer = self.trainer
        if self.members:
            self.members.fit()
        elif trainer.validates and trainer.task.validates_on_sample:
            self._whole_validation = trainer.measure(whole=True)
        else:
            return
        self.write_best()

    def take_choices_of(self, other: "Fit") -> None:
        """For a fit that has no validation rows: the threshold and the blend of one that had."""
        ours, theirs = self.trainer.task, other.trainer.task
        if self.members and theirs.blend:
            self.members.fit_like(theirs.blend)
        if isinstance(ours, LabelledTask) and isinstance(theirs, LabelledTask) and ours.threshold:
            rows = theirs.examples.rows["train"]
            rows = rows[:: 1 + len(rows) * ours.labels.in_channels // CARRYING_SCORES]
            before, after = (
                Model(task, fit.trainer.pipeline).scores(rows)
                for task, fit in ((theirs, other), (ours, self))
            )
            threshold = carried_over(float(theirs.labels.threshold), before, after)
            ours.labels.threshold.fill_(self.ranks.gather(threshold)[0])

    def measure(self, split: str) -> dict[str, Metrics]:
        """The metrics of the `model` on valid or test, and those of each of its members."""
        trainer, task = self.trainer, self.trainer.task
        if not (trainer.settings.evaluate and split in task.splits):
            return defaultdict(dict)
        if self.members:
            return self.members.measure(split)
        if split == "valid":
            best = self._whole_validation or trainer.progress.best or {}
            return dict.fromkeys(("model", "gnn"), best)
        return dict.fromkeys(
            ("model", "gnn"), task.evaluate(open_inference(trainer.pipeline), split)
        )

    def write_predictions(self) -> None:
        trainer, task = self.trainer, self.trainer.task
        if trainer.settings.evaluate:
            tables = task.predictions(open_inference(trainer.pipeline))
            if self.ranks.leads:
                write_tables(self.folder / task.output, tables)
            for _ in tables:  # The other ranks do their part of the inference.
                pass

    def test(self, tested: "Fit | None" = None) -> dict[str, Any]:
        """Test the present model, and write its predictions. Returns the fit's summary.

        `tested` takes its place for both, and is a refit that has not seen the test rows.
        """
        trainer, tested = self.trainer, tested or self
        task, progress, pipeline = trainer.task, trainer.progress, trainer.pipeline
        valid, test = self.measure("valid"), tested.measure("test")
        tested.write_predictions()
        for warning in (missed := self.settings.task.threshold.misses(valid["model"])):
            log.warning("Warning: %s", warning)
        weights = self.members.weights if self.members else {"gnn": 1.0} if task.wants_trees else {}
        members = {
            name: {"weight": weight, "valid": valid[name], "test": test[name]}
            for name, weight in weights.items()
        }
        return {
            "valid": valid["model"],
            "test": test["model"],
            **({"members": members} if members else {}),
            "task": task.name,
            "protocol": task.protocol or None,
            "warnings": [*pipeline.dataset.warnings, *missed],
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
