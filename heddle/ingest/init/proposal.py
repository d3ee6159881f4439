"""From a folder or a database to a written `graph.yaml`."""

import logging
import os
import textwrap
from pathlib import Path

from heddle.ingest.databases.address import is_url, locate, refuse_password
from heddle.ingest.databases.connect import is_database
from heddle.ingest.init import labels, times
from heddle.ingest.init.discover import Discovery
from heddle.ingest.init.draft import Draft, Notes
from heddle.ingest.init.entries import edge_lines, node_lines
from heddle.ingest.init.hindsight import leave_out_later_columns
from heddle.ingest.init.joins import join_tables
from heddle.ingest.init.node_types import find_loose_keys, name_types
from heddle.ingest.init.questions import predict_lines
from heddle.ingest.init.shape import find_edges, settle_shapes
from heddle.ingest.init.yaml_text import escaped, flow
from heddle.runtime.errors import HeddleError

log = logging.getLogger(__name__)


def write_proposal(source: Path | str, output: Path | None = None) -> Path:
    """`source` is a folder, a file, or a database's URL. No file is ever replaced."""
    refuse_password(str(source))
    place = locate(source, Path()) if isinstance(source, str) and is_url(source) else Path(source)
    if isinstance(place, Path) and not place.exists():
        raise HeddleError(f"There is no folder or file {place}.")
    if output is None:
        beside = Path() if isinstance(place, str) else place if place.is_dir() else place.parent
        output = beside / "graph.yaml"
    exists = HeddleError(f"{output} exists already. Remove it, or name another with --output.")
    if os.path.lexists(output):
        raise exists
    output.parent.mkdir(parents=True, exist_ok=True)  # The tables' paths start from it.
    notes = Notes()
    text = _propose(_discover(place, output.parent.resolve(), notes), notes)
    try:
        with output.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise exists from None
    for heading, lines in (("Left out", notes.passed_over), ("Unsure", notes.doubts)):
        for line in dict.fromkeys(lines):
            log.info("%s: %s", heading, escaped(line))
    log.info(
        "Check the file and its `predict`, then: heddle-train data=tables data.path=%s", output
    )
    return output


def _discover(place: Path | str, base: Path, notes: Notes) -> list[Draft]:
    discovery = Discovery(base, notes)
    if isinstance(place, str):
        discovery.database(place)
    elif place.is_dir():
        discovery.folder(place.resolve(), place.resolve())
    elif place.is_file() and is_database(place):
        discovery.database(place.parent.resolve() / place.name)
    else:
        discovery.file(place.parent.resolve() / place.name, place.parent.resolve())
    if not discovery.drafts:
        lines = [f"{place} holds no table that can be read.", *notes.passed_over]
        raise HeddleError("\n".join(map(escaped, lines)))
    return discovery.drafts


def _propose(drafts: list[Draft], notes: Notes) -> str:
    _drop_shared_prefix(drafts)
    for draft in drafts:
        for name, text in draft.doubts:
            notes.doubt(draft, draft.key([name]) if name else None, text)
    labels.mark_labels(drafts)
    graph = [draft for draft in drafts if not draft.holds_labels]
    times.guess_times(graph)
    join_tables(graph, notes)
    find_loose_keys(graph, notes)
    name_types(graph, notes)
    for draft in graph:
        labels.drop_false_triples(draft, notes)
    label_tables = [d for d in drafts if d.holds_labels and labels.join_labels(d, graph, notes)]
    clock = times.find_times(graph, notes)
    graph = settle_shapes(graph, label_tables, notes)
    leave_out_later_columns(graph, notes)
    timed = any(draft.time for draft in graph + label_tables)
    edges = find_edges(graph)
    if not edges:
        notes.doubts.append("found no column that links two rows. Add one under `edges`")
    body = _shared_database(drafts)
    if nodes := [line for draft in graph if draft.id for line in node_lines(draft, notes)]:
        body += ["nodes:", *nodes, ""]
    body += ["edges:", *(line for edge in edges for line in edge_lines(edge, timed, notes)), ""]
    body += predict_lines(graph, label_tables, edges, clock, notes)
    head = [
        "# Proposed by heddle-init. Paths are relative to this file.",
        "# Remove any feature that would not be known when the prediction is needed.",
        *_listed("Left out", notes.passed_over),
        *_listed("Unsure", notes.doubts),
    ]
    return "\n".join([*head, "", *body]) + "\n"


def _drop_shared_prefix(drafts: list[Draft]) -> None:
    """From names such as shop_orders, shop_users and shop_products."""
    parts = [draft.name.partition("_") for draft in drafts]
    if len(parts) > 2 and len({part[0] for part in parts}) == 1 and all(part[2] for part in parts):
        for draft, (_, _, rest) in zip(drafts, parts, strict=True):
            draft.name = rest


def _shared_database(drafts: list[Draft]) -> list[str]:
    """Move `database` to the top, if all tables in a database are in the same one."""
    databases = {draft.reading["database"] for draft in drafts if "database" in draft.reading}
    if len(databases) != 1:
        return []
    for draft in drafts:
        draft.reading.pop("database", None)
    return [f"database: {flow(databases.pop())}", ""]


def _listed(heading: str, items: list[str]) -> list[str]:
    lines = ["#", f"# {heading}:"] if items else []
    for item in dict.fromkeys(items):
        lines += textwrap.wrap(
            escaped(item), 100, initial_indent="# - ", subsequent_indent="#   ",
            break_long_words=False, break_on_hyphens=False,
        )  # fmt: skip
    return lines
