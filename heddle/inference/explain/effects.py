"""How far a prediction's score moves when something is taken away, measured by doing so."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from heddle.data.batch import SeedHistory, fetch_bags
from heddle.data.dataset import Dataset
from heddle.data.placement import HOST, Placement
from heddle.data.stacked import rows_of
from heddle.engine.neighbourhood import graph_of
from heddle.features.history import History
from heddle.inference.explain.cases import Case
from heddle.inference.explain.changes import PAIR, OwnCell, Statistics, Variant, blank
from heddle.inference.explain.variants import Variants
from heddle.inference.explain.view import View
from heddle.tasks.base import Task
from heddle.tasks.edge_values import EdgeValueTask
from heddle.tasks.labelled import LabelledTask
from heddle.tasks.link import LinkTask
from heddle.tasks.link_forecast import LinkForecastTask
from heddle.tasks.pair_history import PairHistory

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
            outputs = self._outputs(together, [(), *variants]).cpu()
        moved = (outputs - outputs[0]).abs().amax(1) > ROUNDING * (1 + outputs[0].abs().max())
        scores, self.label = explained_scores(self.case.task, outputs)
        self.score = float(scores[0])
        return ((scores[0] - scores) * moved)[1:].numpy()

    def _outputs(self, together: Variants, variants: Sequence[Variant]) -> Tensor:
        """`[variants, outputs]`."""
        case, whole, around = self.case, self.case.embed.pipeline, together.neighbourhood()
        task, dataset = case.task, around.dataset(whole)
        together.blank_cells(dataset)
        events = replace(dataset, graph=graph_of(around.events, dataset.graph))
        history = None
        if whole.history and around.time is not None:
            seeds, time = map(torch.from_numpy, (around.seeds, around.time[around.seeds]))
            history = History.open(events, whole.history.layout)(seeds, time)
            _blank_histories(history, variants)
        pipeline = around.pipeline(whole, dataset, together.unlabelled())
        ends = whole.model(around.batch(pipeline, history)).split(len(variants))
        if isinstance(task, LinkTask):
            role = torch.full((len(variants),), 2 * (case.relation or 0))
            return (task.head.query(ends[0], role) * ends[1]).sum(1, keepdim=True)
        if isinstance(task, LinkForecastTask):
            return self._forecasts(task, ends, events, around.seeds, variants)[:, None]
        if not isinstance(task, EdgeValueTask):
            return ends[0]
        own = None
        if case.own is not None and task.head.inputs is not None:
            rows = rows_of(case.own, torch.full((len(variants),), case.own_row))
            for at, change in _each(variants):
                if isinstance(change, OwnCell):
                    blank(rows, at, change.column)
            placed = Placement().place_features(rows)
            own = fetch_bags(placed, None, torch.arange(len(variants)), "sum", HOST)
        return task.head(*ends, own)

    def _forecasts(
        self,
        task: LinkForecastTask,
        ends: Sequence[Tensor],
        dataset: Dataset,
        seeds: np.ndarray,
        variants: Sequence[Variant],
    ) -> Tensor:
        time = torch.full((len(variants),), self.case.time or 0.0, dtype=torch.float64)
        src, dst = torch.from_numpy(seeds).view(2, -1)
        past = PairHistory(dataset, task.head).between(src, dst, time)
        rows = dict(zip(past.rows.tolist(), past.statistics.numpy(), strict=True))
        for at, change in _each(variants):
            if isinstance(change, Statistics) and change.of == PAIR and at in rows:
                rows[at][list(change.positions)] = np.nan
        return task.head.of_pairs(ends[0], ends[1], past)


def explained_scores(task: Task, outputs: Tensor) -> tuple[Tensor, str | None]:
    """A score for each row, and for classes the one that it is about, as the first row has it."""
    head = task.labels if isinstance(task, LabelledTask) else None
    scores = (head.scores(outputs) if head else outputs).double()
    best, label = int(scores[0].argmax()), None
    if head and head.classes:
        label = head.classes[1 if head.kind == "binary" else best]
    if head and head.kind == "multiclass":
        others = scores.index_fill(1, torch.tensor(best), -torch.inf)
        return scores[:, best] - others.logsumexp(1), label
    return scores[:, best], label


def _each(variants: Sequence[Variant]) -> Iterator[tuple[int, object]]:
    return ((at, change) for at, changes in enumerate(variants) for change in changes)


def _blank_histories(history: SeedHistory, variants: Sequence[Variant]) -> None:
    rows, places = [row for part in history.by_type for row in part.numpy()], history.rows.tolist()
    for at, change in _each(variants):
        if isinstance(change, Statistics) and change.of != PAIR:
            rows[places[change.of * len(variants) + at]][list(change.positions)] = np.nan
