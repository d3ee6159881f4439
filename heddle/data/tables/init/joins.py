"""Which columns hold the same ids, and so which node types there are."""

from collections import Counter
from itertools import combinations

import numpy as np

from heddle.data.tables.init import ids, names
from heddle.data.tables.init.columns import Column
from heddle.data.tables.init.draft import Draft, Link, Notes, links_to

# How sure a join is. Small whole numbers are found among any ids, so they count for least.
BY_NAME, BY_VALUES, BY_ROLE, BY_RANGE = 8, 6, 4, 2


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
    _name_types(drafts, notes)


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


def sureness(draft: Draft, column: Column, target: Draft) -> float:
    """How likely the column holds the target's ids: 0, or a kind of evidence plus less than 1."""
    key = target.id
    if key is None or not column.could_be_key or column.is_index:
        return 0
    named, cued = _names_the_table(column, target, key), _is_cued(column, target)
    by_chance = key.is_dense and column.integers is not None
    starts_low = by_chance and key.integers is not None and key.integers[0] < 1000
    if not (named or cued) and (starts_low or len(column.ids) < 3):
        return 0
    share = column.share_found_in(key)
    if named and share >= (0.05 if column.named_like_an_id and named == 1 else 0.5):
        return BY_NAME + (share + named) / 2.01
    if not by_chance:
        return BY_VALUES + share / 1.01 if share >= (0.5 if cued else 0.9) else 0
    if share < 0.8 or not (column.subject or column.is_end):
        return 0
    # A sample of a table's ids reaches across all of them. Shops 1 to 5 do not, among customers.
    assert key.integers is not None and column.integers is not None
    low, high = np.searchsorted(key.integers, column.integers[[0, -1]])
    reach = min((high - low + 1) / len(key.integers), 1) * share**4 / 1.01
    kind = _numbers_evidence(column, target, reach, own_table=target is draft)
    return kind + reach if kind else 0


def _is_cued(column: Column, target: Draft) -> bool:
    """Whether its name or place says that it holds ids, if not whose."""
    role = column.says(names.ROLES | names.SUPERIORS | names.OWN_KIND) or ids.names_an_end(column)
    return role or column.is_end or column.named_like_an_id or _ends_in_noun(column, target)


def _ends_in_noun(column: Column, target: Draft) -> bool:
    """As home_team does for the table of teams."""
    return column.words[-1] == target.noun and not column.says(names.RUNNING)


def _numbers_evidence(column: Column, target: Draft, reach: float, own_table: bool) -> int:
    """For numbers that are among the target's ids, and cover `reach` of their range."""
    is_person, nouns = target.noun in names.PEOPLE, {column.noun, target.noun}
    if own_table:
        is_kin = column.says(names.OWN_KIND) or (is_person and column.says(names.SUPERIORS))
        return BY_ROLE + 1 if is_kin else 0
    if is_person and column.says(names.ROLES | names.SUPERIORS):
        return BY_ROLE
    if column.noun and column.named_like_an_id and names.abbreviates(column.noun, target.noun):
        return BY_ROLE
    synonyms = (is_person and column.noun in names.USERS) or nouns <= names.ITEMS
    if reach > 0.5 and (synonyms or _ends_in_noun(column, target)):
        return BY_ROLE
    if column.noun in names.ENTITIES | names.KINDS and target.noun not in names.ENDS:
        return 0
    is_bare_end = column.is_end and column.subject and not column.noun
    return BY_RANGE if is_bare_end or (reach > 0.85 and len(column.ids) >= 10) else 0


def _names_the_table(column: Column, target: Draft, key: Column) -> float:
    """1 for its exact name, less for a name that ends in it, and 0 for any other."""
    if not column.subject:
        return float(column.name == key.name and column.says(names.CODES) and not column.is_dense)
    own = names.type_name(column.subject)
    known = {names.type_name(target.name), key.id_space.lower()}
    known |= {names.type_name(key.subject)} if key.subject else set()
    if own in known and (own == column.subject or column.named_like_an_id or column.is_list):
        return 1
    if not (column.named_like_an_id or column.says(names.ENDS)):
        return 0
    ends_in_it = any(own.endswith(f"_{name}") or name == column.noun for name in known if name)
    # olist_orders and c_custkey start with words that say nothing.
    is_short = sum(len(word) > 2 for word in column.subject.split("_")) == 1
    return (
        0.5 if ends_in_it else 0.25 * (is_short and column.noun in (target.noun, key.noun or None))
    )


def _holds_ids(draft: Draft, column: Column, ends: set[str]) -> bool:
    """Whether a column that joins no table still names things that rows have in common."""
    if not column.could_be_key or column.left_out:
        return False
    other_ends = sum(other.is_end for other in draft.columns) - 1
    numbers_lines = column.subject and names.type_name(column.subject) == names.type_name(
        draft.name
    )
    if (numbers_lines and other_ends > 1) or (
        column.noun in names.KINDS and (draft.id or other_ends > 1)
    ):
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


def _name_types(drafts: list[Draft], notes: Notes) -> None:
    taken: set[str] = set()

    def unique(name: str) -> str:
        options = (name, *(f"{name}_{number}" for number in range(2, len(taken) + 3)))
        name = next(option for option in options if option.rstrip("s") not in taken)
        taken.add(name.rstrip("s"))
        return name

    for draft in sorted(drafts, key=lambda draft: not (draft.links or links_to(draft, drafts))):
        if draft.id:
            draft.type = unique(_table_type(draft, draft.id))
    for group in _groups(drafts, notes):
        name = unique(_group_type(group, notes))
        for _, link in group:
            link.type = name
    for draft in drafts:
        for link in draft.links:
            link.type = link.target.type if link.target else link.type


def _table_type(draft: Draft, key: Column) -> str:
    name = names.type_name(draft.name)
    says_nothing = isinstance(draft.reading.get("file"), dict) or name in (*names.SPLITS, "feature")
    says_nothing |= key.subject in names.ENTITIES and name.split("_")[-1] not in names.ENTITIES
    if key.named_like_an_id and key.subject and (says_nothing or name.endswith(f"_{key.subject}")):
        return key.subject
    return name


def _groups(drafts: list[Draft], notes: Notes) -> list[list[tuple[Draft, Link]]]:
    """The links to no table, grouped by the type that they share."""
    loose = [(draft, link) for draft in drafts for link in draft.links if link.target is None]
    group = list(range(len(loose)))
    for (i, (draft, a)), (j, (other, b)) in combinations(enumerate(loose), 2):
        if group[i] != group[j] and _same_type(draft, a.column, other, b.column, notes):
            group = [group[i] if number == group[j] else number for number in group]
    return [[p for p, g in zip(loose, group, strict=True) if g == n] for n in dict.fromkeys(group)]


def _same_type(draft: Draft, a: Column, other: Draft, b: Column, notes: Notes) -> bool:
    if a.noun and a.subject == b.subject:
        return True
    least, most = sorted((a.share_found_in(b), b.share_found_in(a)))
    two_ends = draft is other and draft.id is None
    if a.noun and a.noun == b.noun and (two_ends or (most > 0 and a.noun in names.ENTITIES)):
        return True
    nouns = {a.noun, b.noun}
    numbered = a.integers is not None and b.integers is not None
    if not ((a.is_dense and b.is_dense) or (numbered and nouns <= names.ENTITIES)):
        return most >= (0.1 if two_ends else 0.5)
    assert a.integers is not None and b.integers is not None
    if (
        a.subject
        and b.subject
        and nouns <= {"", *names.ROLES, *names.USERS}
        and (two_ends or nouns == {""})
    ):
        return most > (0 if two_ends else 0.5)
    if nouns <= names.ENTITIES | names.ROLES:
        return False
    small, large = sorted((a.integers[-1], b.integers[-1]))
    same = most >= 0.5 and small >= 0.85 * large if two_ends else least >= 0.9 and nouns == {""}
    if same:
        notes.doubt(
            draft, a, f"taken as the same type as '{b.name}' of {other.title}, by its range of ids"
        )
    return bool(same)


def _group_type(group: list[tuple[Draft, Link]], notes: Notes) -> str:
    draft, columns = group[0][0], [link.column for _, link in group]
    nouns = [column.noun for column in columns if column.noun]
    if len({column.subject for column in columns}) == 1 and nouns:
        return names.type_name(columns[0].subject)
    if known := [n for n in nouns if n in names.ENTITIES or nouns.count(n) == len(columns)]:
        return known[0]
    if any(owner is draft for owner, _ in group[1:]):
        return "entity" if draft.relation else "node"
    notes.doubt(draft, columns[0], "name the node type that these ids belong to")
    return "_".join(names.words(f"{draft.name} {columns[0].name}"))
