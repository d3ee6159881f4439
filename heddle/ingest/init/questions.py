"""The `predict` entries that the tables suggest."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow.compute as pc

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
    asked = [(draft, _label_table(draft, clock, notes)) for draft in labels]
    known = []
    for draft, question in asked or _label_columns(graph, edges, notes):
        if draft.label and not draft.time and any(other.time for other in graph):
            question["static"] = True
            why = "it has no time, so the model sees rows from after it became known"
            fix = "A `forecast`, or a table of labels with times, avoids that"
            notes.doubt(draft, draft.label, f"{why}. {fix}")
        known.append(question)
    lines = [f"predict: {flow(question)}" for question in known]
    # Whether a label without a time was always so, only the user knows.
    if len(known) != 1 or "static" in known[0]:
        notes.doubts.append("what to predict. Fill in `predict` at the end of the file")
        lines = ["# Uncomment one `predict`, or write your own.", *(f"# {line}" for line in lines)]
    if any("static" in question for question in known):
        lines.insert(1, "# `static: true` says that the label never changes. Use it only if so.")
    if not known:
        nodes = [draft.type for draft in graph if draft.id]
        main = max(edges, key=lambda edge: len(edge.src.column.table), default=None)
        if nodes:
            lines.append("# A column of a node's table, which must then be no feature:")
            lines.append(f"# predict: {flow({'node': nodes[0], 'column': 'LABEL'})}")
        if main and main.draft.id is None and main.src not in main.dst:
            lines += ["# Links that are missing:", f"# predict: {flow({'edge': main.name})}"]
    forecasts = list(_forecasts(edges, clock))
    if forecasts and not lines[0].startswith("#"):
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
    if draft.time and not isinstance(draft.reading.get("file"), dict):
        keys["split"] = {"by": "time"}
    return keys | _split(draft)


def _label_table(draft: Draft, clock: Clock, notes: Notes) -> dict[str, Any]:
    link = draft.links[0]
    question = {"node": link.type, **draft.reading, "id": link.column.spelt, **link.to}
    if isinstance(draft.time, Column):
        question["time"] = draft.time.name
        if horizon := _spacing(draft, draft.time, clock):
            question["horizon"] = horizon
            notes.doubt(draft, None, f"the horizon, {horizon}, is taken from the dates' spacing")
        else:
            fix = "Add `horizon`: how long after its time a label is known, or 0"
            notes.doubt(draft, None, f"the horizon is unknown. {fix}")
    if unused := [f"'{column.name}'" for column in draft.other_columns if not column.counts_rows]:
        notes.doubt(draft, None, f"a table of labels gives no features: {', '.join(unused)} unused")
    if draft.excluded:
        question["dangling"] = "drop"
    return question | _label(draft, notes)


def _spacing(draft: Draft, time: Column, clock: Clock) -> str | None:
    """The step between dates that mostly come at even steps of whole days, or of months."""
    try:
        times = np.unique(clock.read(time.table, time.name))
    except HeddleError:
        return None
    key, label = draft.links[0].column, draft.label
    assert label is not None
    # A label that never changes for a node is one outcome, which lies beyond all of its dates.
    if (
        len(times) < 3
        or not clock.is_calendar
        or len(Column.of_parts([key, label]).ids) == len(key.ids) < key.filled
    ):
        return None
    months = times.astype("datetime64[s]").astype("datetime64[M]")
    monthly = (months.astype("datetime64[s]").astype(float) == times).all()
    steps = np.diff(months.astype(int)) if monthly else np.diff(times) / DAY
    step = np.sort(steps)[len(steps) // 2]
    if step % 1 or (np.abs(steps - step) <= 0.1 * step).mean() <= 0.5:
        return None
    days = min(step, 30) if 28 <= step <= 31 else step
    return f"{step}mo" if monthly else f"{days:.0f}d" if step > 1 else None


def _label_columns(
    graph: list[Draft], edges: list[Edge], notes: Notes
) -> Iterator[tuple[Draft, dict[str, Any]]]:
    for draft in graph:
        name = next((edge.name for edge in edges if edge.draft is draft), None)
        if draft.label:
            yield (
                draft,
                ({"node": draft.type} if draft.id else {"edge": name}) | _label(draft, notes),
            )
        elif draft.id is None and (_split(draft) or isinstance(draft.reading.get("file"), dict)):
            yield draft, {"edge": name} | _split(draft)


def _split(draft: Draft) -> dict[str, Any]:
    if draft.masks:
        return {"split": {split: column.name for split, column in draft.masks.items()}}
    return {"split": draft.split.name} if draft.split and len(draft.split.distinct) > 1 else {}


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
        events = link.column.filled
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
    days = np.unique(times[np.isfinite(times)]).astype("datetime64[s]")
    if clock.is_calendar and len(np.unique(days.astype("datetime64[M]"))) == len(days):
        horizons = {"1mo": 30 * DAY}  # With a date each month, 30 days would hold two or none.
    horizon = next((name for name, length in horizons.items() if span >= 6 * length), None)
    if horizon is None:
        return
    length, window = horizons[horizon], {"horizon": horizon}
    nodes = link.column.codes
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
        pairs = nodes.astype(np.int64) << 32 | other.column.codes + 1
        repeats = len(np.unique(pairs[nodes >= 0])) < 0.95 * (nodes >= 0).sum()
        question = {"edge": edge.name, "horizon": horizon, "repeats": bool(repeats)}
        yield f"To which {other.type} will each {link.type} be linked {when}?", question


def _has_negatives(column: Column) -> bool:
    return bool(0 < pc.mean(pc.starts_with(column.cells, "-")).as_py() < 0.2)
