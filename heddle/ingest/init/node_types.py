"""The node types that have no table, and the name of each type."""

from itertools import combinations

from heddle.ingest.init import names
from heddle.ingest.init.columns import Column
from heddle.ingest.init.draft import Draft, Link, Notes, links_to
from heddle.ingest.init.evidence import NAMED, NEVER, SURE, key_score, same_type_score
from heddle.ingest.init.yaml_text import flow
from heddle.ingest.spec.table_spec import SPLIT_NAMES

_KEY = 3.0  # The score that makes a key in any table. Above 0 will do where edges lack an end.
_MOST_COMPARED = 12  # Columns of one table.


def find_loose_keys(drafts: list[Draft], notes: Notes) -> None:
    """Link the columns that name things which no table lists."""
    for draft in drafts:
        if draft.id and draft.id_score < NAMED and not links_to(draft, drafts):
            # Nothing needs this id, so the table may be a list of edges with numbered rows.
            numbered, draft.id = draft.id, None
            ends = [
                c for c, score in _scores(draft, drafts).items() if score > 0 and c is not numbered
            ]
            ends += [k.column for k in draft.links if numbered.is_index]
            is_edges = len(ends) > 1 and numbered.counts_rows and not draft.label
            draft.id = None if is_edges else numbered
    scores = {draft: _scores(draft, drafts) for draft in drafts}
    for draft in drafts:
        _take_keys(draft, scores[draft])
    ends = [k.column for d in drafts for k in d.links if not k.target and not d.id]
    for draft in drafts:
        for column in draft.other_columns:
            wanted = (draft.id or len(draft.links) < 2) and not column.left_out
            if wanted and (column in scores[draft] or column.named_like_an_id):
                others = (end for end in ends if end not in draft.columns and column.could_be_key)
                if any(same_type_score(column, end, False) > SURE for end in others):
                    draft.links.append(Link(column))
                elif scores[draft].get(column, NEVER) > 1 and column.is_coded:
                    notes.doubt(draft, column, "not taken as a key, though it may hold ids")
    _join_numbers_to_branches(drafts)
    for draft in drafts:
        draft.links.sort(key=lambda link: draft.place(link.column))
        for link in draft.links:
            _doubt_key(draft, link, scores[draft].get(link.column, NAMED), notes)


def _scores(draft: Draft, drafts: list[Draft]) -> dict[Column, float]:
    """The best first. To `key_score` it adds how each column stands to the others."""
    scores = {c: key_score(draft, c) for c in draft.other_columns if not _names_relations(draft, c)}
    best = sorted((c for c in scores if scores[c] > -4), key=lambda c: -scores[c])
    scores = {
        c: scores[c] - draft.place(c) / 100
        for c in best
        if c in best[:_MOST_COMPARED] or c.named_like_an_id
    }
    paired = dict.fromkeys(scores, 0.0)
    for a, b in combinations(best[:_MOST_COMPARED], 2):
        # Two amounts, such as the goals of two teams, share a range too. That counts for less.
        most = (1 if draft.id else 2.5) if a.is_dense else 2.5
        gain = min(same_type_score(a, b, True) * (min(len(a.ids), len(b.ids)) > 5), most)
        if a.share_found_in(b) and not (a.is_dense and a.noun and a.noun not in names.ENTITIES):
            paired |= {c: max(paired[c], gain) for c in (a, b)}
    dates = [c for c in draft.columns if c.guess.type == "date" and len(c.distinct) > 1]
    elsewhere = {c.subject for d in drafts if d is not draft for c in d.columns} - {""}
    for column in scores:
        scores[column] += paired[column]
        # An invoice's number only groups the rows of one moment. As a node it would use up a hop.
        groups = not draft.id and column.noun not in names.ENTITIES and not paired[column]
        if groups and column.subject not in elsewhere and any(d.follows(column) for d in dates):
            scores[column] = min(scores[column] - 3, 0.5)
    _drop_second_names(draft, scores)
    return dict(sorted(scores.items(), key=lambda pair: -pair[1]))


def _drop_second_names(draft: Draft, scores: dict[Column, float]) -> None:
    """A name beside a code is no second key. The code wins, as two people may share a name."""
    keys = [column for column, score in scores.items() if score > 0]
    keys.sort(key=lambda c: (c.named_like_an_id or c.is_coded, len(c.ids), scores[c]), reverse=True)
    for key, column in combinations([*(link.column for link in draft.links), *keys], 2):
        alike = column in scores and 0.8 * len(key.ids) <= len(column.ids) and not column.is_list
        of_two = column.named_like_an_id and column.noun not in ("", key.noun)
        if alike and not of_two and not key.left_out and column.follows(key):
            column.left_out = f"only repeats '{key.name}'"
            score = scores.pop(column)
            if key in scores:  # A code that comes with a name stands for a thing.
                scores[key] = max(scores[key] + 2 * (key.is_coded and not column.is_coded), score)


def _take_keys(draft: Draft, scores: dict[Column, float]) -> None:
    if draft.id is None:
        draft.relation = next((c for c in draft.other_columns if _names_relations(draft, c)), None)
    for column, score in scores.items():
        lacks_end = draft.id is None and len(draft.links) < 2
        if (lacks_end and score > 0) or (score >= _KEY and (draft.id or column.named_like_an_id)):
            draft.links.append(Link(column))
    # A narrow table, or one without a header, is a list of edges whatever its values are.
    named = any(link.target or link.column.named_like_an_id for link in draft.links)
    narrow = len(draft.columns) <= (2 if named else 4) or draft.columns[0].name == "0"
    if draft.id is None and narrow:
        usable = [c for c in draft.other_columns if key_score(draft, c) > NEVER]
        usable = [c for c in usable if not named or c.is_nameless or c.integers is None]
        if len(draft.links) + len(usable) > 1:
            draft.links += map(Link, usable[: max(2 - len(draft.links), 0)])


def _names_relations(draft: Draft, column: Column) -> bool:
    typed = column.name.lower() in ("edge_type", "edgetype", "etype") or column.tag == "TYPE"
    named = typed or column.words[0] in names.RELATIONS
    return named and not column.empty_share and sum(c.could_be_key for c in draft.columns) > 2


def _doubt_key(draft: Draft, link: Link, score: float, notes: Notes) -> None:
    column = link.column
    if column.refusal:
        notes.doubt(draft, column, f"settle this before training: {column.refusal}")
    if link.target is None and score < SURE and not column.is_nameless:
        notes.doubt(draft, column, "taken as a key, though no table lists its ids")
    for other in _branches(draft, link) if column.words[-1] in names.CODES else ():
        key = f"key: {flow([other.name, column.name])}"
        notes.doubt(draft, column, f"if each {other.noun} counts from the start, write `{key}`")


def _branches(draft: Draft, link: Link) -> list[Column]:
    """The columns, such as a store, within which the link's numbers may start again."""
    column = link.column
    if link.target or column.parts or column.is_list or not column.is_dense:
        return []
    named = (c for c in draft.columns if c.noun in names.BRANCHES and c.noun != column.noun)
    return [c for c in named if c.could_be_key and not c.is_list and not c.follows(column)]


def _join_numbers_to_branches(drafts: list[Draft]) -> None:
    """A store and a number are one key if a column, such as a name, follows only both together."""
    loose = [(draft, link) for draft in drafts for link in draft.links if not link.target]
    for draft, link in loose:
        number = link.column
        for branch in _branches(draft, link):
            wanted = branch.name, number.name
            alike = [(k, d.key(wanted)) for d, k in loose if k.column.subject == number.subject]
            key = draft.key(wanted)
            described = key and any(
                c.follows(key) and not (c.follows(number) or c.follows(branch))
                for c in draft.other_columns
            )
            if described and all(joined for _, joined in alike):
                for other, joined in alike:
                    other.column = joined or other.column
                break


def _relation_between(draft: Draft, head: Link, tail: Link) -> Column | None:
    """In triples, the two ends are of one type, and the relation has fewer values of its own."""
    for column in draft.other_columns if len(draft.columns) <= 5 else ():
        between = draft.place(head.column) < draft.place(column) < draft.place(tail.column)
        is_text = column.guess.type != "numeric"
        placed = (is_text or column.is_nameless) if between else is_text and len(draft.columns) == 3
        few = 1 < len(column.ids) < len(head.column.ids) and not column.empty_share
        if placed and few and column.could_be_key and not column.is_list:
            return column
    return None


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
    groups = _groups(drafts, notes)
    for draft in drafts:
        ends = [
            next((at for at, g in enumerate(groups) if (draft, k) in g), k.target)
            for k in draft.links
        ]
        if len(ends) == 2 and ends[0] == ends[1] and not (draft.id or draft.relation):
            draft.relation = _relation_between(draft, *draft.links)
    for group in groups:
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
        if group[i] == group[j]:
            continue
        score = same_type_score(a.column, b.column, draft is other and draft.id is None)
        if score > 0:
            group = [group[i] if number == group[j] else number for number in group]
        if -0.5 < score < SURE:
            verdict = "taken" if score > 0 else "not taken"
            place = f"'{b.column.name}' of {other.title}"
            notes.doubt(draft, a.column, f"{verdict} as the same type as {place}, by its range")
    return [[p for p, g in zip(loose, group, strict=True) if g == n] for n in dict.fromkeys(group)]


def _group_type(group: list[tuple[Draft, Link]], notes: Notes) -> str:
    draft, columns = group[0][0], [link.column for _, link in group]
    nouns = [column.noun for column in columns if column.noun]
    if len(columns) == 1 and columns[0].subject in ("u", "i"):
        return "user" if columns[0].subject == "u" else "item"
    if len({column.subject for column in columns}) == 1 and nouns:
        return "customer" if nouns[0] == "email" else names.type_name(columns[0].subject)
    if known := [n for n in nouns if n in names.ENTITIES or nouns.count(n) == len(columns)]:
        return known[0]
    if any(owner is draft for owner, _ in group[1:]):
        return "entity" if draft.relation else "node"
    notes.doubt(draft, columns[0], "name the node type that these ids belong to")
    return "_".join(names.words(f"{draft.name} {columns[0].name}"))
