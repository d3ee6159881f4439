"""The graph.yaml that a run folder keeps, for someone who has only the folder and the tables."""

from pathlib import Path

from heddle.dataset.readers.tables import TablesReader
from heddle.dataset.schema import GraphSchema
from heddle.engine.checkpoint import GRAPH
from heddle.ingest.databases.address import is_url, refuse_password
from heddle.ingest.databases.connect import is_database
from heddle.ingest.spec.parse import load_spec
from heddle.ingest.spec.relocate import relocated
from heddle.ingest.tables.entries import entry_columns
from heddle.runtime.errors import HeddleError
from heddle.runtime.files import absolute_with_links


def stored_graph(run_dir: Path, named: str | None, trained: str | None) -> TablesReader | None:
    """The run's own graph.yaml, on the tables in the folder or database that is `named`.

    None if another graph.yaml is there to be read: the one named, or else that of training.
    """
    if named and is_url(named):
        refuse_password(named)
    place, stored = Path(named or trained or "").expanduser(), run_dir / GRAPH
    if not stored.is_file() or (place / GRAPH).is_file():
        return None
    if place.is_file() and not (named and _is_database(place)):
        return None
    if not named:
        raise HeddleError(f"The graph of training, {trained}, is not here. {_needs(stored)}")
    if is_url(named):
        spec, lacking = relocated(stored, Path.cwd(), named)
    elif place.is_file():
        file = absolute_with_links(place)
        spec, lacking = relocated(stored, file.parent, file.name)
    elif place.is_dir():
        spec, lacking = relocated(stored, absolute_with_links(place))
    else:
        raise HeddleError(
            f"data.path: there is no file {place}, and no such folder. {_needs(stored)}"
        )
    if lacking:
        raise HeddleError(
            f"data.path={named} has no table for {', '.join(lacking)}. {_needs(stored)}"
        )
    return TablesReader(spec)


def needed_by(schema: GraphSchema) -> str:
    """For a run that keeps no graph.yaml: a sentence on what it read, if it read tables."""
    columns = {key: [*read] for key, read in schema.readings.get("columns", {}).items()}
    columns.pop("predict", None)
    encoders = {"nodes": schema.encoders, "edges": schema.readings.get("edge_encoders", {})}
    for key, names in columns.items():
        kind, _, name = key.partition(".")
        names += [state["column"] for state in encoders[kind].get(name, ())]
    return f" It read these entries and columns: {_listed(columns)}." if columns else ""


def _listed(columns: dict[str, list[str]]) -> str:
    return "; ".join(f"{name} ({', '.join(dict.fromkeys(c))})" for name, c in columns.items())


def _is_database(file: Path) -> bool:
    return file.suffix.lower() not in (".yaml", ".yml") and is_database(file)


def _needs(stored: Path) -> str:
    spec, columns = load_spec(stored), dict[str, list[str]]()
    for entry in spec.entries.values():
        if source := entry.source:
            name = f"{source.file} in {source.database}" if source.database else source.file
            columns.setdefault(name, []).extend(entry_columns(spec, entry))
            columns |= {f.file.name: [f"vectors of {f.column}"] for f in entry.features if f.file}
    return (
        f"The run needs these tables and columns: {_listed(columns)}. Name their folder or "
        f"database with data.path, or a graph.yaml like {stored}."
    )
