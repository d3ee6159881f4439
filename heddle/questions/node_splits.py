"""The split of labelled nodes: by a column, by time or at random."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from heddle.data.dataset import SPLITS, TEST, TRAIN, UNUSED, VALID, Labels
from heddle.data.hashing import id_keys, mix
from heddle.ingest.cells.table import Table
from heddle.ingest.spec.spec import PredictSpec, TimeSplit
from heddle.ingest.tables.entries import Entries
from heddle.ingest.tables.joined import Joined
from heddle.questions.splits import (
    first_empty,
    random_split,
    share_outcomes,
    split_by_column,
    strata_of,
    time_split,
)
from heddle.questions.timing import keeps_its_split, known_at, show, split_rule

_USE_TIME = "Use `split: {by: time}`."


@dataclass(frozen=True)
class LabelledRows:
    nodes: np.ndarray  # Ids within their type.
    time: np.ndarray | None
    labels: Labels
    labelled: np.ndarray  # Which rows have a label.
    table: Table | None = None  # None where Heddle made the labels.

    def keys(self, ids: pa.Array) -> np.ndarray:
        """A hash of each row's id and time. `ids` are those of the node type."""
        keys = id_keys(ids)[self.nodes]
        return keys if self.time is None else mix(keys ^ mix((self.time + 0.0).view(np.uint64)))


def split_nodes(
    joined: Joined, predict: PredictSpec, node_type: str, rows: LabelledRows, horizon: float | None
) -> tuple[np.ndarray, str, bool]:
    """Each row's split, the protocol, and whether it is random."""
    entries = joined.entries
    split, protocol, at_random = _split(joined, predict, node_type, rows, horizon)
    is_loose = "loose_split" in entries.readings
    if (predict.source or predict.forecast) and (at_random or not is_loose):
        train, held = split == TRAIN, split > TRAIN
        nodes, time = rows.nodes, np.zeros(len(split)) if rows.time is None else rows.time
        window = None if is_loose else horizon
        train[train] = share_outcomes(nodes[train], time[train], nodes[held], time[held], window)
        if train.any():
            what = "training examples that repeat a held-out one, or overlap its window"
            entries.notes.append(f"Left out {train.sum():,} {what}.")
            split = np.where(train, UNUSED, split).astype(np.int8)
            if TRAIN not in split and not entries.trained:
                raise entries.error("predict.split", f"there are only {what}. {_USE_TIME}")
    return split, protocol, at_random


def _split(
    joined: Joined, predict: PredictSpec, node_type: str, rows: LabelledRows, horizon: float | None
) -> tuple[np.ndarray, str, bool]:
    entries, time = joined.entries, rows.time
    if time is None and (exists := joined.node_times[node_type]) is not None:
        time = exists[rows.nodes]
    # A label without a time of its own has that of its node.
    is_timed = rows.time is not None or "loose_split" not in entries.readings
    is_timed &= time is not None and len(np.unique(time[rows.labelled])) > 1
    if rows.table is not None and (column := predict.split_column(rows.table.source)):
        split = split_by_column(entries, rows.table, column, rows.labelled)
        if time is not None and is_timed and not predict.static:
            split = _without_overlaps(entries, split, time, horizon)
        return split, "the data's own split", False
    by_default = (is_timed or rows.time is not None) and predict.split is None
    if time is not None and (by_default or isinstance(predict.split, TimeSplit)):
        split = _by_time(entries, time, rows.labelled, horizon)
        return split, _describe(entries, split, time), False
    if entries.options.node_split is not None:
        return entries.options.node_split[: len(rows.nodes)], "a random split", True
    strata = np.where(rows.labelled, strata_of(rows.labels), -1)
    split = random_split(strata, entries.options.split_seed, rows.keys(joined.ids[node_type]))
    if empty := first_empty(split):
        raise entries.error(
            "predict",
            f"a random split of these {rows.labelled.sum():,} labelled rows leaves the {empty} "
            "split empty. Label more rows of each class, or use `type: numeric` if the labels are "
            "amounts.",
        )
    return split, "a random split", True


def _by_time(
    entries: Entries, time: np.ndarray, labelled: np.ndarray, horizon: float | None
) -> np.ndarray:
    rule, split = split_rule(entries), np.zeros(len(time), np.int8)
    split[labelled] = time_split(time[labelled], rule)
    if horizon and rule.valid is None and (split == TEST).any():
        # Validation takes the last rows whose labels are known by the test, not the last of all.
        start = time[split == TEST].min()
        usable = labelled & ((time >= start) | (known_at(time, horizon) <= start))
        split[usable] = time_split(time[usable], replace(rule, test=start))
    split = _without_overlaps(entries, split, time, horizon)
    if not entries.trained and (empty := first_empty(split)):  # Newer data may lack a split.
        fix = "It needs more rows, or other `valid` and `test` dates."
        raise entries.error(
            "predict.split",
            f"the times run from {show(entries, time.min())} to {show(entries, time.max())}, "
            f"and splitting the nodes by time leaves the {empty} split empty. "
            + (fix if time.max() > time.min() else "With one time, use `split: random`."),
        )
    return split


def _describe(entries: Entries, split: np.ndarray, time: np.ndarray) -> str:
    parts = [part for part in (TRAIN, VALID, TEST) if part in split]
    starts = [f"{SPLITS[part]} from {show(entries, time[split == part].min())}" for part in parts]
    return f"a split by time, with {', '.join(starts)}"


def _without_overlaps(
    entries: Entries, split: np.ndarray, time: np.ndarray, horizon: float | None
) -> np.ndarray:
    """Leave out each example whose label is not yet known when a later split begins."""
    late, known = np.zeros(len(split), bool), known_at(time, horizon)
    for part in (TRAIN, VALID):
        rows, next_begins = split == part, time[split > part].min(initial=np.inf)
        overlaps = rows & (known > next_begins)
        interleaved = time[rows].max(initial=-np.inf) >= next_begins
        is_whole = not horizon or (overlaps == rows).all()  # Else earlier windows can stay.
        is_mixed = interleaved and 2 * overlaps.sum() > rows.sum() and (part == TRAIN or is_whole)
        if is_mixed and not keeps_its_split(entries):
            own, others = ("training", "held-out") if part == TRAIN else ("validation", "test")
            raise entries.error(
                "predict.split",
                f"the labels of {overlaps.sum():,} of the {rows.sum():,} {own} rows are known "
                f"only after the {others} rows begin, at {show(entries, next_begins)}, so {own} "
                f"would see their outcomes. {_USE_TIME}",
            )
        may_stay = "loose_split" in entries.readings or is_mixed
        if may_stay and interleaved and is_whole:
            entries.warnings.append(
                f"predict.split: the {SPLITS[part]} split has times as late as those of the next, "
                "so the scores may be too good. `split: {by: time}` measures the model as it will "
                "be used."
            )
        elif rows.any() and (overlaps == rows).all():
            raise entries.error(
                "predict.split",
                f"every window of the {SPLITS[part]} split ends after the next split begins. "
                "Put the splits at least one `horizon` apart, plus any delay of `known`.",
            )
        else:
            late |= overlaps
    if late.any():
        entries.notes.append(
            f"Left out {late.sum():,} examples whose window ends after the next split begins."
        )
    return np.where(late, UNUSED, split).astype(np.int8)
