"""A link's pair features under each variant. They are computed on the whole graph, without the
edges that a variant cuts, since their walks reach far beyond the view."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from heddle.features.pairs.provider import Ragged
from heddle.ops.cpu.pairs import RELATION
from heddle.predict.explain.changes import PAIR, Cut, Statistics, Variant
from heddle.predict.explain.view import View
from heddle.tasks.base import Case


def pair_variants(case: Case, view: View, variants: Sequence[Variant]) -> np.ndarray:
    """`[variants, columns]`. A statistic that is taken away has the value of no edges."""
    task: Any = case.task
    owners, cuts = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    if any(isinstance(change, Cut) for changes in variants for change in changes):
        edge, numbers = _numbers_in_log(case, view)
    for at, changes in enumerate(variants):
        for change in changes:
            if isinstance(change, Cut):
                cuts.append(numbers[np.isin(edge, change.edges)])
                owners.append(np.full(len(cuts[-1]), at))
    count = len(variants)
    cut = Ragged.of(np.concatenate(owners), np.concatenate(cuts), count)
    rows = task.pair_columns(case.edge.repeat(1, count).numpy(), np.full(count, case.time), cut)
    records = task.pair_reader.provider.columns
    for row, changes in zip(rows, variants, strict=True):
        for change in changes:
            if (
                isinstance(change, Statistics)
                and change.of == PAIR
                and RELATION not in change.positions
            ):
                for position in change.positions:
                    row[position] = np.nan if records[position].is_duration else 0
    return rows


def _numbers_in_log(case: Case, view: View) -> tuple[np.ndarray, np.ndarray]:
    """A position among the view's edges, and the number of one of that edge's two directions."""
    reader, edges, count = case.task.pair_reader, view.edges, len(view.edges.src)
    assert reader is not None
    forward = np.stack([view.nodes[edges.src], edges.relation, view.nodes[edges.dst]])
    backward = np.stack([forward[2], reader.rules.reverses[forward[1]], forward[0]])
    found, numbers = reader.numbers_of(np.concatenate([forward, backward], axis=1))
    is_same = reader.log.time[numbers] == edges.time[found % count]
    found, numbers = found[is_same], numbers[is_same]
    # Rows that repeat an edge and its time are edges of their own, and each takes one copy.
    _, group, sizes = np.unique(
        np.vstack([forward, edges.time]), axis=1, return_inverse=True, return_counts=True
    )
    order, copy = group.argsort(kind="stable"), np.empty(count, np.int64)
    copy[order] = np.arange(count) - group[order].searchsorted(group[order])
    edge, place = found % count, np.arange(len(found)) - found.searchsorted(found)
    mine = place % sizes[group[edge]] == copy[edge]
    return edge[mine], numbers[mine]
