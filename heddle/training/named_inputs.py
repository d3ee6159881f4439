"""Which of a table's encoded inputs come from which of the user's columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from heddle.data.dataset import Columns, Dataset, EdgeTable, Features, TokenBags
from heddle.ingest.tables.features import MAX_ONE_HOT
from heddle.ops.segments import offsets, segment_ids


@dataclass(frozen=True)
class NamedInput:
    """One of the user's columns, as positions in each part of a `Features`."""

    name: str
    dense: range = range(0)
    tokens: range = range(0)
    facts: tuple[int, ...] = ()
    dates: tuple[int, ...] = ()
    categories: tuple[str, ...] = ()  # Where `dense` has a flag for each.


def node_inputs(dataset: Dataset, node_type: str) -> list[NamedInput]:
    """Degrees are not among them: they come from the edges."""
    graph = dataset.graph
    features = dataset.features[graph.node_types.index(node_type)]
    degrees = sum(r.dst == node_type for r in graph.relations) * features.has_degrees
    facts = dataset.readings.get("facts", {}).get(f"nodes.{node_type}", [])
    return _named(features, dataset.encoders.get(node_type, []), facts, degrees)


def edge_inputs(dataset: Dataset, table: EdgeTable) -> list[NamedInput]:
    states = dataset.readings.get("edge_encoders", {}).get(table.name, [])
    facts = dataset.readings.get("facts", {}).get(f"edges.{table.name}", [])
    return _named(table.features, states, facts)


def example_inputs(dataset: Dataset) -> list[NamedInput]:
    """Those of a labelled edge itself, which never include its label."""
    if dataset.examples is None or dataset.examples.inputs is None:
        return []
    question = dataset.readings.get("question", {})
    states = dataset.readings.get("edge_encoders", {}).get(question.get("edge"), [])
    return _named(dataset.examples.inputs, [s for s in states if s["column"] in question["own"]])


def _named(
    features: Features,
    states: list[dict[str, Any]],
    facts: Sequence[list[str]] = (),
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
        summed = tuple(at for at, fact in enumerate(facts) if fact[0] == name)
        dated = (dates.index(name),) if name in dates else ()
        categories = tuple(state.get("vocabulary", ())) if width else ()
        found.append(NamedInput(name, dense, tokens, summed, dated, categories))
    width = 0 if features.dense is None else features.dense.shape[1] - degrees
    size = features.tokens.vocabulary_size if features.tokens else 0
    if not size and features.dense is not None and width == 1 and (features.dense == 1).all():
        return [own for own in found if own.dates]  # The constant that stands in for no input.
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


def shuffled(features: Features, inputs: Sequence[NamedInput]) -> Features:
    """The same table, in which each row has another row's cells in these columns."""

    def order(count: int) -> Tensor:
        return torch.randperm(count, generator=torch.Generator().manual_seed(0))

    def mixed(values: Tensor, columns: list[int]) -> Tensor:
        if columns:
            values = values.clone()
            values[:, columns] = values[:, columns][order(len(values))]
        return values

    def mixed_columns(part: Columns | None, columns: list[int]) -> Columns | None:
        return part and replace(part, values=mixed(part.values, columns))

    dense, bags = features.dense, features.tokens
    if bags and any(own.tokens for own in inputs):
        moves = torch.zeros(bags.vocabulary_size, dtype=torch.bool)
        for own in inputs:
            moves[own.tokens.start : own.tokens.stop] = True
        rows, count = segment_ids(bags.ptr, len(bags.tokens)).long(), len(bags.ptr) - 1
        rows = torch.where(moves[bags.tokens], order(count).argsort()[rows], rows)
        entries, ptr = rows.argsort(stable=True), offsets(rows.bincount(minlength=count))
        bags = TokenBags(ptr, bags.tokens[entries], bags.weights[entries], bags.vocabulary_size)
    return replace(
        features,
        dense=None if dense is None else mixed(dense, [c for own in inputs for c in own.dense]),
        tokens=bags,
        facts=mixed_columns(features.facts, [c for own in inputs for c in own.facts]),
        dates=mixed_columns(features.dates, [c for own in inputs for c in own.dates]),
    )
