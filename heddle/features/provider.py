"""A feature provider turns nodes and times into columns, each with a record of what it is.

The model's inputs, the report, explanations and `init_from` go by those records, and never by a
column's position. To add a statistic, write a subclass of `Provider` in a file of `providers/`.
"""

import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import PlainValidator, TypeAdapter

from heddle.data.dataset import Dataset
from heddle.data.graph import Relation
from heddle.data.overlay import Overlay
from heddle.features import providers
from heddle.runtime.errors import HeddleError

if TYPE_CHECKING:
    from heddle.features.joins import Joins

# From ids within a node type and their times to `[nodes, columns]`, with NaN where undefined.
Read = Callable[[np.ndarray, np.ndarray], np.ndarray]

REGISTERED: dict[str, type["Provider"]] = {}


@dataclass(frozen=True)
class ColumnRecord:
    """What one column is. Equal records in two runs are the same column.

    Args:
        statistic: Such as `count` or `mean of the last 3`.
        path: The relations that lead from the events to the node. Empty if it reads no edge.
        window: How far back it looks, in the provider's `unit`. None for no limit.
        sources: The columns of the user's tables that it is computed from.
        group: A name for columns that say much the same, and so are weighed together.
        centred: True for a mean. Counts, sums and ages keep their zero when they are scaled.
        is_duration: Whether its value is a length of time, in the provider's `unit`.
        parents: For a parent's history, a flag for each of the last steps of `path`, which lead
            from that parent. It is True where the step takes the latest of many edges.
        of: For a neighbour's history, the column that is read of it as of each event.
        pair_sign: For a column that combines over an event's ends as `src + pair_sign * dst`.
    """

    statistic: str
    path: tuple[Relation, ...] = ()
    window: float | None = None
    sources: tuple[str, ...] = ()
    group: str = field(default="", compare=False)
    centred: bool = field(default=False, compare=False)
    is_duration: bool = field(default=False, compare=False)
    parents: tuple[bool, ...] = ()
    of: "ColumnRecord | None" = None
    pair_sign: int = field(default=0, compare=False)

    @property
    def name(self) -> str:
        return self.name_with(lambda units: f"{units:g} horizon{'s' * (units != 1)}")

    def name_with(self, duration: Callable[[float], str]) -> str:
        """Such as `amount, sum in the last 30 days`, where `duration` spells the window."""
        window = "" if self.window is None else f" in the last {duration(self.window)}"
        return ", ".join([*self.sources, self.statistic + window])

    @property
    def reach(self) -> tuple[Relation, ...]:
        """Its path, and that of the column which it is made of."""
        return (self.of.reach if self.of else ()) + self.path

    @property
    def events(self) -> tuple[Any, ...]:
        """Equal for the columns of one list of events."""
        return self.path, self.parents, self.of and self.of.path

    @property
    def restates_cells(self) -> bool:
        """Whether it reads only the node's own cells, which are weighed and explained as such."""
        return bool(self.sources) and not self.path


@dataclass(frozen=True)
class Provider(ABC):
    """A subclass is a frozen dataclass with a `kind`, under which it is registered.

    Its fields are its settings, which are stored with the run as JSON. It may read the graph's
    edges, and the tables' history columns and dates, but only what was known by a row's time.
    """

    kind: ClassVar[str]
    reads_edges: ClassVar[bool] = True  # Then it is fitted only with `model.history`.

    unit: float  # Of time: a forecast's horizon, or else the usual step between examples.

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            REGISTERED[cls.kind] = cls

    @classmethod
    @abstractmethod
    def fit(cls, joins: "Joins", node_type: str) -> Sequence["Provider"]:
        """The providers of this kind for the examples of one node type, which may be none. A run
        keeps those of their columns that rank best."""

    @property
    @abstractmethod
    def columns(self) -> Sequence[ColumnRecord]: ...

    @property
    def relations(self) -> tuple[Relation, ...]:
        """Those whose edges it reads."""
        return tuple(dict.fromkeys(r for column in self.columns for r in column.reach))

    @property
    def is_local(self) -> bool:
        """Whether a node's columns depend only on the edges along their `reach`."""
        return True

    def only(self, positions: Sequence[int]) -> "Provider":
        """With only some of its columns, in order. A subclass may then do less work."""
        return Chosen.among(self, [self.columns[at] for at in positions])

    @abstractmethod
    def open(self, dataset: Dataset) -> Read:
        """On the training data, on newer data, or on the small graph of an explanation."""

    def read_once(self, dataset: Dataset, nodes: np.ndarray, time: np.ndarray) -> np.ndarray:
        """For one question. A subclass may prepare only what those nodes need."""
        return self.open(dataset)(nodes, time)

    def reopen(self, read: Any, overlay: Overlay) -> Read:
        """On a graph with new rows, for one question. `read` is open on the graph without them,
        so a provider whose `open` is costly can build on it."""
        return self.open(overlay)

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind} | {f.name: _plain(getattr(self, f.name)) for f in fields(self)}

    @classmethod
    def restore(cls, stored: dict[str, Any]) -> Self:
        return _adapter(cls).validate_python(stored)


def _plain(value: Any) -> Any:
    if isinstance(value, Provider):
        return value.describe()
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return asdict(value) if is_dataclass(value) else value  # type: ignore[arg-type]


@dataclass(frozen=True)
class Derived(Provider):
    """A provider whose columns are made from those of another."""

    of: Annotated[Provider, PlainValidator(lambda stored: restore_provider(stored))]


@dataclass(frozen=True)
class Chosen(Derived):
    """Some of the columns of another provider."""

    kind = "chosen"

    positions: tuple[int, ...]

    @staticmethod
    def among(provider: Provider, wanted: Sequence[ColumnRecord]) -> Provider:
        places = {column: at for at, column in enumerate(provider.columns)}
        if list(places) == list(wanted):
            return provider
        return Chosen(provider.unit, provider, tuple(places[column] for column in wanted))

    @classmethod
    def fit(cls, joins: "Joins", node_type: str) -> list[Provider]:
        return []

    @property
    def columns(self) -> list[ColumnRecord]:
        columns = self.of.columns
        return [columns[at] for at in self.positions]

    @property
    def relations(self) -> tuple[Relation, ...]:
        return self.of.relations

    @property
    def is_local(self) -> bool:
        return self.of.is_local

    def only(self, positions: Sequence[int]) -> Provider:
        return self.of.only([self.positions[at] for at in positions])

    def open(self, dataset: Dataset) -> Read:
        return _Picked(self.of.open(dataset), np.array(self.positions))

    def read_once(self, dataset: Dataset, nodes: np.ndarray, time: np.ndarray) -> np.ndarray:
        return self.of.read_once(dataset, nodes, time).take(self.positions, axis=1)

    def reopen(self, read: "_Picked", overlay: Overlay) -> Read:
        return _Picked(self.of.reopen(read.whole, overlay), read.positions)


@dataclass(frozen=True)
class _Picked:
    whole: Read
    positions: np.ndarray

    def __call__(self, nodes: np.ndarray, time: np.ndarray) -> np.ndarray:
        return self.whole(nodes, time).take(self.positions, axis=1)


def registered() -> list[type[Provider]]:
    """By kind, so that the order of the columns does not depend on that of any imports."""
    _import_providers()
    return [REGISTERED[kind] for kind in sorted(REGISTERED)]


def restore_provider(stored: dict[str, Any]) -> Provider:
    """From `Provider.describe`. The kind is only looked up: a run never causes an import."""
    for provider in registered():
        if provider.kind == stored["kind"]:
            return provider.restore(stored)
    raise HeddleError(
        f"The run reads columns of the provider {stored['kind']!r}, and this Heddle has only "
        f"{', '.join(sorted(REGISTERED))}. Upgrade Heddle, or import the code that defines it."
    )


@cache
def _adapter(provider: type[Provider]) -> TypeAdapter[Any]:
    """Making one takes milliseconds, and a run may have dozens of providers of a kind."""
    return TypeAdapter(provider)


@cache
def _import_providers() -> None:
    for module in pkgutil.iter_modules(providers.__path__, f"{providers.__name__}."):
        importlib.import_module(module.name)
