"""The events of a `forecast`: the rows of one edge table, or of a path of joins."""

from dataclasses import dataclass

import numpy as np

from heddle.ingest.cells.table import Table
from heddle.ingest.spec.spec import ForecastSpec
from heddle.ingest.tables.joined import Joined
from heddle.ingest.tables.where import matching
from heddle.runtime import pieces
from heddle.runtime.host import memory_limit

_BYTES_PER_STEP = 64  # Of one event, for each table of its path.


@dataclass(frozen=True)
class Events:
    nodes: np.ndarray  # What each is about.
    time: np.ndarray  # The latest along its path.
    values: np.ndarray  # Its cell of the forecast's `column`, or NaN.
    dated: np.ndarray  # All the times of the last table that has any, whether they match or not.


def only(kept: np.ndarray, *columns: np.ndarray) -> list[np.ndarray]:
    """The flagged rows of each column. If that is all of them, none is copied."""
    return list(columns) if kept.all() else [pieces.take(column, kept) for column in columns]


def table_of(joined: Joined, column: str) -> Table:
    """The table that has a column which the forecast names."""
    kind, _, name = joined.entries.forecast_entries[column][1].partition(".")
    return joined.edge_tables[name] if kind == "edges" else joined.node_tables[name].table


def forecast_events(
    joined: Joined, forecast: ForecastSpec, node_type: str, cells: np.ndarray | None
) -> Events:
    """`cells` has a number for each row of the table of the forecast's `column`."""
    steps = [
        _step(joined, forecast, at, name, start, cells)
        for at, (name, start, _) in enumerate(joined.spec.steps(forecast, node_type))
    ]
    dated = [found.dated for found, _ in steps if len(found.dated)]
    if not dated:
        tables = " and ".join(f"edges.{name}" for name in forecast.path)
        raise joined.entries.error("predict.forecast.of", f"no edge of {tables} has a time.")
    (first, ends), *others = steps
    nodes, time, values = first.nodes, first.time, first.values
    for step, next_ends in others:
        left, right = _matches(joined, ends, step.nodes)
        nodes, time = nodes[left], np.maximum(time[left], step.time[right])
        values, ends = np.fmax(values[left], step.values[right]), next_ends[right]
    return Events(nodes, time, values, dated[-1])


def _step(
    joined: Joined, forecast: ForecastSpec, at: int, name: str, start: str, cells: np.ndarray | None
) -> tuple[Events, np.ndarray]:
    """The matching edges of one table, as events of the type `start`, and their other ends."""
    entries, spec, edges = joined.entries, joined.spec.edges[name], joined.edges[name]
    nodes, others = (edges.src, edges.dst) if spec.src.type == start else (edges.dst, edges.src)
    if (time := joined.edge_times(name)) is None:
        time = np.full(len(nodes), -np.inf)

    def is_here(column: str) -> bool:
        return entries.forecast_entries[column][0] == at

    def by_edge(column: str, cells: np.ndarray, absent: float) -> np.ndarray:
        rows = edges.rows if entries.forecast_entries[column][1] == f"edges.{name}" else others
        padded = np.append(cells, cells.dtype.type(absent))
        return pieces.rowwise(lambda part: padded[np.minimum(part, len(cells))], rows)

    values = np.broadcast_to(np.nan, len(time))
    if forecast.column and cells is not None and is_here(forecast.column):
        values = by_edge(forecast.column, cells, np.nan)
    kept = np.ones(len(time), bool)
    for column in filter(is_here, forecast.where):
        rule = {column: forecast.where[column]}
        kept &= by_edge(column, matching(table_of(joined, column), rule, entries.warnings), False)
    nodes, others, moments, values = only(kept, nodes, others, time, values)
    if spec.symmetric:  # Each pair once for each of its ends, as the graph holds it.
        ways = np.c_[np.r_[nodes, others], np.r_[others, nodes], np.tile(moments, 2)]
        values = np.tile(values, 2)
        order = values.argsort()  # Of copies that differ, the least value counts in any row order.
        ways, first = np.unique(ways[order], axis=0, return_index=True)
        (nodes, others), moments = ways[:, :2].T.astype(np.int64), ways[:, 2]
        values = values[order][first]
    elif spec.src.type == spec.dst.type:
        entries.notes.append(f"The forecast counts each edge of edges.{name} for its `src`.")
    return Events(nodes, moments, values, *only(np.isfinite(time), time)), others


def _matches(joined: Joined, ends: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions of each end and start that are the same node."""
    order = starts.argsort(kind="stable")
    low, high = (starts[order].searchsorted(ends, side) for side in ("left", "right"))
    counts = high - low
    if (count := int(counts.sum())) * _BYTES_PER_STEP > memory_limit():
        raise joined.entries.error(
            "predict.forecast.of",
            f"this path joins {count:,} rows, which do not fit in memory. Narrow it with `where`.",
        )
    within = np.repeat(low - (counts.cumsum() - counts), counts) + np.arange(count)
    return np.repeat(np.arange(len(ends)), counts), order[within]
