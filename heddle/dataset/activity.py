"""How many rows each table had, and when. A run keeps this, to be compared with newer data."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heddle.data.dataset import RawGraph, RawNodes
from heddle.data.graph import Relation
from heddle.runtime import pieces

PERIODS = 32
SAMPLED_IDS = 32
_SEASONS = 400 * 86_400  # Pauses are sought at least this far back, so that they cover a year.

Activity = dict[str, Any]


def with_activity(raw: RawGraph, readings: dict[str, Any] | None) -> RawGraph:
    """Adds the reading `activity`. `readings` are those of an earlier run, if there is one.

    Each table has its `rows` and `relations`. A timed one has `counts` of its rows up to each of
    some `cuts`, its `first` and `last` time, its longest recent `pause`, after which it `resumes`,
    and as `kept` its rows up to each of the earlier run's cuts. An untimed one has the number of
    nodes at its `ends`, a few of their `ids`, and whether it `shares` any of the earlier run's.
    """
    earlier, tables = (readings or {}).get("activity", {}), {}
    for key, relations, rows, time in tables_of(raw):
        before, found = earlier.get(key, {}), {"rows": rows}
        if time is not None and len(time := np.sort(time[np.isfinite(time)])):
            found |= _of_times(time, rows, before.get("cuts", []))
        elif relations:
            found |= _of_ends(raw, relations, before.get("ids", {}))
        tables[key] = found | {"relations": [[r.src, r.name, r.dst] for r in relations]}
    return replace(raw, readings=raw.readings | {"activity": tables})


def tables_of(raw: RawGraph) -> Iterator[tuple[str, list[Relation], int, np.ndarray | None]]:
    """Each one's key, relations, number of rows and times. A reader of another format than tables
    gives all of its edges as one."""
    for name, nodes in raw.nodes.items():
        if nodes.time is not None:
            yield f"nodes.{name}", [], nodes.count, nodes.time.numpy()
    tables = {name: (table.relations, table.count) for name, table in raw.edge_tables.items()}
    everything = {"all": (tuple(raw.edges), sum(map(len, raw.edges.values())))}
    for name, (relations, rows) in (tables or everything).items():
        if "@" not in name:  # Those repeat a table's rows, for its columns that are known late.
            present = [r for r in relations if r in raw.edges]
            times = [time for r in present if (time := raw.edge_times(r)) is not None]
            yield f"edges.{name}", present, rows, pieces.joined(times) if times else None


def _of_times(time: np.ndarray, rows: int, earlier_cuts: list[float]) -> Activity:
    def up_to(cuts: Any) -> list[int]:
        return (rows - len(time) + time.searchsorted(cuts, "right")).tolist()

    cuts = np.unique(time[np.arange(1, PERIODS + 1) * (len(time) - 1) // PERIODS])
    # A sparse start says nothing of today's pauses.
    start = np.clip(time.searchsorted(time[-1] - _SEASONS), len(time) // 20, len(time) // 2)
    pauses = np.diff(time[start:], prepend=time[start])
    return {
        "cuts": cuts.tolist(),
        "counts": up_to(cuts),
        "kept": up_to(earlier_cuts),
        "first": float(time[0]),
        "last": float(time[-1]),
        "pause": float(pauses.max()),
        "resumes": float(time[start + pauses.argmax()]),
    }


def _of_ends(raw: RawGraph, relations: list[Relation], earlier: dict[str, list[str]]) -> Activity:
    ends = {name: raw.nodes[name] for r in relations for name in (r.src, r.dst)}
    ids = {name: _some_ids(nodes) for name, nodes in ends.items()}
    shares = bool(earlier) and all(
        nodes.ids is not None and _has_any(nodes.ids, earlier.get(name, []))
        for name, nodes in ends.items()
    )
    return {"ends": {name: n.count for name, n in ends.items()}, "ids": ids, "shares": shares}


def _some_ids(nodes: RawNodes) -> list[str]:
    if nodes.ids is None:
        return []
    return nodes.ids[:: max(1, len(nodes.ids) // SAMPLED_IDS)].to_pylist()


def _has_any(ids: pa.Array, wanted: list[str]) -> bool:
    return bool(pc.any(pc.is_in(ids, pa.array(wanted, ids.type))).as_py())
