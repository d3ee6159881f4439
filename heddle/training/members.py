"""The members of a model: the GNN, the trees that may join it, and their blend."""

import logging
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec

import numpy as np

from heddle.engine.paths import open_inference
from heddle.runtime.errors import HeddleError
from heddle.settings import Settings
from heddle.tasks.base import LOWER_IS_BETTER, Embed, Task
from heddle.tasks.blend import Blend, MemberScores
from heddle.tasks.outcomes import Metrics
from heddle.training.resampling import bootstrap
from heddle.training.trainer import Trainer

log = logging.getLogger(__name__)

WEIGHTS = np.linspace(0, 1, 5)  # Of the trees.
RESAMPLES = 30
LEAST_WEIGHT = 0.15  # A member with less is not worth its time at prediction.


def uses_trees(settings: Settings, task: Task) -> bool:
    """Refuses trees that cannot be had, so call it before any slow work."""
    model = settings.model
    if model.has_network and model.trees in ("auto", False):
        if not (model.trees and task.wants_trees):
            return False
    elif not task.has_trees:
        key = "model.trees=true" if model.has_network else "model=trees"
        raise HeddleError(f"{key}: task={task.name} has no columns for trees here. Leave it out.")
    if not find_spec("lightgbm"):
        raise HeddleError("Trees need LightGBM: pip install lightgbm, or set model.trees=false.")
    return True


class Members:
    """Joins trees to a trained GNN, and measures both. Every rank calls its methods.

    The GNN's weights must not change while it is in use.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.task, self.ranks = trainer, trainer.task, trainer.ranks
        self.names = ["gnn", "trees"] if trainer.has_network else ["trees"]
        self.measured: dict[str, dict[str, Metrics]] = {}  # By split, and then as `measure` gives.

    @cached_property
    def embed(self) -> Embed:
        return open_inference(self.trainer.pipeline)

    @property
    def weights(self) -> dict[str, float]:
        weight = self.task.blend.weight if self.task.blend else 0.0
        return {name: round(weight if name == "trees" else 1 - weight, 2) for name in self.names}

    def fit(self) -> None:
        """Give the task its blend. Validation chooses its rounds, weight and calibration."""
        trainer, task = self.trainer, self.task
        blend = self.ranks.lead(lambda: task.fit_trees(self.embed))
        blend = replace(blend, weight=1 / len(self.names))
        if trainer.validates:
            valid = task.member_scores(self.embed, blend, "valid")
            if trainer.has_network:
                blend = replace(blend, weight=self._best_weight(valid, blend))
            blend = self.ranks.gather(valid.calibrated(blend))[0]
            self._measure(valid, blend)
            if trainer.settings.refit == "auto" and blend.weight:
                blend = self._with_later_trees(blend)
        rounds = max(trees.rounds for trees in blend.trees)
        log.info("Trees: %d rounds, with the weight %.2f", rounds, blend.weight)
        task.blend = blend

    def fit_like(self, blend: Blend) -> None:
        """Keep every choice of an earlier fit's blend, and grow its trees on this fit's rows."""
        trees = self.ranks.lead(lambda: self.task.fit_trees(self.embed, like=blend).trees)
        self.task.blend = replace(blend, trees=trees)

    def _best_weight(self, valid: MemberScores, blend: Blend) -> float:
        """The mean of the best weights on resamples of the rows. So few rows give an even blend,
        and a member is dropped only if it clearly adds nothing."""
        metric = self.trainer.item_metric
        tried = {str(w): valid.outcomes(replace(blend, weight=float(w))) for w in WEIGHTS}
        first = next(iter(tried.values()))
        measures = {name: outcomes.measure for name, outcomes in tried.items()}
        draws = bootstrap(measures, np.arange(len(first.degree)), first.cost, RESAMPLES)
        merits = np.stack([draw[metric] for draw in draws.values()])
        merits = np.nan_to_num(-merits if metric in LOWER_IS_BETTER else merits)
        is_best = merits == merits.max(0)
        weight = round(float((WEIGHTS @ is_best / is_best.sum(0)).mean()), 2)
        return weight if LEAST_WEIGHT <= weight <= 1 - LEAST_WEIGHT else float(round(weight))

    def _with_later_trees(self, blend: Blend) -> Blend:
        """Where the test follows validation in time, its trees may learn from validation too."""
        task, examples = self.task, self.task.examples
        if examples.time is None or not self.trainer.pipeline.history:
            return blend
        seen = np.concatenate([examples.rows["train"], examples.rows["valid"]])
        time = examples.time.numpy()
        known = time + (examples.horizon or 0) if examples.known_at is None else examples.known_at
        since = max(float(known[seen].max()), float(np.nextafter(time[seen].max(), np.inf)))
        if len(test := time[examples.rows["test"].numpy()]) and np.median(test) < since:
            return blend
        refitted = self.ranks.lead(lambda: task.fit_trees(self.embed, ("train", "valid"), blend))
        return replace(blend, refitted=refitted.trees, since=since)

    def measure(self, split: str) -> dict[str, Metrics]:
        """The metrics of each member alone, and those of the blend under `model`."""
        if split not in self.measured and (blend := self.task.blend):
            both = replace(blend, weight=1 / len(self.names))
            self._measure(self.task.member_scores(self.embed, both, split), blend)
        return self.measured[split]

    def _measure(self, scores: MemberScores, blend: Blend) -> None:
        found = {}
        for name in self.names:
            alone = replace(blend, weight=float(name == "trees"), slope=1.0, shift=0.0)
            found[name] = scores.metrics(alone, member=name)
        found["model"] = scores.metrics(blend)
        self.measured[scores.split] = self.ranks.gather(found)[0]
