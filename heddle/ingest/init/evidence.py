"""How likely it is that a column holds the ids of a table."""

import numpy as np

from heddle.ingest.init import ids, names
from heddle.ingest.init.columns import Column
from heddle.ingest.init.draft import Draft

# How sure a join is. Small whole numbers are found among any ids, so they count for least.
BY_NAME, BY_VALUES, BY_ROLE, BY_RANGE = 8, 6, 4, 2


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
    if cued and (_is_bare_end(column) or not by_chance):  # The table may list only some nodes.
        share = max(share, 0.8 * key.share_found_in(column))
    if named and share >= (0.05 if column.named_like_an_id and named == 1 else 0.5):
        return BY_NAME + (share + named) / 2.01
    if not by_chance:
        return BY_VALUES + share / 1.01 if share >= (0.5 if cued else 0.9) else 0
    if share < (0.5 if _is_bare_end(column) else 0.8) or not (column.subject or column.is_end):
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
    return BY_RANGE if _is_bare_end(column) or (reach > 0.85 and len(column.ids) >= 10) else 0


def _is_bare_end(column: Column) -> bool:
    """As `source` is, which says that it holds nodes and no more."""
    return column.is_end and bool(column.subject) and not column.noun


def _names_the_table(column: Column, target: Draft, key: Column) -> float:
    """1 for its exact name, less for a name that ends in it, and 0 for any other."""
    if not column.subject:
        return float(column.name == key.name and column.says(names.CODES) and not column.is_dense)
    subject = names.type_name(column.subject)
    known = {names.type_name(target.name), key.id_space.lower()}
    known |= {names.type_name(key.subject)} if key.subject else set()
    if subject in known and (
        subject == column.subject or column.named_like_an_id or column.is_list
    ):
        return 1
    if not (column.named_like_an_id or column.says(names.ENDS)):
        return 0
    if any(subject.endswith(f"_{name}") or name == column.noun for name in known if name):
        return 0.5
    # In c_custkey and o_custkey, the first word says nothing.
    is_short = sum(len(word) > 2 for word in column.subject.split("_")) == 1
    return 0.25 * (is_short and column.noun in (target.noun, key.noun or None))
