"""The check for a few rows that are dated far from all others, as by a mistyped year.

The data's last time places the split and the predictions, and its first sets a forecast's examples
and the windows of history. One stray row would move them to where nothing happens.
"""

from collections.abc import Iterator

import numpy as np

from heddle.ingest.cells import values
from heddle.ingest.cells.origin import fold, same_table
from heddle.ingest.cells.table import Table
from heddle.ingest.cells.time_units import DAY
from heddle.ingest.spec.spec import TimeSplit
from heddle.ingest.tables.joined import Joined
from heddle.questions.timing import show
from heddle.runtime import pieces
from heddle.runtime.errors import HeddleError, SuspectDataError

_ROWS_PER_STRAY = 50  # More rows than one in this many are data in their own right.
_LONGEST_SEASON = 366 * DAY
_ROWS_PER_NEAR_STRAY, _FEW = 1000, 3  # After a shorter pause, only so few rows are suspect.
_TIMES_THE_USUAL = 10  # No pause up to this many times the longest recent one is suspect.
_FEWEST_TIMES = 10  # Distinct ones, to tell what a usual pause is.

_Timed = tuple[str, Table, str, np.ndarray, np.ndarray]  # A key, table, column, rows and times.


def refuse_stray_times(joined: Joined) -> None:
    """A `where` that bounds a time column says that the times within the bound are right."""
    if not _has_times(joined) or not (timed := list(_timed_rows(joined))):
        return
    entries, times = joined.entries, pieces.joined(time for *_, time in timed)
    season = _LONGEST_SEASON if entries.clock.is_calendar else None
    for sign, side, bound in ((1, "after", "below"), (-1, "before", "above")):
        if (end := _end_before_strays(sign * times, season, _horizon(joined), sign > 0)) is None:
            continue
        for key, table, column, rows, time in timed:
            stray = sign * time > end
            # A table that lies mostly beyond the pause is about another period.
            if not 0 < 2 * stray.sum() < len(stray) or _is_meant(joined, key, bound):
                continue
            row = int(rows[stray.argmax()])
            cell = values.shown(table.columns[column][row])
            fix = (
                f"leave it out with `where: {{{column}: {{not: [{cell}]}}}}` under {key}. If it is "
                f"right, say so with `where: {{{column}: {{{bound}: DATE}}}}` and a date that no "
                "row will reach."
            )
            if key == "predict":
                fix = "remove it. If it is right, add `split: {by: time, test: DATE}`."
            raise SuspectDataError(
                f"{table.place(row)}, column '{column}': {cell} is long {side} the rest of the "
                f"data, which {'ends' if sign > 0 else 'begins'} at {show(entries, sign * end)} "
                f"({stray.sum():,} such rows). It would move the split, the windows of history or "
                f"the time of prediction. Correct it, or {fix}"
            )


def _has_times(joined: Joined) -> bool:
    """Whether the question has."""
    spec, predict = joined.spec, joined.spec.predict
    if predict and predict.node and joined.entries.options.task != "link_prediction":
        return bool(predict.recipe or spec.nodes[predict.node].time)
    asks = predict or joined.entries.options.task == "link_prediction"
    return bool(asks) and any(map(spec.is_timed, (predict and predict.edges) or spec.edges))


def _horizon(joined: Joined) -> float:
    predict = joined.spec.predict
    try:
        return joined.entries.clock.duration(str(predict and predict.horizon))
    except HeddleError:  # There is none, or the question itself will refuse it.
        return np.inf


def _is_meant(joined: Joined, key: str, bound: str) -> bool:
    spec = joined.spec
    if (entry := spec.entries.get(key)) is None:
        split = spec.predict and spec.predict.split
        return isinstance(split, str) or (isinstance(split, TimeSplit) and bool(split.test))
    is_harmless = bound == "above" or not joined.entries.readings["recipe"]
    if is_harmless and key.startswith("nodes.") and entry.source:
        # Unless its row is an event, an early node has always existed, and a late one is announced.
        keys = [edge for edge in spec.edges.values() if not edge.time_column]
        if not any(same_table(edge.source, entry.source) for edge in keys):
            return True
    bounded = [name for name, asked in entry.where.items() if getattr(asked, bound) is not None]
    return fold(str(entry.time_column)) in map(fold, bounded)


def _timed_rows(joined: Joined) -> Iterator[_Timed]:
    """Of each entry with a time column, and of a table of labels."""
    for name, nodes in joined.node_tables.items():
        column, count = joined.spec.nodes[name].time_column, len(nodes.table)
        if column and (time := joined.node_times[name]) is not None:
            yield f"nodes.{name}", nodes.table, column, np.arange(count), time[:count]
    for name, table in joined.edge_tables.items():
        column = joined.spec.edges[name].time_column
        if column and (time := joined.row_times[name]) is not None:
            rows = np.flatnonzero(pieces.count_each(joined.edges[name].rows, len(table)))
            yield f"edges.{name}", table, column, pieces.spilled(rows), pieces.take(time, rows)
    if (predict := joined.entries.predict) and predict.time and predict.id and predict.node:
        table = joined.entries.tables["predict"]
        rows = np.flatnonzero(joined.find(predict.node, table, predict.id) >= 0)
        time = joined.entries.clock.read(table.take(rows), predict.time)
        yield "predict", table, predict.time, rows, time


def _end_before_strays(
    time: np.ndarray, season: float | None, horizon: float, is_late: bool
) -> float | None:
    """The last time before a pause that only a few rows follow, and that is far longer than any in
    the later half of the times before it. A sparse start therefore has no say.

    Early strays are found on negated times. They matter only if they double the data's span, and
    rows that are spread over more time than the pause are a sparse start.
    """
    if not (few := len(time) // _ROWS_PER_STRAY):
        return None
    # Any number of rows may share a placeholder, such as 1970-01-01 or 9999-12-31.
    few = min(few + int((time == time.max()).sum()) - 1, len(time) // 2)
    rest, latest = np.split(np.partition(time, -few - 1), [-few - 1])
    (latest, counts), span = np.unique(latest, return_counts=True), latest[0] - rest.min()
    following, long = (few + 1 - counts.cumsum())[:-1], season or span
    near = (following <= max(_FEW, len(time) // _ROWS_PER_NEAR_STRAY)) & is_late
    least = np.where(near, min(long, horizon, span / 4), long if is_late else max(long, span))
    for at in np.flatnonzero(np.diff(latest) > least):
        before = np.unique(time[time <= latest[at]])
        beyond = latest[at + 1 :]
        is_start = not is_late and len(beyond) > 2 and np.ptp(beyond) > beyond[0] - latest[at]
        if len(before) >= _FEWEST_TIMES and not is_start:
            usual = np.diff(before[len(before) // 2 :]).max()
            if latest[at + 1] - latest[at] > _TIMES_THE_USUAL * usual:
                return float(latest[at])
    return None
