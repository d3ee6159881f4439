"""The `predict` entries that the tables suggest."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow.compute as pc

from heddle.ingest.cells import values
from heddle.ingest.cells.clock import Clock
from heddle.ingest.cells.time_units import DAY
from heddle.ingest.init import names
from heddle.ingest.init.columns import Column
from heddle.ingest.init.draft import Draft, Link, Notes
from heddle.ingest.init.shape import Edge, is_lookup
from heddle.ingest.init.yaml_text import comment, flow
from heddle.runtime.errors import HeddleError

MAX_SUBJECTS = 4
_HORIZONS = {"30d": 30 * DAY, "7d": 7 * DAY, "1d": DAY, "1h": DAY // 24}
_QUANTITIES = frozenset({"quantity", "qty"})
_AMOUNTS = _QUANTITIES | {"amount", "total", "revenue", "points", "value", "spend"}
_SCORES = frozenset({"rating", "score", "stars", "position"})


def predict_lines(
    graph: list[Draft], labels: list[Draft], edges: list[Edge], clock: Clock, notes: Notes
) -> list[str]:
    """One known label is taken. All else is a comment."""
    known = [_label_table(draft, clock, notes) for draft in labels]
    known = known or [*_label_columns(graph, edges, notes)]
    lines = [f"predict: {flow(question)}" for question in known]
    if len(known) != 1:
        notes.doubts.append("what to predict. Fill in `predict` at the end of the file")
        lines = ["# Uncomment one `predict`, or write your own.", *(f"# {line}" for line in lines)]
    if not known:
        nodes = [draft.type for draft in graph if draft.id]
        main = max(edges, key=lambda edge: len(edge.src.column.table), default=None)
        if nodes:
            lines.append("# A column of a node's table, which must then be no feature:")
            lines.append(f"# predict: {flow({'node': nodes[0], 'column': 'LABEL'})}")
        if main and main.draft.id is None and main.src not in main.dst:
            lines += ["# Links that are missing:", f"# predict: {flow({'edge': main.name})}"]
    forecasts = list(_forecasts(edges, clock))
    if forecasts and len(known) == 1:
        lines += ["", "# Or, in place of that:"]
    for about, question in forecasts:
        lines += [comment(about), f"# predict: {flow(question)}"]
    return lines


def _label(draft: Draft, notes: Notes) -> dict[str, Any]:
    column = draft.label
    assert column is not None
    notes.doubt(draft, column, "taken as a label")
    keys: dict[str, Any] = {"column": column.name}
    found = column.integers
    if column.is_list:
        keys |= {"type": "tags"} | ({"separator": s} if (s := column.guess.separator) else {})
    elif column.guess.type == "category" and len(column.ids) > 2:
        keys |= {"type": "category"} if pc.any(pc.utf8_is_digit(column.ids)).as_py() else {}
    elif found is not None and len(found) > 2:  # Whole numbers could be classes or amounts.
        classes = len(found) <= 10 or column.says(frozenset({"label", "class"}))
        keys["type"] = "category" if classes and column.uniqueness < 0.5 else "numeric"
    if draft.split and len(draft.split.distinct) > 1:
        keys["split"] = draft.split.name
    elif draft.time and not isinstance(draft.reading.get("file"), dict):
        keys["split"] = {"by": "time"}
    return keys


def _label_table(draft: Draft, clock: Clock, notes: Notes) -> dict[str, Any]:
    link = draft.links[0]
    question = {"node": link.type, **draft.reading, "id": link.column.name}
    if isinstance(draft.time, Column):
        question["time"] = draft.time.name
        if horizon := _spacing(draft.time, clock):
            question["horizon"] = horizon
            notes.doubt(draft, None, f"the horizon, {horizon}, is taken from the dates' spacing")
    if unused := [f"'{column.name}'" for column in draft.other_columns if not column.counts_rows]:
        notes.doubt(draft, None, f"a table of labels gives no features: {', '.join(unused)} unused")
    if draft.excluded:
        question["dangling"] = "drop"
    return question | _label(draft, notes)


def _spacing(column: Column, clock: Clock) -> str | None:
    """The step between dates that mostly come at even steps of whole days."""
    try:
        steps = np.diff(np.unique(clock.read(column.table, column.name))) / DAY
    except HeddleError:
        return None
    step = np.sort(steps)[len(steps) // 2] if len(steps) > 1 else 0
    even = step > 1 and step % 1 == 0 and (np.abs(steps - step) <= 0.1 * step).mean() > 0.5
    return (
        f"{min(step, 30) if 28 <= step <= 31 else step:.0f}d"
        if even and clock.is_calendar
        else None
    )


def _label_columns(graph: list[Draft], edges: list[Edge], notes: Notes) -> Iterator[dict[str, Any]]:
    for draft in graph:
        name = next((edge.name for edge in edges if edge.draft is draft), None)
        if draft.label:
            if not draft.time and any(other.is_event for other in graph):
                notes.doubt(
                    draft,
                    draft.label,
                    "it has no time, so the model sees rows from after it became known. "
                    "A `forecast`, or a table of labels with times, avoids that",
                )
            yield ({"node": draft.type} if draft.id else {"edge": name}) | _label(draft, notes)
        elif draft.id is None and (draft.split or isinstance(draft.reading.get("file"), dict)):
            yield {"edge": name} | ({"split": draft.split.name} if draft.split else {})


def _forecasts(edges: list[Edge], clock: Clock) -> Iterator[tuple[str, dict[str, Any]]]:
    """For the few types that have most happen to them, with a sentence for each question."""
    subjects = [
        (edge, link)
        for edge in edges
        if edge.draft.is_event and edge.draft.times is not None and len(edge.dst) == 1
        for link in (edge.src, *edge.dst)
        if not (link.target and link.target.is_event) and not is_lookup(link.target)
        if not link.column.is_list and len(link.column.ids) >= 10
        if link is edge.src or link.type != edge.src.type
    ]

    def rank(subject: tuple[Edge, Link]) -> tuple[bool, int]:
        edge, link = subject
        events = len(link.column.table) - link.column.cells.null_count
        return link.type.rpartition("_")[2] not in names.PEOPLE, -events * len(edge.draft.columns)

    asked: list[str] = []
    for edge, link in sorted(dict.fromkeys(subjects), key=rank):
        if len(asked) < MAX_SUBJECTS and asked.count(link.type) < 2:
            yield from _questions(edge, link, clock, in_full=not asked)
            asked.append(link.type)


def _questions(
    edge: Edge, link: Link, clock: Clock, in_full: bool
) -> Iterator[tuple[str, dict[str, Any]]]:
    times = edge.draft.times
    assert times is not None
    end, span = np.nanmax(times), np.nanmax(times) - np.nanmin(times)
    step = max(1, int(span / 12))
    horizons = _HORIZONS if clock.is_calendar else {str(step): step}
    horizon = next((name for name, length in horizons.items() if span >= 6 * length), None)
    if horizon is None:
        return
    length, window = horizons[horizon], {"horizon": horizon}
    nodes = values.codes(link.column.cells, link.column.distinct)
    if clock.is_calendar and span > 5 * 365 * DAY:  # Most nodes are then long gone.
        window["active_within"] = "365d"
    rows, when = f"rows in {edge.draft.title}", f"in the next {horizon}"

    numeric = [c for c in edge.draft.other_columns if c.guess.type == "numeric" and not c.left_out]
    # A negative quantity is a return, which is no purchase.
    returns = [c for c in numeric if c.says(_QUANTITIES) and _has_negatives(c)]

    def ask(**forecast: Any) -> dict[str, Any]:
        forecast |= {"where": {returns[0].name: {"above": 0}}} if returns else {}
        return {"node": link.type, "forecast": {"of": edge.name, **forecast}, **window}

    earlier = np.unique(nodes[(times <= end - length) & (nodes >= 0)])
    returning = np.isin(earlier, nodes[times > end - length])
    if not returning.any():  # Then there is nothing to learn or to score.
        return
    if returning.mean() < 0.95:
        yield f"Will each {link.type} have {rows} {when}?", ask(aggregate="any")
    else:
        yield f"How many {rows} will each {link.type} have {when}?", ask(aggregate="count")
    for aggregate, vocabulary in (("sum", _AMOUNTS), ("mean", _SCORES)) if in_full else ():
        if column := next((c for c in numeric if c.says(vocabulary) and not c.guess.doubt), None):
            about = f"What will the {aggregate} of each {link.type}'s {column.name} be {when}?"
            yield about, ask(aggregate=aggregate, column=column.name)
    other = edge.dst[0]
    lasting = not (other.target and other.target.is_event) and len(other.column.ids) >= 10
    if edge.draft.id is None and link is edge.src and other is not link and lasting:
        pairs = (
            nodes.astype(np.int64) << 32
            | values.codes(other.column.cells, other.column.distinct) + 1
        )
        repeats = len(np.unique(pairs[nodes >= 0])) < 0.95 * (nodes >= 0).sum()
        question = {"edge": edge.name, "horizon": horizon, "repeats": bool(repeats)}
        yield f"To which {other.type} will each {link.type} be linked {when}?", question


def _has_negatives(column: Column) -> bool:
    return bool(0 < pc.mean(pc.starts_with(column.cells, "-")).as_py() < 0.2)
