import csv

import pyarrow as pa
import pytest

from heddle.reporting.export import write_tables


def test_text_in_csv_cannot_run_as_a_formula(tmp_path):
    risky, safe = ["=1+1", "+a", "-2+3", "@SUM(A1)", "\t=1", " =1"], ["007", "-5", 'a,"b"']
    cells = risky + safe
    table = pa.table({"=id": cells, "tags": [[cell, "x"] for cell in cells], "value": [-1.5] * 9})
    write_tables(tmp_path / "out.csv", [table[:4], table[4:]])
    header, *rows = csv.reader((tmp_path / "out.csv").open(newline=""))
    assert header == ["'=id", "tags", "value"]
    assert [row[0] for row in rows] == [f"'{cell}" for cell in risky] + safe
    assert rows[0][1:] == ["'=1+1|x", "-1.5"]


def test_a_failed_write_leaves_the_old_file(tmp_path):
    def tables():
        yield pa.table({"a": [1]})
        raise OSError

    (tmp_path / "out.parquet").write_text("old")
    with pytest.raises(OSError):
        write_tables(tmp_path / "out.parquet", tables())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
