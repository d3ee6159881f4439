"""The heads for links under `model=paths`, whose one output for a pair is already a score."""

from typing import Any

import torch
from torch import Tensor

from heddle.tasks.base import Head
from heddle.tasks.pair_history import DateStep, PairHead, Past


class PathHead(Head):
    """For link prediction. It has no weights."""

    in_channels = 1

    def describe(self) -> dict[str, Any]:
        return {}

    def of_pairs(self, src: Tensor, dst: Tensor, relation: Tensor) -> Tensor:
        return src[:, 0]

    def of_table(self, scores: Tensor) -> Tensor:
        return scores

    def loss(self, outputs: Tensor, *targets: Any) -> Tensor:
        """A softmax for each query, and two queries for each edge.

        Args:
            targets: Each row's (query, column), what to add to its score, the rows of the answers,
                and the most rows of a query.
        """
        cells, raised, answers, columns = targets
        scores = outputs[:, 0] + raised
        table = scores.new_full((len(answers), columns), -torch.inf).index_put(tuple(cells), scores)
        return (table.logsumexp(1) - scores.index_select(0, answers)).sum() / 2


class PathPairHead(PairHead):
    """For link forecasts. The model's score takes the place of the two embeddings."""

    def __init__(self, channels: int, provider: dict[str, Any], repeats: bool) -> None:
        super().__init__(1, provider, repeats)
        del self.popularity, self.target

    def _with_past(self, scores: Tensor, cells: Tensor, past: Past) -> Tensor:
        """`scores` are flat, and `cells` are the pairs with a past."""
        scores, cells, past = self._beside((scores, cells, past))
        ends = self.source(scores.index_select(0, cells)[:, None])
        added = self.out(self.past(self.scaler(past.statistics)) + ends)[:, 0]
        return scores.index_add(0, cells, added).index_fill(0, past.barred, -torch.inf)

    def of_pairs(self, src: Tensor, dst: Tensor, past: Past) -> Tensor:
        return self._with_past(src[:, 0], past.rows, past)

    def of_table(self, scores: Tensor, past: Past) -> Tensor:
        cells = past.rows * scores.shape[1] + past.columns
        return self._with_past(scores.flatten(), cells, past).view_as(scores)

    def date_scores(self, outputs: Tensor, steps: tuple[DateStep, ...]) -> list[Tensor]:
        parts = outputs.split([step.sources * len(step.shift) for step in steps])
        return [
            self.of_table(part.view(step.sources, len(step.shift)), step.past)
            for part, step in zip(parts, steps, strict=True)
        ]
