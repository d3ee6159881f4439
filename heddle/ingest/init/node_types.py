"""The name of each node type, and which keys without a table are one type."""

from itertools import combinations

from heddle.ingest.init import names
from heddle.ingest.init.columns import Column
from heddle.ingest.init.draft import Draft, Link, Notes, links_to
from heddle.ingest.spec.table_spec import SPLIT_NAMES


def name_types(drafts: list[Draft], notes: Notes) -> None:
    """Set the type of each table with an id, and of each link."""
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
    says_nothing = isinstance(draft.reading.get("file"), dict) or name in (*SPLIT_NAMES, "feature")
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
    roles = a.subject and b.subject and nouns <= {"", *names.ROLES, *names.USERS}
    if roles and (two_ends or nouns == {""}):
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
