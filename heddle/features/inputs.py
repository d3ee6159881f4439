"""What a model's inputs are called in the report, in explanations and by the baselines."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from heddle.data.dataset import Dataset, EdgeTable, Features
from heddle.data.graph import Graph, Relation
from heddle.features.encoders import MAX_ONE_HOT
from heddle.features.provider import ColumnRecord


@dataclass(frozen=True)
class NamedInput:
    """One of the user's columns, as positions in each part of a `Features`."""

    name: str
    dense: range = range(0)
    tokens: range = range(0)
    history_columns: tuple[int, ...] = ()
    dates: tuple[int, ...] = ()
    categories: tuple[str, ...] = ()  # Where `dense` has a flag for each.
    state: dict[str, Any] = field(default_factory=dict, compare=False)  # Its encoder's.

    def each_value(self) -> list["NamedInput"]:
        """One for each fixed value. The first of a number or a date is its amount."""
        names = [f"{self.name}[{at}]" for at in range(len(self.dense))]
        if self.categories:
            names = [f"{self.name}={category}" for category in self.categories]
        elif self.state:
            names[:1] = [self.name]
        positions = (range(at, at + 1) for at in self.dense)
        return [replace(self, name=n, dense=at) for n, at in zip(names, positions, strict=False)]


def node_inputs(dataset: Dataset, node_type: str, with_degrees: bool = False) -> list[NamedInput]:
    graph = dataset.graph
    features = dataset.features[graph.node_types.index(node_type)]
    degrees = sum(r.dst == node_type for r in graph.relations) * features.has_degrees
    summed = dataset.readings.get("history_columns", {}).get(f"nodes.{node_type}", [])
    found = _named(features, dataset.encoders.get(node_type, []), summed, degrees)
    if with_degrees and features.has_degrees and features.dense is not None:
        last = range(features.dense.shape[1] - degrees, features.dense.shape[1])
        found.append(NamedInput("degrees", last, state={"type": "degrees"}))
    return found


def edge_inputs(dataset: Dataset, table: EdgeTable) -> list[NamedInput]:
    states = dataset.readings.get("edge_encoders", {}).get(table.name, [])
    summed = dataset.readings.get("history_columns", {}).get(f"edges.{table.name}", [])
    return _named(table.features, states, summed)


def example_inputs(dataset: Dataset) -> list[NamedInput]:
    """Those of a labelled edge itself, which never include its label."""
    if dataset.examples is None or dataset.examples.inputs is None:
        return []
    return pair_inputs(dataset, dataset.examples.inputs)


def pair_inputs(dataset: Dataset, features: Features) -> list[NamedInput]:
    """The same, for the features of any pairs."""
    question = dataset.readings.get("question", {})
    states = dataset.readings.get("edge_encoders", {}).get(question.get("edge"), [])
    return _named(features, [s for s in states if s["column"] in question["own"]])


def direction(graph: Graph, relation: Relation) -> str:
    """A suffix that tells a relation within one node type from its reverse."""
    if relation.src != relation.dst or relation.flipped() not in graph.relations:
        return ""
    return ", outgoing" if relation.reverse else ", incoming"


class PathNames:
    """Titles such as `bought: count`, which are distinct among the columns of one node type."""

    def __init__(self, graph: Graph) -> None:
        short = {r: r.name + direction(graph, r) for r in graph.relations}
        uses = Counter((r.dst, name) for r, name in short.items())
        self._names = {r: name if uses[r.dst, name] == 1 else str(r) for r, name in short.items()}

    def title(self, path: Sequence[Relation], what: str) -> str:
        return f"{' > '.join(self._names[r] for r in path)}: {what}" if path else what


def column_groups(columns: Sequence[ColumnRecord]) -> list[list[int]]:
    """The positions of the columns of history that stand in for each other, group by group."""
    groups: dict[tuple[Any, ...], list[int]] = {}
    for at, column in enumerate(columns):
        if not column.restates_cells:
            key = column.events, column.sources, column.group or column.statistic
            groups.setdefault(key, []).append(at)
    return list(groups.values())


def _named(
    features: Features,
    states: list[dict[str, Any]],
    history_columns: Sequence[list[str]] = (),
    degrees: int = 0,
) -> list[NamedInput]:
    """`states` are the encoders', in the order of their outputs."""
    found, dense, tokens = [], range(0), range(0)
    dates = features.dates.names if features.dates else ()
    for state in states:
        name = state["column"]
        width, size = (0, 0) if name in dates else _sizes(state)
        dense = range(dense.stop, dense.stop + width)
        tokens = range(tokens.stop, tokens.stop + size)
        summed = tuple(at for at, (source, *_) in enumerate(history_columns) if source == name)
        dated = (dates.index(name),) if name in dates else ()
        categories = tuple(state.get("vocabulary", ())) if width else ()
        found.append(NamedInput(name, dense, tokens, summed, dated, categories, state))
    width = 0 if features.dense is None else features.dense.shape[1] - degrees
    size = features.tokens.vocabulary_size if features.tokens else 0
    if not size and features.dense is not None and width == 1 and (features.dense == 1).all():
        return [column for column in found if column.dates]  # A constant stands in for no input.
    if (dense.stop, tokens.stop) == (width, size) and (width or size or dates):
        return found
    # A reader of another format gives no names.
    return [NamedInput("features", range(width), range(size))] * bool(width or size)


def _sizes(state: dict[str, Any]) -> tuple[int, int]:
    """How many fixed values and how many tokens an encoder gives."""
    if "vocabulary" in state:
        size = len(state["vocabulary"])
        return (size, 0) if state["type"] == "category" and size <= MAX_ONE_HOT else (0, size)
    width = state.get("width", 7 if state["type"] == "date" else 1)
    return width + state.get("marker", False), 0
