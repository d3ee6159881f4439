"""The `predict` entry of a spec, and the ways in which a spec could give its answer away."""

from heddle.data.tables.origin import Source, fold, same_table
from heddle.data.tables.section import Section
from heddle.data.tables.spec import (
    LABEL_TYPES,
    EdgeSpec,
    LabelSpec,
    NodeSpec,
    PredictSpec,
    SplitSpec,
)
from heddle.errors import suggest

_LABEL_KEYS = ("column", "type", "separator", "positive")


def parse_predict(
    root: Section, nodes: dict[str, NodeSpec], edges: dict[str, EdgeSpec]
) -> PredictSpec:
    entry = root.section("predict", ("node", "edge", "split", *_LABEL_KEYS))
    if entry.has("node") == entry.has("edge"):
        raise entry.error(None, "name either a `node` type or an `edge` table.")
    label = None
    if entry.has("node") or any(map(entry.has, _LABEL_KEYS)):
        label = LabelSpec(
            entry.text("column"),
            entry.choice("type", LABEL_TYPES),
            entry.optional("separator"),
            entry.optional("positive"),
        )
    split = _split(entry)
    if entry.has("edge"):
        names = _edge_names(entry, edges)
        if label and len(names) > 1:
            raise entry.error("edge", "a label is a column of one table of edges.")
        for name in names:
            _refuse_second_copy(root, name, edges)
            if label:
                _refuse_label_as_input(root, label, edges[name].source, nodes, edges, name)
        return PredictSpec(None, names, label, split)

    name, with_tables = entry.text("node"), [name for name, node in nodes.items() if node.source]
    source = nodes[name].source if name in nodes else None
    if source is None or label is None:
        raise entry.error(
            "node", f"'{name}' is not a node type with a file. {suggest(name, with_tables)}"
        )
    if split.by == "time" and (split.per_source or not nodes[name].time):
        raise entry.error(
            "split", f"a split of nodes by time needs nodes.{name}.time, and no `per`."
        )
    _refuse_label_as_input(root, label, source, nodes, edges, None)
    return PredictSpec(name, (), label, split)


def _edge_names(entry: Section, edges: dict[str, EdgeSpec]) -> tuple[str, ...]:
    names = entry.texts("edge")
    if names == ("all",) and "all" not in edges:
        return tuple(edges)
    for name in set(names) - edges.keys():
        raise entry.error("edge", f"there is no table '{name}'. {suggest(name, [*edges, 'all'])}")
    return names


def _split(entry: Section) -> SplitSpec:
    if not entry.is_mapping("split"):
        column = entry.optional("split")
        return (
            SplitSpec(column or "auto")
            if column in (None, "random")
            else SplitSpec("given", column)
        )
    split = entry.section("split", ("by", "per", "valid", "test"))
    split.text("by")
    split.choice("by", ("time",))
    if split.has("per") and (split.has("valid") or split.has("test")):
        raise split.error("per", "give either this or the dates.")
    per_source = split.choice("per", ("src",)) is not None
    return SplitSpec("time", None, per_source, split.optional("valid"), split.optional("test"))


def _refuse_second_copy(root: Section, name: str, edges: dict[str, EdgeSpec]) -> None:
    def ends(edge: EdgeSpec) -> set[str]:
        return set(map(fold, (*edge.src.columns, *edge.dst.columns)))

    for other, edge in edges.items():
        if (
            other != name
            and same_table(edge.source, edges[name].source)
            and ends(edge) == ends(edges[name])
        ):
            raise root.error(
                f"edges.{other}",
                f"this repeats the rows of edges.{name}, so held-out edges would stay in the "
                "graph. Remove it: reverses are added for you.",
            )


def _refuse_label_as_input(
    root: Section,
    label: LabelSpec,
    source: Source,
    nodes: dict[str, NodeSpec],
    edges: dict[str, EdgeSpec],
    predicted: str | None,
) -> None:
    """The `predicted` edges may have their label as relation or weight: an edge is never in the
    graph while it is being predicted. Degrees would count it, though."""
    uses: dict[str, list[str | None]] = {}
    for name, node in nodes.items():
        if node.source and same_table(node.source, source):
            uses |= {f"nodes.{name}.features.{f.column}": [f.column] for f in node.features}
        if predicted and node.degrees:
            uses[f"nodes.{name}.degrees"] = [edges[predicted].relation]
    for name, edge in edges.items():
        if same_table(edge.source, source):
            values = [] if name == predicted else [edge.relation, edge.weight]
            uses[f"edges.{name}"] = [*edge.src.columns, *edge.dst.columns, *values]
    for key, columns in uses.items():
        if fold(label.column) in (fold(column or "") for column in columns):
            raise root.error(
                key,
                f"the column '{label.column}' of {source.file} is the label, so the model would "
                "be given the answer. Remove it here, or predict another column.",
            )
