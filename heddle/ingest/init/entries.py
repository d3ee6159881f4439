"""The lines of graph.yaml for one node type or table of edges."""

from typing import Any

from heddle.ingest.init import names
from heddle.ingest.init.columns import Column
from heddle.ingest.init.draft import Draft, Link, Notes
from heddle.ingest.init.evidence import SURE
from heddle.ingest.init.shape import Edge, is_lookup
from heddle.ingest.init.yaml_text import comment, flow


def node_lines(draft: Draft, notes: Notes) -> list[str]:
    assert draft.id is not None
    keys: dict[str, Any] = {**draft.reading, "id": draft.id.spelt}
    if draft.id_score < SURE:
        notes.doubt(draft, draft.id, "taken as the id")
    if draft.id.refusal:
        notes.doubt(draft, draft.id, f"settle this before training: {draft.id.refusal}")
    if repeats := draft.id.filled - len(draft.id.distinct):
        notes.doubt(draft, draft.id, f"{repeats:,} rows repeat an id, and the first is kept")
        keys["duplicates"] = "first"
    keys |= _time(draft) | _where(draft)
    features = _features(draft, notes)
    if isinstance(draft.time, Column) and draft.time.guess.type == "date" and not draft.is_event:
        features.append(f"{flow(draft.time.name)}: date")  # It tells how old the node is.
    # As a category too, a status is counted in its neighbours' history, and needs no hop.
    features += [
        f"{flow(k.column.name)}: category"
        for k in draft.links
        if is_lookup(k.target) and not (k.column.is_list or k.column.parts)
    ]
    return _entry(draft.type, keys, features)


def edge_lines(edge: Edge, timed: bool, notes: Notes) -> list[str]:
    """`timed` says whether any table has a time."""
    draft = edge.draft
    keys = {**draft.reading, "src": _end([edge.src]), "dst": _end(edge.dst)} | _where(draft)
    if dangling := _unknown_ids(draft, [edge.src, *edge.dst], notes):
        keys["dangling"] = dangling
    if draft.id:
        return _entry(edge.name, keys, [])
    if draft.relation:
        keys["relation"] = draft.relation.name
    if edge.src in edge.dst:
        loop = f"it has one key, so each row is a loop on its {edge.src.type}"
        notes.doubt(draft, None, f"{loop}. If it holds labels, move it to `predict`")
    keys |= _time(draft)
    lines = _entry(edge.name, keys, _features(draft, notes))
    if timed and not draft.time:
        fix = "Give it a `time`, or `static: true` if its rows were always there"
        notes.doubt(draft, None, f"it has no time, so it could give the future away. {fix}")
        lines.insert(1, "    # static: true  # only if these rows were always there")
    return lines


def _entry(name: str, keys: dict[str, Any], features: list[str]) -> list[str]:
    lines = [f"  {flow(name)}:", *(f"    {key}: {flow(value)}" for key, value in keys.items())]
    return lines + ["    features:"] * bool(features) + [f"      {line}" for line in features]


def _time(draft: Draft) -> dict[str, Any]:
    if draft.time is None:
        return {}
    if not isinstance(draft.time, Column):
        return {"time": {"from": draft.time.type}}
    hour = {"time_of_day": draft.time_of_day.name} if draft.time_of_day else {}
    return {"time": draft.time.name, **hour}


def _where(draft: Draft) -> dict[str, Any]:
    parts = (draft.id.parts or [draft.id]) if draft.id else []
    excluded = draft.excluded | {part: [None] for part in parts if part.empty_share}
    where = {column.name: {"not": cells} for column, cells in excluded.items()}
    return {"where": where} if where else {}


def _end(links: list[Link]) -> dict[str, Any]:
    columns = [link.column.name for link in links]
    first = links[0].column
    named = (
        {"key": first.spelt} if first.parts else {"column": columns if columns[1:] else first.name}
    )
    end = {"type": links[0].type, **named, **links[0].to}
    if first.is_list and len(first.distinct):  # A list in text, JSON too, needs a separator.
        return end | {"separator": first.guess.separator or ","}
    return end


def _unknown_ids(draft: Draft, links: list[Link], notes: Notes) -> str | None:
    """What `dangling` should be. A node that is added has no time, so timed types get none."""
    choices = set()
    for link in links:
        if (target := link.target) is None or link.key is None or link.column is link.key:
            continue
        unknown = link.column.missing_from(link.key)
        if len(unknown):
            means_none = len(unknown) <= 2 and set(unknown.to_pylist()) <= {"0", "-1"}
            choices.add("drop" if target.time or means_none or link.to else "add")
            notes.doubt(draft, link.column, f"{len(unknown):,} ids are not in {target.title}")

    return max(choices, default=None)


def _features(draft: Draft, notes: Notes) -> list[str]:
    """A poor feature is a comment that says why, so that it can be put back."""
    lines = []
    for column in draft.other_columns:
        guess = column.guess
        spec: dict[str, str] = {"type": guess.type or "category"}
        spec |= {"separator": guess.separator} if guess.separator not in (None, "|") else {}
        spec |= {"invalid": "missing"} if guess.invalid else {}
        named = column.named_like_an_id or column.words[-1] in ("code", "zip")
        if guess.type == "numeric" and column.could_be_key and (named or column.is_coded):
            spec = {"type": "category"}
            if not named and not _why_not(draft, column):
                notes.doubt(draft, column, "taken as codes, since few long numbers repeat in it")
        if draft.is_event and column.words[-1] in names.OUTCOMES and _is_contest(draft):
            spec["known"] = "after"
        line = f"{flow(column.name)}: {flow(spec if len(spec) > 1 else spec['type'])}"
        if reason := _why_not(draft, column):
            lines.append(f"# {line}  {comment(reason)}")
            continue
        if guess.doubt:
            notes.doubt(draft, column, guess.doubt)
        lines.append(line)
    if label := draft.label:
        lines.append(f"# {flow(label.name)}: {label.guess.type}  # looks like a label")
    return lines


def _is_contest(draft: Draft) -> bool:
    """Whether its rows are between two of a kind, as matches are."""
    return len({link.type for link in draft.links}) < len(draft.links)


def _why_not(draft: Draft, column: Column) -> str:
    if column.left_out or column.guess.type is None:
        return column.left_out or column.guess.doubt
    if column.counts_rows:
        return "only numbers the rows"
    if column.named_like_an_id and column.uniqueness > 0.5 * (1 - column.empty_share):
        return "is an id"
    if column.empty_share > 0.9 and len(column.distinct):
        return "is empty in most rows"
    coded = draft.id is None and (column.named_like_an_id or column.is_coded)
    if coded and isinstance(draft.time, Column) and draft.time.follows(column):
        return "only groups the rows of one moment, so it is no node type"
    if draft.id is None and column.guess.type == "text":
        for link in draft.links:
            if column.follows(link.column):
                return f"describes the {link.type}, and only repeats in its rows"
    return ""
