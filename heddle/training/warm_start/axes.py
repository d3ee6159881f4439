"""What each list and each axis of a model's weights is indexed by, and so where the old values are.

No layer has to say so. The model is built again without memory, once with one more node type, once
with one more relation for each type, and so on. What grows in step is indexed by that.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import mul
from typing import Any

import torch
from torch import nn

from heddle.data.dataset import InputShape
from heddle.data.edge_inputs import TableLayout
from heddle.engine.checkpoint import Description
from heddle.features.providers.own_dates import OwnDates
from heddle.models.base import ModelShape
from heddle.models.embedding import whole_shapes
from heddle.models.registry import build_model
from heddle.tasks.base import Head
from heddle.training.warm_start import names
from heddle.training.warm_start.names import Match, Names

Arguments = dict[str, Any]  # A head's, as `Head.describe` gives them.
Sizes = dict[str, tuple[int, ...]]  # Of each tensor, and of each list of modules or parameters.


@dataclass(frozen=True)
class Index:
    """Something that weights may be indexed by."""

    match: Match
    node_type: int | None = None  # If each type has its own.
    growth: int = 1  # In its probe.
    # Whether an axis may hold several values for each entry, side by side.
    repeats: bool = True
    types: tuple[int, ...] = ()  # The node type that each entry of a list is about.


@dataclass(frozen=True)
class Probe:
    """A larger model, and the indexes that have grown in it."""

    indexes: list[Index]
    shape: ModelShape
    head: Arguments


class Axes:
    def __init__(
        self,
        old: Description,
        new: Description,
        shape: ModelShape,
        make_head: Callable[[Arguments], Head],
    ) -> None:
        self.old, self.new, self.shape, self.make_head = old, new, shape, make_head
        self.types = self._index(lambda model: list(model.schema.types))
        self.relations = self._index(lambda model: model.schema.relations)
        self.outputs, self.ids = self._index(names.outputs), self._by_type(names.ids)
        self._sizes = self._build(shape, new.task.head)

    def locate(self, name: str) -> tuple[str, list[Match]] | None:
        """A tensor's old name, and a match for each axis. None if it belongs to something new."""
        parts, old_parts, labels = name.split("."), [], self.shape.labels
        node_type = labels.node_type if labels and "label_term" in parts else None
        for at, part in enumerate(parts):
            owner = ".".join(parts[:at])
            if indexes := self._indexes(owner, 0, node_type):
                position = int(_along(indexes, self._sizes[owner][0]).positions[int(part)])
                if position < 0:
                    return None
                if types := indexes[0].types:
                    node_type = types[int(part) * len(types) // self._sizes[owner][0]]
                part = str(position)
            old_parts.append(part)
        sizes = enumerate(self._sizes[name])
        matches = [_along(self._indexes(name, axis, node_type), size) for axis, size in sizes]
        return ".".join(old_parts), matches

    def _indexes(self, name: str, axis: int, node_type: int | None) -> list[Index]:
        """At most one from each probe. With several, the first varies slowest."""
        sizes, found = self._sizes.get(name, ()), []
        for indexes, larger in self._grown:
            if not sizes or not sizes[axis] or len(larger.get(name, ())) != len(sizes):
                continue
            size, grown = sizes[axis], larger[name][axis]
            fitting = [
                index
                for index in indexes
                if node_type is None or index.node_type in (None, node_type)
                if (count := len(index.match)) and size % count == 0
                if grown == size // count * (count + index.growth)
                if size == count or index.repeats
            ]
            fitting.sort(key=lambda i: (len(i.match) != size, i.node_type != node_type))
            found += fitting[:1]
            if fitting and not fitting[0].repeats:
                return fitting[:1]
        return found

    @cached_property
    def _grown(self) -> list[tuple[list[Index], Sizes]]:
        return [(probe.indexes, self._build(probe.shape, probe.head)) for probe in self._probes()]

    def _probes(self) -> Iterator[Probe]:
        shape, head, count = self.shape, self.new.task.head, len(self.shape.inputs)
        types = replace(self.types, types=tuple(range(count)))
        yield Probe([types], _with_another_type(shape), head)
        yield Probe(self.ids, _with_more(shape, "embeddings"), head)
        sources = tuple(source for source, _ in shape.relations)
        relations = replace(self.relations, growth=count, types=sources)
        more = shape.relations + tuple((source, 0) for source in range(count))
        of_head = {"relations": len(more)} if "relations" in head else {}
        # Diagonal blocks are used where they divide the widths, and that must stay as it is.
        step = getattr(self.new.settings.model, "num_blocks", None) or 1
        columns = [
            replace(index, growth=step)
            for of in (names.node_columns, names.message_columns)
            for index in self._by_type(of, False)
        ]
        probes = [
            Probe(
                [*self._by_type(names.relations_from), relations],
                replace(shape, relations=more),
                head | of_head,
            ),
            Probe(columns, _with_more(shape, "dense", step), head),
        ]
        if shape.edges:
            another = TableLayout("", InputShape(1, None, None), 0)
            edges = replace(shape.edges, tables=tuple((*t, another) for t in shape.edges.tables))
            parts = self._by_type(lambda model, name: list(names.edge_parts(model, name)), False)
            columns = self._by_type(names.edge_columns, False)
            columns += self._by_type(names.hidden_message_columns, False)
            probes.append(Probe([*parts, *columns], replace(shape, edges=edges), head))
        if shape.history:
            one_column = OwnDates(shape.history.unit, "", ("",))
            providers = tuple((*of_type, one_column) for of_type in shape.history.providers)
            history = replace(shape.history, providers=providers)
            columns = self._by_type(names.history_columns, False)
            probes.append(Probe(columns, replace(shape, history=history), head))
        if shape.labels:
            labels = replace(shape.labels, columns=shape.labels.columns + 1)
            columns = [self._index(names.label_columns)]
            probes.append(Probe(columns, replace(shape, labels=labels), head))
        if (kind := names.label_kind(self.new)) and not kind.one_score:
            outputs, classes = replace(self.outputs, growth=step), head["classes"] + [""] * step
            probes.append(Probe([outputs], shape, head | {"classes": classes}))
        if "inputs" in head:
            inputs = head["inputs"] or vars(InputShape(None, None, None))
            wider = head | {"inputs": inputs | {"dense": (inputs["dense"] or 0) + 1}}
            probes.append(Probe([self._index(names.pair_columns)], shape, wider))
        yield from (probe for probe in probes if not all(i.match.is_same for i in probe.indexes))

    def _index(self, of: Callable[[Description], Names]) -> Index:
        return Index(Match.of(of(self.old), of(self.new)))

    def _by_type(
        self, of: Callable[[Description, str], Names], repeats: bool = True
    ) -> list[Index]:
        indexes = []
        for number, name in enumerate(self.new.schema.types):
            new = of(self.new, name)
            old = of(self.old, name) if name in self.old.schema.types else new[:0]
            indexes.append(Index(Match.of(old, new), number, repeats=repeats))
        return indexes

    def _build(self, shape: ModelShape, arguments: Arguments) -> Sizes:
        head = self.make_head(arguments)
        shape = replace(shape, out_channels=head.in_channels)
        try:
            with torch.device("meta"):
                model = build_model(self.new.settings.model, shape)
        except Exception:  # A user's layer may refuse other sizes, in any way.
            return {}
        module = nn.ModuleDict({"model": model, "head": head})
        lists = nn.ModuleList | nn.ParameterList
        return whole_shapes(module) | {
            name: (len(part),) for name, part in module.named_modules() if isinstance(part, lists)
        }


def _along(indexes: list[Index], size: int) -> Match:
    """For a list or an axis of this size."""
    whole = reduce(mul, (index.match for index in indexes), Match.same(1))
    return whole * Match.same(size // len(whole))


def _with_another_type(shape: ModelShape) -> ModelShape:
    """A copy of the last, without relations."""

    def longer(record: Any, *keys: str) -> Any:
        by_type = {key: getattr(record, key, ()) for key in keys}
        return record and replace(record, **{k: v + v[-1:] for k, v in by_type.items()})

    return replace(
        longer(shape, "inputs"),
        edges=longer(shape.edges, "source_dates", "tables"),
        history=longer(shape.history, "providers"),
    )


def _with_more(shape: ModelShape, part: str, step: int = 1) -> ModelShape:
    """More fixed values for each type, or more embeddings for each that has them."""

    def larger(inputs: InputShape) -> InputShape:
        if part == "dense":
            return replace(inputs, dense=(inputs.dense or 0) + step)
        return (
            inputs
            if inputs.embeddings is None
            else replace(inputs, embeddings=inputs.embeddings + step)
        )

    return replace(shape, inputs=tuple(map(larger, shape.inputs)))
