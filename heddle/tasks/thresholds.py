"""How validation chooses the score above which a class or tag is predicted."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from heddle.runtime.errors import HeddleError
from heddle.runtime.options import Group, setting

_SLACK = 1e-9  # 0.29 * 100 rows is 29, although it is computed as 28.999...


@dataclass
class ThresholdRule(Group):
    """At most one of its keys is set. With none, the rule is the best F1."""

    prefix: ClassVar[str] = "task.threshold."
    flag_rate: float | None = setting(
        None, "Flag at most this share of validation, in place of the best F1.", above=0, below=1
    )
    precision: float | None = setting(
        None, "Or flag as many as this precision allows.", above=0, most=1
    )
    recall: float | None = setting(None, "Or flag as few as this recall needs.", above=0, most=1)
    cost: Any = setting(
        None, "Or flag at the least cost of false positives and negatives, as `'{fp: 1, fn: 20}'`."
    )

    def check(self) -> None:
        given, cost = self._given, self.cost
        if len(given) > 1:
            raise HeddleError(f"task.threshold: set only one of {' and '.join(given)}.")
        if cost is not None and not (
            isinstance(cost, dict)
            and cost.keys() == {"fp", "fn"}
            and all(type(price) in (int, float) and 0 < price < math.inf for price in cost.values())
        ):
            raise self.error("cost", "expected two positive numbers, as '{fp: 1, fn: 20}'.")

    @property
    def _given(self) -> list[str]:
        return [key for key, value in vars(self).items() if value is not None]

    @property
    def key(self) -> str | None:
        return next(iter(self._given), None)

    def __str__(self) -> str:
        return str({key: getattr(self, key) for key in self._given})

    def aim(self) -> str:
        """As a noun phrase."""
        if self.cost:
            fp, fn = self.cost["fp"], self.cost["fn"]
            return f"the least cost, at {fp:g} for a false positive and {fn:g} for a false negative"
        if self.key:
            return f"a {self.key.replace('_', ' ')} of {100 * getattr(self, self.key):g}%"
        return "the best F1"

    def misses(self, valid: dict[str, float]) -> list[str]:
        """A warning, if validation's metrics show that no threshold could meet the rule."""
        if self.precision and (best := valid.get("precision", 1)) < self.precision - _SLACK:
            problem = f"no threshold reaches this on validation. The best there is {best:.3f}."
            return [str(self.error("precision", problem))]
        return []

    def choose(self, truth: np.ndarray, scores: np.ndarray) -> float | None:
        """None where the rows cannot tell. Rows with equal scores are never parted.

        A precision that no threshold reaches gives the best that there is.
        """
        everyone = np.sort(scores, axis=None)
        if self.flag_rate:
            return _flagging(everyone, math.floor(self.flag_rate * len(everyone) + _SLACK))
        if not truth.any():
            return None
        flagged, hits = cuts = precision_recall(truth, scores)
        if self.cost:
            flagged, hits = np.append(flagged, 0), np.append(hits, 0)
            best = (self.cost["fp"] * (flagged - hits) - self.cost["fn"] * hits).argmin()
        elif self.recall:
            best = np.flatnonzero(cuts.recall >= self.recall - _SLACK)[-1]
        elif self.precision:
            best = (cuts.precision >= min(self.precision - _SLACK, cuts.precision.max())).argmax()
        else:
            best = (cuts.precision * cuts.recall / (cuts.precision + cuts.recall)).argmax()
        return _flagging(everyone, int(flagged[best]))


class Cuts(NamedTuple):
    """From the lowest threshold to the highest."""

    flagged: np.ndarray
    hits: np.ndarray

    @property
    def precision(self) -> np.ndarray:
        return self.hits / self.flagged

    @property
    def recall(self) -> np.ndarray:
        return self.hits / self.hits[0]


def precision_recall(truth: np.ndarray, scores: np.ndarray) -> Cuts:
    """A cut just below each positive's score, since no other can be best. There must be one."""
    everyone, positives = np.sort(scores, axis=None), np.sort(scores[truth.astype(bool)])
    return Cuts(*(len(rows) - rows.searchsorted(positives) for rows in (everyone, positives)))


def _flagging(ascending: np.ndarray, count: int) -> float:
    """The threshold with at most `count` scores above it. It lies halfway between two scores, so
    that rounding cannot move a row across it."""
    if count >= len(ascending):
        return float(ascending[0]) - 0.5
    below = ascending[-count - 1]
    above = ascending[ascending.searchsorted(below, "right") :]
    return float(below + (above[0] if len(above) else below + 1)) / 2


def carried_over(threshold: float, before: np.ndarray, after: np.ndarray) -> float:
    """The nearest threshold at which the scores `after` flag about as many as those `before` did.

    Two fits' scores may be shifted against each other. Both must be of rows that both fits learned
    from, so that the one's overfitting cancels the other's.
    """
    count, ascending = int((before > threshold).sum()), np.sort(after, axis=None)
    chance = int(math.sqrt(count) / 2)
    if abs(int((ascending > threshold).sum()) - count) <= chance:
        return threshold
    low, high = (_flagging(ascending, count + more) for more in (chance, -chance))
    return min(max(threshold, low), high)
