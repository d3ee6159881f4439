"""A graph.yaml whose tables lie elsewhere, as when its run has been handed to a colleague."""

import re
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from heddle.ingest.cells.origin import Source
from heddle.ingest.databases.address import holds_password, is_url, locate
from heddle.ingest.files.file_source import find_files
from heddle.ingest.spec.parse import parse_spec
from heddle.ingest.spec.spec import GraphSpec
from heddle.ingest.spec.yaml_file import load_yaml
from heddle.runtime.errors import HeddleError

_URL_OR_COMMENT = re.compile(r"""postgres[\w+]*://\S*[^\s'",}]|(?<!\S)#.*""")


def without_passwords(text: str) -> str:
    """Of a graph.yaml. A URL in use holds none, but a comment or an unused one may."""

    def kept(found: re.Match[str]) -> str:
        without = "#" if found[0].startswith("#") else "removed"
        return without if holds_password(re.sub(r"\w+://", "", found[0])) else found[0]

    return _URL_OR_COMMENT.sub(kept, text)


def relocated(path: Path, folder: Path, database: str | None = None) -> tuple[GraphSpec, list[str]]:
    """The graph.yaml at `path` with its tables in `folder`, and the entries whose files are not
    there. `database` stands for the one that it names."""
    spec, lacking = parse_spec(load_yaml(path), str(path), folder), []
    databases = {source.database for source in spec.sources if source.database}
    if database and len(databases) != 1:
        raise HeddleError(f"{path} reads {len(databases)} databases, so name a folder.")
    if not database and all(is_url(source.database or "") for source in spec.sources):
        return spec, list(spec.entries)
    entries: dict[str, Any] = spec.entries | {"predict": spec.predict}
    for key, entry in entries.items():
        if not (entry and entry.source):
            continue
        is_named = database and entry.source.database in databases
        entry.source = (
            replace(entry.source, database=database) if is_named else _moved(entry.source)
        )
        for feature in getattr(entry, "features", ()):
            if feature.file and not feature.file.resolve().is_relative_to(folder.resolve()):
                feature.file = folder / _within(folder, str(feature.file))
        if key != "predict" and not _exists(entry.source):  # Prediction needs no labels.
            lacking.append(key)
    return spec, lacking


def _moved(source: Source) -> Source:
    if source.database:
        is_file = not is_url(source.database)
        return (
            replace(source, database=_within(source.folder, source.database)) if is_file else source
        )
    if source.parts:
        parts = tuple((_within(source.folder, file), split) for file, split in source.parts)
        return replace(source, parts=parts, file=", ".join(file for file, _ in parts))
    return replace(source, file=_within(source.folder, source.file))


def _within(folder: Path, file: str) -> str:
    """The longest end of a path that the folder has, or else its last name. A path that led out of
    the old folder must not lead to the old data."""
    parts = PurePosixPath(file.replace("\\", "/")).parts
    start = max(
        (at + 1 for at, p in enumerate(parts) if p in ("/", "..", "~") or ":" in p), default=0
    )
    if not start and _exists(Source(folder, file)):
        return file
    ends = ["/".join(parts[at:]) for at in range(start, len(parts))]
    # A bare pattern, such as *.csv, could match the folder's other tables.
    ends = [end for end in ends if not end.startswith(("*", "?", "["))] or ends[:1] or [file]
    return next((end for end in ends if _exists(Source(folder, end))), ends[-1] if start else file)


def _exists(source: Source) -> bool:
    try:
        return bool(
            locate(source.database, source.folder) if source.database else find_files(source)
        )
    except HeddleError:
        return False
