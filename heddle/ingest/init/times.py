"""When each row came to be, and which of its columns were probably written later."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from heddle.ingest.cells import values
from heddle.ingest.cells.clock import Clock
from heddle.ingest.cells.dates import dates, seconds_of_day
from heddle.ingest.cells.numbers import numbers
from heddle.ingest.cells.table import as_mask
from heddle.ingest.cells.time_units import DAY
from heddle.ingest.init import names
from heddle.ingest.init.columns import Column
from heddle.ingest.init.draft import Draft, Link, Notes, links_to
from heddle.runtime.errors import HeddleError

MAX_EXCLUDED = 100  # Ids listed under `where`.
_UPDATED = "is probably updated after its row's time, so it could give the future away"


def find_times(drafts: list[Draft], notes: Notes) -> Clock:
    """Set each table's time. Plain numbers count only in a graph that has no dates."""
    clock = Clock()
    for dated in (True, False):
        for draft in drafts if dated or not clock.is_calendar else ():
            if draft.time is None and (column := _time_column(draft, dated)):
                _read_time(draft, column, clock, notes)
    for draft in drafts:
        _check_against_its_events(draft, drafts, notes)
    while any(_inherit(draft, notes) for draft in drafts):
        pass
    for draft in drafts:
        _flag_day_numbers(draft, notes)
        draft.time_of_day = _time_of_day(draft)
        if isinstance(draft.time, Column) and draft.time.empty_share:
            draft.excluded[draft.time] = [None]
            count = draft.time.cells.null_count
            notes.doubt(draft, draft.time, f"{count:,} rows have no time, and are left out")
    return clock


def _time_column(draft: Draft, dated: bool) -> Column | None:
    if dated:
        found = [c for c in draft.other_columns if c.guess.type == "date" and c.empty_share < 0.2]
    else:
        found = [
            column
            for column in draft.other_columns
            if column.guess.type == "numeric" and not column.empty_share
            if set(column.words) <= names.STEPS | {"pub", "publication", "event"}
        ]
    never = names.BIRTHS | names.DEADLINES | {"end", "until", "to"}
    never |= names.LATER if draft.id else set()
    found = [column for column in found if not column.says(never)]
    if draft.id and draft.noun in names.ENTITIES:  # Leaving a customer out would lose their rows.
        found = [column for column in found if not column.empty_share]

    def rank(column: Column) -> tuple[bool, float, bool]:
        plain = set(column.words) <= names.TIMES | {draft.noun} or column.says(names.STARTS)
        return column.says(names.LATER), column.empty_share, not plain

    return min(found, key=rank, default=None)


def _flag_day_numbers(draft: Draft, notes: Notes) -> None:
    """A spreadsheet's dates are numbers such as 45292, which only their name tells from amounts."""
    for column in () if isinstance(draft.time, Column) else draft.other_columns:
        if column.guess.type == "numeric" and column.says(names.TIMES | names.STARTS):
            with suppress(HeddleError):
                cells = numbers(replace(column.table, readings={}), column.name, True)[0]
                low, high = np.nanquantile(cells, [0.1, 0.9])
                if low > 25_000 and high < 60_000:  # The years 1968 to 2064.
                    fix = "make it the `time`, with `time_unit: spreadsheet_days`"
                    notes.doubt(draft, column, f"may hold a spreadsheet's dates. If so, {fix}")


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


def _read_time(draft: Draft, column: Column, clock: Clock, notes: Notes) -> None:
    filled = np.flatnonzero(as_mask(column.cells.is_valid()))
    times = np.full(len(column.table), np.nan)
    try:
        times[filled] = clock.read(column.table.take(filled), column.name)
    except HeddleError as error:  # Training then stops with the same advice, and does not leak.
        notes.doubt(draft, column, f"settle this before training: {str(error).partition(': ')[2]}")
        draft.time = column
        return
    draft.time, draft.times = column, times


def target_times(link: Link) -> np.ndarray | None:
    """For each row, the time of the row that it links to."""
    target = link.target
    if target is None or target.id is None or target.times is None or link.column.is_list:
        return None
    return np.append(target.times, np.nan)[_target_rows(link)]


def _check_against_its_events(draft: Draft, drafts: list[Draft], notes: Notes) -> None:
    """A node's time hides it until then, and a labelled node sees nothing after it."""
    gaps = [
        other.times - times
        for other, link in links_to(draft, drafts)
        if other is not draft and other.times is not None
        if (times := target_times(link)) is not None
    ]
    if not gaps or not isinstance(draft.time, Column):
        return
    gap = np.concatenate(gaps)
    slack = DAY if draft.time.guess.type == "date" else 0
    if (gap < -slack).mean() > 0.05:
        why = "rows of other tables name its rows earlier than that"
    elif draft.label and not draft.is_event and (gap > 0).mean() > 0.5:
        why = "a label would then be predicted from before the rows that name it"
    else:
        return
    notes.doubt(draft, draft.time, f"not taken as the time, since {why}")
    draft.time = draft.times = None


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
        if len(cells) > MAX_EXCLUDED:
            fix = f"Correct them, and add `time: {{from: {link.type}}}`"
            notes.doubt(draft, link.column, f"{len(cells):,} ids give their rows no time. {fix}")
            return False
        draft.excluded[link.column] = sorted(cells, key=str)
        notes.doubt(draft, link.column, f"{timeless.sum():,} rows get no time, and are left out")
    draft.time, draft.times = link, times
    return True


def flag_later_columns(drafts: list[Draft], notes: Notes) -> None:
    for draft in drafts:
        events = [(d, link) for d, link in links_to(draft, drafts) if _happens_later(d, link)]
        for column in draft.other_columns:
            if column.left_out or not column.guess.type or not (draft.time or events):
                continue
            if why := _sign_of_updates(draft, column, events):
                column.left_out = _UPDATED
                notes.doubt(draft, column, f"{why}, so it is probably updated after its row's time")
            elif draft.is_event and column.words[-1] == "year" and column.guess.type == "numeric":
                column.left_out = "a year does not carry into the future"


def _happens_later(draft: Draft, link: Link) -> bool:
    """Whether its rows pile up under the row that they link to, as orders do under a customer."""
    return draft.time is not None and draft.time is not link and draft is not link.target


def _sign_of_updates(draft: Draft, column: Column, events: list[tuple[Draft, Link]]) -> str:
    if column.guess.type == "date":
        if column.says(names.BIRTHS | names.STARTS | names.DEADLINES):
            return ""
        if later_than := _dates_later_than(draft, column, events):
            return f"its dates are later than {later_than}"
    is_lookup = len(draft.columns) <= 3 and draft.noun in column.words
    if column.says(names.LATER) and column.words[-1] != "name":
        return "its name speaks of a later event"
    if column.words[-1] == "status" and not is_lookup and not column.says(frozenset({"marital"})):
        return "a status changes"
    if events and column.guess.type in ("numeric", "category") and column.says(names.RUNNING):
        return "its name speaks of a running total"
    for other, link in events if column.guess.type == "numeric" else ():
        if _follows_the_count(column, link):
            return f"it follows the number of rows in {other.title}"
    return ""


def _dates_later_than(draft: Draft, column: Column, events: list[tuple[Draft, Link]]) -> str:
    try:
        times = dates(column.table, column.name, True)[0]
    except HeddleError:
        return ""
    pairs = [(times, draft.times, "the row's")]
    for other, link in events:
        if not link.column.is_list:
            linked = np.append(times, np.nan)[_target_rows(link)]
            pairs.append((linked, other.times, f"its rows in {other.title}"))
    for late, early, what in pairs:
        slack = DAY * (early is not draft.times)
        if early is not None and (late > early + slack).sum() > 0.05 * np.isfinite(late).sum():
            return what
    return ""


def _target_rows(link: Link) -> np.ndarray:
    """For each row, the row that it links to, or -1."""
    assert link.target is not None and link.target.id is not None
    return values.codes(link.column.keys, values.whole(link.target.id.keys))


def _follows_the_count(column: Column, link: Link) -> bool:
    rows = _target_rows(link)
    counts = np.bincount(rows[rows >= 0], minlength=len(column.table))
    try:
        amounts = numbers(column.table, column.name, True)[0]
    except HeddleError:
        return False
    counts, amounts = counts[np.isfinite(amounts)], amounts[np.isfinite(amounts)]
    varied = len(counts) >= 20 and counts.std() > 0 and amounts.std() > 0
    return bool(varied and np.corrcoef(counts, amounts)[0, 1] > 0.9)
