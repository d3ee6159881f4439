"""Boosted trees as a second member beside the GNN, and how the two are blended."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import TypeAdapter

from heddle.models.trees import Trees
from heddle.tasks.outcomes import Metrics, Outcomes

if TYPE_CHECKING:
    from heddle.tasks.base import Embed, Task


@dataclass(frozen=True)
class Blend:
    """The model's score is `slope * (weight * trees + (1 - weight) * gnn) + shift`.

    A member whose weight is zero is never run.
    """

    trees: tuple[Trees, ...]  # Their outputs lie side by side, as those for each tag do.
    inputs: dict[str, Any]  # What the task needs to make their columns again, as JSON values.
    weight: float = 1.0
    slope: float = 1.0
    shift: float = 0.0
    # Trees that also learned from the validation rows. They score only examples from `since` on,
    # when all of those labels were known, so that no example is scored by a fit that saw it.
    refitted: tuple[Trees, ...] = ()
    since: float = 0.0
    forests: int = 1  # The trees are so many fits in a row, whose outputs are averaged.

    def raw_scores(self, matrix: np.ndarray, time: np.ndarray | None = None) -> np.ndarray:
        """`[rows, outputs]` of the trees, for examples with these columns and times."""

        def through(trees: tuple[Trees, ...], rows: np.ndarray) -> np.ndarray:
            outputs = np.concatenate([part(rows) for part in trees], axis=1)
            by_forest = outputs.reshape(len(rows), self.forests, outputs.shape[1] // self.forests)
            return np.add.reduce(by_forest, 1) / self.forests

        if time is None or not self.refitted or not (late := time >= self.since).any():
            return through(self.trees, matrix)
        if late.all():
            return through(self.refitted, matrix)
        out = np.empty((len(matrix), sum(part.outputs for part in self.trees) // self.forests))
        out[late] = through(self.refitted, matrix[late])
        out[~late] = through(self.trees, matrix[~late])
        return out

    def mix(self, gnn: Any, trees: Any) -> Any:
        """Of two arrays or two tensors. That of a member without weight may be None."""
        if 0 < self.weight < 1:
            return self.slope * (self.weight * trees + (1 - self.weight) * gnn) + self.shift
        return self.slope * (trees if self.weight else gnn) + self.shift

    def describe(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def restore(stored: dict[str, Any]) -> "Blend":
        return TypeAdapter(Blend).validate_python(stored)


class MemberScores:
    """One split under several blends of the same trees. This one runs the members again for each,
    and a task's subclass may keep their scores."""

    def __init__(self, task: "Task", embed: "Embed", split: str) -> None:
        self.task, self.embed, self.split = task, embed, split

    def metrics(self, blend: Blend, member: str | None = None) -> Metrics:
        """As `Task.evaluate`. `member` names the one that this blend consists of."""
        return self.task.with_blend(blend).evaluate(self.embed, self.split)

    def outcomes(self, blend: Blend) -> Outcomes:
        return self.task.with_blend(blend).outcomes(self.embed, self.split)

    def calibrated(self, blend: Blend) -> Blend:
        """With the slope and shift that suit these rows."""
        return blend
