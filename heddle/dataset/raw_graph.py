"""From a spec to a `RawGraph`, in one pass over its tables."""

from dataclasses import replace

import numpy as np

from heddle.data.dataset import RawGraph
from heddle.data.graph import Edges, Relation
from heddle.features.entry_features import EntryEncoder
from heddle.ingest.read_options import ReadOptions
from heddle.ingest.spec.spec import GraphSpec, NodeSpec
from heddle.ingest.tables import data_warnings
from heddle.ingest.tables.edges import by_relation, read_weights
from heddle.ingest.tables.entries import Entries
from heddle.ingest.tables.joined import Joined
from heddle.ingest.tables.key_parts import refuse_parts_of_one_key
from heddle.questions.audits import is_split_at_random, refuse_overlapping_files
from heddle.questions.known import KnownTimes
from heddle.questions.leak_audit import refuse_leaks
from heddle.questions.question import describe_question, read_question
from heddle.questions.stray_times import refuse_stray_times
from heddle.runtime.errors import Misleading, SuspectDataError


def read_graph(spec: GraphSpec, options: ReadOptions) -> RawGraph:
    entries = Entries(spec, options)
    entries.readings.setdefault("question", describe_question(spec, options.task))
    joined = Joined(entries)
    if not options.accepts_suspect:
        refuse_overlapping_files(joined)
        refuse_stray_times(joined)
    graph = graph_of(joined)
    rule = entries.readings["known"] or {}
    of_times = map(Misleading if rule.get("timed") else str, entries.clock.warnings)
    warnings = [*entries.warnings, *of_times, *data_warnings.placeholder_hubs(joined)]
    if not (entries.trained or options.accepts_suspect):
        if problem := next((line for line in warnings if isinstance(line, Misleading)), None):
            raise SuspectDataError(f"{spec.origin}: {problem}")
        refuse_parts_of_one_key(joined)
        refuse_leaks(joined, graph)
    if not entries.trained:
        warnings += data_warnings.shared_ids(joined)
        if is_split_at_random(joined, graph.target) and not rule.get("static"):
            warnings += data_warnings.random_split_warnings(joined)
    return replace(graph, warnings=tuple(dict.fromkeys(map(str, warnings))))


def graph_of(joined: Joined) -> RawGraph:
    """Without warnings."""
    entries, spec = joined.entries, joined.spec
    edges: dict[Relation, Edges] = {}
    relations: dict[str, tuple[Relation, ...]] = {}
    for name, edge in spec.edges.items():
        table = joined.edge_tables[name]
        by_row: dict[str, np.ndarray] = {}
        if (time := joined.row_times[name]) is not None:
            by_row["time"] = time
        if edge.weight:
            by_row["weight"] = read_weights(table, edge.weight)
        found = by_relation(name, edge, table, joined.edges[name], by_row)
        if edges.keys() & found.keys():
            raise entries.error(f"edges.{name}", "this repeats a relation's name.")
        edges |= found
        relations[name] = tuple(found)

    target, seen = read_question(joined, edges, relations)
    known = KnownTimes(joined)
    target = known.with_label_times(target, edges)
    by_table = {name: {r: edges[r] for r in names} for name, names in relations.items()}
    encoder, symmetric, loops = EntryEncoder(joined, seen), set[Relation](), set[Relation]()
    nodes, edge_tables = {}, {}
    for part in known.parts(by_table):
        entry = spec.entries[part.entry]
        if isinstance(entry, NodeSpec) and not part.known:
            nodes[part.name] = encoder.nodes(part)
            continue
        edges |= part.edges
        edge_tables[part.name] = encoder.edges(part)
        if isinstance(entry, NodeSpec):
            loops.add(next(iter(part.edges)))
        elif entry.symmetric:
            symmetric |= part.edges.keys()
    return RawGraph(
        nodes,
        edges,
        target,
        frozenset(symmetric),
        frozenset(loops),
        encoders=encoder.encoders,
        notes=tuple(dict.fromkeys([*entries.notes, *entries.clock.describe()])),
        edge_tables=edge_tables,
        readings=entries.readings,
        keys=tuple((name, *columns) for name, columns in joined.keys.items()),
        unsafe=known.refusals(relations),
    )
