"""Refuses newer data that would make a trained model's answers wrong.

docs/refreshing.md gives the rules. All but the check of ids compare two small records, which were
made when each graph was built.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from heddle.data.dataset import Dataset, RawGraph
from heddle.data.graph import Relation
from heddle.dataset.activity import Activity, tables_of
from heddle.dataset.assemble import goes_by
from heddle.dataset.prediction_inputs import RefusedTimes, refuse_times, show_times
from heddle.engine.checkpoint import Description
from heddle.features.drift.compare import CHANGED
from heddle.ingest.cells.clock import Clock
from heddle.ingest.cells.time_units import DAY
from heddle.runtime.errors import HeddleError
from heddle.settings import CHECKS

LEAST_KEPT = 0.7  # Of the rows that training had.
LEAST_FOUND = 0.1  # Of the learned ids.
MIN_ROWS = 50  # A smaller table is not judged.
MIN_IDS = 5


def checked(
    trained: Description,
    dataset: Dataset,
    accept: Collection[str],
    drop: Sequence[str] = (),
    is_aligned: bool = True,
) -> Dataset:
    """Refuses what is wrong at any time. The result's readings refuse the times that are wrong.

    Args:
        drop: The relations that the user leaves out.
        is_aligned: Whether the data set is numbered for the model. Otherwise it is for a new
            one, which may do without a table.
    """
    before, now = (part.readings.get("activity", {}) for part in (trained.schema, dataset))
    used = {key for key, table in (before | now).items() if _is_used(table, trained, drop)}
    if not is_aligned:
        used &= now.keys()
    before, now = ({key: t for key, t in part.items() if key in used} for part in (before, now))
    # A forecast reads nothing after the time asked, but its labels are made from later rows.
    only_asked = is_aligned and dataset.examples is None and trained.schema.readings.get("recipe")
    onsets = dataset.readings.get("changed_from", {}) if only_asked else {}
    changed = [line for line in dataset.warnings if line.startswith(CHANGED)]
    problems = {
        "ids": _unknown_ids(trained, dataset, is_aligned),
        "scale": (line for line in changed if line not in onsets),
        "history": _missing_rows(before, now),
    }
    for name, found in problems.items():
        if name not in accept and (problem := next(found, None)):
            raise HeddleError(_with_advice(problem, name))
    spans = {
        "history": _missing_history(trained, before, now, dataset),
        "stale": _stale(trained, before, now, dataset),
        "scale": (RefusedTimes(onset, math.inf, line) for line, onset in onsets.items()),
    }
    refused = [
        span._replace(problem=_with_advice(span.problem, name))
        for name, found in spans.items()
        if name not in accept
        for span in found
    ]
    # Each request with new rows copies the readings, so the activity is left behind.
    return replace(dataset, readings=dataset.readings | {"refused_times": refused, "activity": {}})


def readings_with_rows(dataset: Dataset, new: RawGraph) -> dict[str, Any]:
    """Those of a data set that was `checked`, without the refusals that some `new` rows mend."""
    spans, times = dataset.readings.get("refused_times", ()), {}
    for key, _, _, time in tables_of(new):
        if time is not None and any(span.table == key for span in spans):
            if key.startswith("nodes."):  # They include the old nodes that new edges name.
                name = key.partition(".")[2]
                time = time[dataset.find(name, new.nodes[name].ids) < 0]
            times[key] = np.sort(time)
    left = [
        part
        for span in spans
        for part in (_unmended(span, times[span.table]) if span.table in times else [span])
    ]
    return dataset.readings | {"refused_times": left}


def _unmended(span: RefusedTimes, times: np.ndarray) -> list[RefusedTimes]:
    span = span._replace(problem=f"The new rows are not enough. Without them, {span.problem}")
    if span.lacking:
        return [span] if (times <= span.start).sum() < span.lacking else []
    limits = times + span.pause  # Each row serves the times up to its limit.
    limits = np.r_[span.start, limits[(span.start < limits) & (limits < span.stop)], span.stop]
    return [
        span._replace(start=math.nextafter(limits[at], math.inf) if at else span.start, stop=stop)
        for at, stop in enumerate(limits[1:].tolist())
        if stop - limits[at] > span.pause
    ]


def refuse_time(dataset: Dataset, time: float | None) -> None:
    """For a data set that was `checked`."""
    if time is not None:
        refuse_times(np.array([time]), dataset.readings)


def last_example_time(dataset: Dataset) -> float | None:
    """The latest time at which training or evaluation looks at the data."""
    examples = dataset.examples
    if examples is None or examples.time is None or not (examples.split > 0).any():
        return dataset.last_time
    return float(examples.time[examples.split > 0].max())


def _with_advice(problem: str, name: str) -> str:
    return f"{problem} {CHECKS[name]} If this data is right, add accept=[{name}]."


def _is_used(table: Activity, trained: Description, drop: Sequence[str]) -> bool:
    relations = [Relation(*parts) for parts in table.get("relations", ())]
    return not relations or any(
        r in trained.schema.relations and not any(goes_by(r, name) for name in drop)
        for r in relations
    )


def _shown(time: float, dataset: Dataset) -> str:
    text = show_times(np.array([time]), dataset.readings).cast("string")[0].as_py()
    return text.replace(".000000", "").removesuffix(" 00:00:00")


def _unknown_ids(trained: Description, dataset: Dataset, is_aligned: bool) -> Iterator[str]:
    for name, features in zip(dataset.graph.node_types, dataset.features, strict=True):
        learned = name in trained.schema.types and trained.schema.types[name].embedding_ids
        is_labelled = trained.task.target.get("node_type") == name
        if by_label := not learned and is_labelled and trained.settings.model.reads_labels:
            learned = trained.task.ids.unique()
        if not learned or (most := min(len(learned), len(dataset.graph.nodes_of(name)))) < MIN_IDS:
            continue
        rows = (
            features.embedding_rows if is_aligned and not by_label else dataset.find(name, learned)
        )
        assert rows is not None
        if (found := int((rows >= 0).sum())) < LEAST_FOUND * most:
            ids, middle = dataset.ids_of(name), len(learned) // 2
            old, new = learned[middle].as_py(), ids[len(ids) // 2].as_py()
            yield (
                f"This data has only {found:,} of the {len(learned):,} {name} ids that the model "
                f"learned. Those look like {old[:60]!r}, and these like {new[:60]!r}."
            )


def _missing_rows(before: Activity, now: Activity) -> Iterator[str]:
    """Of tables without times. Another graph, or a graph of fewer nodes, may have fewer rows."""
    is_same_graph = any(table.get("shares") or any(table.get("kept", ())) for table in now.values())
    for key, old in before.items():
        if "ends" not in old or old["rows"] < MIN_ROWS:
            continue
        new = now.get(key, {"rows": 0})
        if new["rows"] and new.get("shares"):
            nodes = min(
                1, *(new["ends"].get(name, 0) / max(1, n) for name, n in old["ends"].items())
            )
            is_short = new["rows"] < LEAST_KEPT * nodes * old["rows"]
        else:
            is_short = is_same_graph and not new["rows"]
        if is_short:
            yield f"{key} has {new['rows']:,} rows, and had {old['rows']:,} in training."


def _missing_history(
    trained: Description, before: Activity, now: Activity, dataset: Dataset
) -> Iterator[RefusedTimes]:
    for key, old in before.items():
        if "cuts" not in old or (key in now and now[key]["rows"] and "kept" not in now[key]):
            continue
        kept = now.get(key, {}).get("kept") or [0] * len(old["cuts"])
        ends = [*old["cuts"][1:], math.inf]
        for cut, end, had, has in zip(old["cuts"], ends, old["counts"], kept, strict=True):
            if had >= MIN_ROWS and has < LEAST_KEPT * had:
                problem = f"{key} has {has:,} rows up to {_shown(cut, dataset)}, and had {had:,}"
                lacking = math.ceil(LEAST_KEPT * had) - has
                yield RefusedTimes(cut, end, f"{problem} in training.", key, lacking)
    # Without a count of the rows, the examples' times still show how far back the data went.
    firsts = {key: table["first"] for key, table in now.items() if "first" in table}
    if firsts and not before.keys() & firsts.keys() and trained.task.time is not None:
        key, usual = min(firsts, key=firsts.__getitem__), float(trained.task.time.median())
        if firsts[key] > usual:
            problem = (
                f"{key} begins at {_shown(firsts[key], dataset)} and no table earlier, but half of "
                f"the examples of training were asked by {_shown(usual, dataset)}."
            )
            yield RefusedTimes(usual, math.inf, problem)


def _stale(
    trained: Description, before: Activity, now: Activity, dataset: Dataset
) -> Iterator[RefusedTimes]:
    """Only a model that reads how recent rows are, or forecasts, takes their absence for news."""
    layout = trained.history or trained.edges
    timed = {key: table for key, table in now.items() if "last" in table}
    if not (timed and (trained.settings.model.is_timed or trained.schema.readings.get("recipe"))):
        return
    end = max((new | before.get(key, {}))["last"] for key, new in timed.items())
    if trained.task.time is not None:
        end = float(trained.task.time.max())
    is_calendar = Clock(dataset.readings.get("clock")).is_calendar
    least = _allowed_pause(layout.unit if layout else None, is_calendar)
    for key, new in timed.items():
        old = new | before.get(key, {})
        # The pauses of a small table are long by chance.
        allowed = max(least, old["pause"] * (2 + 2 * MIN_ROWS / old["rows"]))
        if min(old["rows"], new["rows"]) >= MIN_ROWS and 0 < allowed >= end - old["last"]:
            limit = new["last"] + allowed
            problem = (
                f"{key} stops at {_shown(new['last'], dataset)}, long before the time asked. "
                f"It was busy until then, so it serves times up to {_shown(limit, dataset)}."
            )
            yield RefusedTimes(math.nextafter(limit, math.inf), math.inf, problem, key, 0, allowed)
            if new.get("resumes") is not None and new["pause"] > allowed:
                start, stop = new["resumes"] - new["pause"], new["resumes"]
                problem = (
                    f"{key} has no rows between {_shown(start, dataset)} and "
                    f"{_shown(stop, dataset)}, shortly before the time asked. It was busy before."
                )
                yield RefusedTimes(start + allowed, stop + allowed, problem, key, 0, allowed)


def _allowed_pause(unit: float | None, is_calendar: bool) -> float:
    """Even if training saw none: a holiday, or a long weekend for a model of hours."""
    if not is_calendar:
        return unit or 0.0
    unit = unit or math.inf
    return 4 * DAY if unit < DAY else min(max(unit, 14 * DAY), 31 * DAY)
