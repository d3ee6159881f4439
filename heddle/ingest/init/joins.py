"""Each table's id, and the columns that link it to others, by the scores of evidence.py."""

from collections.abc import Iterator
from itertools import combinations, islice, product

import numpy as np

from heddle.ingest.init import names
from heddle.ingest.init.columns import Column
from heddle.ingest.init.draft import Draft, Link, Notes, links_to
from heddle.ingest.init.evidence import (
    CERTAIN,
    NAMED,
    NEVER,
    SURE,
    id_score,
    join_score,
    name_score,
    overlap,
)

Key = tuple[Draft, Column, float]  # A unique column, its table and its score as the id.
_MOST_TRIED = 30  # Sets of columns, for one table's key of several.


def join_tables(drafts: list[Draft], notes: Notes) -> None:
    """Set each table's id, and its links to tables."""
    for draft in drafts:
        _follow_declared_keys(draft, drafts, notes)
    keys = _unique_keys(drafts)
    for target in drafts:
        if not any(owner is target and score > SURE for owner, _, score in keys):
            _join_by_several(target, drafts, notes)
    for draft in drafts:
        for column in draft.other_columns:
            _join(draft, column, keys, drafts, notes)
    for draft in drafts:
        _choose_id(draft, {key: score for owner, key, score in keys if owner is draft}, drafts)


def _follow_declared_keys(draft: Draft, drafts: list[Draft], notes: Notes) -> None:
    for foreign in draft.foreign_keys:
        place = draft.reading["database"], foreign.target
        found = (d for d in drafts if (d.reading.get("database"), d.reading.get("table")) == place)
        target, column = next(found, None), draft.key(foreign.columns)
        if column is None or not len(column.ids) or any(k.column is column for k in draft.links):
            continue
        if target and (key := target.key(foreign.target_columns)) and len(key.ids) == key.filled:
            draft.links.append(Link(column, target, key=key))
        else:  # It must not be joined to some other column instead.
            column.left_out = f"refers to no unique column of {foreign.target}, so it gives no edge"
            notes.doubt(draft, column, column.left_out)


def _unique_keys(drafts: list[Draft]) -> list[Key]:
    """The columns that others may name rows by. Of two with the same ids, the fuller owns them."""
    found = [(d, c, id_score(d, c)) for d in drafts for c in d.other_columns]
    found = [(d, c, s) for d, c, s in found if s > 0 or (s > NEVER and c.uniqueness == 1)]
    found.sort(
        key=lambda k: (k[2] >= CERTAIN, len(k[1].ids), k[2], len(k[0].columns)), reverse=True
    )
    keys: list[Key] = []
    for draft, column, score in found:
        if (
            _is_second(draft, score, found)
            and column.named_like_an_id
            and column.noun in names.ENTITIES - {draft.noun}
        ):
            continue  # Each device may have its own patient, but the table does not list patients.
        is_own = score >= CERTAIN or (score > 3 * SURE and column.subject)
        owners = (join_score(draft, column, d, key) > 0 for d, key, _ in keys if d is not draft)
        if is_own or not any(owners):
            keys.append((draft, column, score))
    return keys


def _is_second(draft: Draft, score: float, keys: list[Key]) -> bool:
    return any(owner is draft and other > score for owner, _, other in keys)


def _join(
    draft: Draft,
    column: Column,
    keys: list[Key],
    drafts: list[Draft],
    notes: Notes,
) -> None:
    if any(key is column and score > 0 for _, key, score in keys):
        return
    # A database that declares its keys has probably declared them all.
    handicap = SURE * ("table" in draft.reading and any(d.foreign_keys for d in drafts))
    options = [
        (join_score(draft, column, target, key) - handicap, target, key)
        for target, key, score in keys
        if target is not draft or column.uniqueness < 1  # Else it is a second name of the row.
        if not _is_second(target, score, keys) or column.share_found_in(key) > 0.5
    ]
    options.sort(key=lambda option: -option[0])
    if not options or options[0][0] < -0.5:
        for _, target, key in options if column.named_like_an_id and len(column.ids) else ():
            if target is not draft and name_score(draft, column, target, key) >= NAMED:
                draft.lacks_join = True
                notes.doubt(draft, column, f"not joined to {target.title}, which lacks its values")
        return
    (score, target, key), *rest = options
    place = f"'{key.name}' of {target.title}"
    if score <= 0:
        notes.doubt(draft, column, f"not joined to {place}, though its values are there")
        return
    draft.links.append(Link(column, target, key=key))
    if rest and rest[0][0] > max(score - 1, 0):
        rival = f"'{rest[0][2].name}' of {rest[0][1].title}"
        notes.doubt(draft, column, f"joined to {place}, but it fits {rival} too")
    elif score < SURE:
        notes.doubt(draft, column, f"joined to {place}, though its values may be there by chance")


def _join_by_several(target: Draft, drafts: list[Draft], notes: Notes) -> None:
    """A customer may be a store and a number. Other tables then have a column for each part."""
    for key in islice(_numbered_keys(target), 3):
        for draft in drafts:
            usable = [c for c in draft.other_columns if c.could_be_key and not c.is_list]
            choices = [[c for c in usable if c.share_found_in(part) > 0.8] for part in key.parts]
            options = []
            for parts in islice(product(*choices), _MOST_TRIED * (draft is not target)):
                column = draft.key([part.name for part in parts])
                if column and len(set(parts)) == len(parts) and column.share_found_in(key) > 0.9:
                    pairs = list(zip(parts, key.parts, strict=True))
                    score = sum(overlap(a, b) + 3 * (a.subject == b.subject) for a, b in pairs)
                    options.append((score, column))
            score, column = max(options, key=lambda option: option[0], default=(NEVER, key))
            if score > 0 and (column.uniqueness < 1 or len(column.ids) < len(key.ids)):
                draft.links.append(Link(column, target, key=key))
                if score < 2 * SURE:
                    notes.doubt(draft, column, f"taken as one key to {target.title}")
        if links_to(target, drafts):
            return


def _numbered_keys(draft: Draft) -> Iterator[Column]:
    """Unique sets of columns whose last names the table or counts within the others.

    A user and a film are unique among ratings too, but they are two keys and not one.
    """
    if len(draft.primary_key) > 1 and (declared := draft.key(draft.primary_key)):
        sets = [tuple(declared.parts)]
    else:
        usable = [c for c in draft.other_columns if c.could_be_key and not c.empty_share]
        usable = [c for c in usable if 1 < len(c.distinct) < len(c.table)][:6]
        sets = [*combinations(usable, 2), *combinations(usable, 3)]
    for parts in sets:
        sizes = [len(part.distinct) for part in parts]
        if np.prod(sizes, dtype=float) < len(parts[0].table):
            continue
        for last in reversed(parts):
            named = last.noun == draft.noun or (
                not last.subject and last.says(names.IDS | names.CODES)
            )
            if named or _counts_within(last, [part for part in parts if part is not last]):
                key = draft.key([part.name for part in parts])
                if key and key.uniqueness == 1:
                    key.number = last
                    yield key
                break


def _counts_within(column: Column, groups: list[Column]) -> bool:
    """Whether it starts again at 0 or 1 in each group, and leaves few gaps."""
    if column.numbers is None or column.integers is None or column.integers[0] not in (0, 1):
        return False
    group = np.zeros(len(column.table), np.int64)
    for part in groups:
        group = group * len(part.distinct) + part.codes
    _, group, sizes = np.unique(group, return_inverse=True, return_counts=True)
    return bool((column.numbers - column.integers[0] < sizes[group]).mean() > 0.95)


def _choose_id(draft: Draft, scores: dict[Column, float], drafts: list[Draft]) -> None:
    """A column that other tables use comes first. Those that use another get `to`."""
    used = [link.key for _, link in links_to(draft, drafts) if link.key]
    for key in dict.fromkeys(used):
        scores[key] = max(id_score(draft, key), -3) + 2 * CERTAIN * (1 - key.empty_share / 2)
    best = max(scores, key=scores.__getitem__, default=None)
    if best is None or scores[best] <= 0:
        return
    draft.id, draft.id_score = best, scores[best]
    if best.number:
        best.number.left_out = "is part of the id"
