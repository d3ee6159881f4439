"""What a `graph.yaml` says. docs/graph-yaml.md is its reference."""

import codecs
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from heddle.data.tables.section import Section
from heddle.data.tables.yaml_file import load_yaml
from heddle.errors import HeddleError, suggest

FEATURE_TYPES = ("numeric", "category", "date", "text", "tags", "vector")
LABEL_TYPES = ("category", "tags", "numeric")
_FILE_KEYS = (
    "file", "header", "delimiter", "encoding", "quoted", "decimal", "date_order", "date_format",
)  # fmt: skip


@dataclass(frozen=True)
class Source:
    """One table: a file, a glob, or a frame in memory. None leaves a choice to detection."""

    folder: Path
    file: str
    header: bool | None = None
    delimiter: str | None = None
    encoding: str | None = None
    quoted: bool = True
    decimal: str | None = None
    date_order: str | None = None
    date_format: str | None = None
    frame: pa.Table | None = field(default=None, compare=False)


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


@dataclass(frozen=True)
class LabelSpec:
    column: str
    type: str | None = None
    separator: str | None = None
    positive: str | None = None


@dataclass(frozen=True)
class PredictSpec:
    node: str
    label: LabelSpec
    split_column: str | None = None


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


def load_spec(path: Path) -> GraphSpec:
    """`path` is the file, or the folder of a `graph.yaml`."""
    if path.is_dir():
        path = path / "graph.yaml"
    if not path.is_file():
        raise HeddleError(
            f"data.path: there is no file {path}. "
            "`heddle-init FOLDER` writes a graph.yaml for a folder of tables."
        )
    return parse_spec(load_yaml(path), str(path), path.parent)


def parse_spec(value: Any, origin: str, folder: Path) -> GraphSpec:
    root = Section(value, origin, "", ("nodes", "edges", "predict"))
    nodes = {name: _node(named, name, folder) for name, named in root.entries("nodes")}
    edges = {name: _edge(named, name, folder) for name, named in root.entries("edges")}
    if not edges:
        raise root.error("edges", "a graph needs at least one table of edges.")
    named_by_edges = {end.type for edge in edges.values() for end in (edge.src, edge.dst)}
    for name in sorted(named_by_edges - nodes.keys()):
        for other in nodes:
            if name.casefold().rstrip("s") == other.casefold().rstrip("s"):
                raise root.error(
                    "edges", f"the node type '{name}' is not under nodes. Did you mean '{other}'? "
                    "If it is a type of its own, list it there."
                )  # fmt: skip
    for name, node in nodes.items():
        if node.source is None and name not in named_by_edges:
            raise root.error(f"nodes.{name}", "this type has no file, and no edge names it.")
    nodes |= {name: NodeSpec() for name in sorted(named_by_edges - nodes.keys())}
    predict = _predict(root, nodes, edges) if root.has("predict") else None
    return GraphSpec(origin, nodes, edges, predict)


def _source(entry: Section, folder: Path) -> Source:
    frame, value = None, entry.values.get("file")
    if value is None or isinstance(value, str | int | os.PathLike | list | dict):
        file = entry.text("file")
    else:
        frame, file = _as_frame(entry, value), f"the frame of {entry.path}"
    delimiter = entry.optional("delimiter")
    delimiter = {"tab": "\t", "\\t": "\t", "space": " "}.get(delimiter or "", delimiter)
    if delimiter and (len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n\0'):
        raise entry.error("delimiter", "expected one ASCII character, `tab` or `space`.")
    encoding = entry.optional("encoding")
    try:
        "".encode(encoding or "utf-8")
        encoding = encoding and codecs.lookup(encoding).name
    except (LookupError, ValueError):
        raise entry.error("encoding", "unknown. Try utf-8, utf-16 or windows-1252.") from None
    return Source(
        folder,
        file,
        entry.flag("header"),
        delimiter,
        encoding,
        entry.flag("quoted") is not False,
        entry.choice("decimal", (".", ",")),
        entry.choice("date_order", ("day_first", "month_first")),
        entry.optional("date_format"),
        frame,
    )


def _as_frame(entry: Section, value: Any) -> pa.Table:
    try:
        return pa.table(value)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise entry.error("file", f"expected a path or a data frame: {error}") from error


def _node(nodes: Section, name: str, folder: Path) -> NodeSpec:
    if not nodes.has(name):
        return NodeSpec()
    entry = nodes.section(
        name, (*_FILE_KEYS, "id", "features", "duplicates", "embedding", "degrees")
    )
    features = tuple(_feature(named, column, folder) for column, named in entry.entries("features"))
    if entry.is_mapping("embedding"):
        min_degree: int | None = entry.section("embedding", ("min_degree",)).count("min_degree")
    else:
        embedding = entry.flag("embedding")
        min_degree = 0 if (not features if embedding is None else embedding) else None
    has_table = bool(entry.values.keys() - {"embedding", "degrees"})
    return NodeSpec(
        _source(entry, folder) if has_table else None,
        entry.text("id") if has_table else "",
        entry.choice("duplicates", ("error", "first", "last")) or "error",
        features,
        min_degree,
        bool(entry.flag("degrees")),
    )


def _feature(features: Section, column: str, folder: Path) -> FeatureSpec:
    if not features.is_mapping(column):
        features.text(column)
        return FeatureSpec(column, features.choice(column, FEATURE_TYPES) or "")
    entry = features.section(column, ("type", "separator", "file", "invalid"))
    entry.text("type")
    kind = entry.choice("type", FEATURE_TYPES) or ""
    for key, kinds in (
        ("separator", ("tags",)),
        ("file", ("vector",)),
        ("invalid", ("numeric", "date")),
    ):
        if entry.has(key) and kind not in kinds:
            raise entry.error(key, f"this key goes with type {' or '.join(kinds)}.")
    return FeatureSpec(
        column,
        kind,
        entry.optional("separator"),
        folder / entry.text("file") if entry.has("file") else None,
        entry.choice("invalid", ("error", "missing")) == "missing",
    )


def _edge(edges: Section, name: str, folder: Path) -> EdgeSpec:
    entry = edges.section(name, (*_FILE_KEYS, "src", "dst", "symmetric", "relation", "dangling"))
    src, dst = (
        EndSpec(end.text("type"), end.texts("column"), end.optional("separator"))
        for end in (entry.section(key, ("type", "column", "separator")) for key in ("src", "dst"))
    )
    if entry.flag("symmetric") and src.type != dst.type:
        raise entry.error("symmetric", "a symmetric relation needs the same type at both ends.")
    return EdgeSpec(
        _source(entry, folder),
        src,
        dst,
        bool(entry.flag("symmetric")),
        entry.optional("relation"),
        entry.choice("dangling", ("error", "drop", "add")) or "error",
    )


def _predict(root: Section, nodes: dict[str, NodeSpec], edges: dict[str, EdgeSpec]) -> PredictSpec:
    entry = root.section("predict", ("node", "column", "type", "separator", "positive", "split"))
    with_tables = [name for name, node in nodes.items() if node.source]
    name = entry.text("node")
    if name not in with_tables:
        raise entry.error(
            "node", f"'{name}' is not a node type with a file. {suggest(name, with_tables)}"
        )
    label = LabelSpec(
        entry.text("column"),
        entry.choice("type", LABEL_TYPES),
        entry.optional("separator"),
        entry.optional("positive"),
    )
    split = entry.optional("split")
    predict = PredictSpec(name, label, None if split == "random" else split)
    _refuse_label_as_input(root, predict, nodes[name], edges)
    return predict


def _refuse_label_as_input(
    root: Section, predict: PredictSpec, node: NodeSpec, edges: dict[str, EdgeSpec]
) -> None:
    assert node.source is not None
    uses = {f"nodes.{predict.node}.features.{f.column}": [f.column] for f in node.features}
    for name, edge in edges.items():
        if same_table(edge.source, node.source):
            uses[f"edges.{name}"] = [*edge.src.columns, *edge.dst.columns, edge.relation or ""]
    for key, columns in uses.items():
        if fold(predict.label.column) in map(fold, columns):
            raise root.error(
                key,
                f"the column '{predict.label.column}' of {node.source.file} is the label, so the "
                "model would be given the answer. Remove it here, or predict another column.",
            )


def same_table(a: Source, b: Source) -> bool:
    if a.frame is not None or b.frame is not None:
        return a.frame is not None and b.frame is not None and a.frame.equals(b.frame)
    return os.path.normpath(a.folder / a.file) == os.path.normpath(b.folder / b.file)


def fold(name: str) -> str:
    """A column name without what people vary: letter case, and spaces for underscores."""
    return "_".join(name.replace("_", " ").casefold().split())
