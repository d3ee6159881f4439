"""From the contents of a `graph.yaml` to a checked spec."""

import codecs
import os
from pathlib import Path
from typing import Any

import pyarrow as pa

from heddle.data.tables.origin import Source
from heddle.data.tables.parse_predict import parse_predict
from heddle.data.tables.section import Section
from heddle.data.tables.spec import (
    FEATURE_TYPES,
    EdgeSpec,
    EndSpec,
    FeatureSpec,
    GraphSpec,
    NodeSpec,
)
from heddle.data.tables.yaml_file import load_yaml
from heddle.errors import HeddleError

_FILE_KEYS = (
    "file", "header", "delimiter", "encoding", "quoted", "decimal", "date_order", "date_format",
)  # fmt: skip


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
    predict = parse_predict(root, nodes, edges) if root.has("predict") else None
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
        name, (*_FILE_KEYS, "id", "features", "duplicates", "embedding", "degrees", "time")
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
        entry.optional("time"),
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
    entry = edges.section(
        name, (*_FILE_KEYS, "src", "dst", "symmetric", "relation", "dangling", "time", "weight")
    )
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
        entry.optional("time"),
        entry.optional("weight"),
    )
