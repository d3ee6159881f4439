"""The profile that a run keeps of each feature column, and the warnings for data that differs.

A profile covers all rows that the table had, held-out ones too, so that the same data never
differs from it. No model reads it, which is why it is kept apart from the encoders' states.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from heddle.features.drift.bins import (
    EMPTY,
    UNSEEN,
    Amounts,
    Bins,
    Emptiness,
    Tokens,
    moves_on,
    value_bins,
)
from heddle.features.encoders import FeatureColumn
from heddle.runtime import pieces

MIN_ROWS = 30  # Fewer say nothing about a distribution.
FAR = 0.25  # The share of the values that must have moved, beyond what chance moves.
MANY_UNSEEN = 0.1
LOST = 0.95
MOVES_ON = 0.5  # Where this share moves from period to period in training, values are not compared.
CHANGED = "A changed column in"  # How the warning begins that `newer_data.checked` refuses.
_ODD_BY_CHANCE = 5  # So many rows before a change may look like those after it.
MAGNITUDE = 6  # Each quartile must have moved so many times, which leaves a tenfold change room.


def profile_columns(columns: list[FeatureColumn], time: np.ndarray | None) -> dict[str, Any]:
    """Of one table's encoded columns. `time` is that of each row, where rows have times."""
    timed = np.empty(0) if time is None else pieces.take(time, np.isfinite(time))
    periods = None
    if time is not None and len(timed):
        count = np.clip(len(timed) // 100, 10, 50)
        # Sorting is quicker than selecting so many.
        cuts = np.quantile(np.sort(timed), np.arange(1, count) / count, overwrite_input=True)
        periods = pieces.rowwise(lambda part: cuts.searchsorted(part).astype(np.int8), time)
    profiles = {}
    for column in columns:
        parts = profiles[column.name] = {"empty": _profile(Emptiness(column, {}), periods)}
        if len(column.filled) >= MIN_ROWS and not moves_on(column):
            bins = value_bins(column, {})
            unseen = bins.usually_unseen(time) if isinstance(bins, Tokens) else 0.0
            profile = _profile(bins, periods) | {"unseen": unseen}
            if max(profile["usual"], unseen) < MOVES_ON:
                parts["values"] = profile
            if column.spec.type == "numeric" and (sizes := _usual_sizes(column, periods)):
                parts["sizes"] = sizes
    until = float(timed.max()) if len(timed) else None
    return {"rows": len(columns[0].table), "until": until, "columns": profiles}


def _quartiles(amounts: np.ndarray) -> np.ndarray | None:
    """Of the sizes of those that are not 0, if there are enough."""
    sizes = amounts[amounts != 0]
    np.abs(sizes, out=sizes)
    return (
        np.quantile(sizes, [0.25, 0.5, 0.75], overwrite_input=True)
        if len(sizes) >= MIN_ROWS
        else None
    )


def _usual_sizes(column: FeatureColumn, periods: np.ndarray | None) -> dict[str, Any] | None:
    """The least and the most that each quartile was: in all rows, or in any one period. So seasons
    and growth that training showed are no change of scale."""
    amounts = column.filled_amounts
    quartiles = [_quartiles(amounts)]
    if periods is not None:
        of_rows = periods[column.filled]
        quartiles += [_quartiles(amounts[of_rows == at]) for at in range(of_rows.max() + 1)]
    found = [sizes for sizes in quartiles if sizes is not None]
    return {"low": np.min(found, 0).tolist(), "high": np.max(found, 0).tolist()} if found else None


def _profile(bins: Bins, periods: np.ndarray | None) -> dict[str, Any]:
    """`usual` is how far a typical period of training is from all of it."""
    counts, usual = bins.counts(), 0.0
    if periods is not None:
        cells = periods[bins.rows].astype(np.int16) * bins.size + bins.bins
        table = pieces.count_each(cells, (int(periods.max()) + 1) * bins.size)
        periods_counts = (period for period in table.reshape(-1, bins.size) if period.any())
        changes = (period / period.sum() - counts / counts.sum() for period in periods_counts)
        usual = float(np.median([abs(change[bins.moved(change)].sum()) for change in changes]))
    return bins.profile | {"counts": counts.tolist(), "usual": usual}


@dataclass(frozen=True)
class _Group:
    """Some of a column's values, from so many rows."""

    title: str
    chosen: np.ndarray  # bool [values]
    rows: int
    inferred: bool = False  # Told from the others only by the counts, and so less sure.


def drift_warnings(
    key: str, columns: list[FeatureColumn], time: np.ndarray | None, stored: dict[str, Any]
) -> Iterator[tuple[str, float | None]]:
    """At most one for each column's scale, one for its values, and one for its empty cells. That
    of a changed column comes with the time at which the change begins, where rows have times."""
    for column in columns:
        parts = dict(stored["columns"].get(column.name, {}))
        if (sizes := parts.pop("sizes", None)) and (
            change := _rescaled(column, time, stored, sizes)
        ):
            yield f"{CHANGED} {key} ({column.title}): {change[0]}.", change[1]
        for part, profile in parts.items():
            bins = (Emptiness if part == "empty" else value_bins)(column, profile)
            for group in _groups(bins, len(column.table), time, stored):
                if difference := _difference(bins, group, stored["rows"]):
                    what, onset = "Drift in", None
                    if _is_lost(column, bins):
                        lost = bins.bins == (EMPTY if part == "empty" else UNSEEN)
                        what, onset = CHANGED, _onset(bins.rows, lost, time)
                    yield f"{what} {key} ({column.title}): in {group.title}, {difference}.", onset
                    break


def _onset(rows: np.ndarray, odd: np.ndarray, time: np.ndarray | None) -> float | None:
    """When the stretch begins in which the `odd` of these rows most outnumber the others."""
    if time is None:
        return None
    order = time[rows].argsort(kind="stable")
    lead = np.r_[0, np.where(odd[order], 1, -1).cumsum()]
    stop = int((lead - np.minimum.accumulate(lead)).argmax())
    start = stop - int(lead[stop::-1].argmin())
    onset = time[rows[order[min(start + _ODD_BY_CHANCE, (start + stop) // 2)]]]
    return float(onset) if stop and np.isfinite(onset) else None


def _is_lost(column: FeatureColumn, bins: Bins) -> bool:
    """Whether a column that was mostly usable is now empty throughout, or coded anew."""
    now, before = bins.shares(np.ones(len(bins.rows), bool))
    if isinstance(bins, Emptiness):
        return bool(now[EMPTY] > LOST and before[EMPTY] < 0.5)
    is_coded = column.spec.type == "category" and bins.profile["unseen"] < MANY_UNSEEN
    return bool(is_coded and now[UNSEEN] > LOST)


def _rescaled(
    column: FeatureColumn, time: np.ndarray | None, stored: dict[str, Any], sizes: dict[str, Any]
) -> tuple[str, float | None] | None:
    """How the scale has changed, and from when."""
    amounts, profile = column.filled_amounts, stored["columns"][column.name].get("values")
    if not len(amounts):
        return None
    bins = Amounts(column.filled, amounts, profile or {"bounds": [0.0], "counts": []})
    low, high = np.array(sizes["low"]), np.array(sizes["high"])
    for group in _groups(bins, len(column.table), time, stored):
        if group.inferred or (now := _quartiles(pieces.take(amounts, group.chosen))) is None:
            continue
        if (more := (now > MAGNITUDE * high).all()) or (MAGNITUDE * now < low).all():
            usual = f"at most {high[1]:,.6g}" if more else f"at least {low[1]:,.6g}"
            change = f"in {group.title}, the median size is {now[1]:,.6g}, against {usual} before"
            between = np.sqrt(now[1] * (high if more else low)[1])
            rows = column.filled[amounts != 0]
            return change, _onset(rows, (np.abs(amounts[amounts != 0]) > between) == more, time)
    return None


def _groups(
    bins: Bins, rows: int, time: np.ndarray | None, stored: dict[str, Any]
) -> Iterator[_Group]:
    """All rows, and then those added since training, which the many old ones would hide."""
    yield _Group(f"all {rows:,} rows", np.ones(len(bins.rows), bool), rows)
    if time is not None and stored["until"] is not None:
        later = time > stored["until"]
        if count := int(later.sum()):
            yield _Group(f"the {count:,} rows later than training's", later[bins.rows], count)
    added, before = rows - stored["rows"], np.array(bins.profile["counts"])
    if added < MIN_ROWS or not len(before):
        return
    title = f"the {added:,} added rows"
    for new in (bins.rows >= stored["rows"], bins.rows < added):  # At the end, or at the start.
        if np.array_equal(bins.counts(~new), before):
            yield _Group(title, new, added)
            return
    # The rows are in another order. What a bin holds beyond its old count stands for the new ones.
    surplus = bins.counts() - before
    if -surplus[surplus < 0].sum() <= surplus.sum() / 10:
        chosen = np.zeros(len(bins.rows), bool)
        for number in np.flatnonzero(surplus > 0):
            members = np.flatnonzero(bins.bins == number)
            chosen[members[np.linspace(0, len(members) - 1, surplus[number], dtype=int)]] = True
        yield _Group(title, chosen, added, inferred=True)


def _difference(bins: Bins, group: _Group, rows_before: int) -> str | None:
    # The words of a row are not independent draws, and a row without a value is none.
    profile, values_before = bins.profile, sum(bins.profile["counts"])
    size, size_before = min(group.rows, group.chosen.sum()), min(rows_before, values_before)
    if size < MIN_ROWS:
        return None
    now, before = bins.shares(group.chosen)
    noise, unseen = np.sqrt(1 / size + 1 / size_before), profile.get("unseen", 0)

    def exceeds(chosen: np.ndarray | int, limit: float) -> bool:
        if group.inferred:  # Five deviations more, were the old rows in truth a fresh sample.
            share = before[chosen].sum()
            limit = max(limit, noise + 5 * np.sqrt(2 * size_before * share * abs(1 - share)) / size)
        return abs((now - before)[chosen].sum()) > limit

    if now[UNSEEN] > before[UNSEEN] and exceeds(UNSEEN, MANY_UNSEEN + unseen + noise):
        return f"{now[UNSEEN]:.0%} of the values are {bins.unseen(group.chosen)}"
    limit = FAR + max(2 * noise, profile["usual"]) + unseen
    return bins.describe(group.chosen) if exceeds(bins.moved(now - before), limit) else None
