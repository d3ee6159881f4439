"""A table, with what has been worked out about it so far."""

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


@dataclass(eq=False)
class Draft:
    name: str
    title: str  # How messages name it.
    reading: dict[str, Any]  # The keys of graph.yaml that read it.
    columns: list[Column]
    primary_key: tuple[str, ...] = ()
    foreign_keys: list[ForeignKey] = field(default_factory=list)
    holds_labels: bool = False  # Such a table is never part of the graph.
    id: Column | None = None  # With one, its rows are nodes. Without, they are edges.
    type: str = ""
    links: list[Link] = field(default_factory=list)
    relation: Column | None = None
    label: Column | None = None
    split: Column | None = None
    time: Column | Link | None = None
    time_of_day: Column | None = None
    times: np.ndarray | None = None  # For each row; NaN where it has none.
    # Rows with these cells are left out. None is an empty cell.
    excluded: dict[Column, list[str | None]] = field(default_factory=dict)

    @property
    def noun(self) -> str:
        return (self.type or names.type_name(self.name)).rpartition("_")[2]

    @property
    def is_event(self) -> bool:
        """Whether a row's time is when it happened, and not when a lasting thing appeared."""
        starts = isinstance(self.time, Column) and self.time.says(names.STARTS)
        return self.time is not None and not (self.id and (self.noun in names.ENTITIES or starts))

    @property
    def other_columns(self) -> list[Column]:
        """Those that have no part to play yet."""
        taken = [self.id, self.relation, self.label, self.split, self.time, self.time_of_day]
        taken += [link.column for link in self.links]
        return [column for column in self.columns if column not in taken]

    def column(self, name: str) -> Column | None:
        return next((c for c in self.columns if c.name.casefold() == name.casefold()), None)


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
