"""`heddle-predict` into a table of SQLite, DuckDB or PostgreSQL."""

import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import pyarrow as pa

from heddle.dataset.readers.base import Reader
from heddle.dataset.readers.tables import TablesReader
from heddle.ingest.databases.address import FILE_ENDINGS, is_new, is_url, locate
from heddle.ingest.databases.connect import with_writer
from heddle.ingest.databases.in_use import reader_of
from heddle.ingest.databases.snapshot import CatalogueTable
from heddle.ingest.databases.writing import try_append, try_out, write_table
from heddle.reporting.export import write_tables
from heddle.runtime.errors import HeddleError
from heddle.runtime.files import require_writable
from heddle.settings import PredictSettings


@dataclass(frozen=True)
class DatabaseOutput:
    location: Path | str
    table: str
    mode: str

    @staticmethod
    def of(settings: PredictSettings, readers: Sequence[Reader]) -> "DatabaseOutput":
        """Refuses at once all that it can. `readers` are as `choose_output` takes them."""
        address = str(settings.output)
        location = locate(address, Path()) if is_url(address) else _file(address, readers)
        output = DatabaseOutput(location, str(settings.table), settings.mode)
        if isinstance(location, Path) and is_new(location):
            return output
        # With `create` too, or its message would advise replacing one of the graph's tables.
        if table := with_writer(location, try_out, output.table, "append"):
            output._refuse_input(table, readers)
            with_writer(location, try_out, output.table, output.mode)
        return output

    def write(self, tables: Iterable[pa.Table]) -> None:
        """The rows wait in a file, so that no lock is held while they are being predicted."""
        tables, exists = iter(tables), isinstance(self.location, str) or not is_new(self.location)
        if self.mode == "append" and exists:  # The first rows tell the columns of all the others.
            with_writer(self.location, try_append, self.table, (first := next(tables)).schema)
            tables = chain([first], tables)
        with tempfile.TemporaryDirectory(prefix="heddle-") as folder:
            write_tables(file := Path(folder, "rows.parquet"), tables)
            if isinstance(self.location, Path):
                self.location.parent.mkdir(parents=True, exist_ok=True)
            with_writer(self.location, write_table, self.table, self.mode, file)

    def _refuse_input(self, table: CatalogueTable, readers: Sequence[Reader]) -> None:
        specs = [reader.spec for reader in readers if isinstance(reader, TablesReader)]
        groups = [(spec, spec.sources) for spec in specs]
        groups += [(s, [s.predict.source]) for s in specs if s.predict and s.predict.source]
        for at, (spec, sources) in enumerate(groups):
            try:
                found = reader_of(table, self.location, sources)
            except HeddleError:
                if at == 0:
                    raise
                continue  # The labels, and the database of training, may be gone.
            if found:
                way = "" if found.table == table.title else f", through '{found.file}'"
                raise HeddleError(
                    f"table={self.table}: {spec.origin} reads this table{way}. Choose another."
                )


def _file(address: str, readers: Sequence[Reader]) -> Path:
    file = Path(address).expanduser().resolve()
    reason = next(filter(None, (reader.joins_a_table(file) for reader in readers)), None)
    if file.exists() and not file.is_file():
        reason = "this is not a file"
    elif is_new(file) and file.suffix.lower() not in FILE_ENDINGS:
        reason = f"a new database must end in one of {', '.join(FILE_ENDINGS)}"
    if reason:
        raise HeddleError(f"output={address}: {reason}. Choose another output.")
    require_writable(file.parent, f"output={address}")
    return file
