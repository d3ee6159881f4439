"""Splits into training, validation and test rows."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heddle.data.dataset import SPLITS, TEST, TRAIN, UNUSED, VALID, Labels, SplitRule
from heddle.data.hashing import mix
from heddle.ingest.cells import values
from heddle.ingest.cells.months import later
from heddle.ingest.cells.table import Table, as_mask
from heddle.ingest.spec.table_spec import SPLIT_NAMES
from heddle.ingest.tables.entries import Entries

HELD_OUT = 0.1  # The share of validation, and of test.
_ROUNDING = 1e-6  # As a share of the horizon. Windows that only touch do not overlap.
_FEWEST_ROWS = 8  # From here on, a random split holds out at least one row for each.


def random_split(strata: np.ndarray, seed: int, keys: np.ndarray | None = None) -> np.ndarray:
    """An 80/10/10 split within each stratum. Rows of stratum -1 stay unused.

    With `keys`, a uint64 hash of each row's id, the rows' order does not matter, an added row
    moves few others, and rows of one key and stratum stay together.
    """
    rows = np.flatnonzero(strata >= 0)
    if keys is not None:
        split = np.zeros(len(strata), np.int8)
        draws = mix(keys[rows] ^ mix(np.array([seed % 2**64], np.uint64)))
        split[rows] = _split_by_draws(strata[rows], draws)
        return split
    rows = np.random.default_rng(seed).permutation(rows)
    rows = rows[np.argsort(strata[rows], kind="stable")]
    # Dealing the sorted rows out in turn gives every stratum its share to within one row, and
    # keeps the totals right where there are many small strata.
    turn = np.arange(len(rows)) % round(1 / HELD_OUT)
    dealt = np.select([turn == 2, turn == 7], [VALID, TEST], TRAIN)
    sizes = np.bincount(strata[rows])
    dealt[sizes[strata[rows]] == 1] = TRAIN  # A class that training lacks cannot be predicted.
    split = np.zeros(len(strata), np.int8)
    split[rows] = dealt
    return split


def _split_by_draws(strata: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """The lowest tenth of each stratum's draws validate, and the highest tenth test."""
    order = np.lexsort((draws, strata))
    _, starts, sizes = np.unique(strata[order], return_index=True, return_counts=True)
    ordered = draws[order]
    # Rounding each stratum's tenth at random keeps the totals right where strata are small.
    chance = (mix(ordered[starts]) >> np.uint64(44)) / 2**20
    valid, test = (
        (HELD_OUT * sizes + rounding).astype(np.int64) * (sizes > 1)  # Training needs every class.
        for rounding in (chance, (chance + 0.5) % 1)
    )
    for held in (valid, test):
        if len(draws) >= _FEWEST_ROWS and not held.any():
            spare = sizes - valid - test
            largest = np.lexsort((chance, spare))[-1]
            held[largest] = spare[largest] > 1
    first_train = np.repeat(ordered[starts + valid], sizes)
    last_train = np.repeat(ordered[starts + sizes - 1 - test], sizes)
    split = np.empty(len(draws), np.int8)
    split[order] = np.select([ordered < first_train, ordered > last_train], [VALID, TEST], TRAIN)
    return split


def strata_of(labels: Labels) -> np.ndarray:
    """A row's class; its rarest class where it has several; one stratum for amounts."""
    cells = labels.values.numpy()
    if not labels.classes:
        return np.zeros(len(cells), np.int64)
    if labels.has_tags:
        rarest_first = np.argsort(cells.sum(axis=0), kind="stable")
        return cells[:, rarest_first].argmax(axis=1)
    return cells


def time_split(time: np.ndarray, rule: SplitRule, groups: np.ndarray | None = None) -> np.ndarray:
    """The latest rows are held out, overall or within each group. Equal times stay together."""
    if not len(time):
        return np.empty(0, np.int8)
    ordered = np.sort(time) if groups is None else time[np.lexsort((time, groups))]

    def in_group(flags: np.ndarray) -> Any:
        """For each row or for all, how many of its group are flagged."""
        return flags.sum() if groups is None else np.bincount(groups, flags).astype(int)[groups]

    sizes = in_group(np.ones(len(time), bool))
    ends = sizes if groups is None else np.bincount(groups).cumsum()[groups]
    held = np.maximum(1, np.round(HELD_OUT * sizes)).astype(np.int64)
    earliest = ordered[ends - sizes]

    def after(count: np.ndarray) -> np.ndarray:
        """Among the group's last `count` rows, or tied with one; its earliest time stays behind."""
        return (time >= ordered[np.maximum(ends - count, ends - sizes)]) & (time > earliest)

    test = after(held) if rule.test is None else time >= rule.test
    valid = time >= rule.valid if rule.valid is not None else after(held + in_group(test))
    return np.select([test, valid], np.array([TEST, VALID], np.int8), np.int8(TRAIN))


def split_by_column(entries: Entries, table: Table, column: str, usable: np.ndarray) -> np.ndarray:
    """Each row's split. Rows with an empty cell, and rows that are not `usable`, stay unused."""
    cells, notes = values.text(table, column), entries.notes
    position = values.codes(
        pc.utf8_lower(values.plain_forms(cells)), pa.array(list(SPLIT_NAMES), values.TEXT)
    )
    unknown = as_mask(cells.is_valid()) & (position < 0)
    if unknown.any():
        row = int(unknown.argmax())
        raise table.error(
            row,
            column,
            f"{values.shown(cells[row])} is not a split. Use train, valid, test or an empty cell.",
        )
    named = np.array([*SPLIT_NAMES.values(), UNUSED], np.int8)[position]
    split = np.where(usable, named, UNUSED).astype(np.int8)
    for part in (TRAIN, VALID, TEST):
        if (split == part).any():
            continue
        if (named == part).any():
            row = int((named == part).argmax())
            raise table.error(
                row, column, f"the {SPLITS[part]} split is empty: none of its rows has a label."
            )
        fix = f"Mark some rows as {SPLITS[part]}, or use `split: random`."
        if part == TRAIN and entries.trained:  # Newer data may be all for testing.
            continue
        if part == TRAIN:
            raise table.column_error(column, f"the train split is empty. {fix}")
        notes.append(f"{table.source.file}, '{column}': the {SPLITS[part]} split is empty. {fix}")
    if lost := int((named != split).sum()):
        notes.append(f"{table.source.file}: {lost:,} rows name a split but have no label.")
    return split


def first_empty(split: np.ndarray) -> str | None:
    """The name of the first split that has no rows, if any."""
    return next((SPLITS[part] for part in (TRAIN, VALID, TEST) if part not in split), None)


def share_outcomes(
    keys: np.ndarray,
    time: np.ndarray,
    other_keys: np.ndarray,
    other_time: np.ndarray,
    horizon: float | None,
) -> np.ndarray:
    """Which examples have the key of another, and its time or a window that overlaps its own."""
    length = horizon or 0
    slack = _ROUNDING * length
    high = later(time, length) - slack
    if other_time.min(initial=np.inf) > high.max(initial=-np.inf):
        return np.zeros(len(keys), bool)
    low = later(time, length, -1) + slack
    # NumPy orders complex numbers by their real part, and then by the imaginary one.
    own, others = np.split(np.unique(np.r_[keys, other_keys], return_inverse=True)[1], [len(keys)])
    low, high, others = (
        places + 1j * np.nan_to_num(moments)
        for places, moments in ((own, low), (own, high), (others, other_time))
    )
    others.sort()
    return others.searchsorted(low) < others.searchsorted(high, "right")


def without_repeats(split: np.ndarray, keys: np.ndarray, what: str, notes: list[str]) -> np.ndarray:
    """Leave out the training rows whose key is also held out, since they give its answer away."""
    repeats = (split == TRAIN) & np.isin(keys, keys[split > TRAIN])
    if repeats.any():
        notes.append(f"Left out {repeats.sum():,} training {what}.")
    return np.where(repeats, UNUSED, split).astype(np.int8)
