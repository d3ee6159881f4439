"""The training loop."""

import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field

from torch import Tensor, nn

from heddle.data.batch import Batch
from heddle.data.loader import Loader
from heddle.errors import HeddleError, suggest
from heddle.reporting.trackers import Trackers
from heddle.tasks.base import LOWER_IS_BETTER, Metrics, Task
from heddle.training.inference import Inference
from heddle.training.memory import peak_memory
from heddle.training.optim import Optimizer
from heddle.training.pipeline import Pipeline

_PARTS = ("sampling", "feature_loading", "compute", "validation")


@dataclass(frozen=True)
class Step:
    batch: Batch
    targets: tuple[Tensor, ...]
    items: int
    seconds: dict[str, float]  # Spent on preparing it.


@dataclass
class Progress:
    """Where a run stands."""

    step: int = 0
    best_step: int = 0
    best: Metrics | None = None
    stale: int = 0  # Validations since the best one.
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_PARTS, 0.0))


class Trainer:
    def __init__(self, pipeline: Pipeline, task: Task) -> None:
        self.pipeline, self.task = pipeline, task
        settings = pipeline.settings
        self.settings = settings.trainer
        self.metric = self.settings.metric or task.metric_names[0]
        if self.metric not in task.metric_names:
            hint = suggest(self.metric, task.metric_names)
            raise HeddleError(f"trainer.metric={self.metric}: this task has no such metric. {hint}")
        self.validates = self.settings.evaluate and "valid" in task.splits
        self.module = nn.ModuleDict({"model": pipeline.model, "head": task.head})
        self.optimizer = Optimizer(self.module, self.settings)
        self.loader = Loader(
            task.num_items,
            settings.sampler.batch_size,
            self._prepare,
            seed=settings.seed,
            prefetch=settings.sampler.prefetch,
            window=task.shuffle_window,
        )
        steps = self.settings.epochs * self.loader.steps_per_epoch
        self.total_steps = min(steps, self.settings.max_steps or steps)
        self.progress = Progress()

    def _prepare(self, items: Tensor, step: int) -> Step:
        started = time.perf_counter()
        request = self.task.request(items, step)
        sample = self.pipeline.sampler.sample(request.seeds, step, request.time, request.exclude)
        sampled = time.perf_counter()
        batch = self.pipeline.fetch(sample, step)
        seconds = {"sampling": sampled - started, "feature_loading": time.perf_counter() - sampled}
        return Step(batch, request.targets, len(items), seconds)

    def train_step(self, step: Step) -> Tensor:
        """Forward, backward and update. Returns the summed loss, which stays on its device."""
        loss = self.task.head.loss(self.pipeline.model(step.batch), *step.targets)
        (loss / step.items).backward()
        left = 1 - self.progress.step / self.total_steps
        self.optimizer.step(left if self.settings.lr_decay else 1.0)
        return loss.detach()

    def fit(
        self, tracker: Trackers, save_best: Callable[[], None], after_step: Callable[[], None]
    ) -> None:
        progress, settings, per_epoch = self.progress, self.settings, self.loader.steps_per_epoch
        interval = _Interval()
        with closing(self.loader.batches(range(progress.step, self.total_steps))) as steps:
            while progress.step < self.total_steps and progress.stale < (
                settings.patience or math.inf
            ):
                step, started = next(steps), time.perf_counter()
                loss = self.train_step(step)
                interval.add(loss, step, time.perf_counter() - started)
                progress.step += 1
                tracker.count_step()
                last = progress.step == self.total_steps
                position = {"step": progress.step, "epoch": progress.step / per_epoch}
                if last or progress.step % per_epoch == 0 or interval.steps == settings.log_every:
                    tracker.log(
                        position | {"train/lr": self.optimizer.lr} | interval.record(progress)
                    )
                    if self.validates and (last or position["epoch"] % settings.eval_every == 0):
                        tracker.log(position | self._validate(save_best))
                    interval = _Interval()
                after_step()
        if not self.validates:
            self.require_finite_weights()
            progress.best_step = progress.step
            save_best()

    def require_finite_weights(self) -> None:
        """Before saving, so that a diverged model never replaces a sound one."""
        if not all(weight.sum().isfinite() for weight in self.module.parameters()):
            raise HeddleError(
                f"The weights are not finite by step {self.progress.step}. Lower trainer.lr."
            )

    def _validate(self, save_best: Callable[[], None]) -> Metrics:
        progress, started = self.progress, time.perf_counter()
        self.require_finite_weights()
        metrics = self.task.evaluate(Inference(self.pipeline), "valid")
        progress.seconds["validation"] += time.perf_counter() - started
        value, sign = metrics[self.metric], -1 if self.metric in LOWER_IS_BETTER else 1
        if math.isnan(value):
            raise HeddleError(
                f"trainer.metric={self.metric} is undefined on the validation rows, whose labels "
                "are all alike. Use another split, or trainer.metric=loss."
            )
        progress.stale += 1
        if progress.best is None or _rank(metrics, self.metric, sign) > _rank(
            progress.best, self.metric, sign
        ):
            progress.best, progress.best_step, progress.stale = metrics, progress.step, 0
            save_best()
        return {f"valid/{name}": value for name, value in metrics.items()}


def _rank(metrics: Metrics, metric: str, sign: int) -> tuple[float, float]:
    """Accuracy on few rows often ties, and then the loss decides."""
    return sign * metrics[metric], -metrics.get("loss", 0.0)


class _Interval:
    """The steps between two log records. The loss is read from its device once, at the end."""

    def __init__(self) -> None:
        self.loss: Tensor | float = 0.0
        self.steps = self.items = self.edges = 0
        self.started = time.perf_counter()
        self.seconds: Counter[str] = Counter()

    def add(self, loss: Tensor, step: Step, compute: float) -> None:
        self.seconds.update(step.seconds | {"compute": compute})
        self.loss = loss + self.loss
        self.steps += 1
        self.items += step.items
        self.edges += step.batch.sample.num_edges

    def record(self, progress: Progress) -> Metrics:
        loss = float(self.loss) / self.items
        if not math.isfinite(loss):
            raise HeddleError(
                f"The loss is {loss} by step {progress.step}. Try a lower trainer.lr."
            )
        seconds = time.perf_counter() - self.started
        for part, spent in self.seconds.items():
            progress.seconds[part] += spent
        return {
            **{
                f"time/{part}_ms": 1000 * spent / self.steps for part, spent in self.seconds.items()
            },
            "memory/peak_gb": peak_memory() / 1e9,
            "train/loss": loss,
            "speed/seeds_per_second": self.items / seconds,
            "speed/edges_per_second": self.edges / seconds,
        }
