"""The training loop."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from heddle.data.batch import Batch
from heddle.data.loader import Loader
from heddle.data.transfer import map_tensors, send
from heddle.dataset.schema import GraphSchema
from heddle.engine.checkpoint import Description, TrainedRows
from heddle.engine.paths import open_inference
from heddle.engine.pipeline import Pipeline
from heddle.reporting.trackers import Trackers
from heddle.runtime.errors import HeddleError, suggest
from heddle.runtime.host import peak_memory
from heddle.runtime.ranks import Ranks
from heddle.runtime.slices import share
from heddle.settings import Settings
from heddle.tasks.base import LOWER_IS_BETTER, Request, Task
from heddle.tasks.labelled import LabelledTask
from heddle.tasks.outcomes import Metrics
from heddle.training.network import Network, Step
from heddle.training.optim import Optimizer
from heddle.training.pooling import PooledSampler
from heddle.training.threads import threads_for

_PARTS = ("sampling", "feature_loading", "compute", "validation")


@dataclass
class Progress:
    """Where a run stands."""

    step: int = 0
    best_step: int = 0
    best: Metrics | None = None
    stale: int = 0  # Validations since the best one.
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_PARTS, 0.0))
    # Since the last logged loss. The sum is this rank's, and stays on its device until it is read.
    loss_sum: Tensor | float = 0.0
    loss_items: int = 0
    loss_steps: int = 0


class Trainer:
    def __init__(self, pipeline: Pipeline, task: Task) -> None:
        self.pipeline, self.task, self.ranks = pipeline, task, pipeline.ranks
        self.trained_before: TrainedRows = {}  # By the runs that its weights come from.
        settings, placement = pipeline.settings, pipeline.placement
        self.settings = settings.trainer
        self.metric = self.settings.metric or task.default_metric
        if self.metric not in task.metric_names:
            hint = suggest(self.metric, task.metric_names)
            raise HeddleError(f"trainer.metric={self.metric}: this task has no such metric. {hint}")
        # The loss is not kept item by item, so breakdowns and resamples take the task's first.
        self.item_metric = task.metric_names[0] if self.metric == "loss" else self.metric
        self.validates = self.settings.evaluate and "valid" in task.splits
        self.has_network = settings.model.has_network
        self.module = Network(pipeline, task.head)
        self._sampler = PooledSampler(pipeline, task)
        self._ahead: dict[tuple[int, int], tuple[Tensor, tuple[Request, bool]]] = {}
        prefetch = settings.sampler.prefetch
        self.loader = Loader(
            task.num_items,
            settings.sampler.batch_size * self.ranks.size * self.settings.accumulate,
            self._prepare,
            seed=settings.seed,
            prefetch=(2 if placement.gpu else 0) if prefetch is None else prefetch,
            window=task.shuffle_window,
            parts=self.settings.accumulate,
            gpu=placement.gpu,
        )
        steps = self.settings.epochs * self.loader.steps_per_epoch
        self.total_steps = min(steps, self.settings.max_steps or steps) * self.has_network
        self.decay_steps = self.settings.decay_steps or self.total_steps
        decay_steps = self.decay_steps if self.settings.lr_decay else None
        self.optimizer = Optimizer(self.module, self.settings, self.ranks, decay_steps)
        self.module.optimizer, self.progress = self.optimizer, Progress()

    @property
    def is_done(self) -> bool:
        patience = self.settings.patience or math.inf
        return self.progress.step >= self.total_steps or self.progress.stale >= patience

    def describe(self, settings: Settings) -> Description:
        """`settings` are those to store, with the paths that the run has settled on."""
        schema = GraphSchema.of(self.pipeline.dataset, settings.data.drop_relations)
        shape, state = self.pipeline.shape, self.task.state()
        return Description(settings, schema, state, shape.edges, shape.history, self.trained_before)

    def _request(self, items: Tensor, step: int, turn: int) -> tuple[Request, bool]:
        """And whether it counts. A rank's turns divide a step's items as more ranks would."""
        ranks, turns = self.ranks, self.settings.accumulate
        part = share(items.shape[0], ranks.rank * turns + turn, ranks.size * turns)
        counts = part.start < part.stop
        return self.task.request(items, step, part if counts else slice(0, 1)), counts

    def _rest_of_epoch(self, step: int) -> Iterator[Request]:
        """For a pool. The requests are kept for their steps."""
        per_epoch, self._ahead = self.loader.steps_per_epoch, {}
        last = step - step % per_epoch + per_epoch
        for later in range(step, min(last, self.total_steps) if step < self.total_steps else last):
            for turn in range(self.settings.accumulate):
                items = self.loader.items(later)
                self._ahead[later, turn] = items, (found := self._request(items, later, turn))
                yield found[0]

    def _prepare(self, items: Tensor, step: int, turn: int = 0) -> Step:
        started, turns = time.perf_counter(), self.settings.accumulate
        ahead = self._ahead.pop((step, turn), None)
        is_made = ahead and torch.equal(ahead[0], items)
        request, counts = ahead[1] if ahead and is_made else self._request(items, step, turn)
        sample: Any = request.frontier or self._sampler.sample(
            request, step, self._rest_of_epoch(step)
        )
        sampled = time.perf_counter()
        batch = self.pipeline.fetch(sample, step * turns + turn)
        targets = map_tensors(request.targets, lambda t: send(t, self.pipeline.placement.compute))
        seconds = {"sampling": sampled - started, "feature_loading": time.perf_counter() - sampled}
        return Step(batch, targets, items.shape[0], counts, seconds, turn == turns - 1)

    def train_step(self, step: Step) -> Tensor:
        """Forward, backward and update. Returns this rank's summed loss, still on its device."""
        with threads_for(self._work(step)):
            loss = self.module.summed_loss(step)
            self.module.share(loss, step).backward()
            self.optimizer.update()
        self.optimizer.zero_grad()
        return loss.detach()

    def _work(self, step: Step) -> float:
        """About how many values a step handles. That of a loss on links is not known."""
        if not (isinstance(self.task, LabelledTask) and isinstance(step.batch, Batch)):
            return math.inf
        work = step.batch.seed_rows.shape[0] * self.task.labels.in_channels
        for block, width in zip(step.batch.sample.blocks, self._widths, strict=True):
            work += width * (block.degree.shape[0] + sum(b.index.shape[0] for b in block.bags))
        return work

    @cached_property
    def _widths(self) -> list[int]:
        shapes = [layer.shape for layer in self.pipeline.model.layers]
        return [max(*shape.in_channels, shape.out_channels) for shape in shapes]

    def measure_untrained(self) -> None:
        """Before the first step: the task may compare with the model as it starts."""
        if self.settings.evaluate and not self.progress.step:
            self.task.measure_untrained(open_inference(self.pipeline))

    def fit(
        self, tracker: Trackers, save_best: Callable[[], None], after_step: Callable[[], None]
    ) -> None:
        progress, settings, per_epoch = self.progress, self.settings, self.loader.steps_per_epoch
        interval = _Interval()
        with closing(self.loader.batches(range(progress.step, self.total_steps))) as steps:
            while not self.is_done:
                step, started = next(steps), time.perf_counter()
                loss = self.train_step(step)
                interval.add(step, time.perf_counter() - started)
                progress.loss_sum = loss + progress.loss_sum
                if not step.is_last:
                    continue
                progress.loss_items += step.items
                progress.loss_steps += 1
                progress.step += 1
                tracker.count_step()
                last = progress.step == self.total_steps
                position = self.position
                due = progress.loss_steps >= settings.log_every
                if last or due or progress.step % per_epoch == 0:
                    tracker.log(
                        position
                        | {"train/lr": self.optimizer.lr}
                        | interval.record(progress, self.ranks)
                    )
                    if self.validates and (last or position["epoch"] % settings.eval_every == 0):
                        with self.optimizer.averaged():
                            tracker.log(position | self._validate(save_best))
                    interval = _Interval()
                after_step()
        self._sampler.forget()
        if not self.validates:
            self.require_finite_weights()
            progress.best_step = progress.step
            with self.optimizer.averaged():
                save_best()
        elif progress.best is None:  # It resumed with no step left, before its first validation.
            with self.optimizer.averaged():
                tracker.log(self.position | self._validate(save_best))

    @property
    def position(self) -> dict[str, float]:
        step = self.progress.step
        return {"step": step, "epoch": step / self.loader.steps_per_epoch}

    def require_finite_weights(self) -> None:
        """Before saving, so that a diverged model never replaces a sound one."""
        finite = all(weight.sum().isfinite() for weight in self.module.parameters())
        if not all(self.ranks.gather(finite)):  # Each has other rows of a sharded table.
            raise HeddleError(
                f"The weights are not finite by step {self.progress.step}. Lower trainer.lr."
            )

    def measure(self, whole: bool = False) -> Metrics:
        """The validation metrics of the present weights. Unless `whole`, a sample may do."""
        started = time.perf_counter()
        self.require_finite_weights()
        self.ranks.copy_lead_(list(self.pipeline.model.layers.buffers()))  # Such as a batch norm's.
        embed = open_inference(self.pipeline)
        metrics = self.task.evaluate(embed, "valid") if whole else self.task.validate(embed)
        self.progress.seconds["validation"] += time.perf_counter() - started
        return self.ranks.gather(metrics)[0]  # So that no rounding makes ranks decide apart.

    def _validate(self, save_best: Callable[[], None]) -> Metrics:
        progress, metrics = self.progress, self.measure()
        if math.isnan(metrics[self.metric]):
            raise HeddleError(
                f"trainer.metric={self.metric} is undefined on the validation rows, whose labels "
                "are all alike. Use another split, or trainer.metric=loss."
            )
        progress.stale += 1
        if progress.best is None or merit(metrics, self.metric) > merit(progress.best, self.metric):
            progress.best, progress.best_step, progress.stale = metrics, progress.step, 0
            save_best()
        return {f"valid/{name}": value for name, value in metrics.items()}


def merit(metrics: Metrics, metric: str) -> tuple[float, float]:
    """Higher is better. Accuracy on few rows often ties, and then the loss decides."""
    sign = -1 if metric in LOWER_IS_BETTER else 1
    return sign * metrics[metric], -metrics.get("loss", 0.0)


class _Interval:
    """The work and time of this process between two log records."""

    def __init__(self) -> None:
        self.steps = self.items = self.edges = 0
        self.started = time.perf_counter()
        self.seconds: Counter[str] = Counter()

    def add(self, step: Step, compute: float) -> None:
        self.seconds.update(step.seconds | {"compute": compute})
        self.steps += step.is_last
        self.items += step.items * step.is_last
        self.edges += step.batch.sample.num_edges

    def record(self, progress: Progress, ranks: Ranks) -> Metrics:
        sums = torch.tensor([float(progress.loss_sum), self.edges], dtype=torch.float64)
        total, edges = ranks.sum_(sums).tolist()
        loss = total / progress.loss_items
        progress.loss_sum, progress.loss_items, progress.loss_steps = 0.0, 0, 0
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
            "speed/edges_per_second": edges / seconds,
        }
