"""Results cut by date, by degree and by score, as plain rows."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from heddle.data.dataset import Dataset, Examples
from heddle.data.graph import Graph
from heddle.ingest.cells.clock import Clock
from heddle.ingest.cells.time_units import DAY
from heddle.ingest.cells.zones import to_local
from heddle.ops.cpu.ranges import first_after
from heddle.ops.segments import offsets, select_segments
from heddle.tasks.label_kinds import LABEL_KINDS
from heddle.tasks.metrics import of_counts
from heddle.tasks.outcomes import Measure, Metrics
from heddle.tasks.thresholds import precision_recall

MAX_PERIODS = 12
HOUR = 3600  # A day is shorter by this when the clocks change.
CURVE_POINTS = 200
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
    return list(zip(_spans(dataset, [time[rows] for rows in groups]), groups, strict=True))


def split_dates(dataset: Dataset, examples: Examples) -> list[dict[str, Any]]:
    """Each split's size and times, and its share of positives or its mean label."""
    time, labels, found = examples.time, examples.labels, []
    for name, rows in examples.rows.items():
        if len(rows):
            found.append({"split": name, "count": len(rows)})
            if labels and LABEL_KINDS[labels.kind].one_score:
                found[-1]["mean"] = float(labels.values[rows].double().mean())
    if time is not None:
        parts = [time[rows].numpy() for rows in examples.rows.values() if len(rows)]
        for row, dates in zip(found, _spans(dataset, parts), strict=True):
            row["dates"] = dates
    return found


def time_names(dataset: Dataset, times: np.ndarray, starts: np.ndarray | None = None) -> list[str]:
    """With no more digits than tell the `starts` apart, which by default are the times."""
    starts = times if starts is None else starts
    gap = np.diff(np.unique(starts[np.isfinite(starts)])).min(initial=np.inf)
    clock, known = Clock(dataset.readings.get("clock")), np.nan_to_num(times, neginf=0)
    if clock.is_calendar:
        unit: Any = "D" if gap >= DAY - HOUR else "m" if gap >= 60 else "s" if gap >= 1 else "ms"
        # A month's examples are asked an instant before it.
        local = np.round(1e3 * to_local(known + 1e-4, clock.zone)).astype("datetime64[ms]")
        names = [name.replace("T", " ") for name in np.datetime_as_string(local, unit)]
    else:
        digits = max(0, 1 - math.floor(math.log10(min(gap, 10))))
        names = [np.format_float_positional(time, digits, trim="-") for time in known]
    return [name if math.isfinite(t) else "the start" for name, t in zip(names, times, strict=True)]


def _spans(dataset: Dataset, parts: list[np.ndarray]) -> list[str]:
    """From the first time of each part to its last."""
    ends = np.array([(part.min(), part.max()) for part in parts])
    names = time_names(dataset, ends.ravel(), ends[:, 0])
    return [" to ".join(dict.fromkeys(pair)) for pair in zip(names[::2], names[1::2], strict=True)]


def trade_off(truth: np.ndarray, scores: np.ndarray, flagged: np.ndarray) -> dict[str, Any]:
    """Precision against recall, and where the `flagged` rows lie. Some row must be positive."""
    cuts = precision_recall(truth, scores)
    some = np.unique(np.linspace(0, len(cuts.hits) - 1, CURVE_POINTS).round().astype(int))
    counts = (int(flags.sum()) for flags in (truth, flagged, truth & flagged))
    return {
        "curve": np.column_stack([cuts.recall[some], cuts.precision[some]]).tolist(),
        "chance": float(truth.mean()),
        "flagged": float(flagged.mean()),
        **of_counts(*counts),
    }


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
