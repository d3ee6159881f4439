"""What a `graph.yaml` says. docs/graph-yaml.md is its reference."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    TypeAdapter,
    model_validator,
)

from heddle.ingest.cells.clock import Clock
from heddle.ingest.cells.expressions import parse
from heddle.ingest.cells.months import Months
from heddle.ingest.cells.origin import SPLIT_COLUMN, Source, fold
from heddle.ingest.spec.fields import (
    Count,
    Flag,
    Id,
    Masks,
    Name,
    Number,
    Section,
    SpecError,
    Text,
    Texts,
    choose,
    listed,
    one_of,
    parts_of,
    text,
)
from heddle.ingest.spec.table_spec import SPLIT_NAMES, TableSpec
from heddle.runtime.errors import HeddleError

FEATURE_TYPES = ("numeric", "category", "date", "text", "tags", "vector")
LABEL_TYPES = ("category", "tags", "numeric")
PICKS = ("first", "last")  # The aggregates that give one event's own cell, which may be a class.
OF_A_COLUMN = ("sum", "mean", "min", "max", "count_distinct", *PICKS)
MAX_QUANTILES = 19
AT_ONCE, AFTER = "at_once", "after"


def _known(value: Any) -> str:
    word = re.sub(r"[ -]", "_", (given := text(value).strip()).lower())
    return word if word in (AT_ONCE, AFTER) else given


# From when a row's cell is known: `at_once`, `after`, a column of times, or a delay such as `2d`.
Known = Annotated[str, BeforeValidator(_known)]


def known_column(known: str | None) -> str | None:
    """The column of times that a `known` names, if it names one."""
    is_delay = re.fullmatch(r"[+-]?[\d.]+(e[+-]?\d+)?\s*[a-z]{0,7}", (known or "").lower())
    return None if is_delay or known in (AT_ONCE, AFTER) else known


class FeatureSpec(Section):
    column: str = Field(default="", exclude=True)
    type: Annotated[str, one_of(*FEATURE_TYPES)]
    separator: Text | None = None
    file: Annotated[Path | None, BeforeValidator(text)] = None
    invalid: Annotated[str | None, one_of("error", "missing")] = None
    model: Text | None = None
    revision: Text | None = None
    known: Known | None = None  # None is `at_once`, except that nobody has vouched for it.
    folder: Path | None = Field(default=None, exclude=True)  # Where `model` names one.

    @classmethod
    def spelt_out(cls, value: Any) -> Any:
        return value if isinstance(value, Mapping) else {"type": choose(value, FEATURE_TYPES)}

    @model_validator(mode="after")
    def _keys_suit_the_type(self) -> Self:
        suited = {"separator": ["tags"], "file": ["vector"], "invalid": ["numeric", "date"]}
        for key, kinds in (suited | {"model": ["text"]}).items():
            if getattr(self, key) and self.type not in kinds:
                raise SpecError(key, f"this key goes with type {' or '.join(kinds)}.")
        if self.revision and not self.model:
            raise SpecError("revision", "this key goes with the `model` of a text.")
        return self

    @property
    def is_late(self) -> bool:
        return self.known not in (None, AT_ONCE)


class Condition(Section):
    """What `where` asks of one column. All its parts must hold. None is an empty cell."""

    among: tuple[Text | None, ...] = Field(default=(), alias="is")
    above: Text | None = None
    below: Text | None = None
    unlike: "Condition | None" = Field(default=None, alias="not")

    @classmethod
    def spelt_out(cls, value: Any) -> Any:
        given = value if isinstance(value, Mapping) else {"is": value}
        if not given or None in (given.get("above", 0), given.get("below", 0)):
            raise ValueError("expected a value, a list, or `above`, `below` or `not` with a value.")
        return {
            key: [None if v == "" else v for v in listed(item)]
            if str(key).strip().lower() in ("is", "not") and not isinstance(item, Mapping)
            else item
            for key, item in given.items()
        }


class TimeFrom(Section):
    node_type: Text = Field(alias="from")


class _Embedding(Section):
    min_degree: Count


_FEATURES, _FLAG = TypeAdapter(dict[Name, FeatureSpec]), TypeAdapter(Flag)


def _features(value: Any) -> tuple[FeatureSpec, ...]:
    named = _FEATURES.validate_python(value)
    return tuple(spec.model_copy(update={"column": column}) for column, spec in named.items())


def _time(value: Any) -> str | TimeFrom:
    return TimeFrom.model_validate(value) if isinstance(value, Mapping) else text(value)


def _min_degree(value: Any) -> int | None:
    if isinstance(value, Mapping):
        return _Embedding.model_validate(value).min_degree
    return 0 if _FLAG.validate_python(value) else None


def _unique(value: Any) -> tuple[str, ...]:
    return () if str(value).lower() == "false" else tuple(map(text, listed(value)))


def _sql(value: Any) -> str:
    parse(sql := text(value).strip())
    return sql


def _folded(compute: dict[str, str]) -> dict[str, str]:
    if len(folded := {fold(name): sql for name, sql in compute.items()}) < len(compute):
        raise ValueError("two names differ only in letter case or spaces. Rename one.")
    return folded


# The SQL of each computed column, under its folded name.
Computed = Annotated[dict[Name, Annotated[str, PlainValidator(_sql)]], AfterValidator(_folded)]


class EntrySpec(TableSpec):
    """What nodes and edges share."""

    compute: Computed = Field(default_factory=dict)
    features: Annotated[tuple[FeatureSpec, ...], PlainValidator(_features)] = ()
    time: Annotated[str | TimeFrom | None, PlainValidator(_time)] = None
    time_of_day: Text | None = None
    # Rows that repeat these columns count once. Without columns, all repeats are real.
    unique: Annotated[tuple[str, ...] | None, PlainValidator(_unique)] = None
    where: dict[Name, Condition] = Field(default_factory=dict)
    asked_for: dict[Name, Condition] = Field(default_factory=dict, exclude=True)  # `predict.for`

    @model_validator(mode="after")
    def _the_hour_has_a_day(self) -> Self:
        if self.time_of_day and not self.time_column:
            raise SpecError("time_of_day", "this goes with a `time` that names a column of dates.")
        return self

    @property
    def time_column(self) -> str | None:
        return self.time if isinstance(self.time, str) else None


class NodeSpec(EntrySpec):
    """Without a `source`, the type takes its ids from the edges."""

    source: Source | None = Field(default=None, exclude=True, repr=False)
    id: Id = ""
    duplicates: Annotated[str, one_of("error", "first", "last")] = "error"
    embedding: Annotated[int | Literal["auto"] | None, PlainValidator(_min_degree)] = "auto"
    degrees: Flag = False
    unique_columns: tuple[str, ...] = Field(default=(), exclude=True)  # Those that keys point `to`.

    @classmethod
    def spelt_out(cls, value: Any) -> Any:
        return {} if value is None else value

    def embedding_min_degree(self, forecast: bool) -> int | None:
        """A forecast learns no embedding unless it is told to: ids do not carry into the future."""
        if self.embedding != "auto":
            return self.embedding
        return None if self.features or forecast else 0


class EndSpec(Section):
    type: Text
    columns: Texts = Field(default=(), alias="column")  # Each holds ids of its own.
    key: Id | None = None  # Columns that make one id together. It becomes the one of `columns`.
    to: Id | None = None  # The unique column of the type's table that is meant, if not its id.
    separator: Text | None = None

    @model_validator(mode="after")
    def _column_or_key(self) -> Self:
        if self.key and self.columns:
            raise SpecError("key", "give either this or `column`.")
        if not (self.key or self.columns):
            raise SpecError("column", "this key needs a value.")
        if self.key and self.separator and len(parts_of(self.key)) > 1:
            raise SpecError("separator", "this key does not go with a `key` of several columns.")
        self.columns = (self.key,) if self.key else self.columns
        return self


class EdgeSpec(EntrySpec):
    source: Source = Field(default=Source(Path(), ""), exclude=True, repr=False)
    src: EndSpec
    dst: EndSpec
    symmetric: Flag = False
    relation: Text | None = None
    dangling: Annotated[str, one_of("error", "drop", "add")] = "error"
    weight: Text | None = None
    explode: Texts = ()  # Columns of lists. Their items make a row each.
    separator: Text | None = None  # Of those lists.
    static: Flag = False  # The rows have no time, and never change.

    @model_validator(mode="after")
    def _static_or_timed(self) -> Self:
        if self.static and self.time:
            raise SpecError("static", "a table with a `time` is not static. Remove one of the two.")
        return self

    @model_validator(mode="after")
    def _separator_of_lists(self) -> Self:
        if self.separator and not self.explode:
            raise SpecError("separator", "this key goes with `explode`, or under `src` or `dst`.")
        return self

    @model_validator(mode="after")
    def _symmetric_ends(self) -> Self:
        if self.symmetric and self.src.type != self.dst.type:
            raise SpecError("symmetric", "a symmetric relation needs the same type at both ends.")
        return self


class TimeSplit(Section):
    by: Annotated[str, one_of("time")]
    per: Annotated[str | None, one_of("src")] = None
    valid: Text | None = None
    test: Text | None = None

    @model_validator(mode="after")
    def _per_or_dates(self) -> Self:
        if self.per and (self.valid or self.test):
            raise SpecError("per", "give either this or the dates.")
        return self


def _split(value: Any) -> str | TimeSplit:
    if isinstance(value, Mapping) and any(str(key).lower().startswith("train") for key in value):
        masks = Masks.of(map(text, value.values()))
        masks.splits = tuple(choose(split, SPLIT_NAMES) for split in value)
        return masks
    return TimeSplit.model_validate(value) if isinstance(value, Mapping) else text(value)


def _path(value: Any) -> str | list[str]:
    names = [text(name) for name in listed(value)]
    return names if len(names) > 1 else names[0]


def _gap(value: Any) -> str | None:
    if re.fullmatch(r"(0+\.?0*|\.0+)\s*[a-z]*", gap := text(value).strip()):
        return None
    try:
        Clock().duration(gap)
    except HeddleError as error:
        raise ValueError(str(error)) from None
    return gap


def _quantiles(levels: tuple[float, ...]) -> tuple[float, ...]:
    if not all(0 < level < 1 for level in levels):
        raise ValueError("expected numbers strictly between 0 and 1, such as [0.1, 0.9].")
    if len(set(levels)) < len(levels) or len(levels) > MAX_QUANTILES:
        raise ValueError(f"expected up to {MAX_QUANTILES} levels, each of them once.")
    return tuple(sorted(levels))


class ForecastSpec(Section):
    of: Annotated[str | list[str], PlainValidator(_path)]
    aggregate: Annotated[str, one_of("any", "none", "count", *OF_A_COLUMN)]
    column: Text | None = None
    where: dict[Name, Condition] = Field(default_factory=dict)
    above: Number | None = None
    below: Number | None = None

    @model_validator(mode="after")
    def _keys_suit_the_aggregate(self) -> Self:
        if (self.aggregate in OF_A_COLUMN) != bool(self.column):
            raise SpecError("column", f"{', '.join(OF_A_COLUMN)} need this key, and no others do.")
        if self.aggregate in ("any", "none") and (self.above, self.below) != (None, None):
            raise ValueError("`above` and `below` go with an amount, such as a count or a sum.")
        return self

    @property
    def path(self) -> list[str]:
        """The edge tables, from the node that is asked about on."""
        return listed(self.of)


class PredictSpec(TableSpec):
    """The label of a `node` type, or the `edges` of some tables, with a label or not."""

    source: Source | None = Field(default=None, exclude=True, repr=False)  # A table of labels.
    node: Text | None = None
    edges: Texts = Field(default=(), alias="edge")
    column: Text | None = None
    type: Annotated[str | None, one_of(*LABEL_TYPES)] = None
    separator: Text | None = None
    positive: Text | None = None
    literal_classes: Flag = False  # `NA` is a class, and `Yes` is another than `yes`.
    split: Annotated[str | TimeSplit | None, PlainValidator(_split)] = None
    id: Id | None = None
    to: Id | None = None
    time: Text | None = None
    dangling: Annotated[str, one_of("error", "drop")] = "error"
    forecast: ForecastSpec | None = None
    horizon: Text | None = None
    every: Text | None = None
    active_within: Text | None = None
    repeats: Flag = False
    known: Known | None = None  # Of the label. None is `after`.
    static: Flag = False  # The label has no time, and never changes.
    compute: Computed = Field(default_factory=dict)  # Of a table of labels.
    asked_for: dict[Name, Condition] = Field(default_factory=dict, alias="for")
    gap: Annotated[str | None, PlainValidator(_gap)] = None
    weight: Text | None = None
    quantiles: Annotated[
        tuple[Number, ...], BeforeValidator(listed), AfterValidator(_quantiles)
    ] = ()

    @model_validator(mode="after")
    def _gap_suits_the_horizon(self) -> Self:
        with suppress(HeddleError):  # The horizon is checked once the times are known.
            if self.gap and self.horizon:
                gap, horizon = map(Clock().duration, (self.gap, self.horizon))
                if isinstance(gap, Months) and not isinstance(horizon, Months):
                    raise SpecError(
                        "gap", "months go with a `horizon` in months. Write it in days."
                    )
        return self

    @property
    def asked_entry(self) -> str:
        """The key of the entry whose columns `for` names."""
        return f"nodes.{self.node}" if self.node else f"edges.{self.edges[0]}"

    @property
    def weighted_entry(self) -> str:
        """The key of the entry that has the column `weight`."""
        return "predict" if self.source else self.asked_entry

    @property
    def recipe(self) -> str | None:
        if self.edges:
            return "link_forecast" if self.horizon else None
        return "forecast" if self.forecast or self.time else None

    @property
    def entries(self) -> list[str]:
        """The keys of the entries whose rows have the labels or the split."""
        if self.source or self.forecast:
            return ["predict"]
        return [f"edges.{name}" for name in self.edges] or [f"nodes.{self.node}"]

    def split_column(self, source: Source) -> str | None:
        """The column of the labelled table that holds each row's split, if one does."""
        if (
            self.split is None
            and any(split for _, split in source.parts)
            and self.recipe != "link_forecast"
        ):
            return SPLIT_COLUMN
        return self.split if isinstance(self.split, str) and self.split != "random" else None


class GraphSpec(Section):
    origin: str = Field(default="", exclude=True)
    database: Text | None = Field(default=None, repr=False)
    nodes: dict[Name, NodeSpec] = Field(default_factory=dict)
    edges: dict[Name, EdgeSpec] = Field(default_factory=dict)
    predict: PredictSpec | None = None

    @property
    def entries(self) -> dict[str, NodeSpec | EdgeSpec]:
        """By their keys, such as `nodes.movie`."""
        nodes = {f"nodes.{name}": node for name, node in self.nodes.items()}
        return {**nodes, **{f"edges.{name}": edge for name, edge in self.edges.items()}}

    @property
    def sources(self) -> list[Source]:
        """Those of the graph, which a table of labels is not part of."""
        return list(dict.fromkeys(entry.source for entry in self.entries.values() if entry.source))

    @property
    def asks_events(self) -> bool:
        """Whether each row of a table with times is asked about, at its own time."""
        predict = self.predict
        if not (predict and predict.column) or predict.source or predict.static:
            return False
        return bool(
            self.nodes[predict.node].time if predict.node else self.is_timed(predict.edges[0])
        )

    @property
    def recipe(self) -> str | None:
        """The defaults that suit the question. Events need a split with one clock for all."""
        if not self.predict:
            return None
        if (edges := self.predict.edges) and not (self.predict.column or self.predict.horizon):
            return "links" if any(map(self.is_timed, edges)) else None
        split = self.predict.split
        rolls = self.asks_events and not (isinstance(split, TimeSplit) and split.per)
        return "event" if rolls else self.predict.recipe

    def steps(self, forecast: ForecastSpec, start: str) -> Iterator[tuple[str, str, str]]:
        """Each edge table of a forecast's path, with the types that it leads from and to."""
        for name in forecast.path:
            edge = self.edges[name]
            end = (edge.dst if edge.src.type == start else edge.src).type
            yield name, start, end
            start = end

    def is_timed(self, table: str) -> bool:
        """Whether a table's edges have times, of their own or from their ends."""
        edge = self.edges[table]
        return bool(edge.time or self.nodes[edge.src.type].time or self.nodes[edge.dst.type].time)
