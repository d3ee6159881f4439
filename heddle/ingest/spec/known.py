"""What a spec's question means for its columns: which are late, and which it may never see.

`describe_known` decides that once. It is stored with the run as the reading `known`, because newer
data may come without `predict`. questions/known.py has the rule itself.
"""

from typing import Any

from heddle.ingest.cells.origin import fold, same_table
from heddle.ingest.spec.spec import (
    AFTER,
    AT_ONCE,
    Condition,
    EdgeSpec,
    FeatureSpec,
    GraphSpec,
    NodeSpec,
    TimeFrom,
    known_column,
)


def describe_known(spec: GraphSpec, task: str) -> dict[str, Any]:
    """
    Returns:
        timed: Whether the examples have times.
        strictly_before: Whether they are edges, which see only what was known before their time.
        label: The column that is the label of an event, and so the history of later ones.
        hidden: By entry, the late columns that no example could ever be shown.
    """
    predict = None if task == "unsupervised" else spec.predict
    links = predict.edges if predict else ()
    if task == "link_prediction":
        predict, links = None, links or tuple(spec.edges)
    node = predict.node if predict else None
    timed = any(map(spec.is_timed, links))
    timed |= bool(predict and node and (predict.forecast or predict.time or spec.nodes[node].time))
    label = None
    if predict and predict.column and spec.asks_events:
        (key,), column = predict.entries, predict.column
        label = {
            "entry": key,
            "column": column,
            "separator": predict.separator,
            "known": AFTER if predict.known in (None, AT_ONCE) else predict.known,
            "listed": any(fold(f.column) == fold(column) for f in spec.entries[key].features),
        }
    own = [f"edges.{name}" for name in own_keys(spec, node)] + [f"nodes.{node}"] if node else []

    def is_hidden(key: str, feature: FeatureSpec) -> bool:
        if key in own and not label and (feature.known == AFTER or not timed):
            return True
        kind, _, name = key.partition(".")
        has_time = spec.is_timed(name) if kind == "edges" else spec.nodes[name].time
        return timed and not (has_time or known_column(feature.known))

    hidden = {
        key: columns
        for key, entry in spec.entries.items()
        if (columns := [f.column for f in entry.features if f.is_late and is_hidden(key, f)])
    }
    strictly_before = bool(links) and not (spec.predict and spec.predict.horizon)
    return {"timed": timed, "strictly_before": strictly_before, "label": label, "hidden": hidden}


def as_known(spec: GraphSpec, readings: dict[str, Any]) -> GraphSpec:
    """The spec without its hidden columns, with the label of an event as a late feature, and with
    `predict.for` on the entry whose columns it names.

    Where the reading `known` is None, every cell is known at its row's time as that is written.
    """
    rule = readings.get("known")
    asked_entry, asked_for = _population(spec, readings)

    def features(key: str, given: tuple[FeatureSpec, ...]) -> list[FeatureSpec]:
        if rule is None:
            return [f.model_copy(update={"known": None}) if f.is_late else f for f in given]
        hidden, label = set(map(fold, rule["hidden"].get(key, ()))), rule["label"]
        kept = {fold(f.column): f for f in given if fold(f.column) not in hidden}
        if label and label["entry"] == key:
            name = fold(label["column"])
            if not (label["listed"] and name in kept):
                kind = readings.get("label", {}).get("type", "category")  # Until it is read.
                kept[name] = FeatureSpec.model_construct(
                    column=label["column"], type=kind, separator=label["separator"]
                )
            kept[name] = kept[name].model_copy(update={"known": label["known"]})
        return list(kept.values())

    def entries(kind: str, group: dict[str, NodeSpec] | dict[str, EdgeSpec]) -> dict[str, Any]:
        return {
            name: entry.model_copy(
                update={
                    "features": tuple(features(f"{kind}.{name}", entry.features)),
                    "asked_for": asked_for if f"{kind}.{name}" == asked_entry else {},
                }
            )
            for name, entry in group.items()
        }

    return spec.model_copy(
        update={"nodes": entries("nodes", spec.nodes), "edges": entries("edges", spec.edges)}
    )


def _population(spec: GraphSpec, readings: dict[str, Any]) -> tuple[str, dict[str, Condition]]:
    """The entry that `predict.for` is about, and its conditions. Newer data may lack `predict`."""
    if spec.predict:
        return spec.predict.asked_entry, spec.predict.asked_for
    keys = readings.get("question", {}).get("predict", {}).get("keys", {})
    if "for" not in keys:
        return "", {}
    entry = f"nodes.{keys['node']}" if "node" in keys else f"edges.{keys['edge'][0]}"
    return entry, {column: Condition.model_validate(rule) for column, rule in keys["for"].items()}


def own_keys(spec: GraphSpec, node_type: str) -> dict[str, int]:
    """The edge tables that are keys in a type's own rows, each with the end (0 or 1) of the row."""
    node, found = spec.nodes[node_type], {}
    for name, edge in spec.edges.items():
        times = None, node.time, TimeFrom.model_construct(node_type=node_type)
        if node.source and same_table(node.source, edge.source) and edge.time in times:
            for side, end in enumerate((edge.src, edge.dst)):
                if end.type == node_type and [*map(fold, end.columns)] == [fold(node.id)]:
                    found[name] = side
    return found
