"""Splits into training, validation and test rows."""

import numpy as np
import pyarrow as pa

from heddle.data.dataset import SPLITS, TEST, TRAIN, VALID, Labels, SplitRule
from heddle.runtime.errors import HeddleError

HELD_OUT = 0.1  # The share of validation, and of test.
_FEWEST_ROWS = 8  # From here on, a random split holds out at least one row for each.
_IDS_AT_ONCE = 1 << 14


def mix(keys: np.ndarray) -> np.ndarray:
    """SplitMix64's output function: uint64 values that look unrelated to `keys`."""
    keys = keys + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys ^= keys >> np.uint64(shift)
        keys *= np.uint64(factor)
    return keys ^ (keys >> np.uint64(31))


def id_keys(ids: pa.Array) -> np.ndarray:
    """A uint64 hash of each id's text. Stored runs rely on these values, so they never change."""
    keys = np.empty(len(ids), np.uint64)
    for start in range(0, len(ids), _IDS_AT_ONCE):
        text = ids.slice(start, _IDS_AT_ONCE).cast(pa.large_string())
        ptr = np.frombuffer(text.buffers()[1], np.int64)[text.offset :][: len(text) + 1]
        letters = np.frombuffer(text.buffers()[2] or b"", np.uint8)[ptr[0] : ptr[-1]]
        places = np.arange(ptr[0], ptr[-1]) - np.repeat(ptr[:-1], np.diff(ptr))
        # An id's hash is the sum of a hash of each byte with its place.
        sums = np.zeros(len(letters) + 1, np.uint64)
        np.cumsum(mix((places << 8 | letters).view(np.uint64)), out=sums[1:])
        keys[start : start + len(text)] = np.diff(sums[ptr - ptr[0]])
    return mix(keys)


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
    values = labels.values.numpy()
    if labels.kind == "regression":
        return np.zeros(len(values), np.int64)
    if labels.kind == "multilabel":
        rarest_first = np.argsort(values.sum(axis=0), kind="stable")
        return values[:, rarest_first].argmax(axis=1)
    return values


def time_split(time: np.ndarray, rule: SplitRule, groups: np.ndarray | None = None) -> np.ndarray:
    """The latest rows are held out, overall or within each group. Equal times stay together."""
    groups = np.zeros(len(time), np.int64) if groups is None else groups
    ordered = time[np.lexsort((time, groups))]
    sizes = np.bincount(groups)[groups]
    ends = np.bincount(groups).cumsum()[groups]
    held = np.maximum(1, np.round(HELD_OUT * sizes)).astype(np.int64)
    earliest = ordered[ends - sizes]

    def after(count: np.ndarray) -> np.ndarray:
        """Among the group's last `count` rows, or tied with one; its earliest time stays behind."""
        return (time >= ordered[np.maximum(ends - count, ends - sizes)]) & (time > earliest)

    test = after(held) if rule.test is None else time >= rule.test
    if rule.valid is not None:
        valid = time >= rule.valid
    else:
        valid = after(held + np.bincount(groups, test).astype(np.int64)[groups])
    return np.select([test, valid], [TEST, VALID], TRAIN).astype(np.int8)


def require_all_splits(split: np.ndarray, what: str) -> None:
    for part in (TRAIN, VALID, TEST):
        if not (split == part).any():
            raise HeddleError(
                f"predict.split: splitting the {what} leaves the {SPLITS[part]} split empty. "
                "It needs more rows, or other `valid` and `test` dates."
            )
