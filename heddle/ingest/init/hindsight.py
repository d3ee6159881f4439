"""The columns and keys that were probably written after their row's time.

What training would stop on comes from tables/leaks.py. The signs here are weaker: they do not
justify a refusal, but a proposal is better off without such a column.
"""

import numpy as np

from heddle.ingest.init import names
from heddle.ingest.init.columns import Column, correlation
from heddle.ingest.init.draft import Draft, Link, Notes, links_to
from heddle.ingest.init.evidence import gaps
from heddle.ingest.init.times import target_times
from heddle.ingest.tables import leaks

_UPDATED = "is probably updated after its row's time, so it could give the future away"


def leave_out_later_columns(drafts: list[Draft], notes: Notes) -> None:
    def leave_out(draft: Draft, column: Column, why: str) -> None:
        column.left_out = _UPDATED
        notes.doubt(draft, column, f"{why}, so it is probably updated after its row's time")

    for draft in drafts:
        for link in list(draft.links):
            spare = draft.id or len(draft.links) > 2
            if spare and link is not draft.time and (why := _names_later_rows(draft, link, notes)):
                draft.links.remove(link)
                leave_out(draft, link.column, why)
    for draft in drafts:
        events = [(d, k) for d, k in links_to(draft, drafts) if d.time and d.time is not k]
        events = [(d, link) for d, link in events if not link.column.is_list]
        columns = [c for c in draft.other_columns if c.guess.type and not c.left_out]
        found = _audited(draft, columns, events) if draft.time or events else {}
        for column in columns if any(other.time for other in drafts) else ():
            if why := found.get(column.name) or _sign_of_updates(draft, column, events):
                leave_out(draft, column, why)
            elif draft.is_event and column.words[-1] == "year" and column.guess.type == "numeric":
                column.left_out = "a year does not carry into the future"


def _names_later_rows(draft: Draft, link: Link, notes: Notes) -> str:
    """As a question's accepted answer does, and a customer's last order."""
    target, column = link.target, link.column
    if draft.time and column.says(names.LATER):
        return "its name speaks of a later event"
    if target is None or (times := target_times(link)) is None:
        return ""
    why = f"it names later rows of {target.title}"
    if draft.times is None:
        return why if target is not draft and any(k.target is draft for k in target.links) else ""
    gap = gaps(draft.times, times)
    late = (gap < 0).sum() / max(np.isfinite(gap).sum(), 1)
    has_other = any(k.target is target for k in draft.links if k is not link)
    if late > 0.8 or (late > 0.05 and (has_other or target is draft or column.empty_share)):
        return why
    if late > 0.05:
        notes.doubt(draft, column, f"in {late:.0%} of the rows {why}. Check both tables' times")
    return ""


def _arrays(columns: list[Column]) -> dict[str, np.ndarray]:
    """As tables/leaks.py takes them."""
    plain = [column for column in columns if column.guess.type in ("numeric", "date", "category")]
    return {c.name: c.codes if c.numbers is None else c.numbers for c in plain}


def _audited(
    draft: Draft, columns: list[Column], events: list[tuple[Draft, Link]]
) -> dict[str, str]:
    arrays, found = _arrays(columns), {}
    first = np.full(len(draft.columns[0].table), np.inf)  # The time of its first linked row.
    since = -first if draft.times is None else np.nan_to_num(draft.times, nan=-np.inf)
    for other, link in events if arrays else ():
        if other.times is not None:
            kept = np.flatnonzero(((owner := link.rows) >= 0) & np.isfinite(other.times))
            np.minimum.at(first, owner[kept], other.times[kept])
            usable = [
                c for c in other.other_columns if c.guess.type != "date" and not c.counts_rows
            ]
            cells = {name: column[kept] for name, column in _arrays(usable).items()}
            linked = leaks.LinkedRows(owner[kept], other.times[kept], cells)
            for name, phrase in leaks.summaries(arrays, since, linked).items():
                found[name] = f"it follows {phrase} in {other.title}"
    for column in columns:
        if column.guess.type == "date" and column.numbers is not None:
            start = first if draft.times is None else draft.times
            if leaks.share_of_late_dates(column.numbers, start):
                found[column.name] = "its dates lie after its row is first seen"
    if draft.label and draft.times is not None:
        order, label = np.argsort(draft.times), _arrays([draft.label]).get(draft.label.name)
        arrays = {name: cells[order] for name, cells in arrays.items() if name not in found}
        for group in leaks.giveaways(arrays, label[order]) if label is not None else ():
            found |= dict.fromkeys(group, f"it gives '{draft.label.name}' away")
    return found


def _sign_of_updates(draft: Draft, column: Column, events: list[tuple[Draft, Link]]) -> str:
    if column.guess.type == "date" and column.says(names.BIRTHS | names.STARTS | names.DEADLINES):
        return ""
    is_lookup = len(draft.columns) <= 3 and draft.noun in column.words
    if column.says(names.LATER) and column.words[-1] != "name":
        return "its name speaks of a later event"
    if column.words[-1] == "status" and not is_lookup and "marital" not in column.words:
        return "a status changes"
    if events and column.guess.type in ("numeric", "category") and column.says(names.RUNNING):
        return "its name speaks of a running total"
    if (amounts := column.numbers) is None or column.guess.type != "numeric" or not draft.id:
        return ""
    # A tally, such as of views or votes, is a whole number that is small for most rows.
    typical, top = np.nanquantile(np.abs(amounts), [0.5, 0.999])
    is_tally = column.integers is not None and top > 10 * max(typical, 1)
    if is_tally and column.words[-1] in names.TALLIES:
        return "it is a tally, which grows"
    for other, link in events if len(amounts) >= 20 else ():
        counts = np.bincount(link.rows + 1, minlength=len(amounts) + 1)[1:].astype(float)
        closest = correlation(np.arcsinh(counts), np.arcsinh(amounts)) if is_tally else 0
        if closest > 0.5 or correlation(counts, amounts) > 0.9:
            return f"it follows the number of rows in {other.title}"
    return ""
