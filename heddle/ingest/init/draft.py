"""A table, with what has been worked out about it so far."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from heddle.ingest.databases.snapshot import ForeignKey
from heddle.ingest.init import names
from heddle.ingest.init.columns import Column


@dataclass(eq=False)
class Link:
    """A column that holds the ids of a node type."""

    column: Column
    target: "Draft | None" = None  # None for a type that has no table.
    type: str = ""
    key: Column | None = None  # The target's column that has these ids.

    @property
    def to(self) -> dict[str, Any]:
        """The key of graph.yaml that it needs if it names another column than the target's id."""
        is_other = self.target and self.key is not self.target.id
        return {"to": self.key.spelt} if self.key and is_other else {}

    @property
    def rows(self) -> np.ndarray:
        """For each row, the target's row that it names, or -1."""
        assert self.key is not None
        return self.column.rows_in(self.key)


@dataclass(eq=False)
class Draft:
    name: str
    title: str  # How messages name it.
    reading: dict[str, Any]  # The keys of graph.yaml that read it.
    columns: list[Column]
    doubts: list[tuple[str | None, str]]  # About its reading, each with its column's name.
    primary_key: tuple[str, ...] = ()
    foreign_keys: list[ForeignKey] = field(default_factory=list)
    holds_labels: bool = False  # Such a table is never part of the graph.
    id: Column | None = None  # With one, its rows are nodes. Without, they are edges.
    id_score: float = 0.0
    type: str = ""
    lasts: bool = False  # Whether other rows go on naming its rows long after their time.
    links: list[Link] = field(default_factory=list)
    lacks_join: bool = False  # Whether a key is named for a table that lacks its values.
    relation: Column | None = None
    label: Column | None = None
    split: Column | None = None
    masks: dict[str, Column] = field(default_factory=dict)  # A column of flags for each split.
    time: Column | Link | None = None
    time_of_day: Column | None = None
    times: np.ndarray | None = None  # For each row; NaN where it has none.
    # Rows with these cells are left out. None is an empty cell.
    excluded: dict[Column, list[str | None]] = field(default_factory=dict)
    _keys: dict[tuple[Column, ...], Column] = field(default_factory=dict)

    @property
    def noun(self) -> str:
        return (self.type or names.type_name(self.name)).rpartition("_")[2]

    @property
    def is_event(self) -> bool:
        """Whether a row's time is when it happened, and not when a lasting thing appeared."""
        starts = isinstance(self.time, Column) and self.time.says(names.STARTS)
        lasting = self.lasts or starts or self.noun in names.ENTITIES
        return self.time is not None and not (self.id and lasting)

    @property
    def other_columns(self) -> list[Column]:
        """Those that have no part to play yet."""
        taken = [self.id, self.relation, self.label, self.split, self.time, self.time_of_day]
        taken += [*self.masks.values(), *(link.column for link in self.links)]
        taken += [p for k in self.links for p in k.column.parts if p.guess.type != "date"]
        return [column for column in self.columns if column not in taken]

    def key(self, wanted: Sequence[str]) -> Column | None:
        """The column of this name, or the one that is made of several."""
        named = {column.name.casefold(): column for column in self.columns}
        parts = tuple(named[name.casefold()] for name in wanted if name.casefold() in named)
        if not parts or len(parts) < len(wanted):
            return None
        if parts not in self._keys:
            self._keys[parts] = Column.of_parts(parts)
        return self._keys[parts]

    def place(self, column: Column) -> int:
        return self.columns.index(column.parts[0] if column.parts else column)


def links_to(target: Draft, drafts: list[Draft]) -> list[tuple[Draft, Link]]:
    return [(draft, link) for draft in drafts for link in draft.links if link.target is target]


class Notes:
    """What the user should know: it goes to the log, and into the file as comments."""

    def __init__(self) -> None:
        self.passed_over: list[str] = []
        self.doubts: list[str] = []

    def pass_over(self, title: str, reason: str) -> None:
        self.passed_over.append(f"{title}: {reason}")

    def doubt(self, draft: Draft, column: Column | None, text: str) -> None:
        place = f"{draft.title}, column '{column.name}'" if column else draft.title
        self.doubts.append(f"{place}: {text}")
