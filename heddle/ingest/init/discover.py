"""Finding the tables of a folder or a database. Whatever is passed over is named."""

import glob
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from python_calamine import CalamineWorkbook

from heddle.data.split_names import SPLITS
from heddle.ingest.databases.connect import is_database, with_snapshot
from heddle.ingest.databases.snapshot import Snapshot
from heddle.ingest.files.excel import SUFFIXES, sheet_names
from heddle.ingest.files.file_source import folder_contents
from heddle.ingest.init import names
from heddle.ingest.init.draft import Draft, Notes
from heddle.ingest.init.reading import read_draft
from heddle.ingest.spec.table_spec import SPLIT_NAMES
from heddle.runtime.errors import HeddleError

MAX_DEPTH = 3
_RECBOLE = ("inter", "user", "item", "kg", "link")  # Here the suffix says what the table holds.
_FORMATS = "csv|tsv|tab|psv|txt|dat|edges|edgelist|cites|content|parquet|pq|json|jsonl|ndjson"
_TABLE = re.compile(rf"(?i)(.+)\.({_FORMATS}|{'|'.join(_RECBOLE)})(\.gz)?")
_WORKBOOK = re.compile(rf"(?i)[^~].*({'|'.join(map(re.escape, SUFFIXES))})")  # ~$ is a lock.
_PROSE = re.compile(r"(?i)(read_?me|changelog)\b.*|(licen[cs]e|notes|requirements)\.txt")
_OTHER_FORMATS = {
    **dict.fromkeys((".nt", ".ttl"), "it is RDF, which `data=rdf` reads without a graph.yaml"),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst"), "unpack it first"),
    ".npy": "an array is no table, but can be a feature: `{type: vector, file: NAME.npy}`",
}
_SHARD = re.compile(r"(?i)(.*?)[-_]?(?:(?:part|chunk)[-_]?)?(?:(?<=[-_])|(?<=part)|^)\d[-\d_]*")
_SPLIT = re.compile(
    rf"(?i)(.*?)[-_.]?(?<![a-z])({'|'.join(SPLIT_NAMES)})(?:set)?(?![a-z])[-_.]?(.*)"
)


class Discovery:
    """Paths in the drafts are relative to `base`, the folder of the graph.yaml."""

    def __init__(self, base: Path, notes: Notes) -> None:
        self.base, self.notes = base, notes
        self.drafts: list[Draft] = []

    def relative(self, path: Path) -> str:
        return Path(os.path.relpath(path, self.base)).as_posix()

    def database(self, location: Path | str, prefix: str = "") -> None:
        address = location if isinstance(location, str) else self.relative(location)
        stored = with_snapshot(location, Snapshot.tables_with_keys)
        only_views = all(table.kind == "view" for table, _, _ in stored)
        for table, primary_key, foreign_keys in stored:
            title, reading = prefix + table.title, {"database": address, "table": table.title}
            if table.kind != "table" and not only_views:
                self.notes.pass_over(title, f"a {table.kind} repeats the rows of other tables")
            elif draft := self._add(table.title, title, reading):
                draft.primary_key, draft.foreign_keys = primary_key, foreign_keys

    def folder(self, folder: Path, root: Path) -> None:
        files = []
        for path in sorted(folder.iterdir()):
            title = path.relative_to(root).as_posix()
            if path.name.startswith((".", "__")):
                self.notes.pass_over(title, "it is hidden")
            elif re.search("[\ud800-\udfff]", path.name):
                self.notes.pass_over(title, "its name is not UTF-8")
            elif path.is_file() and _TABLE.fullmatch(path.name) and not _PROSE.fullmatch(path.name):
                files.append(path)
            else:
                try:
                    (self._subfolder if path.is_dir() else self.file)(path, root)
                except (HeddleError, OSError) as error:
                    self.notes.pass_over(title, str(error))
        files = self._join_shards(self._join_splits(files, root), root)
        start = len(self.drafts)
        for path in files:
            self.file(path, root)
        self._join_exports(self.drafts[start:], folder)

    def file(self, path: Path, root: Path) -> None:
        title, file = path.relative_to(root).as_posix(), self.relative(path)
        table = _TABLE.fullmatch(path.name)
        if not path.is_file() or _PROSE.fullmatch(path.name):
            self.notes.pass_over(title, "it is not a table")
        elif table:
            self._add(table[2] if table[2] in _RECBOLE else table[1], title, {"file": file})
        elif _WORKBOOK.fullmatch(path.name):
            self._workbook(path, title)
        elif is_database(path):
            self.database(path, f"{title}, table ")
        else:
            suffix = Path(path.name.lower().removesuffix(".gz")).suffix
            self.notes.pass_over(title, _OTHER_FORMATS.get(suffix, "it is not named as a table is"))

    def _workbook(self, path: Path, title: str) -> None:
        filled = sheet_names(path)
        with path.open("rb") as file:
            sheets = CalamineWorkbook.from_filelike(file).sheet_names
        for sheet in sheets:
            place, name = f"{title}, sheet '{sheet}'", sheet if len(filled) > 1 else path.stem
            if sheet in filled:
                self._add(name, place, {"file": self.relative(path), "sheet": sheet})
            else:
                self.notes.pass_over(place, "it has no cells")

    def _subfolder(self, folder: Path, root: Path) -> None:
        title = folder.relative_to(root).as_posix() + "/"
        inside = folder_contents(folder)
        if inside and all(map(_is_piece, inside)):
            self._add(folder.name.removesuffix(".parquet"), title, {"file": self.relative(folder)})
        elif title.count("/") > MAX_DEPTH:
            self.notes.pass_over(title, f"it lies more than {MAX_DEPTH} folders deep")
        elif any(p.is_dir() or _may_hold_tables(p) for p in inside):
            self.folder(folder, root)
        else:
            self.notes.pass_over(title, "it holds no table")

    def _join_splits(self, files: list[Path], root: Path) -> list[Path]:
        """Read train.csv, valid.csv and test.csv as one table. Returns the other files."""
        groups: dict[tuple[str, ...], dict[str, Path]] = defaultdict(dict)
        for path in files:
            if found := _SPLIT.fullmatch(_stem(path)):
                groups[found[1], found[3]].setdefault(SPLITS[SPLIT_NAMES[found[2].lower()]], path)
        for around, paths in groups.items():
            ordered = {split: paths[split] for split in SPLITS if split in paths}
            name = "_".join(filter(None, around)) or next(iter(paths.values())).parent.name
            title = ", ".join(path.relative_to(root).as_posix() for path in ordered.values())
            file = {split: self.relative(path) for split, path in ordered.items()}
            if len(paths) > 1 and self._add(name, title, {"file": file}, quietly=True):
                files = [path for path in files if path not in paths.values()]
        return files

    def _join_shards(self, files: list[Path], root: Path) -> list[Path]:
        """Read sales_2023.csv and sales_2024.csv as one table. Returns the other files."""
        groups: dict[tuple[str, str], list[Path]] = defaultdict(list)
        for path in files:
            if found := _SHARD.fullmatch(_stem(path)):
                groups[found[1], path.name.removeprefix(_stem(path))].append(path)
        for (name, suffix), paths in groups.items():
            folder = paths[0].parent
            pattern = f"{glob.escape(name)}*[0-9]{glob.escape(suffix)}"
            file: Any = [self.relative(path) for path in paths]
            if sorted(folder.glob(pattern)) == paths:  # It then takes in later files too.
                file = Path(glob.escape(self.relative(folder)), pattern).as_posix()
            title = (folder / pattern).relative_to(root).as_posix()
            if len(paths) > 1 and self._add(name or folder.name, title, {"file": file}, True):
                files = [path for path in files if path not in paths]
        return files

    def _join_exports(self, drafts: list[Draft], folder: Path) -> None:
        """Files with the same columns are one table if they repeat or continue each other."""
        groups: dict[tuple[str, ...], list[Draft]] = defaultdict(list)
        for draft in drafts:
            groups[tuple(column.name for column in draft.columns)].append(draft)
        for parts in (parts for header, parts in groups.items() if len(header) > 2 and parts[1:]):
            name = "_".join(
                w for w in names.words(parts[0].name) if w in names.words(parts[1].name)
            )
            title, files = ", ".join(p.title for p in parts), [p.reading["file"] for p in parts]
            if whole := self._add(name or folder.name, title, {"file": files}, quietly=True):
                is_one = "unique" in whole.reading or _are_periods(parts)
                self.drafts = [d for d in self.drafts if d not in (parts if is_one else [whole])]

    def _add(
        self, name: str, title: str, reading: dict[str, Any], quietly: bool = False
    ) -> Draft | None:
        try:
            self.drafts.append(read_draft(name, title, reading, self.base))
        except (HeddleError, OSError) as error:
            if not quietly:
                self.notes.pass_over(title, str(error))
            return None
        return self.drafts[-1]


def _are_periods(parts: list[Draft]) -> bool:
    """Whether each is named for a month, or has the rows of a stretch of time of its own."""
    for columns in zip(*(part.columns for part in parts), strict=True):
        dates = [c.numbers for c in columns if c.guess.type == "date" and c.numbers is not None]
        ends = np.ravel(sorted((np.nanmin(times), np.nanmax(times)) for times in dates))
        varied = all(len(column.distinct) > 5 for column in columns)
        if len(dates) == len(parts) and varied and (np.diff(ends) >= 0).all():
            return True
    return all(not names.MONTHS.isdisjoint(names.words(part.name)) for part in parts)


def _stem(path: Path) -> str:
    return re.sub(r"(?i)\.\w+(\.gz)?$", "", path.name)


def _is_piece(path: Path) -> bool:
    """Of one table, as Spark, Hive, Arrow and DuckDB write them."""
    if path.is_dir():
        return "=" in path.name
    named = re.match(r"(?i)(part|data|chunk)[-_.]?\d|\d+_\d+$|[\da-f]{8}[\da-f-]{24}", path.name)
    return bool(named and (_TABLE.fullmatch(path.name) or not path.suffix))


def _may_hold_tables(path: Path) -> bool:
    named = _TABLE.fullmatch(path.name) or _WORKBOOK.fullmatch(path.name)
    return bool(named or (path.is_file() and is_database(path)))
