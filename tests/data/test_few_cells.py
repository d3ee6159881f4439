"""A short column of plain cells skips some passes, and must read as it would through them all."""

import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from heddle.ingest.cells import values
from heddle.ingest.cells.clock import Clock
from heddle.ingest.cells.dates import dates
from heddle.ingest.cells.numbers import numbers
from heddle.ingest.cells.origin import Source
from heddle.ingest.cells.table import Table
from heddle.runtime.errors import HeddleError

KINDS = [
    ["a", "A-1", "x y", " x", "x\n", "é", "", "na", "-", "17.0", "5.4E+12", "a\u200b", "007"],
    ["1", "-2", "2.5", "1.234", "0", "9" * 400, "1,5", "(3)", "1e3", "٣", "NaN", "20240325"],
    [f"{n}234560000000" for n in range(1, 9)],
    ["2024-03-25", "2024-02-30", "2024-03-31 01:30", "2024-03-25T14:30:05", "0000-01-01"],
    ["2024-03-25 24:00:00", "2024-03-25 14:30:05.25", "2024-13-01", "2024-03-25 10:00:60"],
    ["2024-07-25T14:30:05Z", "2024-07-25 14:30:05.123456+00:00", "2024-02-30T00:00:00Z"],
]
KEYS = [{}, {"decimal": ","}, {"time_zone": "Europe/London"}, {"time_unit": "unix_s"}]
KEYS += [{"date_order": "day_first"}, {"date_format": "%Y-%d-%m"}]
READERS = {
    "text": lambda table: values.text(table, "v").to_pylist(),
    "ids": lambda table: values.ids(table, "v").to_pylist(),
    "numbers": lambda table: numbers(table, "v"),
    "dates": lambda table: dates(table, "v"),
    "times": lambda table: (Clock(state := {}).read(table, "v"), state),
}


def outcome(read, cells, keys):
    columns, rows = pa.table({"v": pa.array(cells, values.TEXT)}), np.arange(len(cells))
    table = Table(Source(Path(), "a.csv", **keys), columns, ("a.csv",), rows[:1], rows, False)
    try:
        return read(table), table.reading("v")
    except HeddleError as error:
        return str(error)


@pytest.mark.parametrize("reader", READERS)
def test_the_short_way_gives_the_same_values_readings_and_errors(reader, monkeypatch):
    draws, read = random.Random(0), READERS[reader]
    columns = [[cell] for kind in KINDS for cell in kind] + [KINDS[2], [None]]
    columns += [draws.choices([*kind, None], k=2) for kind in KINDS * 4]
    cases = [(cells, keys) for cells in columns for keys in ({}, draws.choice(KEYS[1:]))]
    cases += [([KINDS[kind][at]], keys) for kind, at in ((3, 0), (3, 2), (5, 0)) for keys in KEYS]
    found = [outcome(read, *case) for case in cases]
    monkeypatch.setattr(values, "FEW_CELLS", 0)
    for case, short in zip(cases, found, strict=True):
        np.testing.assert_equal(short, outcome(read, *case), str(case))
