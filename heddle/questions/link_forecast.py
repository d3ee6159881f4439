"""The examples of a link forecast. At each time t they are

    SELECT DISTINCT src, relation, dst FROM edges
    WHERE t + gap < time AND time <= t + gap + horizon

without loops, and, unless `repeats` is set, without the pairs that have an edge up to t. There is
one t for the test and one for validation. Those for training step back from that by `every`.
"""

from collections.abc import Collection, Mapping

import numpy as np
import torch

from heddle.data.dataset import TEST, TRAIN, VALID, EdgeTarget, Examples, SplitRule
from heddle.data.graph import Edges, Relation
from heddle.ingest.cells.months import Months, gap_and_horizon, later
from heddle.ingest.spec.spec import PredictSpec
from heddle.ingest.tables.joined import Joined
from heddle.questions.splits import first_empty
from heddle.questions.timing import end_of_data, last_window, show, split_rule
from heddle.questions.windows import SortedEvents, forecast_times
from heddle.runtime.errors import HeddleError, Misleading

_LEAST_COVERED = 0.75  # Of the test's window. A shorter one measures another horizon.
_ROUNDING = 1e-9  # As a share of the horizon: 0.7 - 0.1 + 0.1 need not be 0.7.


def link_forecast_rule(joined: Joined, predict: PredictSpec, horizon: float) -> SplitRule:
    """Both held-out times. By default they begin the data's last two whole windows."""
    entries = joined.entries
    times = [time for name in predict.edges if (time := joined.edge_times(name)) is not None]
    last = end_of_data(entries, np.concatenate(times), horizon)
    rule = split_rule(entries)
    if not np.isfinite(last):
        raise entries.error("predict.edge", "there is no edge with a time to forecast.")
    test = rule.test
    if test is None:
        test = last_window(entries, last, horizon)
        test = test if rule.valid is None else max(test, later(rule.valid, horizon))
    valid = rule.valid
    if valid is None:
        valid = last_window(entries, test, horizon) if predict.gap else later(test, horizon, -1)
    if later(valid, horizon) > test + _ROUNDING * horizon:
        apart = "one `horizon` and its `gap`" if predict.gap else "one `horizon`"
        raise entries.error("predict.split", f"`test` must be at least {apart} after `valid`.")
    if later(test, horizon) > last + _ROUNDING * horizon:
        problem = (
            f"predict.split: the test's window ends after the data does, at {show(entries, last)}, "
            "so it lacks some of its links."
        )
        if last - test < _LEAST_COVERED * horizon:
            latest = show(entries, last_window(entries, last, horizon))
            problem = Misleading(f"{problem} Move `test` to {latest} or earlier.")
        entries.warnings.append(problem)
    return SplitRule("time", False, valid, test)


def link_examples(
    edges: Mapping[Relation, Edges], target: EdgeTarget, symmetric: Collection[Relation]
) -> Examples:
    """Every edge stays in the graph, where its time hides it from all earlier examples."""
    relations = tuple(sorted(edges.keys() & set(target.relations)))
    if not relations or any(edges[relation].time is None for relation in relations):
        raise HeddleError("predict.horizon: a link forecast needs edges with a `time`.")
    links = [_links(relation, edges[relation], relation in symmetric) for relation in relations]
    src, dst, time = map(np.concatenate, zip(*links, strict=True))
    number = np.arange(len(links)).repeat([len(part[0]) for part in links])
    shape = len(relations), int(src.max(initial=0)) + 1, int(dst.max(initial=0)) + 1
    pairs, pair = np.unique(np.ravel_multi_index((number, src, dst), shape), return_inverse=True)
    starts, ends, parts = _windows(target, time)
    opens = later(starts, gap_and_horizon(target.horizon or 0)[0])
    linked, windows = SortedEvents.of(pair, time).active(opens, ends)
    if not target.repeats:
        first = np.full(len(pairs), np.inf)
        np.minimum.at(first, pair, time)
        is_new = first[linked] > starts[windows]
        linked, windows = linked[is_new], windows[is_new]
    by_time = windows.argsort(kind="stable")
    linked, windows = linked[by_time], windows[by_time]
    kind = "" if target.repeats else "new "
    if empty := first_empty(parts[windows]):
        raise HeddleError(
            f"predict.split: no {kind}link falls in a window of the {empty} split. "
            "Choose other `valid` and `test` dates, or another `horizon`."
        )
    number, src, dst = np.unravel_index(pairs[linked], shape)
    return Examples(
        torch.from_numpy(np.stack([src, number, dst])),
        torch.from_numpy(parts[windows]),
        torch.from_numpy(starts[windows]),
        horizon=target.horizon,
        protocol="a rolling forecast: each date sees the data up to itself, and is scored on the "
        f"{kind}links of its window, over the sources that have one",
        relations=relations,
        columns=target.columns,
        repeats=target.repeats,
    )


def _links(relation: Relation, edges: Edges, is_symmetric: bool) -> tuple[np.ndarray, ...]:
    """Sources, destinations and times."""
    src, dst, time = edges.src, edges.dst, np.asarray(edges.time)
    if relation.src == relation.dst:  # A node is never its own candidate.
        src, dst, time = (column[src != dst] for column in (src, dst, time))
    return (
        (np.r_[src, dst], np.r_[dst, src], np.tile(time, 2)) if is_symmetric else (src, dst, time)
    )


def _windows(target: EdgeTarget, time: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The start, end and split of each window. None reaches into the next split."""
    horizon, valid, test = target.horizon, target.rule.valid, target.rule.test
    assert horizon and valid is not None and test is not None
    every = target.every or horizon
    first = time[np.isfinite(time)].min(initial=valid)
    if not isinstance(every, Months):
        first = valid - every * ((valid - first) // every)
    training = forecast_times(first, valid + _ROUNDING * horizon, valid, horizon, every)
    starts, counts = np.r_[training, valid, test], [len(training), 1, 1]
    ends = np.minimum(later(starts, horizon), np.repeat([valid, test, np.inf], counts))
    return starts, ends, np.array([TRAIN, VALID, TEST], np.int8).repeat(counts)
