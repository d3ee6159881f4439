"""Which relations and columns matter: how the validation metric changes without each."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor

from heddle.data.batch import SeedHistory
from heddle.data.dataset import Dataset, Features
from heddle.data.graph import Relation
from heddle.engine.pipeline import Pipeline
from heddle.features.altered_history import altered, reads_any
from heddle.features.inputs import (
    NamedInput,
    column_groups,
    edge_inputs,
    example_inputs,
    node_inputs,
)
from heddle.features.names import HistoryNames
from heddle.features.provider import Provider
from heddle.runtime.host import memory_limit
from heddle.training.shuffling import shuffled

# The change in the validation metric under an altered pipeline, the same on every rank.
Change = Callable[[Pipeline], float]


def relations_in_reach(pipeline: Pipeline) -> list[Relation]:
    """Those whose edges can change a result, nearest first, in the direction that they do."""
    examples, layout = pipeline.dataset.examples, pipeline.shape.history
    assert examples is not None
    types = set(examples.node_types)
    found = [r for r in (layout.relations if layout else ()) if r.dst in types]
    for _ in range(len(pipeline.model.layers) * pipeline.model.needs.uses_edges):
        found += [r for r in pipeline.dataset.graph.relations if r.dst in types]
        types |= {r.src for r in found}
    return list(dict.fromkeys(found))


def without(pipeline: Pipeline, relations: Sequence[Relation]) -> Pipeline:
    """The same model, on the graph without these relations and their reverses."""
    dataset, gone = pipeline.dataset, {*relations, *(r.flipped() for r in relations)}
    graph = dataset.graph.only(torch.tensor([r not in gone for r in dataset.graph.relations]))
    return _on(pipeline, replace(dataset, graph=graph), lambda p: not gone.isdisjoint(p.relations))


def _on(pipeline: Pipeline, dataset: Dataset, is_changed: Callable[[Provider], bool]) -> Pipeline:
    history = pipeline.history
    providers = (p for of_type in (history.layout.providers if history else ()) for p in of_type)
    if history and any(map(is_changed, providers)):
        history = altered(history, dataset, is_changed)
    return pipeline.on(dataset, history)


def weigh_relations(
    pipeline: Pipeline, change: Change, sign: int, limit: int
) -> list[tuple[str, int, float | None]]:
    """Names, edges and changes, the greatest loss first. A relation out of reach has None."""
    graph = pipeline.dataset.graph
    sizes = dict(zip(graph.relations, graph.edge_counts, strict=True))
    reached = {r.flipped() if r.reverse else r for r in relations_in_reach(pipeline)}
    ordered = sorted((r for r in graph.relations if not r.reverse), key=lambda r: -sizes[r])

    def groups(relations: list[Relation]) -> list[tuple[str, int, list[Relation]]]:
        alone = relations if len(relations) <= limit else relations[: limit - 1]
        named = [(str(relation), [relation]) for relation in alone]
        if rest := relations[len(alone) :]:
            named.append((f"the {len(rest):,} other relations together", rest))
        return [(name, sum(sizes[r] for r in group), group) for name, group in named]

    changes = [
        (name, size, change(without(pipeline, group)))
        for name, size, group in groups([r for r in ordered if r in reached])
    ]
    beyond = groups([r for r in ordered if r not in reached])
    changes.sort(key=lambda row: sign * row[2])
    return [*changes, *((name, size, None) for name, size, _ in beyond)]


@dataclass(frozen=True)
class _Weighable:
    kind: str  # node, edge, example or history
    table: str
    inputs: NamedInput
    positions: tuple[int, ...] = ()  # For history: among the columns of the node type `table`.

    @property
    def source(self) -> str:
        forms = {"node": "{}", "edge": "{} (edges)", "example": "{} (the edge itself)"}
        return forms.get(self.kind, "{} (history)").format(self.table)


def weigh_columns(
    pipeline: Pipeline, change: Change, sign: int, passes: int
) -> tuple[list[tuple[str, list[str], float]], list[str]]:
    """Tables, columns and the change when they are shuffled; and the tables left unweighed.

    Where there are more columns than passes, each table is shuffled whole, and then the group that
    matters most is halved, again and again.
    """
    columns, skipped = _columns(pipeline)
    groups = [[column] for column in columns]
    if len(groups) > passes:
        groups = [list(group) for _, group in groupby(columns, lambda column: column.source)]
        skipped += [group[0].source for group in groups[passes // 2 :]]
        groups = groups[: passes // 2]

    def weighed(parts: list[list[_Weighable]]) -> list[tuple[list[_Weighable], float]]:
        return [(part, change(_shuffled(pipeline, part))) for part in parts]

    def loss(entry: tuple[list[_Weighable], float]) -> float:
        return math.inf if math.isnan(entry[1]) else sign * entry[1]

    found, passes = weighed(groups), passes - len(groups)
    while passes >= 2 and (several := [entry for entry in found if len(entry[0]) > 1]):
        found.remove(largest := min(several, key=loss))
        half = len(largest[0]) // 2
        found, passes = found + weighed([largest[0][:half], largest[0][half:]]), passes - 2
    rows = [
        (g[0].source, [c.inputs.name for c in g], value) for g, value in sorted(found, key=loss)
    ]
    return rows, skipped


def _columns(pipeline: Pipeline) -> tuple[list[_Weighable], list[str]]:
    """Those that the model can see, nearest first; and the tables that are too large to copy."""
    dataset, relations = pipeline.dataset, relations_in_reach(pipeline)
    examples, types = dataset.examples, dataset.graph.node_types
    assert examples is not None
    seeds = examples.node_types
    found = [
        _Weighable("example", examples.relations[0].name.split(":")[0], column)
        for column in example_inputs(dataset)
    ]
    skipped: list[str] = []

    def add(kind: str, name: str, features: Features, inputs: list[NamedInput]) -> None:
        if features.dense is not None and features.dense.nbytes > memory_limit() // 16:
            skipped.append(name)
        else:
            found.extend(_Weighable(kind, name, column) for column in inputs)

    def add_nodes(names: Sequence[str]) -> None:
        for name in dict.fromkeys(names):
            add("node", name, dataset.features[types.index(name)], node_inputs(dataset, name))

    add_nodes(seeds)
    found += _history_columns(pipeline)
    for table in dataset.edge_tables:
        if {*table.relations, *(r.flipped() for r in table.relations)} & set(relations):
            add("edge", table.name, table.features, edge_inputs(dataset, table))
    add_nodes([r.src for r in relations if r.src not in seeds])
    # Hosts may differ in memory, and all ranks must make the same passes.
    return pipeline.ranks.gather((found, skipped))[0]


def _history_columns(pipeline: Pipeline) -> list[_Weighable]:
    """Those without sources, such as counts. A column's sums are shuffled with that column."""
    graph, layout, found = pipeline.dataset.graph, pipeline.shape.history, []
    names = HistoryNames(pipeline.dataset)
    for table, columns in zip(graph.node_types, layout.columns if layout else (), strict=False):
        for group in column_groups(columns):
            if not (first := columns[group[0]]).sources:
                name = names.of_group(first)
                found.append(_Weighable("history", table, NamedInput(name), tuple(group)))
    return found


def _shuffled(pipeline: Pipeline, columns: list[_Weighable]) -> Pipeline:
    """`columns` are of one table."""
    first, inputs = columns[0], [column.inputs for column in columns]
    if first.kind != "history":
        dataset = _with_shuffled(pipeline.dataset, first.kind, first.table, inputs)
        names = _summed_names(pipeline.dataset, first, inputs)
        return _on(pipeline, dataset, lambda provider: reads_any(provider, names))
    positions = [at for column in columns for at in column.positions]

    def history(seeds: Tensor, time: Tensor) -> SeedHistory:
        """The seeds come in a random order, so each takes its neighbour's."""
        assert pipeline.history is not None
        found = pipeline.history(seeds, time)
        rows = found.by_type[pipeline.dataset.graph.node_types.index(first.table)]
        rows[:, positions] = rows[:, positions].roll(1, 0)
        return found

    return replace(pipeline, history=history)  # type: ignore[arg-type]


def _summed_names(dataset: Dataset, of: _Weighable, inputs: list[NamedInput]) -> list[str]:
    """What history calls these columns of the table that `of` is in."""
    if of.kind == "example":
        return []
    if of.kind == "node":
        features = dataset.features[dataset.graph.node_types.index(of.table)]
    else:
        features = next(table.features for table in dataset.edge_tables if table.name == of.table)
    summed, dates = (
        part.names if part else () for part in (features.history_columns, features.dates)
    )
    names = [summed[at] for column in inputs for at in column.history_columns]
    return names + [dates[at] for column in inputs for at in column.dates]


def _with_shuffled(dataset: Dataset, kind: str, name: str, inputs: list[NamedInput]) -> Dataset:
    if kind == "node":
        by_type = zip(dataset.graph.node_types, dataset.features, strict=True)
        features = (shuffled(part, inputs) if key == name else part for key, part in by_type)
        return replace(dataset, features=tuple(features))
    if kind == "edge":
        tables = (
            replace(t, features=shuffled(t.features, inputs)) if t.name == name else t
            for t in dataset.edge_tables
        )
        return replace(dataset, edge_tables=tuple(tables))
    examples = dataset.examples
    assert examples is not None and examples.inputs is not None
    return replace(dataset, examples=replace(examples, inputs=shuffled(examples.inputs, inputs)))
