"""What `predict` must agree on with the rest of a spec, and how a spec could give it away."""

from collections.abc import Iterator

from heddle.ingest.cells.origin import Source, fold, same_table
from heddle.ingest.spec.computed import with_inputs
from heddle.ingest.spec.fields import SpecError
from heddle.ingest.spec.spec import PICKS, EdgeSpec, GraphSpec, PredictSpec, TimeSplit
from heddle.runtime.errors import suggest

_CLASSES = ("type", "positive", "literal_classes")
_ASKING = ("asked_for", "weight", "quantiles")
_LABEL = ("column", "separator", *_CLASSES)
_SPELT = {"source": "file", "asked_for": "for"}
# For each kind of question: the keys that it needs, and the others that it takes beside `split`.
_QUESTIONS = {
    "a forecast": (
        ("node", "forecast", "horizon"),
        ("every", "active_within", "gap", *_ASKING, *_CLASSES),
    ),
    "a table of labels": (
        ("node", "source", "id", "column"),
        (*_LABEL, *_ASKING, "compute", "to", "dangling", "static"),
    ),
    "a table of timed labels": (
        ("node", "source", "id", "column", "time"),
        (*_LABEL, *_ASKING, "compute", "to", "dangling", "horizon", "known"),
    ),
    "a label in a node's own table": (("node", "column"), (*_LABEL, *_ASKING, "known", "static")),
    "a link forecast": (("edges", "horizon"), ("every", "repeats", "gap")),
    "a label on edges": (("edges", "column"), (*_LABEL, *_ASKING, "known", "static")),
    "links without a `horizon`": (("edges",), ("static", "repeats")),
}
_KEYS = {key: None for keys in _QUESTIONS.values() for key in (*keys[0], *keys[1])}


def check_predict(spec: GraphSpec) -> None:
    if (predict := spec.predict) is None:
        return
    if bool(predict.node) == bool(predict.edges):
        raise SpecError("predict", "name either a `node` type or an `edge` table.")
    question = _question(predict)
    needed, taken = _QUESTIONS[question]
    for key in _KEYS:
        shown = f"predict.{_SPELT.get(key, key)}"
        if key in predict.model_fields_set and key not in (*needed, *taken):
            raise SpecError(shown, f"this key does not go with {question}.")
        if key not in predict.model_fields_set and key in needed:
            raise SpecError(shown, "this key needs a value.")
    if predict.node:
        _check_nodes(spec, predict, predict.node)
    else:
        _check_edges(spec, predict)
    _check_asking(spec, predict)


def _check_asking(spec: GraphSpec, predict: PredictSpec) -> None:
    forecast = predict.forecast
    is_two_classes = forecast and (
        forecast.aggregate in ("any", "none") or (forecast.above, forecast.below) != (None, None)
    )
    if forecast and (is_two_classes or forecast.aggregate not in PICKS):
        for key in predict.model_fields_set & set(_CLASSES):
            problem = "in a forecast, this key goes with `first` or `last`, without a threshold."
            raise SpecError(f"predict.{key}", problem)
    if forecast and predict.type == "tags":
        raise SpecError("predict.type", "a forecast gives a `category` or is `numeric`.")
    if predict.quantiles:
        if is_two_classes or predict.positive or predict.type not in (None, "numeric"):
            raise SpecError("predict.quantiles", "this key goes with an amount, and not classes.")
        predict.type = "numeric"
    needs = {"for": predict.asked_for, "weight": forecast and predict.weight}
    for key, given in needs.items():
        if given and not spec.entries[predict.asked_entry].source:
            problem = f"this names columns of {predict.asked_entry}, which needs a `file`."
            raise SpecError(f"predict.{key}", problem)


def _question(predict: PredictSpec) -> str:
    if predict.edges:
        if predict.horizon:
            return "a link forecast"
        labelled = predict.model_fields_set & set(_LABEL)
        return "a label on edges" if labelled else "links without a `horizon`"
    if predict.forecast:
        return "a forecast"
    if predict.source:
        return "a table of timed labels" if predict.time or predict.horizon else "a table of labels"
    return "a label in a node's own table"


def _check_edges(spec: GraphSpec, predict: PredictSpec) -> None:
    if predict.edges == ("all",) and "all" not in spec.edges:
        predict.edges = tuple(spec.edges)
    if predict.column and len(predict.edges) > 1:
        raise SpecError("predict.edge", "a label is a column of one table of edges.")
    for name in predict.edges:
        if (edge := spec.edges.get(name)) is None:
            hint = suggest(name, [*spec.edges, "all"])
            raise SpecError("predict.edge", f"there is no table '{name}'. {hint}")
        for other in copies_of(spec, name):
            if not (edge.where and spec.edges[other].where):  # Else their rows must tell.
                raise second_copy(name, other)
        if predict.column:
            _refuse_label_as_input(spec, predict.column, edge.source, f"edges.{name}")
        if predict.horizon and not spec.is_timed(name):
            raise SpecError("predict.horizon", f"a link forecast needs edges.{name}.time.")
    by_dates = isinstance(predict.split, TimeSplit) and not predict.split.per
    if predict.horizon and predict.split and not by_dates:
        raise SpecError("predict.split", "a link forecast takes `{by: time}`, without `per`.")


def _check_nodes(spec: GraphSpec, predict: PredictSpec, name: str) -> None:
    in_own_table = not (predict.source or predict.forecast)
    known = [other for other, node in spec.nodes.items() if node.source or not in_own_table]
    if name not in known:
        kind = "a node type with a file" if in_own_table else "a node type"
        raise SpecError("predict.node", f"'{name}' is not {kind}. {suggest(name, known)}")
    node, split = spec.nodes[name], predict.split
    if isinstance(split, TimeSplit) and (split.per or not (node.time or predict.recipe)):
        time = f"nodes.{name}.time" if in_own_table else "predict.time"
        raise SpecError("predict.split", f"a split of nodes by time needs {time}, and no `per`.")
    if predict.forecast:
        _check_forecast(spec, predict.forecast.path, name)
        if isinstance(split, str) and split != "random":
            raise SpecError("predict.split", "a forecast has no such column. Use `{by: time}`.")
    source = predict.source or node.source
    if source and predict.column:
        if predict.time or not (node.source and same_table(source, node.source)):
            _refuse_labels_in_the_graph(spec, source)
        _refuse_label_as_input(spec, predict.column, source, f"nodes.{name}")


def _check_forecast(spec: GraphSpec, path: list[str], node_type: str) -> None:
    for of in path:
        touching = [name for name, e in spec.edges.items() if node_type in (e.src.type, e.dst.type)]
        if of not in touching:
            problem = f"'{of}' is not a table of edges that touch a {node_type}."
            raise SpecError("predict.forecast.of", f"{problem} {suggest(of, touching)}")
        src, dst = spec.edges[of].src.type, spec.edges[of].dst.type
        node_type = dst if src == node_type else src
    if not any(map(spec.is_timed, path)):
        problem = f"a forecast needs a `time` on edges.{of}, or on the nodes at its other end."
        raise SpecError("predict.forecast.of", problem)


def copies_of(spec: GraphSpec, name: str) -> Iterator[str]:
    """The other entries that make edges from the same columns of the same table."""

    def ends(edge: EdgeSpec) -> set[str]:
        return set(map(fold, (*edge.src.columns, *edge.dst.columns)))

    named = spec.edges[name]
    for other, edge in spec.edges.items():
        if other != name and ends(edge) == ends(named) and same_table(edge.source, named.source):
            yield other


def second_copy(name: str, other: str) -> SpecError:
    return SpecError(
        f"edges.{other}",
        f"this repeats the rows of edges.{name}, so held-out edges would stay in the graph. "
        "Remove it, since reverses are added for you, or give each its own rows with `where`.",
    )


def _refuse_labels_in_the_graph(spec: GraphSpec, labels: Source) -> None:
    for key, entry in spec.entries.items():
        if entry.source and same_table(entry.source, labels):
            raise SpecError(
                key,
                f"{labels.file} is the table of labels, whose rows are never part of the graph. "
                "Remove this entry, or make the labels from it with `forecast`.",
            )


def _refuse_label_as_input(spec: GraphSpec, label: str, source: Source, predicted: str) -> None:
    """Predicted edges may have their label as relation, weight or feature: an edge is never in the
    graph while it is being predicted. Degrees would count it, though."""
    uses: list[tuple[str, str | None]] = []
    for key, entry in spec.entries.items():
        if key == predicted and isinstance(entry, EdgeSpec):
            counting = [name for name, node in spec.nodes.items() if node.degrees]
            uses += [(f"nodes.{name}.degrees", entry.relation) for name in counting]
        if not (entry.source and same_table(entry.source, source)):
            continue
        if key != predicted:
            uses += [(f"{key}.where", column) for column in entry.where]
        if key != predicted or not isinstance(entry, EdgeSpec):
            uses += [(f"{key}.features.{f.column}", f.column) for f in entry.features]
        if isinstance(entry, EdgeSpec):
            values = [] if key == predicted else [entry.relation, entry.weight]
            uses += [(key, column) for column in (*entry.src.columns, *entry.dst.columns, *values)]
    compute = {
        name: sql
        for e in spec.entries.values()
        if e.source and same_table(e.source, source)
        for name, sql in e.compute.items()
    }
    for key, column in uses:
        if column and fold(label) in with_inputs(column, compute):
            raise SpecError(
                key,
                f"the column '{label}' of {source.file} is the label, so the model would "
                "be given the answer. Remove it here, or predict another column.",
            )
