"""The examples of a link forecast: as of each date, the pairs that are linked in its window."""

from collections.abc import Mapping

import numpy as np
import torch

from heddle.data.dataset import TEST, TRAIN, VALID, EdgeChoice, Examples
from heddle.data.graph import Edges, Graph, Relation
from heddle.runtime.errors import HeddleError

MAX_DATES = 10_000
_ROUNDING = 1e-9  # As a share of the horizon: 0.7 - 0.1 + 0.1 need not be 0.7.


def link_windows(graph: Graph, edges: Mapping[Relation, Edges], choice: EdgeChoice) -> Examples:
    """Every edge stays in the graph, where its time hides it from all earlier dates."""
    relations = [relation for relation in choice.relations if relation in edges]
    if len(relations) != 1 or (time := edges[relations[0]].time) is None:
        raise HeddleError(
            "predict.horizon: a link forecast needs one relation, with a `time`. Name one table "
            "of edges, without a `relation` column; `where` can choose among its rows."
        )
    pairs, horizon, valid, test = edges[relations[0]], choice.horizon, *_dates(choice)
    assert horizon is not None
    if relations[0].src == relations[0].dst:  # A node is never its own candidate.
        pairs, time = pairs.take(pairs.src != pairs.dst), time[pairs.src != pairs.dst]
    order, span = time.argsort(kind="stable"), int(pairs.dst.max(initial=0)) + 1
    time = time[order]
    keys = (pairs.src.astype(np.int64) * span + pairs.dst)[order]
    distinct, firsts, pair = np.unique(keys, return_index=True, return_inverse=True)
    first, every = time[np.isfinite(time)].min(initial=valid), choice.every or horizon
    if (valid - first) / every > MAX_DATES:
        raise HeddleError(f"predict.every gives more than {MAX_DATES:,} dates. Make it longer.")
    earlier = valid - every * np.arange((valid - first) // every, 0, -1)
    dates = [(date, TRAIN) for date in earlier if _apart(date, valid, horizon)]
    dates += [(valid, VALID), (test, TEST)]

    found = []
    for date, part in dates:
        end = min(date + horizon, {TRAIN: valid, VALID: test}.get(part, np.inf))
        low, high = np.searchsorted(time, [date, end], side="right")
        linked = np.unique(pair[low:high])
        found.append(distinct[linked if choice.repeats else linked[firsts[linked] >= low]])
    moments, split = np.repeat(dates, list(map(len, found)), axis=0).T
    for part, name in ((TRAIN, "train"), (VALID, "valid"), (TEST, "test")):
        if not (split == part).any():
            raise HeddleError(
                f"predict.split: no {'' if choice.repeats else 'new '}link falls in a window of "
                f"the {name} split. Choose other `valid` and `test` dates, or another `horizon`."
            )
    src, dst = np.divmod(np.concatenate(found), span)
    numbered = graph.number_edges(relations, np.zeros(len(src), np.int64), src, dst)
    return Examples(
        numbered,
        torch.from_numpy(split.astype(np.int8)),
        torch.from_numpy(moments.copy()),
        horizon=horizon,
        protocol="a rolling forecast: each date sees the data up to itself, and is scored on the "
        f"{'' if choice.repeats else 'new '}links of its window, over the sources that have one",
        relations=tuple(relations),
        columns=choice.columns,
        repeats=choice.repeats,
    )


def _apart(earlier: float, later: float, horizon: float) -> bool:
    return earlier + horizon <= later + _ROUNDING * horizon


def _dates(choice: EdgeChoice) -> tuple[float, float]:
    valid, test = choice.rule.valid, choice.rule.test
    if valid is None or test is None or not _apart(valid, test, choice.horizon or 0):
        raise HeddleError(
            "predict.split: a link forecast needs a `valid` date, and a `test` date that is at "
            "least one horizon later, so that validation does not see the test window."
        )
    return valid, test
