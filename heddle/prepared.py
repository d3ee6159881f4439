"""A task as plain torch objects, for a training loop of one's own."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from heddle.dataset.readers.base import Reader
from heddle.engine.paths import open_inference
from heddle.predict.run import Run
from heddle.reporting.trackers import Record
from heddle.runtime.errors import HeddleError
from heddle.settings import Settings
from heddle.tasks.outcomes import Metrics
from heddle.training import budget
from heddle.training.network import Step
from heddle.training.optim import Optimizer
from heddle.training.own_loop import OwnLoop
from heddle.training.run import carry_out, check_run_dir, open_job
from heddle.training.setup import build_trainer
from heddle.training.trainer import Trainer


class PreparedJob:
    """What `heddle.prepare` returns. Under `torchrun`, every rank makes the same calls.

    `model` is the `nn.Module` with all that learns, and `model(batch)` gives the seeds' outputs.
    """

    def __init__(
        self, settings: Settings, reader: Reader, named: set[str], open_run: Callable[[str], Run]
    ) -> None:
        _refuse_other_loops(settings)
        self._started, self._reader, self._open_run = budget.clock(), reader, open_run
        # A recipe's decay would end where the trainer does, which says nothing of this loop.
        if not named & {f"trainer.{k}" for k in ("lr_decay", "decay_steps", "epochs", "max_steps")}:
            settings = replace(settings, trainer=replace(settings.trainer, lr_decay=False))
        self._settings, dataset, ranks = open_job(settings, reader, named)
        self._trainer = build_trainer(self._settings, dataset, ranks)
        self._trainer.measure_untrained()
        self.model = self._trainer.module
        self.model.optimizer = None  # Until it is asked for, gradients are for any optimiser.
        self._records: list[Record] = []
        self._saved: set[Path] = set()

    def optimizer(self) -> Optimizer:
        """The one that the `trainer` settings describe. It updates only a table's rows in use."""
        self.model.optimizer = self._trainer.optimizer
        return self._trainer.optimizer

    def loader(self, split: str = "train") -> "Epochs":
        if split != "train":
            raise HeddleError(
                f"job.loader({split!r}): only train has batches. job.evaluate measures the other "
                "splits with all neighbours, and the run from job.save predicts any example."
            )
        return Epochs(self._trainer)

    def loss(self, batch: Step) -> Tensor:
        """The task's mean loss. Several ranks and `trainer.accumulate` each get their share."""
        return self.model.share(self.model.summed_loss(batch), batch)

    def evaluate(self, split: str = "valid") -> Metrics:
        """The metrics of the GNN on valid or test, by exact inference."""
        trainer, task = self._trainer, self._trainer.task
        splits = [name for name in ("valid", "test") if name in task.splits]
        if split not in splits:
            raise HeddleError(f"job.evaluate({split!r}): this task can measure {splits}.")
        with trainer.optimizer.averaged():
            if split == "valid" or ("valid" in splits and task.threshold is not None):
                metrics = trainer.measure(whole=True)  # This also chooses the threshold.
            if split == "test":
                return task.evaluate(open_inference(trainer.pipeline), split)
        self._records.append(trainer.position | {f"valid/{k}": v for k, v in metrics.items()})
        return metrics

    def save(self, run_dir: str | os.PathLike[str] | None = None) -> Run:
        """Make an ordinary run of the present weights: with any trees, a test and a report.

        The job can go on afterwards, and save to the same folder again.
        """
        trainer, folder = self._trainer, os.fspath(run_dir) if run_dir else self._settings.run_dir
        again = folder is not None and Path(folder).expanduser().resolve() in self._saved
        settings = replace(self._settings, run_dir=folder, resume=again)
        check_run_dir(settings)
        plan = OwnLoop(trainer, self._records, self._started)
        try:
            with trainer.optimizer.averaged():
                summary = carry_out(plan, settings, self._reader, trainer.ranks, self._started)
        finally:
            trainer.task.blend = None
        self._saved.add(Path(summary["run_dir"]).resolve())
        return self._open_run(summary["run_dir"])


class Epochs:
    """Each pass over it is the job's next epoch, shuffled anew."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def __len__(self) -> int:
        return self._trainer.loader.steps_per_epoch * self._trainer.settings.accumulate

    def __iter__(self) -> Iterator[Step]:
        trainer, length = self._trainer, self._trainer.loader.steps_per_epoch
        progress, trainer.optimizer.is_midway = trainer.progress, False
        first = progress.step = -(-progress.step // length) * length  # A pass may have been left.
        with closing(trainer.loader.batches(range(first, first + length))) as batches:
            for batch in batches:
                progress.step += batch.is_last
                yield batch


def _refuse_other_loops(settings: Settings) -> None:
    """These settings ask Heddle for training loops of its own."""
    kind, trainer = settings.model.kind, settings.trainer
    for is_asked, key in (
        (kind == "auto" or not settings.model.has_network, f"model={kind}"),
        (settings.resume, "resume=true"),
        (trainer.backtest > 0, f"trainer.backtest={trainer.backtest}"),
        (trainer.refit in ("valid", "all"), f"trainer.refit={trainer.refit}"),
    ):
        if is_asked:
            raise HeddleError(f"{key} is for heddle.train, and does not go with heddle.prepare.")
