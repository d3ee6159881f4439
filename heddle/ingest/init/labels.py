"""Finding labels: in tables of their own, or in a column of the graph's tables."""

import numpy as np
import pyarrow.compute as pc

from heddle.data.split_names import SPLITS
from heddle.ingest.cells import values
from heddle.ingest.cells.table import as_mask
from heddle.ingest.init import evidence, names
from heddle.ingest.init.columns import Column
from heddle.ingest.init.draft import Draft, Link, Notes
from heddle.ingest.spec.table_spec import SPLIT_NAMES


def mark_labels(drafts: list[Draft]) -> None:
    """Set each table's label and split, and tell the tables that hold nothing else."""
    # Among dated records, a class describes its row, as that of a ticket does.
    dated = any(column.guess.type == "date" for draft in drafts for column in draft.columns)
    for draft in drafts:
        draft.split = next((column for column in draft.columns if column.is_split), None)
        draft.masks = {} if draft.split else _masks(draft)
        named = [column for column in draft.other_columns if _is_named_label(draft, column)]
        named = [column for column in named if column.words[-1] != "class" or not dated]
        draft.label = next(iter(named), None)
    for draft in drafts:
        _mark_label_table(draft, drafts)


def _masks(draft: Draft) -> dict[str, Column]:
    """Such as train_mask and is_test: flags that name a split, and never two in one row."""
    masks = {
        SPLITS[SPLIT_NAMES[word]]: column
        for column in draft.columns
        for word in column.words
        if word in SPLIT_NAMES and column.is_flag
    }
    if not {"train", "test"} <= masks.keys():
        return {}
    raised = [as_mask(pc.match_substring_regex(c.keys, "(?i)^[1ty]")) for c in masks.values()]
    return masks if np.sum(raised, axis=0).max() == 1 else {}


def _is_named_label(draft: Draft, column: Column) -> bool:
    word = column.words[-1]
    if word == "y" and any(other.words[-1] == "x" for other in draft.columns):
        return False
    if word == "target" and any(c.says(names.ENDS - {"target", "node"}) for c in draft.columns):
        return False
    named = word in names.LABELS or column.words[0] == "label"
    return named and (word != "class" or len(column.words) == 1) and _could_be_label(column)


def _could_be_label(column: Column) -> bool:
    kinds = ("numeric", "category", "tags")
    return column.guess.type in kinds and not column.named_like_an_id and not column.counts_rows


def _mark_label_table(draft: Draft, drafts: list[Draft]) -> None:
    """One key, a label, perhaps a time and a split, and little else."""
    place = names.words(f"{draft.title.rpartition('/')[0]} {draft.name}")
    announced = not names.LABEL_TABLES.isdisjoint(place)
    rest = [c for c in draft.other_columns if not c.is_index]
    time = next((column for column in rest if _is_time(column)), None)
    keys = [column for column in rest if column is not time and column.could_be_key]
    named = [column for column in keys if column.named_like_an_id and column.subject]
    key = next(iter(named or keys), None)
    several = len(named) > 1 or sum(column.names_an_end for column in keys) > 1
    if key is None or several or key.noun in names.LABEL_TABLES:
        return
    rest = [c for c in rest if c not in (key, time) and not (c.counts_rows and not c.subject)]
    split = bool(draft.split or draft.masks or isinstance(draft.reading.get("file"), dict))
    label = draft.label or next(filter(_could_be_label, rest), None)
    rest = [column for column in rest if column is not label]
    if label is None or (rest and not announced):
        return
    announced |= draft.noun in names.LABELS - {"class"}  # As in churn.csv.
    if not announced:
        is_pair = label.is_nameless or label.says(names.ENDS) or label.share_found_in(key) > 0.5
        if not draft.label and (not split or (is_pair and len(label.ids) > 10)):
            return
        if time is None and not split and not _has_other_table(draft, key, drafts):
            return  # It is the nodes' own table.
    draft.holds_labels, draft.label, draft.time = True, label, time
    draft.links = [Link(key)]


def _is_time(column: Column) -> bool:
    steps = column.words[-1] in names.STEPS and column.guess.type == "numeric"
    return (column.guess.type == "date" or steps) and not column.empty_share


def _has_other_table(draft: Draft, key: Column, drafts: list[Draft]) -> bool:
    return any(
        column.uniqueness == 1 and len(other.columns) > 2 and key.share_found_in(column) == 1
        for other in drafts
        if other is not draft
        for column in other.columns
        if column.name.casefold() == key.name.casefold() or column.words == ["id"]
    )


def join_labels(draft: Draft, graph: list[Draft], notes: Notes) -> bool:
    """Find the node type that a table of labels is about."""
    link = draft.links[0]
    key = link.column
    holders = [Link(d.id, d, d.type, d.id) for d in graph if d.id]
    used = {k.key: k for d in graph for k in d.links if k.target and k.key is not k.target.id}
    holders += [Link(key, k.target, k.type, key) for key, k in used.items() if key]
    holders += [other for d in graph for other in d.links if other.target is None]

    declared = [foreign.target for foreign in draft.foreign_keys if foreign.columns == (key.name,)]
    holders = [h for h in holders if h.target and h.target.name in declared] or holders

    def fit(holder: Link) -> float:
        named = bool(key.noun) and key.noun in (holder.column.noun, holder.type.rpartition("_")[2])
        if holder.target:
            named |= evidence.name_score(draft, key, holder.target, holder.column) > 5
        same_name = key.words == holder.column.words
        share = key.share_found_in(holder.column)
        if share < 0.5 and not named:
            return evidence.NEVER
        return evidence.overlap(key, holder.column) + evidence.NAMED * named + same_name

    holders.sort(key=fit, reverse=True)
    if not holders or fit(best := holders[0]) == evidence.NEVER:
        notes.pass_over(draft.title, "it holds labels, but no other table has its ids")
        return False
    link.target, link.type, link.key = best.target, best.type, best.key
    if rivals := [h for h in holders if h.type != best.type and fit(h) > fit(best) - 1]:
        notes.doubt(draft, key, f"taken as ids of {best.type}, but they fit {rivals[0].type} too")
    unknown = key.ids
    for holder in (holder for holder in holders if holder.type == best.type):
        unknown = unknown.filter(values.codes(unknown, holder.column.ids) < 0)
    if len(unknown) or key.empty_share:
        draft.excluded[key] = unknown.to_pylist()
        notes.doubt(draft, key, f"rows that name no {best.type} of the graph are left out")
    return True


def drop_false_triples(draft: Draft, notes: Notes) -> None:
    """Benchmarks list false triples beside true ones, with a column that tells them apart."""
    marks = [c for c in (draft.label, *draft.other_columns) if c and c.is_flag and len(c.ids) == 2]
    marks = [c for c in marks if c is draft.label or c.is_nameless or c.says(names.TRUTHS)]
    if draft.relation and marks:
        cells = marks[0].distinct
        false = cells.filter(pc.match_substring_regex(cells, "(?i)^[-0fn]")).to_pylist()
        draft.excluded[marks[0]], draft.label = false, None
        marks[0].left_out = "marks the false triples"
        notes.doubt(draft, marks[0], "taken to mark false triples, which are left out")
