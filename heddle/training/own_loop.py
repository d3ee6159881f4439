"""The fit of a loop that the user wrote. It has taken its steps before it gets a folder."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

from heddle.reporting.trackers import Record, Trackers
from heddle.settings import Settings
from heddle.training.budget import Budget
from heddle.training.fit import Fit
from heddle.training.plan import FitPlan
from heddle.training.trainer import Trainer


class OwnLoop(FitPlan):
    """Keeps the trainer's present weights. `records` are for the run's trackers."""

    def __init__(self, trainer: Trainer, records: Sequence[Record], started: float) -> None:
        self.trainer, self.records = trainer, records
        self.budget = Budget(math.inf, started, trainer.ranks)

    def choose(self, settings: Settings) -> Fit:
        return _Trained(settings, self.trainer, Path(str(settings.run_dir)), self.records)

    def times(self, chosen: Fit, choosing: float) -> dict[str, float]:
        return {"own_loop": choosing}

    def command(self, settings: Settings, recipe: str | None) -> str:
        return "heddle.prepare, with a training loop of its own"


class _Trained(Fit):
    def __init__(
        self, settings: Settings, trainer: Trainer, folder: Path, records: Sequence[Record]
    ) -> None:
        super().__init__(settings, trainer, folder, resumes=False)
        self.records = records

    def train(self, trackers: Trackers, watch: Callable[[], None] = lambda: None) -> None:
        trainer, progress = self.trainer, self.trainer.progress
        for record in self.records:
            trackers.log(record)
        trainer.require_finite_weights()
        progress.best = trainer.measure() if trainer.validates else None
        progress.best_step = progress.step
        self.write_best()
        with trainer.optimizer.averaged():  # The caller has swapped the averages in: swap back.
            self.resumer.save()

    def take_up_best(self) -> None:
        """The present weights are the ones."""
