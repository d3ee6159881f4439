"""How far a prediction's score moves when something is taken away, measured by doing so."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from heddle.data.stacked import rows_of
from heddle.engine.neighbourhood import graph_of
from heddle.predict.explain.changes import PAIR, PairCell, Statistics, Variant, blank
from heddle.predict.explain.pair_features import pair_variants
from heddle.predict.explain.variants import Variants
from heddle.predict.explain.view import View
from heddle.tasks.base import Case
from heddle.tasks.pair_history import PairHistory, Past
from heddle.tasks.tree_inputs import TreeInputs

PASS_EDGES = 1 << 19  # The most that the variants of one pass may add to the view's own.
ROUNDING = 2e-6  # A smaller relative change of the output is no effect.


class Effects:
    """The score is a link's score, an amount, or the log-odds of a class: the positive one of two,
    and otherwise the likeliest. A probability near 1 would hardly move, whatever is taken away.

    `score` and `label`, which names that class, are known after the first call.
    """

    def __init__(self, case: Case) -> None:
        self.case, self.view = case, View.of(case)
        self.score = 0.0
        self.label: str | None = None
        self._size = sum(len(edges.src) for edges in self.view.lists)

    def __call__(self, variants: Sequence[Variant]) -> np.ndarray:
        """For each, the score minus the score with its changes."""
        together = Variants(self.view, [(), *variants])
        if len(variants) > 1 and together.num_edges > 2 * self._size + PASS_EDGES:
            half = len(variants) // 2
            return np.concatenate([self(variants[:half]), self(variants[half:])])
        with torch.no_grad():
            scores, self.label = self.case.task.explained(self._scores(together, [(), *variants]))
        self.score = float(scores[0])
        return (scores[0] - scores)[1:].numpy()

    def _scores(self, together: Variants, variants: Sequence[Variant]) -> Tensor:
        """`[variants, outputs]`."""
        case, whole, around = self.case, self.case.embed.pipeline, together.neighbourhood()
        dataset, seeds = around.dataset(whole), torch.from_numpy(around.seeds)
        together.blank_cells(dataset)
        events = replace(dataset, graph=graph_of(around.events, dataset.graph))
        time, history = case.times(len(seeds)), None
        past: Past | np.ndarray | None = None
        if whole.history and time is not None:
            history = self.view.history.of_variants(events, seeds, time)
            rows = [row for part in history.by_type for row in part.numpy()]
            for end, places in enumerate(history.rows.view(-1, len(variants)).tolist()):
                _blank_statistics(end, dict(enumerate(rows[at] for at in places)), variants)
        if case.task.pair_history and time is not None:
            (src, dst), pairs = seeds.view(2, -1), PairHistory(events, case.task.pair_history.head)
            past = pairs.between(src, dst, time[: len(src)])
            by_variant = zip(past.rows.tolist(), past.statistics.numpy(), strict=True)
            _blank_statistics(PAIR, dict(by_variant), variants)
        if case.task.pair_reader:
            past = pair_variants(case, self.view, variants)
        inputs = case.inputs and rows_of(case.inputs, torch.zeros(len(variants), dtype=torch.int64))
        for at, change in _each(variants):
            if inputs and isinstance(change, PairCell):
                blank(inputs, at, change.column)

        def of_gnn() -> Tensor:
            pipeline = around.pipeline(whole, dataset, together.unlabelled())
            ends = whole.model(around.batch(pipeline, history)).split(len(variants))
            return without_rounding(case.task.variant_outputs(case, ends, inputs, past).cpu())

        def of_trees() -> TreeInputs:
            ends = seeds.view(-1, len(variants))
            found = TreeInputs.of(dataset, ends, time, history, whole.shape, inputs)
            return found.with_pair_features(past) if isinstance(past, np.ndarray) else found

        return case.task.variant_scores(of_gnn, of_trees)


def without_rounding(outputs: Tensor) -> Tensor:
    """Rows that differ from the first only by rounding become equal to it."""
    moved = (outputs - outputs[0]).abs().amax(1) > ROUNDING * (1 + outputs[0].abs().max())
    return torch.where(moved[:, None], outputs, outputs[0])


def _each(variants: Sequence[Variant]) -> Iterator[tuple[int, object]]:
    return ((at, change) for at, changes in enumerate(variants) for change in changes)


def _blank_statistics(of: int, rows: dict[int, np.ndarray], variants: Sequence[Variant]) -> None:
    """`rows` has the history of a seed or of the pair, under each variant that leaves it one."""
    for at, change in _each(variants):
        if isinstance(change, Statistics) and change.of == of and at in rows:
            which = list(change.positions)
            rows[at][which] = np.nan if change.typical is None else change.typical[which]
