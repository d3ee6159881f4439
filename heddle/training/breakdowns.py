"""Results cut by date, by degree and by score, as plain rows."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from heddle.data.dataset import Dataset, Examples
from heddle.data.graph import Graph
from heddle.dataset.prediction_inputs import show_times
from heddle.ops.cpu.ranges import first_after
from heddle.ops.segments import offsets, select_segments
from heddle.tasks.label_kinds import LABEL_KINDS
from heddle.tasks.outcomes import Measure, Metrics

MAX_PERIODS = 12
TOP_PERCENTS = (1, 5, 10)
Groups = list[tuple[str, np.ndarray]]


def by_group(
    groups: Groups, measures: Mapping[str, Measure], metric: str
) -> list[tuple[str, int, Metrics]]:
    return [
        (name, len(rows), {label: measure(rows)[metric] for label, measure in measures.items()})
        for name, rows in groups
    ]


def octaves(values: np.ndarray) -> Groups:
    """The positions of the values in 0, 1, 2-3, 4-7, ..."""
    bits = np.frexp(values)[1]
    return [
        (f"{2 ** (b - 1):,}\u2013{2**b - 1:,}" if b > 1 else str(b), np.flatnonzero(bits == b))
        for b in np.unique(bits).tolist()
    ]


def degrees(graph: Graph, nodes: Tensor, time: Tensor | None) -> Tensor:
    """As of each node's time, since its later edges would give its label away."""
    if time is None or graph.time is None:
        return graph.in_degree(nodes)
    runs, ptr = select_segments(graph.run_ptr, nodes)
    first, end = (graph.edge_ptr[at].numpy()[:, None] for at in (runs, runs + 1))
    now = time.repeat_interleave(ptr.diff()).numpy()[:, None]
    counts = first_after(graph.time.numpy(), now, first, end) - first
    return offsets(torch.from_numpy(counts[:, 0]))[ptr].diff()


def periods(dataset: Dataset, time: np.ndarray) -> Groups:
    """Each of a few distinct times, or else periods of about as many rows each."""
    cuts = np.unique(time)
    if len(cuts) > MAX_PERIODS:
        cuts = np.unique(np.sort(time)[np.arange(MAX_PERIODS) * len(time) // MAX_PERIODS])
    period = np.searchsorted(cuts, time, "right") - 1
    groups = [np.flatnonzero(period == number) for number in range(len(cuts))]
    return [(_span(dataset, time[rows]), rows) for rows in groups]


def split_dates(dataset: Dataset, examples: Examples) -> list[dict[str, Any]]:
    """Each split's size and times, and its share of positives or its mean label."""
    time, labels, found = examples.time, examples.labels, []
    for name, rows in examples.rows.items():
        if len(rows):
            found.append({"split": name, "count": len(rows)})
            if time is not None:
                found[-1]["dates"] = _span(dataset, time[rows].numpy())
            if labels and LABEL_KINDS[labels.kind].one_score:
                found[-1]["mean"] = float(labels.values[rows].double().mean())
    return found


def _span(dataset: Dataset, time: np.ndarray) -> str:
    shown = show_times(np.array([time.min(), time.max()]), dataset.readings).cast("string")
    ends = [
        (end or "the start").replace(".000000", "").removesuffix(" 00:00:00")
        for end in shown.to_pylist()
    ]
    return " to ".join(dict.fromkeys(ends))


def top_means(scores: np.ndarray, truth: np.ndarray) -> list[tuple[int, int, float]]:
    """For the top 1, 5 and 10% by score: that percentage, the rows, and their mean label.

    Rows that tie at the cut share the places that are left.
    """
    found, ordered = [], np.sort(scores)
    for percent in TOP_PERCENTS:
        count = math.ceil(len(scores) * percent / 100)
        above, tied = scores > ordered[-count], scores == ordered[-count]
        total = truth[above].sum() + (count - above.sum()) * truth[tied].mean()
        found.append((percent, count, float(total / count)))
    return found
