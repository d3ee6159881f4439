"""Checks that the examples can be learned from the graph, and cannot see their future in it."""

from dataclasses import replace

from heddle.data.dataset import EdgeTarget, Examples, NodeTarget, RawGraph, RawNodes
from heddle.data.graph import Graph
from heddle.ingest.tables.joined import Joined
from heddle.ingest.tables.repeats import overlap
from heddle.runtime.errors import HeddleError, SuspectDataError


def without_future_degrees(
    examples: Examples | None, raw: RawGraph, warnings: list[str]
) -> dict[str, RawNodes]:
    """The nodes. Degrees count the edges of all times, so timed examples must not read them."""
    nodes = raw.nodes
    if examples is None or examples.time is None:
        return nodes
    counting = [name for name, n in nodes.items() if n.degrees or n.embedding_min_degree]
    if counting and examples.node_type is not None:
        raise HeddleError(
            f"nodes.{counting[0]}: `degrees` and `min_degree` count a node's edges of all times, "
            f"which would show a timed {examples.node_type} its future. Remove them. "
            "model.history=true gives exact counts as of each example's time."
        )
    counted = sorted(name for name in nodes if nodes[name].degrees)
    if not counted or raw.readings.get("keeps_degrees"):
        return nodes
    warnings.append(
        f"`degrees` of {', '.join(counted)} is left out, since it would show a training edge its "
        "future. model.history=true gives exact counts as of each edge's time."
    )
    return nodes | {name: replace(nodes[name], degrees=False) for name in counted}


def refuse_labels_alike(examples: Examples | None) -> None:
    """Nothing can be learned from them, and a model that repeats them would seem perfect."""
    if not (examples and (labels := examples.labels)):
        return
    cells = labels.values[examples.rows["train"]]
    if len(cells) and (cells == cells[0]).all():
        if labels.has_tags:
            label = str([labels.classes[at] for at in cells[0].nonzero()[:, 0]])
        else:
            label = f"'{labels.classes[cells[0]]}'" if labels.classes else f"{cells[0]:g}"
        raise HeddleError(
            f"All {len(cells):,} training rows have the label {label}, so there is nothing to "
            "learn. Check the label's column and the split, or a forecast's `horizon` and `where`."
        )


def refuse_overlapping_files(joined: Joined) -> None:
    """Their rows would count twice. A table of nodes has refused repeated ids already."""
    for name, table in joined.edge_tables.items():
        if joined.spec.edges[name].unique is None and (
            found := overlap(table, joined.row_times[name])
        ):
            key = f"`unique: {found.id_column or '[COLUMN, ...]'}` under edges.{name}"
            raise SuspectDataError(
                f"{table.place(found.row)} repeats {table.place(found.first_row)}. These files "
                f"share {found.count:,} rows, which would count twice. To count each once, add "
                f"{key}, with the columns that tell rows apart. If the repeats are real, add "
                "`unique: false`."
            )


def isolated_nodes(examples: Examples, graph: Graph) -> list[str]:
    if examples.node_type is None:
        return []
    labelled = examples.nodes[0, examples.split > 0].unique()
    isolated = int((graph.in_degree(labelled) == 0).sum())
    if 2 * isolated <= len(labelled):
        return []
    return [
        f"{isolated:,} of the {len(labelled):,} labelled {examples.node_type} nodes have no edge, "
        "so the graph says nothing about them. Check that the edges name this node type, and that "
        "they spell its ids as its own table does."
    ]


def ignored_times(examples: Examples, warnings: list[str]) -> list[str]:
    """A warning of a random split of timed data, unless the reader has given one of its own."""
    at_one_time = examples.time is not None and len(examples.time.unique()) == 1
    told = any(warning.startswith("The split is random") for warning in warnings)
    if not examples.split_at_random or at_one_time or told:
        return []
    return [
        "The split is random although the graph has times, so the model may see what came after "
        "the rows that it is tested on, and the scores may be too good. If those rows have times, "
        "give them too, and split by time."
    ]


def is_split_at_random(joined: Joined, target: NodeTarget | EdgeTarget | None) -> bool:
    """Whether the split is or will be random. That of edges is only made later."""
    spec, predict = joined.spec, joined.entries.predict
    if isinstance(target, NodeTarget) and target.time is not None:
        return target.split_at_random and bool(target.time.max() > target.time.min())
    if predict and isinstance(target, EdgeTarget):
        names = predict.edges if target.rule.by in ("auto", "random") else ()
    elif joined.entries.options.task == "link_prediction":  # It takes all edges.
        names = tuple(spec.edges)
    else:
        return isinstance(target, NodeTarget) and target.split_at_random
    return bool(names) and not any(spec.is_timed(name) for name in names)
