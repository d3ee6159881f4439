"""Reading a sheet of an Excel or OpenDocument workbook."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from heddle.ingest.cells.origin import Source, fold
from heddle.ingest.cells.table import Part
from heddle.ingest.cells.values import TEXT
from heddle.ingest.files.frames import cell_text
from heddle.ingest.files.layout import SAMPLE_ROWS, find_layout, read_rows
from heddle.runtime.errors import HeddleError, suggest

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def sheet_names(path: Path) -> list[str]:
    """The sheets that hold anything, in the workbook's order."""
    with _workbook(path) as book:
        return _filled_sheets(book)


def read_sheet(path: Path, source: Source, wanted: Sequence[str] | None) -> Part:
    with _workbook(path) as book:
        sheet = _choose_sheet(path, book, source.sheet)
        cells = book.get_sheet_by_name(sheet).to_python(skip_empty_area=False)
    rows = [[cell_text(cell) for cell in row] for row in cells]
    if source.comment:
        rows = [[""] * len(row) if row[0].startswith(source.comment) else row for row in rows]
    layout = find_layout(f"{path}, sheet '{sheet}'", rows[:SAMPLE_ROWS], source, wanted)
    columns = [pa.array(column, TEXT) for column in zip(*rows[layout.skip :], strict=True)]
    batches = [(columns, np.arange(layout.skip, len(rows)) + 1)] if columns else []
    part = read_rows(layout, lambda: batches, source, wanted)
    typed = {}
    for name, at in layout.positions(wanted).items():
        column = [cells[row - 1][at] for row in part.row_numbers]
        column = [None if cell == "" else cell for cell in column]
        # Whole numbers stay text, as ids are. Fractions need no guess at their decimal mark.
        numeric = all(cell is None or type(cell) in (int, float) for cell in column)
        if numeric and any(cell and (cell % 1 or abs(cell) >= 2**53) for cell in column):
            typed[name] = pa.array(np.array(column, float), from_pandas=True)
        else:
            typed[name] = part.columns[name]
    return replace(part, columns=pa.table(typed))


@contextmanager
def _workbook(path: Path) -> Iterator[Any]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with path.open("rb") as file:  # By its contents, whatever it is called.
            yield CalamineWorkbook.from_filelike(file)
    except BaseException as error:
        panic = type(error).__name__ == "PanicException"  # From Rust, and no `Exception`.
        if not panic and not isinstance(error, CalamineError | OSError | ValueError):
            raise
        raise HeddleError(
            f"{path} cannot be read as an Excel workbook: {error}. "
            "Save the table alone, without a password. If this is a zip archive, unpack it."
        ) from error


def _filled_sheets(book: Any) -> list[str]:
    from python_calamine import SheetTypeEnum

    names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    return [name for name in names if book.get_sheet_by_name(name).height]


def _choose_sheet(path: Path, book: Any, name: str | None) -> str:
    if name is not None:
        for sheet in book.sheet_names:
            if sheet == name or (name not in book.sheet_names and fold(sheet) == fold(name)):
                return sheet
        raise HeddleError(f"{path} has no sheet '{name}'. {suggest(name, book.sheet_names)}")
    filled = book.sheet_names if len(book.sheet_names) == 1 else _filled_sheets(book)
    if not filled:
        raise HeddleError(f"{path} is empty.")
    if len(filled) > 1:
        raise HeddleError(f"{path} has the sheets {', '.join(filled)}. Choose one with `sheet`.")
    return filled[0]
