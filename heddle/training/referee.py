"""When the training of a search's candidate should stop."""

import math
import statistics
from collections.abc import Callable

from heddle.training.budget import Budget
from heddle.training.candidates import Candidate, Status
from heddle.training.trainer import Trainer, merit

PROBE_STEPS = 5  # These tell how long a step takes.
# Before both of these, a learning curve says too little for its candidate to be dropped.
GRACE_STEPS, GRACE_VALIDATIONS = 20, 3
# What the test, the predictions and a short report take: some passes as long as a validation, and a
# share of the budget for the rest. No more than `MOST_RESERVED` of it is kept back for them.
FINAL_PASSES, FINAL_SHARE, MOST_RESERVED = 6, 0.1, 0.5


def reserve(candidate: Candidate, budget: Budget) -> float:
    """The seconds that a candidate would need to finish the run as the winner."""
    passes = candidate.build_seconds + FINAL_PASSES * candidate.validation_seconds
    return min(passes + FINAL_SHARE * budget.seconds, MOST_RESERVED * budget.seconds)


class Halt(Exception):
    """Ends a candidate's training after a step."""

    def __init__(self, status: Status, note: str = "") -> None:
        self.status, self.note = status, note


def is_hopeless(curve: list[tuple[int, float]], to_beat: float) -> bool:
    """Whether twice the gain of the last third of its validations would not reach `to_beat`."""
    if len(curve) < GRACE_VALIDATIONS or curve[-1][0] < GRACE_STEPS:
        return False
    best, earlier = curve[-1][1], curve[-1 - max(2, len(curve) // 3)][1]
    return best + 2 * (best - earlier) < to_beat


class Referee:
    """Watches one stretch of a candidate's training, and ends it.

    Args:
        to_beat: The best merit of the other candidates, if any has one.
        end: The budget's seconds at which the stretch is over, given the time that is reserved.
        is_last: Whether the candidate then ends for good, where it would otherwise pause.
    """

    def __init__(
        self,
        candidate: Candidate,
        trainer: Trainer,
        budget: Budget,
        to_beat: float | None,
        end: Callable[[], float],
        is_last: bool,
    ) -> None:
        self.candidate, self.trainer, self.budget = candidate, trainer, budget
        self.to_beat, self.end, self.is_last = to_beat, end, is_last
        self.time = budget.spent()
        self.probes: list[float] = []
        self.between = trainer.settings.eval_every * trainer.loader.steps_per_epoch
        candidate.curve = [point for point in candidate.curve if point[0] <= trainer.progress.step]

    def after_step(self) -> None:
        candidate, trainer, step = self.candidate, self.trainer, self.trainer.progress.step
        validated = step % self.between == 0 or step == trainer.total_steps
        self._time_step(validated)
        if validated and trainer.progress.best:
            candidate.curve.append((step, merit(trainer.progress.best, trainer.metric)[0]))
        if trainer.is_done or step == 1:  # One step says too little of the speed.
            return
        too_slow = 3 * candidate.validation_seconds > self.budget.seconds - self.time
        if too_slow and self.to_beat is not None and not (candidate.curve or candidate.valid):
            raise Halt("dropped", "It is too slow to be validated and tested in time.")
        if validated and self.to_beat is not None and is_hopeless(candidate.curve, self.to_beat):
            raise Halt("dropped", "It was behind, and gained too slowly.")
        if step == PROBE_STEPS and not self.is_last and not candidate.limits:
            self._plan()
        if self.time + self.step_seconds + candidate.validation_seconds < self.end():
            return
        if not self.is_last:
            raise Halt("paused")
        if step + 1 < trainer.total_steps:
            trainer.total_steps = step + 1  # The last step is always validated.
            candidate.limits["trainer.max_steps"] = step + 1
            if trainer.settings.lr_decay:
                candidate.limits["trainer.decay_steps"] = trainer.decay_steps

    @property
    def step_seconds(self) -> float:
        """The median, since a first step may compile kernels."""
        return statistics.median_low(self.probes or [0.0])

    def _time_step(self, validated: bool) -> None:
        candidate, before, self.time = self.candidate, self.time, self.budget.spent()
        if validated:
            candidate.validation_seconds = max(0.0, self.time - before - self.step_seconds)
        elif len(self.probes) < PROBE_STEPS:
            self.probes.append(self.time - before)
            if len(self.probes) > 1 and not (candidate.curve or candidate.valid):
                # Until one is timed, a validation counts as half of training on as many rows.
                task, steps = self.trainer.task, self.trainer.loader.steps_per_epoch
                rows = len(task.examples.rows["valid"]) / task.num_items
                candidate.validation_seconds = self.step_seconds * steps * min(rows, 1.0) / 2

    def _plan(self) -> None:
        """Where the learning rate would not reach zero in time, start again with fewer steps."""
        candidate, trainer, left = self.candidate, self.trainer, self.end() - self.time
        each = self.step_seconds + candidate.validation_seconds / self.between
        left -= candidate.build_seconds + candidate.validation_seconds
        fitting = math.floor(left / each) if each else math.inf
        if trainer.settings.lr_decay and PROBE_STEPS < fitting < trainer.total_steps:
            candidate.limits["trainer.max_steps"] = int(fitting)
            raise Halt("waiting")
