"""Each table's id, and the columns that link it to others."""

from collections import Counter

from heddle.ingest.init import ids, names
from heddle.ingest.init.columns import Column
from heddle.ingest.init.draft import Draft, Link, Notes, links_to
from heddle.ingest.init.evidence import BY_RANGE, BY_VALUES, sureness
from heddle.ingest.init.node_types import name_types


def join_tables(drafts: list[Draft], notes: Notes) -> None:
    """Set each table's id, type and links."""
    _choose_ids(drafts)
    for draft in drafts:
        _follow_declared_keys(draft, drafts, notes)
        if draft.id is None or draft.id.is_index:
            ids.mark_ends(draft)
    for draft in drafts:
        for column in draft.other_columns:
            _find_target(draft, column, drafts, notes)
    ends = {c.subject for d in drafts for c in d.other_columns if c.is_end and c.noun}
    for draft in drafts:
        # A row counter is an id only where edges use it, or the table is no list of edges.
        has_ends = sum(column.is_end for column in draft.columns) > 1
        if draft.id and draft.id.is_index and has_ends and not links_to(draft, drafts):
            draft.id = None
        draft.links += [Link(c) for c in draft.other_columns if _holds_ids(draft, c, ends)]
        draft.links.sort(key=lambda link: draft.columns.index(link.column))
        draft.relation = None if draft.id else draft.relation
    name_types(drafts, notes)


def _choose_ids(drafts: list[Draft]) -> None:
    """Where two tables have one row for each of the same ids, the surer and larger owns them."""
    candidates = {draft: ids.id_candidates(draft) for draft in drafts}
    for draft, column in _declared_targets(drafts).items():
        if not any(sure == ids.DECLARED and other is column for sure, other in candidates[draft]):
            candidates[draft].insert(0, (ids.DECLARED, column))

    def claim(draft: Draft) -> tuple[int, int, int]:
        sure, column = candidates[draft][0]
        return sure, len(column.ids), len(draft.columns)

    owners: list[Draft] = []
    for draft in sorted(filter(candidates.get, drafts), key=claim, reverse=True):
        for sure, column in candidates[draft]:
            declared = any(key.columns == (column.name,) for key in draft.foreign_keys)
            if column in (draft.label, draft.split):
                continue
            is_own = sure == ids.DECLARED or (sure == ids.NAMED and column.subject)
            copied = not is_own and any(sureness(draft, column, o) >= BY_VALUES for o in owners)
            taken = declared or copied
            if not taken or (declared and draft in _declared_targets(drafts)):
                draft.id = column
                owners.append(draft)
                break
    for owner in owners:  # Other tables may know its rows by a second unique column.
        _prefer_the_id_in_use(owner, drafts)


def _prefer_the_id_in_use(owner: Draft, drafts: list[Draft]) -> None:
    if owner in _declared_targets(drafts):
        return
    outside = [(d, c) for d in drafts if d is not owner for c in d.columns if c is not d.id]
    first, others = owner.id, [d for d in drafts if d.id and d is not owner]
    unique = [c for c in owner.columns if c.uniqueness == 1 and c.could_be_key and c is not first]
    unique = [c for c in unique if all(sureness(owner, c, d) < BY_VALUES for d in others)]
    for owner.id in (first, *(c for c in unique if c.named_like_an_id or not c.is_dense)):
        least = BY_RANGE if owner.id is first else BY_VALUES
        if any(sureness(d, c, owner) >= least for d, c in outside):
            return
    owner.id = first


def _declared_target(draft: Draft, title: str, drafts: list[Draft]) -> Draft | None:
    wanted = draft.reading["database"], title
    found = (d for d in drafts if (d.reading.get("database"), d.reading.get("table")) == wanted)
    return next(found, None)


def _declared_targets(drafts: list[Draft]) -> dict[Draft, Column]:
    """For each table that foreign keys point to, the column that most of them use."""
    uses = Counter(
        (target, target.column(key.target_columns[0]))
        for draft in drafts
        for key in draft.foreign_keys
        if len(key.target_columns) == 1 and (target := _declared_target(draft, key.target, drafts))
    )
    return {target: column for (target, column), _ in reversed(uses.most_common()) if column}


def _follow_declared_keys(draft: Draft, drafts: list[Draft], notes: Notes) -> None:
    for key in draft.foreign_keys:
        target, column = _declared_target(draft, key.target, drafts), draft.column(key.columns[0])
        if target is None or column is None or not len(column.ids):
            continue
        if (
            len(key.columns) == 1
            and target.id
            and target.column(key.target_columns[0]) is target.id
        ):
            if all(link.column is not column for link in draft.links):
                draft.links.append(Link(column, target))
        else:
            notes.doubt(
                draft,
                None,
                f"the key ({', '.join(key.columns)}) does not name a single id of {key.target}, so "
                "it gives no edge. A `query` can join the two, or make one id of several columns",
            )
            column.left_out = "is part of a key" if len(key.columns) == 1 else column.left_out


def _find_target(draft: Draft, column: Column, drafts: list[Draft], notes: Notes) -> None:
    scores = {target: sureness(draft, column, target) for target in drafts if target.id}
    target = max(scores, key=scores.__getitem__, default=None)
    declares = "table" in draft.reading and any(other.foreign_keys for other in drafts)
    if target is None or scores[target] < (BY_VALUES if declares else BY_RANGE):
        return
    draft.links.append(Link(column, target))
    rivals = [other for other in drafts if int(scores.get(other, 0)) == int(scores[target])]
    if scores[target] < BY_VALUES and (column.noun or len(rivals) > 1):
        notes.doubt(draft, column, f"taken as ids of {target.title}, since its numbers are there")


def _holds_ids(draft: Draft, column: Column, ends: set[str]) -> bool:
    """Whether a column that joins no table still names things that rows have in common."""
    if not column.could_be_key or column.left_out:
        return False
    other_ends = sum(other.is_end for other in draft.columns) - 1
    if other_ends > 1 and names.type_name(column.subject) == names.type_name(draft.name):
        return False  # order_item_id only numbers the items of one order.
    if column.noun in names.KINDS and (draft.id or other_ends > 1):
        return False
    if draft.id is None:
        return column.is_end
    if len(column.ids) < 2 or (column.uniqueness > 0.9 and not column.is_list):
        return False
    if column.subject in ends:
        return True
    if column.words[-1] == "name":
        return column.noun in names.ENTITIES and column.noun != draft.noun and len(column.ids) > 20
    repeats = len(column.ids) < 0.9 * (len(column.cells) - column.cells.null_count)
    coded = column.says(names.CODES) and column.noun not in names.ENTITIES | {"invoice", "order"}
    return (
        column.named_like_an_id
        and bool(column.subject)
        and not coded
        and (repeats or column.is_list)
    )
