"""From the contents of a `graph.yaml` to a checked spec."""

import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from heddle.ingest.cells.origin import fold
from heddle.ingest.spec.check_predict import check_predict
from heddle.ingest.spec.computed import settle_known, share_computed
from heddle.ingest.spec.fields import SpecError, explain, parts_of
from heddle.ingest.spec.spec import (
    EdgeSpec,
    EndSpec,
    FeatureSpec,
    GraphSpec,
    NodeSpec,
    PredictSpec,
    TimeFrom,
)
from heddle.ingest.spec.table_spec import TableSpec
from heddle.ingest.spec.yaml_file import load_yaml
from heddle.runtime.errors import HeddleError, suggest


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
    try:
        spec = GraphSpec.model_validate(value)
        spec.origin = origin
        _locate_tables(spec, folder)
        _add_types_of_edges(spec)
        _check_inherited_times(spec)
        share_computed(spec)
        check_predict(spec)
        settle_known(spec)
        _check_keys(spec)
    except (ValidationError, SpecError) as error:
        raise explain(origin, error) from None  # The error itself may show a database's URL.
    return spec


def _locate_tables(spec: GraphSpec, folder: Path) -> None:
    for key, entry in spec.entries.items():
        if isinstance(entry, EdgeSpec) or _needs_a_table(entry):
            entry.source = entry.locate(key, folder, spec.database)
            if isinstance(entry, NodeSpec) and not entry.id:
                raise SpecError(f"{key}.id", "this key needs a value.")
        for feature in entry.features:
            feature.file = feature.file and folder / feature.file
            _locate_model(feature, f"{key}.features.{feature.column}", folder)
    if spec.predict and spec.predict.model_fields_set & TableSpec.model_fields.keys():
        spec.predict.source = spec.predict.locate("predict", folder, spec.database)


def _locate_model(feature: FeatureSpec, key: str, folder: Path) -> None:
    """A text model is a folder if there is one of its name, and otherwise the hub's."""
    if not feature.model:
        return
    path = folder / Path(feature.model).expanduser()
    if path.is_dir() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", feature.model):
        feature.folder = path.absolute()
    if feature.folder and feature.revision:
        raise SpecError(f"{key}.revision", "this key goes with a model of the hub, not a folder.")


def _needs_a_table(node: NodeSpec) -> bool:
    return bool(node.model_fields_set - {"embedding", "degrees", "time"} or node.time_column)


def _add_types_of_edges(spec: GraphSpec) -> None:
    if not spec.edges:
        raise SpecError("edges", "a graph needs at least one table of edges.")
    named_by_edges = {end.type for edge in spec.edges.values() for end in (edge.src, edge.dst)}
    unlisted = sorted(named_by_edges - spec.nodes.keys())
    alike = {name.casefold().rstrip("s"): name for name in spec.nodes}
    for name in unlisted:
        if other := alike.get(name.casefold().rstrip("s")):
            raise SpecError(
                "edges", f"the node type '{name}' is not under nodes. Did you mean '{other}'? "
                "If it is a type of its own, list it there."
            )  # fmt: skip
    for name, node in spec.nodes.items():
        if node.source is None and name not in named_by_edges:
            raise SpecError(f"nodes.{name}", "this type has no file, and no edge names it.")
    spec.nodes |= {name: NodeSpec() for name in unlisted}


def _check_keys(spec: GraphSpec) -> None:
    """The keys to one type must have as many columns as what they point to."""
    uses: list[tuple[str, str, tuple[str, ...], EndSpec | PredictSpec]] = [
        (f"edges.{name}.{side}", end.type, end.columns, end)
        for name, edge in spec.edges.items()
        for side, end in (("src", edge.src), ("dst", edge.dst))
    ]
    if (predict := spec.predict) and predict.node and predict.id:
        uses.append(("predict", predict.node, (predict.id,), predict))
    keyed = {name: columns[0] for _, name, columns, _ in uses if len(parts_of(columns[0])) > 1}
    for key, name, columns, end in uses:
        node = spec.nodes[name]
        if end.to and not node.source:
            raise SpecError(f"{key}.to", f"this is a column of nodes.{name}, which needs a `file`.")
        if end.to and fold(end.to) == fold(node.id):
            end.to = None
        if end.to and end.to not in node.unique_columns:
            node.unique_columns += (end.to,)
        given, target = parts_of(columns[0]), parts_of(end.to or node.id or keyed.get(name, ""))
        if len(columns) == len(target) > 1:
            raise SpecError(
                f"{key}.column",
                "each of these would hold an id of its own. To make one id of them, write "
                f"`key: [{', '.join(columns)}]`.",
            )
        if len(given) != len(target) and (len(given) > 1 or end.to):
            raise SpecError(
                key,
                f"the key ({', '.join(given)}) must have as many columns as the {name}'s "
                f"({', '.join(target)}), in the same order. To point to others, name them in `to`.",
            )
        ours, theirs = [*map(fold, given)], [*map(fold, target)]
        if ours != theirs and sorted(ours) == sorted(theirs) and not end.to:
            raise SpecError(key, f"put the key's columns in the order {', '.join(target)}.")


def _check_inherited_times(spec: GraphSpec) -> None:
    timed = [name for name, node in spec.nodes.items() if node.time]
    for key, entry in spec.entries.items():
        time, passed = entry.time, set()
        while isinstance(time, TimeFrom):
            if (name := time.node_type) not in timed:
                problem = f"'{name}' is not a node type with a `time`. {suggest(name, timed)}"
                raise SpecError(f"{key}.time.from", problem)
            if name in passed:
                problem = f"the times go round in a circle. Give nodes.{name} a column of times."
                raise SpecError(f"{key}.time.from", problem)
            passed.add(name)
            time = spec.nodes[name].time
