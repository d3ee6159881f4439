"""One scale for every choice: which column is an id, a key or a time.

A score is a sum of rough log odds. Above 0 the answer is yes, and below `SURE` that is a doubt.
Values can decide alone. A name counts where they leave the choice open, as they do for 1, 2, 3,
which are among the ids of any table, and no name joins columns that share no value.
"""

from math import inf, log

import numpy as np

from heddle.ingest.cells.time_units import DAY
from heddle.ingest.init import names
from heddle.ingest.init.columns import Column, among, correlation, sample
from heddle.ingest.init.draft import Draft

NEVER, SURE, NAMED, CERTAIN = -inf, 2.0, 7.0, 12.0


def id_score(draft: Draft, column: Column) -> float:
    """That the column tells the table's rows apart."""
    if column.tag == "ID" or draft.primary_key == (column.name,):
        return CERTAIN
    if column.uniqueness <= 0.9 or column.is_list or not column.could_be_key or column.left_out:
        return NEVER
    if "explode" in draft.reading or "list_from" in draft.reading:
        return NEVER
    if column.is_index:
        return 0.1
    usable = [c for c in draft.columns if not c.is_index]
    score = min(log(len(column.table)) / 2, 1.5) - 2  # In a short table, much is unique.
    score += (column.is_coded or column.is_dense) - (column.guess.type == "text")
    score += 1.5 * (column is usable[0]) - 1.5 * (
        column.integers is not None and not column.is_dense
    )
    is_address = column.share_like(r"^https?://") > 0.9
    score += 0.5 * is_address - 3 * (column.uniqueness < 1 and not is_address)
    score -= 3 * (len(draft.primary_key) > 1) + 4 * (set(column.words) <= names.STEPS)
    own = names.type_name(column.subject) == names.type_name(draft.name) or not column.subject
    if column.named_like_an_id and own and not column.is_nameless:
        return score + (NAMED if column.subject or column.says(names.IDS) else 3)
    # Two bare columns are a list of edges, unless the second spells out the first.
    bare = column.is_nameless and len(usable) == 2 and usable[1].guess.type not in ("text", None)
    if bare or (column.names_an_end and sum(c.names_an_end for c in usable) > 1):
        return NEVER
    return score + (1.5 if column.uniqueness == 1 else 0) * (
        2 * column.named_like_an_id + (column.noun == draft.noun)
    )


def overlap(column: Column, key: Column, partial: bool = False) -> float:
    """By values alone, that the column's ids are drawn from the key's.

    With `partial`, the key may list only some of them.
    """
    if not (share := column.share_found_in(key)):
        return NEVER
    covered = key.share_found_in(column)
    share = max(share, partial * covered * (0.5 if key.is_dense else 0.8))
    score = max(5 * log(share), -4.5)
    if column.integers is None or key.integers is None:
        return score + share**2 * min(1.5 * share * len(column.ids), CERTAIN) + covered
    beyond_chance = max(_beyond_chance(column.integers, key.integers), 0)
    return score + share**2 * beyond_chance + _same_range(column.integers, key.integers)


def _beyond_chance(numbers: np.ndarray, ids: np.ndarray) -> float:
    """Against the numbers' neighbours, which are ids just as often if the match is chance."""
    numbers = numbers[(numbers >= ids[0]) & (numbers <= ids[-1])]
    numbers = numbers[sample(len(numbers))]
    step = np.gcd.reduce(np.concatenate([numbers, ids[sample(len(ids))]]))
    near = (numbers[:, None] + step * np.array([-3, -2, -1, 1, 2, 3])).ravel()
    near = near[(near >= ids[0]) & (near <= ids[-1])]
    if not len(near):
        return 0.0
    found, chance = among(numbers, ids).mean(), max(among(near, ids).mean(), 0.05)
    convincing = 1 - found < 0.3 * (1 - chance)
    return min(len(numbers) * log(found / chance), CERTAIN) if convincing else 0.0


def _same_range(numbers: np.ndarray, ids: np.ndarray) -> float:
    """A sample of ids reaches across all of them. Shops 1 to 5 do not, among customers."""
    span = float(ids[-1] - ids[0] + 1)
    gap = (abs(float(numbers[0] - ids[0])) + abs(float(numbers[-1] - ids[-1]))) / span
    reach = float(numbers[-1] - numbers[0] + 1) / span
    far_from_zero = min(log(max(abs(float(ids[-1])) / span, 1)), 4) * (gap < 1)
    closeness = -log(min(gap + 1 / min(len(numbers), len(ids)), 1)) - 1
    return closeness + max(log(min(reach, 1)) / 2, -1.5) + far_from_zero


def join_score(draft: Draft, column: Column, target: Draft, key: Column) -> float:
    """That the column names the rows of `target` by `key`, which is unique there."""
    if column is key or not column.could_be_key or column.is_index or column.left_out:
        return NEVER
    name = name_score(draft, column, target, key)
    score = overlap(column, key, partial=name > 0)
    if score == NEVER:
        return NEVER
    if key.is_dense and column.integers is not None and name < 3:
        score -= 5 * max(column.smoothness - 0.3, 0) * (name <= 0) + (draft is target)
        if column.uniqueness > 0.9 and not column.is_list and not column.names_an_end:
            own = max(id_score(draft, column), 0)  # Any two counters look alike.
            score = min(score, 0) if own else score
    score += name - 2 + float(np.clip(id_score(target, key), -3, 0))
    return score + (_times_agree(draft, column, target, key) if abs(score) < 6 else 0)


def name_score(draft: Draft, column: Column, target: Draft, key: Column) -> float:
    subject, is_id = names.type_name(column.subject), column.named_like_an_id
    known = {names.type_name(target.name), key.id_space.lower()}
    # In a table of two rows even a flag is unique, and other tables may have a flag of that name.
    if len(key.ids) > 5 or key.named_like_an_id or id_score(target, key) > 0:
        known.add(names.type_name(key.subject))
    known, same_kind = known - {""}, 1.0 * (column.words[-1] == key.words[-1])
    if not column.subject:
        return NAMED * (column.name == key.name and column.says(names.CODES) and not key.is_dense)
    if subject in known and (subject == column.subject or is_id or column.is_list):
        return NAMED + same_kind
    ends_so = any(subject.endswith(f"_{name}") or name == column.noun for name in known)
    # In c_custkey and o_custkey, the first word says nothing.
    ends_so |= bool(column.noun) and column.noun in (target.noun, key.noun) and "_" in subject[:3]
    bare_end = column.names_an_end and not column.noun
    if (ends_so and (is_id or column.names_an_end)) or (bare_end and target.noun in names.ENDS):
        return NAMED - 1 + same_kind
    is_person, nouns = target.noun in names.PEOPLE, {column.noun, target.noun}
    if target is draft:
        akin = column.says(names.OWN_KIND) or (is_person and column.says(names.SUPERIORS))
    else:
        akin = is_person and (column.says(names.ROLES) or column.noun in names.USERS)
        akin |= nouns <= names.ITEMS or (ends_so and not column.says(names.RUNNING))
        akin |= is_id and bool(column.noun) and names.abbreviates(column.noun, target.noun)
    if akin:
        return 4
    if column.noun in names.ENTITIES | names.KINDS and target.noun not in names.ENDS:
        return -3
    if is_id or bare_end or column.says(names.ROLES):
        return 1.5
    return -2.0 * any(c.named_like_an_id and c.subject for c in draft.columns)


def _times_agree(draft: Draft, column: Column, target: Draft, key: Column) -> float:
    """A row comes after the row that it names, or always before it. Shuffled keys give chance."""
    if draft.times is None or target.times is None or column.is_list or column.uniqueness > 0.9:
        return 0.0
    rows = column.rows_in(key)
    own, other = draft.times[rows >= 0], target.times[rows[rows >= 0]]
    shuffled = np.random.default_rng(0).permutation(other)
    after, chance = ((gaps(own, times) >= 0).mean() for times in (other, shuffled))
    if abs(after - chance) < 0.1:
        return -2.0 * (after < 0.9)
    return min(len(own) * abs(after - chance) / 3, 6) * (not 0.02 < after < 0.98)


def gaps(later: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """The time between two rows. Where one is dated by day, the hour of the other is ignored."""
    if any(not (np.nan_to_num(times) % DAY).any() for times in (later, earlier)):
        return (later // DAY - earlier // DAY) * DAY
    return later - earlier


def key_score(draft: Draft, column: Column) -> float:
    """That a column which joins no table still names things that rows have in common."""
    if not column.could_be_key or column.is_index or column.left_out:
        return NEVER
    count, is_id = len(column.ids), column.named_like_an_id and bool(column.subject)
    repeats = column.is_list or count < 0.9 * column.filled
    if (draft.id and not (repeats and count > 1)) or (
        count < 2 and not (is_id or column.names_an_end)
    ):
        return NEVER
    score = float(np.clip(log(count / 20), -1.5, 1)) - 3 * column.empty_share
    score += (
        1 if column.is_coded else -(column.integers is not None) - (column.guess.type == "text") * 2
    )
    score -= 3 * (column.counts_rows and len(draft.columns) > 2)
    score -= 0 if is_id else 2 * max(column.smoothness - 0.3, 0)
    if column.noun in names.KINDS or set(column.words) <= names.STEPS | names.CODES:
        score -= 4
    if is_id:  # order_item_id only numbers the items of one order.
        return score + 6 - 4 * (names.type_name(column.subject) == names.type_name(draft.name))
    if column.names_an_end and column.noun in {"", *names.ENTITIES}:
        score += 2.75 if count > 5 or len(draft.columns) <= 4 else 0
    elif column.noun in names.ENTITIES | names.ROLES and column.noun != draft.noun:
        score += 3 if column.words[-1] == "name" and count > 20 else 1.5
    return score


def same_type_score(a: Column, b: Column, two_ends: bool) -> float:
    """That two keys without a table name the same things. `two_ends` are of one table's rows."""
    score = max(overlap(a, b, True), overlap(b, a, True))
    by_chance = a.is_dense and b.is_dense
    if two_ends and not by_chance and max(a.share_found_in(b), b.share_found_in(a)) >= 0.1:
        score = max(score, 4)
    nouns = {a.noun, b.noun}
    if a.noun and (a.subject == b.subject or (two_ends and len(nouns) == 1)):
        return max(score, 0) + NAMED
    roles = a.subject and b.subject and nouns <= {"", *names.ROLES, *names.USERS}
    if (roles and (two_ends or nouns == {""})) or (len(nouns) == 1 and nouns <= names.ENTITIES):
        return score + NAMED - 1
    if a.integers is not None and nouns <= names.ENTITIES | names.ROLES:
        return NEVER
    return score - (1.5 if two_ends else 2 if nouns == {""} else 4)


def time_score(draft: Draft, column: Column, dated: bool) -> float:
    """By the table alone, that the column says when each row came to be.

    Without `dated`, the candidates are plain numbers, such as steps or years.
    """
    found, words = column.numbers, set(column.words)
    # Leaving out a customer who has no date would lose their rows too.
    most_empty = 0.2 if dated and not (draft.id and draft.noun in names.ENTITIES) else 0
    if column.guess.type != ("date" if dated else "numeric") or column.empty_share > most_empty:
        return NEVER
    in_order = found is not None and correlation(found, np.arange(len(found), dtype=float)) > 0.9
    if not dated:
        if words <= names.STEPS | {"pub", "publication", "event"}:
            return 3
        rises = in_order or (draft.relation and column.integers is not None)
        bare = column.is_nameless and not column.counts_rows and len(column.ids) > 2
        return 1 if rises and bare and draft.id is None else NEVER
    score = 2.5 + 0.5 * in_order - 10 * column.empty_share
    score += words <= names.TIMES | {draft.noun, "creation"} or column.says(names.STARTS)
    score -= 5 * column.says(names.BIRTHS | names.DEADLINES | {"end", "until", "to"})
    return score - column.says(names.LATER) * (4 if draft.id else 1.5)
