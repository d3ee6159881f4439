"""Time columns, all on one scale: seconds since 1970, or plain numbers such as steps."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from heddle.data.tables import values
from heddle.data.tables.dates import calendar_numbers, dates
from heddle.data.tables.numbers import is_number
from heddle.data.tables.origin import Source
from heddle.data.tables.sources import read_table
from heddle.data.tables.table import Table


class Clock:
    """`state` holds what has been settled of the scale, as JSON values, and is kept up to date."""

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        self.state = {} if state is None else state
        self._examples: dict[bool, str] = {}  # A column of dates, and one of small numbers.

    def read(self, table: Table, column: str) -> np.ndarray:
        time = _numbers(table, column)
        if time is None:
            time = dates(table, column)[0]
        elif np.abs(time).max(initial=0) >= 1e7:  # Smaller numbers are steps or years.
            time = calendar_numbers(time)
        if not np.isfinite(time).all():
            row = int(np.isfinite(time).argmin())
            raise table.error(row, column, "this row has no valid time. Give it one, or remove it.")
        largest = np.abs(time).max(initial=0)
        if len(time) and not 1e5 < largest < 1e8:
            self._examples.setdefault(largest >= 1e8, f"'{column}' of {table.source.file}")
        if len(self._examples) == 2:
            raise table.column_error(
                column,
                f"{self._examples[True]} holds dates, but {self._examples[False]} holds small "
                "numbers, so they cannot be put in one order. Give all times in one form.",
            )
        return time

    def moment(self, text: str) -> float:
        source = Source(Path(), "predict.split", frame=pa.table({"date": [text]}))
        return float(self.read(read_table(source, None, []), "date")[0])


def _numbers(table: Table, column: str) -> np.ndarray | None:
    cells = table.columns[column]
    try:
        return values.floats(cells if is_number(cells.type) else values.text(table, column))
    except pa.ArrowInvalid:
        return None
