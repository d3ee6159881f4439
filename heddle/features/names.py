"""What the columns of history are called, for the report and explanations.

For example: `count of votes with VoteTypeId=2 on this user's posts, last 90 days`.
"""

import re
from collections import Counter
from dataclasses import replace

from heddle.data.dataset import Dataset
from heddle.data.graph import Relation
from heddle.features.durations import duration_text
from heddle.features.provider import ColumnRecord
from heddle.ingest.cells.clock import Clock


class HistoryNames:
    """The titles are distinct among the columns of one node type. `unit` is that of windows."""

    def __init__(self, dataset: Dataset, unit: float = 1.0) -> None:
        self.unit, self.is_calendar = unit, Clock(dataset.readings.get("clock")).is_calendar
        self._relations = set(dataset.graph.relations)
        self._plain = Counter((r.src, r.dst) for r in self._relations if _names_its_ends(r))

    def duration(self, units: float) -> str:
        return duration_text(units * self.unit, self.is_calendar)

    def title(self, column: ColumnRecord, which: str = "this") -> str:
        window = "" if column.window is None else f", last {self.duration(column.window)}"
        return self._statistic(column, which) + window

    def of_group(self, column: ColumnRecord) -> str:
        """For all the columns of its `group`."""
        if column.of or column.group == "running effects":
            what = "history" if column.of else column.group
            return f"{what} of {self._events(column, 'this')}"
        return self._statistic(replace(column, statistic=column.group or column.statistic), "this")

    def _statistic(self, column: ColumnRecord, which: str) -> str:
        statistic, source = column.statistic, " and ".join(column.sources)
        if not column.path:
            return f"{statistic} {source}".strip()
        if len(column.path) == len(column.parents):
            return f"{statistic} {source} of {self._owner(column, which)}"
        source = source.removeprefix(f"{column.path[0].src}.") if self._is_plain(column) else source
        is_flag = "=" in source or source.endswith(" is empty")
        events = self._events(column, which)
        if column.of:
            source = f"[{self.title(column.of, 'that')}] at the time"
        if not source:
            return f"{statistic} of {events}"
        if statistic == "sum" and is_flag:
            return f"count of {self._events(column, which, f' with {source}')}"
        if statistic == "latest":
            return f"{source} in the latest of {events}"
        if statistic == "mean" or statistic.startswith("mean of "):
            some = f"{statistic.removeprefix('mean of ')} of " * (statistic != "mean")
            return f"{'share with' if is_flag else 'mean'} {source} in {some}{events}"
        return f"{statistic} of {source} in {events}"

    def _is_plain(self, column: ColumnRecord) -> bool:
        """Whether the events go by their node type, so that a column need not repeat it."""
        return self._noun(column.path[0], True) == _plural(column.path[0].src)

    def _owner(self, column: ColumnRecord, which: str) -> str:
        """The node whose history it is, such as `this post's user`."""
        text = f"{which} {column.path[-1].dst}"
        for relation, of_many in zip(column.path[::-1], column.parents[::-1], strict=False):
            text += f"'s {'latest ' * of_many}{self._noun(relation, False)}"
        return text

    def _events(self, column: ColumnRecord, which: str, having: str = "") -> str:
        steps = column.path[: len(column.path) - len(column.parents)]
        nouns = [self._noun(relation, True) for relation in steps]
        nouns[0] += having
        words = [f"{n} {'of' if r.reverse else 'on'}" for n, r in zip(nouns, steps, strict=True)]
        return " ".join([*words[:-1], f"{self._owner(column, which)}'s {nouns[-1]}"])

    def _noun(self, relation: Relation, many: bool) -> str:
        """The relation's sources. Its own name is added where that says more."""
        noun = _plural(relation.src) if many else relation.src
        if _names_its_ends(relation) and self._plain[relation.src, relation.dst] == 1:
            return noun
        parts = [relation.name.replace("@", ", known: ")]
        if relation.src == relation.dst and relation.flipped() in self._relations:
            parts.append("outgoing" if relation.reverse else "incoming")
        return f"{noun} ({', '.join(parts)})"


def _names_its_ends(relation: Relation) -> bool:
    """Such as `post_user` or `customer_id`, between two types."""
    ends = {*_words(relation.src), *_words(relation.dst), "id", "of", "to"}
    return relation.src != relation.dst and _words(relation.name) <= ends


def _words(name: str) -> set[str]:
    return {word.removesuffix("s") for word in re.split(r"[\W_]+", name.lower())}


def _plural(noun: str) -> str:
    if re.search(r"(ss|sh|ch|x)$", noun):
        return f"{noun}es"
    return re.sub(r"(?<=[^aeiou])y$", "ie", noun).removesuffix("s") + "s"
