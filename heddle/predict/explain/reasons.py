"""An explanation, in the user's ids and names. The table and the page show only these records."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Node(NamedTuple):
    type: str
    id: str

    def __str__(self) -> str:
        return f"{self.type} {self.id}"


class NamedEdge(NamedTuple):
    """An edge, in the direction of the user's table."""

    src: Node
    relation: str
    dst: Node


@dataclass(frozen=True)
class Reason:
    """A node's cell has only `src`, and a column of its history has a `relation` too."""

    kind: str  # edge, feature or path
    effect: float
    src: Node
    relation: str | None = None
    dst: Node | None = None
    column: str | None = None
    value: str | None = None
    route: tuple[NamedEdge, ...] = ()  # From a seed to the reason, with the reason's own edge.
    is_history: bool = False
    words: tuple[str, ...] = ()  # Of a text, those that matter, the strongest first.
    usual: str | None = None  # Of a column of history: the value that stands in for it.
    age: str | None = None  # Of a date: how long before or after the prediction it lies.
    typical: str | None = None  # Of an edge: the type of the neighbour that a typical one replaces.

    @property
    def note(self) -> str | None:
        if self.usual:
            return f"typically {self.usual}"
        return f"against a typical {self.typical}" if self.typical else self.age

    @property
    def gist(self) -> str | None:
        """What says most about its value in little room."""
        return ", ".join(f"\u201c{word}\u201d" for word in self.words) or self.age or self.value

    @staticmethod
    def of_path(src: Node, links: Sequence[NamedEdge], effect: float) -> "Reason":
        """A chain from `src`, which may follow an edge either way."""
        at, text = src, src.id
        for link in links:
            forward = link.src == at
            at = link.dst if forward else link.src
            text += f" -{link.relation}-> {at.id}" if forward else f" <-{link.relation}- {at.id}"
        return Reason("path", effect, src, dst=at, value=text, route=tuple(links))


@dataclass(frozen=True)
class Explanation:
    node: Node  # Or a pair's source.
    target: Node | None  # A pair's destination.
    relation: str | None  # Of a link.
    column: str | None  # The user's name for what is predicted.
    label: str | None  # For classes: the one whose log-odds the effects move.
    output: float  # In the effects' units.
    time: str | None
    reasons: list[Reason]  # The largest effect first.

    @property
    def score(self) -> float:
        """As a prediction shows it, so for a class its probability."""
        return self._shown(self.output)

    def score_without(self, reason: Reason) -> float:
        return self._shown(self.output - reason.effect)

    def _shown(self, output: float) -> float:
        return output if self.label is None else math.exp(-np.logaddexp(0, -output))
