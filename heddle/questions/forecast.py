"""The labels of a `forecast`. For a node at a time t, the amount is

    SELECT AGGREGATE(COLUMN) FROM edges
    WHERE node = NODE AND t < time AND time <= t + horizon AND CONDITIONS

and `above`, `below`, `any` or `none` makes two classes of it. A node is an example at each t by
which it exists and has a matching edge, within `active_within` if that is set. The times t are
steps of `every` whose whole windows lie within the data.
"""

import numpy as np
import torch

from heddle.data.dataset import Labels
from heddle.ingest.cells.months import later
from heddle.ingest.cells.numbers import numbers
from heddle.ingest.cells.table import Table
from heddle.ingest.spec.spec import ForecastSpec
from heddle.ingest.tables.joined import Joined
from heddle.ingest.tables.where import matching
from heddle.questions.node_splits import LabelledRows
from heddle.questions.timing import duration, end_of_data, last_window, show, split_rule, step
from heddle.questions.windows import SortedEvents, forecast_times
from heddle.runtime.errors import SuspectDataError


def forecast_rows(
    joined: Joined, forecast: ForecastSpec, node_type: str, horizon: float
) -> LabelledRows:
    entries = joined.entries
    events, dated = _events(joined, forecast, node_type)
    first, last = dated.min(), end_of_data(entries, dated, horizon)
    rule = split_rule(entries)
    anchors = rule.test, rule.valid, last_window(entries, last, horizon)
    anchor = next(time for time in anchors if time is not None)
    times = forecast_times(first, last, anchor, horizon, step(entries, horizon))
    active_within = duration(entries, "active_within")
    nodes, windows = events.active(
        later(times, active_within, -1) if active_within else None, times
    )
    amounts = events.aggregate(forecast.aggregate, nodes, windows, times, later(times, horizon))
    time = times[windows]
    exists = joined.node_times[node_type]
    kept = np.isfinite(amounts) & (exists is None or exists[nodes] <= time)
    if not kept.any():
        raise entries.error(
            "predict.forecast",
            f"this gives no examples. The data runs from {show(entries, first)} to "
            f"{show(entries, last)}, and an example needs a matching row up to its time and a "
            "whole `horizon` after it.",
        )
    skipped = np.isnan(amounts).sum()
    entries.notes.append(
        f"The forecast has {kept.sum():,} examples at {len(np.unique(time[kept])):,} times."
        + (f" It skips {skipped:,} windows that have no value." if skipped else "")
    )
    if not (amounts[kept].any() or entries.trained or entries.options.accepts_suspect):
        _refuse_empty_windows(joined, forecast, events, exists)
    labels = _labels(amounts[kept], forecast)
    if labels.kind == "binary" and len(labels.values.unique()) == 1 and not entries.trained:
        problem = f"every label is {labels.values[0]}. Change `horizon`, `where` or the threshold."
        raise entries.error("predict.forecast", problem)
    return LabelledRows(nodes[kept], time[kept], labels, np.ones(kept.sum(), bool))


def _refuse_empty_windows(
    joined: Joined, forecast: ForecastSpec, events: SortedEvents, exists: np.ndarray | None
) -> None:
    """Say why every amount is 0. `exists` has the times of the nodes that are asked about."""
    problem = "every label is 0 before any threshold. Change `horizon`, `column` or `where`."
    if exists is not None and (events.time <= exists[events.subjects]).all():
        problem = (
            f"no row of edges.{forecast.of} is later than the node that it is about, so there is "
            f"nothing to forecast. Name the rows' own date as `time` under edges.{forecast.of}, "
            "with a `time_unit` if it is a number."
        )
    raise SuspectDataError(f"{joined.spec.origin}: predict.forecast: {problem}")


def _events(
    joined: Joined, forecast: ForecastSpec, node_type: str
) -> tuple[SortedEvents, np.ndarray]:
    """The edges that the forecast is about, and all the times of their table."""
    entries, key = joined.entries, f"edges.{forecast.of}"
    spec, edges = joined.spec.edges[forecast.of], joined.edges[forecast.of]
    time = joined.edge_times(forecast.of)
    if time is None or not np.isfinite(time).any():
        raise entries.error("predict.forecast.of", f"{key} has no edge with a time.")
    from_src = spec.src.type == node_type
    nodes, others = (edges.src, edges.dst) if from_src else (edges.dst, edges.src)

    def table_of(column: str) -> Table:
        if entries.forecast_entries[column] == key:
            return joined.edge_tables[forecast.of]
        return joined.node_tables[(spec.dst if from_src else spec.src).type].table

    def by_edge(column: str, cells: np.ndarray, absent: float) -> np.ndarray:
        rows = edges.rows if entries.forecast_entries[column] == key else others
        return np.append(cells, cells.dtype.type(absent))[np.minimum(rows, len(cells))]

    cells = np.zeros(len(time))
    if column := forecast.column:
        cells = by_edge(column, numbers(table_of(column), column)[0], np.nan)
    kept = np.ones(len(time), bool)
    for column, condition in forecast.where.items():
        meets = matching(table_of(column), {column: condition}, entries.warnings)
        kept &= by_edge(column, meets, False)
    nodes, others, moments, cells = nodes[kept], others[kept], time[kept], cells[kept]
    if spec.symmetric:  # Each pair once for each of its ends, as the graph holds it.
        ways = np.c_[np.r_[nodes, others], np.r_[others, nodes], np.tile(moments, 2)]
        cells = np.tile(cells, 2)
        order = cells.argsort()  # Of copies that differ, the least value counts in any row order.
        ways, first = np.unique(ways[order], axis=0, return_index=True)
        nodes, moments, cells = ways[:, 0], ways[:, 2], cells[order][first]
    elif spec.src.type == spec.dst.type:
        entries.notes.append(f"The forecast counts each edge of {key} for its `src`.")
    return SortedEvents.of(nodes, moments, cells), time[np.isfinite(time)]


def _labels(amounts: np.ndarray, forecast: ForecastSpec) -> Labels:
    bounds = {"any": (0, None), "none": (None, 1)}
    above, below = bounds.get(forecast.aggregate, (forecast.above, forecast.below))
    if above is None and below is None:
        return Labels("regression", (), torch.from_numpy(amounts))
    yes = (above is None or amounts > above) & (below is None or amounts < below)
    return Labels("binary", ("0", "1"), torch.from_numpy(np.asarray(yes, np.int64)))
