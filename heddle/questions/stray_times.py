"""The check for a few rows that are dated long after all others, as by a mistyped year.

A forecast places its split and its predictions by the data's last time, so one such row would move
both to where nothing happens.
"""

from collections.abc import Iterator

import numpy as np

from heddle.ingest.cells import values
from heddle.ingest.cells.origin import fold
from heddle.ingest.cells.table import Table
from heddle.ingest.cells.time_units import DAY
from heddle.ingest.tables.joined import Joined
from heddle.questions.timing import show
from heddle.runtime.errors import SuspectDataError

_ROWS_PER_STRAY = 50  # More late rows than one in this many are data in their own right.
_LONGEST_SEASON = 366 * DAY  # No pause up to this is suspect.
_TIMES_THE_USUAL = 10  # Nor is one up to this many times the longest recent pause.
_FEWEST_TIMES = 10  # Distinct ones, to tell what a usual pause is.


def refuse_stray_times(joined: Joined) -> None:
    """A `where` that bounds a time column from above says that the times within it are right."""
    entries = joined.entries
    if not entries.clock.is_calendar or not (timed := list(_timed_rows(joined))):
        return
    if (end := _end_before_strays(np.concatenate([time for *_, time in timed]))) is None:
        return
    for key, table, rows, time in timed:
        entry, late = joined.spec.entries[key], time > end
        column = str(entry.time_column)
        bounded = [fold(name) for name, asked in entry.where.items() if asked.below is not None]
        # A table that lies mostly after the pause is about another period.
        if fold(column) in bounded or not 0 < 2 * late.sum() < len(late):
            continue
        row = int(rows[late.argmax()])
        cell = values.shown(table.columns[column][row])
        raise SuspectDataError(
            f"{table.place(row)}, column '{column}': {cell} is long after the rest of the data, "
            f"which ends at {show(entries, end)} ({late.sum():,} such rows). It would move the "
            "forecast's split and its time of prediction. Correct it, or leave it out with "
            f"`where: {{{column}: {{not: [{cell}]}}}}` under {key}. If it is right, say so with "
            f"`where: {{{column}: {{below: DATE}}}}` and a date that no row will reach."
        )


def _timed_rows(joined: Joined) -> Iterator[tuple[str, Table, np.ndarray, np.ndarray]]:
    """For each entry with a time column: its key, its table, its rows in the graph, their times."""
    for name, nodes in joined.node_tables.items():
        if joined.spec.nodes[name].time_column and (time := joined.node_times[name]) is not None:
            count = len(nodes.table)
            yield f"nodes.{name}", nodes.table, np.arange(count), time[:count]
    for name, table in joined.edge_tables.items():
        if joined.spec.edges[name].time_column and (time := joined.row_times[name]) is not None:
            rows = np.flatnonzero(np.bincount(joined.edges[name].rows))
            yield f"edges.{name}", table, rows, time[rows]


def _end_before_strays(time: np.ndarray) -> float | None:
    """The last time before a pause that only a few rows follow, and that is far longer than any in
    the later half of the times before it. A sparse start therefore has no say."""
    if not (few := len(time) // _ROWS_PER_STRAY):
        return None
    latest = np.unique(np.partition(time, -few - 1)[-few - 1 :])
    for at in np.flatnonzero(np.diff(latest) > _LONGEST_SEASON):
        before = np.unique(time[time <= latest[at]])
        if len(before) >= _FEWEST_TIMES:
            usual = np.diff(before[len(before) // 2 :]).max()
            if latest[at + 1] - latest[at] > _TIMES_THE_USUAL * usual:
                return float(latest[at])
    return None
