"""The labelled nodes, from their own table, a table of labels or a forecast, and their split."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from heddle.data.dataset import SPLITS, TEST, TRAIN, UNUSED, VALID, Labels, NodeTarget
from heddle.data.splits import id_keys, mix, random_split, strata_of, time_split
from heddle.ingest.cells import values
from heddle.ingest.cells.numbers import numbers
from heddle.ingest.cells.table import Table
from heddle.ingest.spec.spec import ForecastSpec, PredictSpec, TimeSplit
from heddle.ingest.tables.forecast import Events, forecast_times, make_examples
from heddle.ingest.tables.joined import Joined
from heddle.ingest.tables.labels import read_labels, split_by_column
from heddle.ingest.tables.timing import duration, last_window, show, split_rule
from heddle.ingest.tables.where import matching


@dataclass(frozen=True)
class _Rows:
    nodes: np.ndarray
    time: np.ndarray | None
    labels: Labels
    labelled: np.ndarray
    table: Table | None = None


def node_target(joined: Joined, predict: PredictSpec, node_type: str) -> NodeTarget:
    horizon = duration(joined.entries, "horizon")
    if predict.forecast and horizon:
        rows = _forecast(joined, predict.forecast, node_type, horizon)
    else:
        rows = _listed(joined, predict, node_type)
    split, protocol, at_random = _split(joined, predict, node_type, rows, horizon)
    target = NodeTarget(
        node_type,
        rows.labels,
        torch.from_numpy(split),
        protocol=protocol,
        split_at_random=at_random,
    )
    if predict.source or predict.forecast:
        time = None if rows.time is None else torch.from_numpy(rows.time)
        return replace(
            target, nodes=torch.from_numpy(rows.nodes).long(), time=time, horizon=horizon
        )

    def padded(own: torch.Tensor) -> torch.Tensor:
        """With zeros for the nodes that only edges name."""
        return torch.cat(
            [own, own.new_zeros(len(joined.ids[node_type]) - len(own), *own.shape[1:])]
        )

    labels = replace(rows.labels, values=padded(rows.labels.values))
    return replace(target, labels=labels, split=padded(target.split))


def _listed(joined: Joined, predict: PredictSpec, node_type: str) -> _Rows:
    entries = joined.entries
    if predict.id is None:
        table = joined.node_tables[node_type].table
        return _Rows(np.arange(len(table)), None, *read_labels(entries, table, predict), table)
    table = entries.tables["predict"]
    nodes = joined.find(node_type, table, predict.id)
    if predict.dangling == "error" and (unknown := nodes == -1).any():
        row, ids = int(unknown.argmax()), values.ids(table, predict.id)
        problem = f"the graph has no {node_type} {values.shown(ids[row])}"
        raise table.error(
            row,
            predict.id,
            f"{problem if ids[row].is_valid else 'this row has no id'} ({unknown.sum():,} such "
            "rows). Correct the id, or set `dangling: drop` under predict.",
        )
    joined.note_dropped("predict", "rows", nodes)
    table, nodes = table.take(np.flatnonzero(nodes >= 0)), nodes[nodes >= 0]
    time = entries.clock.read(table, predict.time) if predict.time else None
    rows = _Rows(nodes, time, *read_labels(entries, table, predict), table)
    keys = _keys(joined, node_type, rows)[rows.labelled]
    if repeats := len(keys) - len(np.unique(keys)):
        same = "id and time" if predict.time else "id"
        fix = "" if predict.time else " If they are of different times, name that column as `time`."
        entries.warnings.append(
            f"{table.source.file}: {repeats:,} labels repeat the {same} of another.{fix}"
        )
    return rows


def _forecast(joined: Joined, forecast: ForecastSpec, node_type: str, horizon: float) -> _Rows:
    entries = joined.entries
    events, first, last = _events(joined, forecast, node_type)
    rule = split_rule(entries)
    anchors = rule.test, rule.valid, last_window(entries, last, horizon)
    anchor = next(time for time in anchors if time is not None)
    times = forecast_times(first, last, anchor, horizon, duration(entries, "every") or horizon)
    active_within = duration(entries, "active_within") or np.inf
    made = make_examples(events, times, horizon, active_within, forecast.aggregate)
    exists = joined.node_times[node_type]
    kept = np.isfinite(made.values) & (exists is None or exists[made.nodes] <= made.time)
    if not kept.any():
        raise entries.error(
            "predict.forecast",
            f"this gives no examples. The data runs from {show(entries, first)} to "
            f"{show(entries, last)}, and an example needs a matching row up to its time and a "
            "whole `horizon` after it.",
        )
    skipped = np.isnan(made.values).sum()
    entries.notes.append(
        f"The forecast has {kept.sum():,} examples at {len(np.unique(made.time[kept])):,} times."
        + (f" It skips {skipped:,} windows that have no value." if skipped else "")
    )
    labels = _forecast_labels(made.values[kept], forecast)
    if labels.kind == "binary" and len(labels.values.unique()) == 1 and not entries.trained:
        problem = f"every label is {labels.values[0]}. Change `horizon`, `where` or the threshold."
        raise entries.error("predict.forecast", problem)
    return _Rows(made.nodes[kept], made.time[kept], labels, np.ones(kept.sum(), bool))


def _events(joined: Joined, forecast: ForecastSpec, node_type: str) -> tuple[Events, float, float]:
    """The edges that the forecast is about, and the first and last time of their table."""
    entries, own = joined.entries, f"edges.{forecast.of}"
    spec, edges = joined.spec.edges[forecast.of], joined.edges[forecast.of]
    time = joined.edge_times(forecast.of)
    if time is None or not np.isfinite(time).any():
        raise entries.error("predict.forecast.of", f"{own} has no edge with a time.")
    from_src = spec.src.type == node_type
    nodes, others = (edges.src, edges.dst) if from_src else (edges.dst, edges.src)

    def table_of(column: str) -> Table:
        if entries.forecast_entries[column] == own:
            return joined.edge_tables[forecast.of]
        return joined.node_tables[(spec.dst if from_src else spec.src).type].table

    def by_edge(column: str, cells: np.ndarray, absent: float) -> np.ndarray:
        rows = edges.rows if entries.forecast_entries[column] == own else others
        return np.append(cells, cells.dtype.type(absent))[np.minimum(rows, len(cells))]

    cells = np.zeros(len(time))
    if column := forecast.column:
        cells = by_edge(column, numbers(table_of(column), column)[0], np.nan)
    kept = np.ones(len(time), bool)
    for column, condition in forecast.where.items():
        meets = matching(table_of(column), {column: condition}, entries.warnings)
        kept &= by_edge(column, meets, False)
    events = Events(nodes[kept], time[kept], cells[kept])
    if spec.symmetric:  # Each pair once for each of its ends, as the graph holds it.
        ends = nodes[kept], others[kept]
        ways = np.c_[np.r_[ends], np.r_[ends[::-1]], np.tile(events.time, 2)]
        cells = np.tile(events.values, 2)
        order = cells.argsort()  # Of copies that differ, the least value counts in any row order.
        ways, first = np.unique(ways[order], axis=0, return_index=True)
        events = Events(ways[:, 0].astype(np.int64), ways[:, 2], cells[order][first])
    elif spec.src.type == spec.dst.type:
        entries.notes.append(f"The forecast counts each edge of {own} for its `src`.")
    return events, time[np.isfinite(time)].min(), time.max()


def _forecast_labels(amounts: np.ndarray, forecast: ForecastSpec) -> Labels:
    bounds = {"any": (0, None), "none": (None, 1)}
    above, below = bounds.get(forecast.aggregate, (forecast.above, forecast.below))
    if above is None and below is None:
        return Labels("regression", (), torch.from_numpy(amounts))
    yes = (above is None or amounts > above) & (below is None or amounts < below)
    return Labels("binary", ("0", "1"), torch.from_numpy(np.asarray(yes, np.int64)))


def _keys(joined: Joined, node_type: str, rows: _Rows) -> np.ndarray:
    keys = id_keys(joined.ids[node_type])[rows.nodes]
    return keys if rows.time is None else mix(keys ^ mix((rows.time + 0.0).view(np.uint64)))


def _split(
    joined: Joined, predict: PredictSpec, node_type: str, rows: _Rows, horizon: float | None
) -> tuple[np.ndarray, str, bool]:
    """Each row's split, the protocol, and whether it is random."""
    entries, time = joined.entries, rows.time
    if time is None and (exists := joined.node_times[node_type]) is not None:
        time = exists[rows.nodes]
    if rows.table is not None and (column := predict.split_column(rows.table.source)):
        split = split_by_column(entries, rows.table, column, rows.labelled)
        if rows.time is not None and np.ptp(rows.time):
            split = _without_overlaps(joined, split, rows.time, horizon or 0)
        return split, "the data's own split", False
    by_default = rows.time is not None and predict.split is None
    if time is not None and (by_default or isinstance(predict.split, TimeSplit)):
        split = _split_by_time(joined, time, rows.labelled, horizon or 0)
        return split, _describe(joined, split, time), False
    keys = _keys(joined, node_type, rows) if entries.options.by_id else None
    strata = np.where(rows.labelled, strata_of(rows.labels), -1)
    split = random_split(strata, entries.options.split_seed, keys)
    for part in (VALID, TEST):
        if not (split == part).any():
            raise entries.error(
                "predict",
                f"a random split of these {rows.labelled.sum():,} labelled rows leaves the "
                f"{SPLITS[part]} split empty. Label more rows of each class, or use "
                "`type: numeric` if the labels are amounts.",
            )
    return split, "a random split", True


def _describe(joined: Joined, split: np.ndarray, time: np.ndarray) -> str:
    """The protocol of a split by time. Only newer data for a trained model may lack a split."""
    entries, starts = joined.entries, []
    for part in (TRAIN, VALID, TEST):
        if (split == part).any():
            starts.append(f"{SPLITS[part]} from {show(entries, time[split == part].min())}")
        elif not entries.trained:
            fix = "It needs more rows, or other `valid` and `test` dates."
            raise entries.error(
                "predict.split",
                f"the times run from {show(entries, time.min())} to {show(entries, time.max())}, "
                f"and splitting the nodes by time leaves the {SPLITS[part]} split empty. "
                + (fix if time.max() > time.min() else "With one time, use `split: random`."),
            )
    return f"a split by time, with {', '.join(starts)}"


def _split_by_time(
    joined: Joined, time: np.ndarray, labelled: np.ndarray, horizon: float
) -> np.ndarray:
    rule, split = split_rule(joined.entries), np.zeros(len(time), np.int8)
    split[labelled] = time_split(time[labelled], rule)
    if horizon and rule.valid is None and (split == TEST).any():
        # Validation takes the last rows whose windows end before the test, not the last of all.
        start = time[split == TEST].min()
        usable = labelled & ((time >= start) | (time + horizon <= start))
        split[usable] = time_split(time[usable], replace(rule, test=start))
    return _without_overlaps(joined, split, time, horizon)


def _without_overlaps(
    joined: Joined, split: np.ndarray, time: np.ndarray, horizon: float
) -> np.ndarray:
    """Leave out each example whose window ends after the first time of a later split."""
    late = np.zeros(len(split), bool)
    for part in (TRAIN, VALID):
        own = split == part
        overlaps = own & (time + horizon > time[split > part].min(initial=np.inf))
        interleaved = time[own].max(initial=-np.inf) >= time[split > part].min(initial=np.inf)
        if interleaved and (not horizon or (overlaps == own).all()):
            joined.entries.warnings.append(
                f"predict.split: the {SPLITS[part]} split has times as late as those of the next, "
                "so the scores may be too good. `split: {by: time}` measures the model as it will "
                "be used."
            )
        elif own.any() and (overlaps == own).all():
            raise joined.entries.error(
                "predict.split",
                f"every window of the {SPLITS[part]} split ends after the next split begins. "
                "Put the splits at least one `horizon` apart.",
            )
        else:
            late |= overlaps
    if late.any():
        joined.entries.notes.append(
            f"Left out {late.sum():,} examples whose window ends after the next split begins."
        )
    return np.where(late, UNUSED, split).astype(np.int8)
