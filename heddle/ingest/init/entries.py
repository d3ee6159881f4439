"""The lines of graph.yaml for one node type or table of edges."""

from typing import Any

from heddle.ingest.init.columns import Column
from heddle.ingest.init.draft import Draft, Link, Notes
from heddle.ingest.init.shape import Edge, is_lookup
from heddle.ingest.init.yaml_text import comment, flow


def node_lines(draft: Draft, notes: Notes) -> list[str]:
    assert draft.id is not None
    keys: dict[str, Any] = {**draft.reading, "id": draft.id.name}
    if not draft.id.named_like_an_id:
        notes.doubt(draft, draft.id, "taken as the id")
    if repeats := len(draft.id.cells) - draft.id.cells.null_count - len(draft.id.distinct):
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
        if is_lookup(k.target) and not k.column.is_list
    ]
    return _entry(draft.type, keys, features)


def edge_lines(edge: Edge, notes: Notes) -> list[str]:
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
    if edge.src not in edge.dst or isinstance(draft.time, Column):  # A loop has its node's time.
        keys |= _time(draft)
    return _entry(edge.name, keys, _features(draft, notes))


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
    excluded = draft.excluded | ({draft.id: [None]} if draft.id and draft.id.empty_share else {})
    where = {column.name: {"not": cells} for column, cells in excluded.items()}
    return {"where": where} if where else {}


def _end(links: list[Link]) -> dict[str, Any]:
    columns = [link.column.name for link in links]
    end = {"type": links[0].type, "column": columns if len(columns) > 1 else columns[0]}
    first = links[0].column
    if first.is_list and len(first.distinct):  # A list in text, JSON too, needs a separator.
        return end | {"separator": first.guess.separator or ","}
    return end


def _unknown_ids(draft: Draft, links: list[Link], notes: Notes) -> str | None:
    """What `dangling` should be. A node that is added has no time, so timed types get none."""
    choices = set()
    for link in links:
        if (target := link.target) is None or target.id is None or link.column is target.id:
            continue
        unknown = link.column.missing_from(target.id)
        if len(unknown):
            means_none = len(unknown) <= 2 and set(unknown.to_pylist()) <= {"0", "-1"}
            choices.add("drop" if target.time or means_none else "add")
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
        is_code = column.named_like_an_id or (
            column.subject and column.words[-1] in ("code", "zip")
        )
        if is_code and guess.type == "numeric":
            spec = {"type": "category"}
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


def _why_not(draft: Draft, column: Column) -> str:
    if column.left_out or column.guess.type is None:
        return column.left_out or column.guess.doubt
    if column.counts_rows:
        return "only numbers the rows"
    if column.named_like_an_id and column.uniqueness > 0.5 * (1 - column.empty_share):
        return "is an id"
    if column.empty_share > 0.9 and len(column.distinct):
        return "is empty in most rows"
    if draft.id is None and column.guess.type == "text":
        for link in draft.links:
            if column.follows(link.column):
                return f"describes the {link.type}, and only repeats in its rows"
    return ""
