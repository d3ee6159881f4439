"""Which column tells a table's rows apart, and which columns are the ends of its edges."""

from heddle.ingest.init import names
from heddle.ingest.init.columns import Column
from heddle.ingest.init.draft import Draft

DECLARED, NAMED, ID_LIKE, FIRST, COUNTER = range(5, 0, -1)  # How sure an id is.


def id_candidates(draft: Draft) -> list[tuple[int, Column]]:
    """The columns that could be its id, the surest first."""
    key = draft.column(draft.primary_key[0]) if len(draft.primary_key) == 1 else None
    found = [(DECLARED if c is key else _sureness(draft, c), c) for c in draft.columns]
    if len(draft.primary_key) > 1:
        found = [(sure, c) for sure, c in found if sure >= NAMED and c.uniqueness == 1]
    return sorted((pair for pair in found if pair[0]), key=lambda pair: -pair[0])


def _sureness(draft: Draft, column: Column) -> int:
    if column.tag == "ID":
        return DECLARED
    if column.uniqueness <= 0.9 or column.is_list or not column.could_be_key:
        return 0
    if column.named_like_an_id and not column.is_nameless:
        names_table = names.type_name(column.subject) == names.type_name(draft.name)
        if names_table or (not column.subject and column.says(names.IDS)):
            return NAMED
    others = [c for c in draft.columns if c is not column and not c.is_index]
    if names_an_end(column) and any(map(names_an_end, others)):
        return 0
    if column.uniqueness < 1:
        return FIRST if column.words[-1] in ("link", "url") and not column.empty_share else 0
    if column.named_like_an_id:
        return ID_LIKE
    if column.name.isdecimal():  # Two bare columns are a list of edges, unless one names the other.
        edges = len(draft.columns) == 2 and draft.columns[1].guess.type not in ("text", None)
        return FIRST if column.name == "0" and not edges else 0
    if column.is_index:
        return COUNTER
    first = next(c for c in draft.columns if not c.is_index)
    if column.noun == draft.noun or column.words[-1] in ("link", "url"):
        return FIRST
    return FIRST if column is first and (column.integers is None or column.counts_rows) else 0


def names_an_end(column: Column) -> bool:
    """As `source`, `to_user` and `node2` do."""
    return column.could_be_key and column.says(names.ENDS) and not column.is_split


def mark_ends(draft: Draft) -> None:
    """Set `is_end`, and the relation, for a table without an id."""
    taken = draft.label, draft.split, draft.id
    usable = [column for column in draft.columns if column not in taken and _could_be_end(column)]
    draft.relation = _relation(draft, usable)
    usable = [column for column in usable if column is not draft.relation]
    ends = [column for column in usable if column.named_like_an_id and column.subject]
    for suggests in (_is_named_end, _names_a_thing):
        more = [column for column in usable if column not in ends and suggests(column)]
        ends += more if len(ends) < 2 else []
    narrow = len(draft.columns) <= 4 or draft.columns[0].name == "0"
    if not ends and narrow and len(usable) > 1:
        ends = usable[:2]
    for column in usable:  # Numbers are amounts unless something says otherwise.
        is_text = column.guess.type in ("category", None) and column.integers is None
        if len(ends) < 2 and is_text and (len(column.ids) > 20 or len(draft.columns) == 2):
            ends += [column] * (column not in ends)
    for column in ends:
        column.is_end = True


def _could_be_end(column: Column) -> bool:
    """Or a relation. A constant is one only if its name says so."""
    named = column.named_like_an_id or column.says(names.ENDS | names.RELATIONS)
    varied = len(column.ids) > 1 or named or column.tag == "TYPE"
    return column.could_be_key and varied and not column.is_index


def _is_named_end(column: Column) -> bool:
    return names_an_end(column) and column.noun in {"", *names.ENTITIES} and len(column.ids) > 5


def _names_a_thing(column: Column) -> bool:
    return len(column.subject.split("_")) == 1 and column.subject in names.ENTITIES | names.ROLES


def _relation(draft: Draft, usable: list[Column]) -> Column | None:
    for column in usable:
        typed = column.name.lower() in ("edge_type", "edgetype", "etype") or column.tag == "TYPE"
        if (typed or column.words[0] in names.RELATIONS) and not column.empty_share:
            return column if len(usable) > 2 else None
    if len(draft.columns) == len(usable) == 3 and not any(c.empty_share for c in usable):
        # In triples, the two ends share values, and the relation has fewer of its own.
        relation = min(usable[1:], key=lambda column: len(column.ids))
        head, tail = (column for column in usable if column is not relation)
        placed = relation.integers is None or (relation.name == "1" and tail.is_dense)
        if placed and len(relation.ids) < len(head.ids) and tail.share_found_in(head) > 0.3:
            return relation
    return None
