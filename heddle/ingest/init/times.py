"""When each row came to be."""

from contextlib import suppress

import numpy as np
import pyarrow.compute as pc

from heddle.ingest.cells.clock import Clock
from heddle.ingest.cells.dates import seconds_of_day
from heddle.ingest.cells.time_units import DAY
from heddle.ingest.init import names
from heddle.ingest.init.columns import Column
from heddle.ingest.init.draft import Draft, Link, Notes, links_to
from heddle.ingest.init.evidence import SURE, gaps, time_score
from heddle.runtime.errors import HeddleError

MAX_EXCLUDED = 100  # Ids listed under `where`.
_WHEN = frozenset({"date", "datetime", "timestamp", "created"})
_STAMP = "its dates lie after the other tables' rows, as stamps of an export or update do"


def guess_times(drafts: list[Draft]) -> None:
    """Set `times` by each table alone, as evidence for its joins."""
    for draft in drafts:
        scores = {column: time_score(draft, column, True) for column in draft.other_columns}
        best = max(scores, key=scores.__getitem__, default=None)
        draft.times = best.numbers if best and scores[best] > 0 else None


def find_times(drafts: list[Draft], notes: Notes) -> Clock:
    """Set each table's time. Plain numbers count only in a graph that has no dates."""
    clock = Clock()
    for dated in (True, False):
        if not any(draft.time for draft in drafts):
            chosen = [_choose(draft, drafts, dated, notes) for draft in drafts]
            for draft, column in zip(drafts, chosen, strict=True):
                draft.time = column
                draft.times = _read(draft, column, clock, notes) if column else None
    for draft in drafts:
        _check_against_its_events(draft, drafts, notes)
    while any(_inherit(draft, notes) for draft in drafts):
        pass
    for draft in drafts:
        draft.time_of_day = _time_of_day(draft)
        _doubt_unused_dates(draft, notes)
        if isinstance(draft.time, Column) and draft.time.empty_share:
            draft.excluded[draft.time] = [None]
            count = draft.time.cells.null_count
            notes.doubt(draft, draft.time, f"{count:,} rows have no time, and are left out")
    return clock


def _doubt_unused_dates(draft: Draft, notes: Notes) -> None:
    """A table without a time is seen whole by every example, so say why a date did not serve."""
    for column in draft.other_columns if draft.time is None else ():
        if not column.says(_WHEN) or column.says(names.BIRTHS) or len(column.distinct) < 3:
            continue
        if column.guess.type != "date" and column.share_like(r"\d") > 0.5:
            fix = "If they are, name it as `time`, with a `date_format`"
            notes.doubt(draft, column, f"its cells are not read as dates. {fix}")
        elif column.guess.type == "date" and column.empty_share and not column.says(names.LATER):
            notes.doubt(draft, column, "not taken as the time, since it is empty in some rows")


def _choose(draft: Draft, drafts: list[Draft], dated: bool, notes: Notes) -> Column | None:
    """To `time_score` it adds whether each candidate agrees with the other tables."""
    scores = {column: time_score(draft, column, dated) for column in draft.other_columns}
    scores = {column: score for column, score in scores.items() if score > 0}
    objections = {c: why for c in scores if (why := _objection(draft, c, list(scores), drafts))}
    scores = {column: score for column, score in scores.items() if column not in objections}
    for column in scores:  # A row is made before it is shipped or closed.
        found = column.numbers
        rivals = [other.numbers for other in scores if other is not column]
        if found is not None and rivals:
            first = (r is not None and (gaps(r, found) < 0).mean() < 0.05 for r in rivals)
            scores[column] += 1.5 * all(first)
    for column, why in objections.items():
        column.left_out = "is a stamp of an export or update" * (why == _STAMP)
        if not scores:
            notes.doubt(draft, column, f"not taken as the time, since {why}")
    if not scores:
        return None
    best, *rest = sorted(scores, key=lambda column: -scores[column])
    if rest and scores[rest[0]] > scores[best] - 1:
        notes.doubt(draft, best, f"taken as the time, but '{rest[0].name}' could be it too")
    elif scores[best] < SURE:
        notes.doubt(draft, best, "taken as the time at which each row was made")
    elif best.guess.type == "date" and best.integers is not None and not best.says(names.DATED):
        notes.doubt(draft, best, "taken as the time, since its numbers fit dates")
    return best


def _objection(draft: Draft, column: Column, candidates: list[Column], drafts: list[Draft]) -> str:
    if (times := column.numbers) is None or column.guess.type != "date":
        return ""
    start, middle, end = np.nanquantile(times, [0.05, 0.5, 0.95])
    others = [d.times for d in drafts if d is not draft and d.times is not None]
    widest = max(others, key=_span, default=times)
    if middle > np.nanmax(widest) and (
        end - start < _span(widest) / 100 or column.says(names.LATER)
    ):
        return _STAMP
    for other in candidates:
        if other.numbers is not None and np.nanmedian(other.numbers - times) > 10 * 365 * DAY:
            return f"it lies decades before '{other.name}'"
        for key in (link.column for link in draft.links):
            if other is not column and column.follows(key) and not other.follows(key):
                return f"it belongs to '{key.name}'"
    if main := _main_referrer(draft, drafts):
        gap = _gaps_to(main[0], main[1], times)
        plain = set(column.words) <= names.TIMES | {"creation"} and draft.noun not in names.ENTITIES
        if not plain and (gap < -_span(main[0].times) / 20).mean() > 0.05:
            return "rows of other tables name its rows earlier than that"
    return ""


def _span(times: np.ndarray | None) -> float:
    return 0.0 if times is None else float(np.nanmax(times) - np.nanmin(times))


def _main_referrer(draft: Draft, drafts: list[Draft]) -> tuple[Draft, Link] | None:
    """The link by which most timed rows pile up under its rows, as orders do under a customer."""
    piling = [
        (other, link)
        for other, link in links_to(draft, drafts)
        if other is not draft and other.times is not None and not link.column.is_list
        if len(link.column.ids) < link.column.filled
    ]
    return max(piling, key=lambda pair: pair[1].column.filled, default=None)


def _gaps_to(draft: Draft, link: Link, target_times: np.ndarray) -> np.ndarray:
    """How long after the row that it names each row comes. At least one gap is returned."""
    assert draft.times is not None
    found = gaps(draft.times, np.append(target_times, np.nan)[link.rows])
    return found[np.isfinite(found)] if np.isfinite(found).any() else np.zeros(1)


def _check_against_its_events(draft: Draft, drafts: list[Draft], notes: Notes) -> None:
    if draft.times is None or not (main := _main_referrer(draft, drafts)):
        return
    gap = _gaps_to(*main, draft.times)
    draft.lasts = bool(np.median(gap) > _span(main[0].times) / 10)
    # A labelled node sees nothing after its time.
    if draft.label and not draft.is_event and (gap > 0).mean() > 0.5:
        why = "a label would then be predicted from before the rows that name it"
        assert isinstance(draft.time, Column)
        notes.doubt(draft, draft.time, f"not taken as the time, since {why}")
        draft.time = draft.times = None


def _time_of_day(draft: Draft) -> Column | None:
    """`time` beside `date`, or `order_time` beside `order_date`. Without it, an example at the
    start of a day would see all of that day."""
    if not isinstance(draft.time, Column) or draft.times is None or draft.holds_labels:
        return None
    if (np.nan_to_num(draft.times) % DAY).any():
        return None
    for column in draft.other_columns:
        rest = set(column.words) - {"time", "hour", "of", "day", "utc", "local", "start"}
        if len(column.distinct) and rest <= set(draft.time.words):
            with suppress(HeddleError):
                seconds_of_day(column.table, column.name)
                return column
    return None


def _read(draft: Draft, column: Column, clock: Clock, notes: Notes) -> np.ndarray | None:
    try:
        times = clock.read(column.table.take(column.firsts), column.name)
    except HeddleError as error:  # Training then stops with the same advice, and does not leak.
        notes.doubt(draft, column, f"settle this before training: {str(error).partition(': ')[2]}")
        return None
    return np.append(times, np.nan)[column.codes]


def target_times(link: Link) -> np.ndarray | None:
    """For each row, the time of the row that it links to."""
    if link.target is None or link.target.times is None or link.column.is_list:
        return None
    return np.append(link.target.times, np.nan)[link.rows]


def _inherit(draft: Draft, notes: Notes) -> bool:
    """A line of an order happens when the order does, but not when its customer signs up."""
    if draft.time or (draft.id and draft.noun in names.ENTITIES):
        return False
    options = []
    for link in draft.links:
        if link.target is None or not link.target.is_event or link.column.is_list:
            continue
        joined = sum(other.target is link.target for other in draft.links)
        joined += sum(other.target is draft for other in link.target.links)
        times = target_times(link)
        if joined == 1 and (times is None or np.isnan(times).mean() < 0.2):
            options.append((0 if times is None else np.nanmean(times), link))
    if not options:
        return False
    link = max(options, key=lambda option: option[0])[1]
    times = target_times(link)
    if draft.id and times is not None and (timeless := np.isnan(times)).any():
        cells = pc.unique(link.column.keys.filter(timeless)).to_pylist()
        if len(cells) > MAX_EXCLUDED or link.column.parts:
            fix = f"Correct them, and add `time: {{from: {link.type}}}`"
            notes.doubt(draft, link.column, f"{len(cells):,} ids give their rows no time. {fix}")
            return False
        draft.excluded[link.column] = sorted(cells, key=str)
        notes.doubt(draft, link.column, f"{timeless.sum():,} rows get no time, and are left out")
    draft.time, draft.times = link, times
    notes.doubt(draft, None, f"it has no date, so each row takes that of its {link.type}")
    return True
