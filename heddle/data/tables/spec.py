"""What a `graph.yaml` says. docs/graph-yaml.md is its reference."""

from dataclasses import dataclass
from pathlib import Path

from heddle.data.tables.origin import Source

FEATURE_TYPES = ("numeric", "category", "date", "text", "tags", "vector")
LABEL_TYPES = ("category", "tags", "numeric")


@dataclass(frozen=True)
class FeatureSpec:
    column: str
    type: str
    separator: str | None = None
    file: Path | None = None
    invalid_is_missing: bool = False


@dataclass(frozen=True)
class NodeSpec:
    """Without a `source`, the type takes its ids from the edges."""

    source: Source | None = None
    id: str = ""
    duplicates: str = "error"
    features: tuple[FeatureSpec, ...] = ()
    embedding_min_degree: int | None = 0
    degrees: bool = False
    time: str | None = None


@dataclass(frozen=True)
class EndSpec:
    type: str
    columns: tuple[str, ...]
    separator: str | None = None


@dataclass(frozen=True)
class EdgeSpec:
    source: Source
    src: EndSpec
    dst: EndSpec
    symmetric: bool = False
    relation: str | None = None
    dangling: str = "error"
    time: str | None = None
    weight: str | None = None


@dataclass(frozen=True)
class LabelSpec:
    column: str
    type: str | None = None
    separator: str | None = None
    positive: str | None = None


@dataclass(frozen=True)
class SplitSpec:
    by: str = "auto"  # random, time or given, where the spec says.
    column: str | None = None
    per_source: bool = False
    valid: str | None = None
    test: str | None = None


@dataclass(frozen=True)
class PredictSpec:
    """Either the label of a `node` type, or the `edges` of some tables, with a label or not."""

    node: str | None
    edges: tuple[str, ...]
    label: LabelSpec | None
    split: SplitSpec

    @property
    def columns(self) -> list[str]:
        return [*([self.label.column] if self.label else []), *filter(None, [self.split.column])]


@dataclass(frozen=True)
class GraphSpec:
    origin: str
    nodes: dict[str, NodeSpec]
    edges: dict[str, EdgeSpec]
    predict: PredictSpec | None

    @property
    def sources(self) -> list[Source]:
        entries: list[NodeSpec | EdgeSpec] = [*self.nodes.values(), *self.edges.values()]
        return list(dict.fromkeys(entry.source for entry in entries if entry.source))
