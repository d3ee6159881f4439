"""The labels of a `forecast`. For a node at a time t, the amount is

    SELECT AGGREGATE(COLUMN) FROM events
    WHERE node = NODE AND t + gap < time AND time <= t + gap + horizon AND CONDITIONS

and `above`, `below`, `any` or `none` makes two classes of it. A node is an example at each t by
which it exists and has a matching event, within `active_within` if that is set, if it meets `for`.
The times t are steps of `every` whose whole windows lie within the data.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from heddle.data.dataset import Labels
from heddle.ingest.cells import values
from heddle.ingest.cells.months import gap_and_horizon, later
from heddle.ingest.cells.numbers import is_number, numbers, parse_numbers
from heddle.ingest.cells.origin import fold
from heddle.ingest.spec.spec import PICKS, ForecastSpec, PredictSpec
from heddle.ingest.tables.joined import Joined
from heddle.questions.events import forecast_events, only, table_of
from heddle.questions.labels import read_labels
from heddle.questions.node_splits import LabelledRows
from heddle.questions.population import asked_nodes
from heddle.questions.timing import (
    duration,
    end_of_data,
    last_window,
    show,
    split_rule,
    step,
    until_settled,
)
from heddle.questions.windows import SortedEvents, forecast_times, refuse_too_many
from heddle.runtime import pieces
from heddle.runtime.errors import SuspectDataError


def forecast_rows(
    joined: Joined, predict: PredictSpec, node_type: str, horizon: float
) -> LabelledRows:
    entries, forecast = joined.entries, predict.forecast
    assert forecast is not None
    picks_class = _picks_a_class(joined, predict, forecast)
    cells = _cells(joined, forecast, picks_class or forecast.aggregate == "count_distinct")
    found = forecast_events(joined, forecast, node_type, cells)
    asked, dated = asked_nodes(joined, node_type)[found.nodes], found.dated
    events = only(asked, found.nodes, found.time, found.values)
    first, last = dated.min(), end_of_data(entries, dated, horizon)
    rule = split_rule(entries)
    anchors = rule.test, rule.valid, last_window(entries, last, horizon)
    anchor = next(time for time in anchors if time is not None)
    times = forecast_times(first, last, anchor, horizon, step(entries, horizon))
    times = times[later(times, until_settled(entries, horizon)) <= last]
    active_within = duration(entries, "active_within")
    since = later(times, active_within, -1) if active_within else None
    starts, ends = later(times, gap_and_horizon(horizon)[0]), later(times, horizon)

    def examples() -> Iterator[tuple[np.ndarray, ...]]:
        count = 0
        for part in SortedEvents.in_pieces(*events):
            nodes, windows = part.active(since, times)
            refuse_too_many(count := count + len(nodes))
            amounts = part.aggregate(forecast.aggregate, nodes, windows, starts, ends)
            yield nodes, times[windows], amounts

    nodes, time, amounts = pieces.joined_columns(examples())
    exists = joined.node_times[node_type]
    kept = np.isfinite(amounts) & (exists is None or exists[nodes] <= time)
    if not kept.any():
        raise entries.error(
            "predict.forecast",
            f"this gives no examples. The data runs from {show(entries, first)} to "
            f"{show(entries, last)}, and an example needs a matching row up to its time and a "
            "whole `horizon` after it, with any delay until its columns are `known`.",
        )
    skipped = np.isnan(amounts).sum()
    nodes, time, amounts = only(kept, nodes, time, amounts)
    labelled = np.ones(len(nodes), bool)
    entries.notes.append(
        f"The forecast has {kept.sum():,} examples at {len(np.unique(time)):,} times."
        + (f" It skips {skipped:,} windows that have no value." if skipped else "")
    )
    if picks_class and cells is not None:  # Each label is read from a row that has its value.
        rows = cells.argsort()[np.sort(cells).searchsorted(amounts)]
        table = table_of(joined, str(forecast.column)).take(rows)
        label = predict.model_copy(update={"column": forecast.column, "type": "category"})
        return LabelledRows(nodes, time, *read_labels(entries, table, label))
    if not (amounts.any() or entries.trained or entries.options.accepts_suspect):
        _refuse_empty_windows(joined, forecast, events[0], events[1], exists)
    labels = _labels(amounts, forecast)
    if (
        labels.kind == "binary"
        and labels.values.min() == labels.values.max()
        and not entries.trained
    ):
        problem = f"every label is {labels.values[0]}. Change `horizon`, `where` or the threshold."
        raise entries.error("predict.forecast", problem)
    return LabelledRows(nodes, time, labels, labelled)


def _refuse_empty_windows(
    joined: Joined,
    forecast: ForecastSpec,
    nodes: np.ndarray,
    time: np.ndarray,
    exists: np.ndarray | None,
) -> None:
    """Say why every amount is 0. `exists` has the times of the nodes that are asked about."""
    problem = "every label is 0 before any threshold. Change `horizon`, `column` or `where`."
    if exists is not None and (time <= exists[nodes]).all():
        key = f"edges.{forecast.path[-1]}"
        problem = (
            f"no row of {key} is later than the node that it is about, so there is "
            f"nothing to forecast. Name the rows' own date as `time` under {key}, "
            "with a `time_unit` if it is a number."
        )
    raise SuspectDataError(f"{joined.spec.origin}: predict.forecast: {problem}")


def _picks_a_class(joined: Joined, predict: PredictSpec, forecast: ForecastSpec) -> bool:
    """Whether a `first` or `last` is of a category, and not of an amount."""
    if forecast.aggregate not in PICKS or (forecast.above, forecast.below) != (None, None):
        return False
    entries, column = joined.entries, str(forecast.column)
    if entries.options.readings is not None:  # Only classes are stored.
        return "label" in entries.readings
    features = joined.spec.entries[entries.forecast_entries[column][1]].features
    declared = [predict.type, *(f.type for f in features if fold(f.column) == fold(column))]
    if kind := next(filter(None, declared), None):
        return kind != "numeric"
    if predict.positive:
        return True
    table = table_of(joined, column)
    if is_number(stored := table.columns[column].type):
        return bool(pa.types.is_boolean(stored))
    cells = values.without_missing_marks(values.text(table, column)).drop_null()
    is_flag = pc.all(pc.match_substring_regex(cells, "(?i)^(true|false)$")).as_py()
    return bool(is_flag or 2 * np.isnan(parse_numbers(table, column, cells)).sum() > len(cells))


def _cells(joined: Joined, forecast: ForecastSpec, as_codes: bool) -> np.ndarray | None:
    """The forecast's column as numbers, or as the ranks of its distinct values."""
    if not (column := forecast.column):
        return None
    table = table_of(joined, column)
    if not as_codes:
        return numbers(table, column)[0]
    cells = values.ids(replace(table, readings={column: {"literal_ids": True}}), column)
    codes = values.codes(cells, values.distinct(cells))
    return np.where(codes < 0, np.nan, codes)


def _labels(amounts: np.ndarray, forecast: ForecastSpec) -> Labels:
    bounds = {"any": (0, None), "none": (None, 1)}
    above, below = bounds.get(forecast.aggregate, (forecast.above, forecast.below))
    if above is None and below is None:
        return Labels("regression", (), torch.from_numpy(amounts))
    yes = (above is None or amounts > above) & (below is None or amounts < below)
    return Labels("binary", ("0", "1"), torch.from_numpy(np.asarray(yes, np.int64)))
