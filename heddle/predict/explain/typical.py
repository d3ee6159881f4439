"""What is usual for nodes like those of one prediction, so that a reason can be what is not.

It is judged on a sample, and only by what was known at the prediction's time.
"""

from dataclasses import replace
from functools import cache, cached_property

import numpy as np
import torch

from heddle.data.dataset import Columns
from heddle.data.overlay import Overlay, node_features
from heddle.features.inputs import NamedInput
from heddle.ops.segments import offsets, select_segments
from heddle.predict.explain.changes import TYPICAL
from heddle.tasks.base import Case

SAMPLE = 128
NEARLY_ALL = 0.95


class Typical:
    def __init__(self, case: Case) -> None:
        self.case, self.now = case, np.inf if case.time is None else case.time
        self.dataset = case.dataset.old if isinstance(case.dataset, Overlay) else case.dataset
        self.graph = self.dataset.graph
        self._sample, self._counts = cache(self._draw), cache(self._count)

    def needs(self, node: int, relation: int, count: int) -> bool:
        """Whether the node's `count` edges of a relation are only what nearly all of its kind have:
        just as many, or for examples, at least its one."""
        is_example = self._is_example(node)
        counts = self._counts(relation, is_example)
        usual = counts >= 1 if is_example and count == 1 else counts == count
        return len(usual) > 0 and usual.mean() >= NEARLY_ALL

    def column(self, node: int, column: NamedInput) -> NamedInput:
        """With the value that stands in for a cell, where zero or none would be a rare one: the
        model reads a missing date as this very moment."""
        has_degrees = column.state.get("type") == "degrees"
        if not (column.dates or has_degrees):
            return column
        number = self.graph.type_of(node)
        if not len(nodes := self._sample(number, self._is_example(node))[0]):
            return column
        features = node_features(self.dataset, number, nodes)
        value: np.ndarray | float
        if has_degrees and features.dense is not None:
            value = features.dense[:, column.dense.start :].double().mean(0).numpy()
        else:
            value = self._date(node, nodes, features.dates, column.dates[0])
        return replace(column, state=column.state | {TYPICAL: value})

    def _date(self, node: int, nodes: np.ndarray, dates: Columns | None, at: int) -> float:
        """The median. An event's own date is taken by how far it lies from the event."""
        assert dates is not None
        name = self.graph.node_types[self.graph.type_of(node)]
        found, born = dates.values[:, at], self.dataset.time_of(name, torch.tensor([node, *nodes]))
        if born is not None and self._is_example(node) and born[0] >= self.now:
            found = found - born[1:] + born[0]
        return float(found.nanmedian())

    def history(self, seed: int, own: np.ndarray) -> np.ndarray | None:
        """The median of each column, or NaN where most have none. Where the seed's `own` value is
        the median and yet a third of all lie to one side of it, it is set against those."""
        history, number = self.case.embed.pipeline.history, self.graph.type_of(seed)
        nodes, time = self._sample(number, self._is_example(seed))
        if not (history and len(nodes)):
            return None
        rows = np.sort(history.of_type(number, nodes - self.graph.type_starts[number], time), 0)
        defined = (~np.isnan(rows)).sum(0)
        low, median, high = rows[(np.outer((2, 3, 4), defined) // 6), np.arange(len(defined))]
        other = np.where(median - low > high - median, low, high)
        return np.where(2 * defined > len(rows), np.where(own == median, other, median), np.nan)

    def _is_example(self, node: int) -> bool:
        return node == int(self.case.seeds[0]) and len(self._examples[0]) > 0

    @cached_property
    def _examples(self) -> tuple[np.ndarray, np.ndarray]:
        """Some of the labelled nodes that the run stored, and their times. Those of this very time
        are left out, since an event does not know the others of its day."""
        stored = self.case.task.stored
        if stored is None or len(self.case.seeds) > 1:
            return np.empty(0, np.int64), np.empty(0)
        name, rows = stored.target["node_type"], np.arange(len(stored.ids))
        if stored.time is not None:
            rows = rows[stored.time.numpy() < self.now]
        rows = rows[np.random.default_rng(0).choice(len(rows), min(len(rows), 2 * SAMPLE), False)]
        found = self.dataset.find(name, stored.ids.take(rows)).astype(np.int64)
        rows, nodes = rows[found >= 0], found[found >= 0] + self.graph.start_of(name)
        born = self.dataset.time_of(name, torch.from_numpy(nodes))
        own = born if stored.time is None else stored.time[rows]
        time = np.full(len(nodes), self.now) if own is None else own.numpy()
        earlier = np.full(len(nodes), True) if own is None else time < self.now
        return nodes[earlier], time[earlier]

    def _draw(self, number: int, of_examples: bool) -> tuple[np.ndarray, np.ndarray]:
        """Nodes, and the times at which to look at them. Those with the lowest keys are taken, so
        that later rows change nothing."""
        if of_examples:
            return self._examples
        (start, stop), keys = self.graph.type_starts[number : number + 2], self.graph.node_key
        keys_ = np.random.default_rng(0).random(stop - start) if keys is None else keys[start:stop]
        ranks, size = torch.as_tensor(keys_), SAMPLE
        while True:
            lowest = start + ranks.topk(min(size, len(ranks)), largest=False).indices
            nodes = lowest.numpy()[self._exist(lowest)][:SAMPLE]
            if len(nodes) == SAMPLE or size >= len(ranks):
                return nodes, np.full(len(nodes), self.now)
            size *= 8

    def _exist(self, nodes: torch.Tensor) -> np.ndarray:
        """A node counts from its first edge, whose time says from when both are known."""
        graph = self.graph
        if graph.time is None:
            return np.ones(len(nodes), bool)
        runs, ptr = select_segments(graph.run_ptr, nodes)
        has_begun = graph.time[graph.edge_ptr[runs]] <= self.now
        return offsets(has_begun)[ptr].diff().numpy() > 0

    def _count(self, relation: int, of_examples: bool) -> np.ndarray:
        number = self.graph.node_types.index(self.graph.relations[relation].dst)
        nodes, time = self._sample(number, of_examples)
        rows, _, edge_time, *_ = self.dataset.edges_into(relation, torch.from_numpy(nodes))
        return np.bincount(rows[edge_time <= time[rows]], minlength=len(nodes))
