"""`missing` names more spellings of an empty cell."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa

from heddle.ingest.cells.origin import Source
from heddle.ingest.sources import read_table


def test_spellings_are_empty_in_every_column_of_a_file(tmp_path):
    (tmp_path / "t.csv").write_text("id,team,score\n1,\\N,NULL\n\\N,a\\N,null\n3, NULL ,4\n")
    table = read_table(Source(tmp_path, "t.csv", missing=("\\N", "NULL")), None, [])
    assert table.columns.to_pydict() == {
        "id": ["1", None, "3"],
        "team": [None, "a\\N", None],
        "score": [None, "null", "4"],
    }


def test_stored_numbers_and_dates_match_by_value(tmp_path):
    frame = pa.table(
        {
            "whole": [-999, 1],
            "real": [-999.0, 1.5],
            "exact": [Decimal("-999.00"), Decimal("1.50")],
            "day": [date(9999, 12, 31), date(2020, 1, 1)],
            "moment": [datetime(9999, 12, 31, tzinfo=UTC), datetime(2020, 1, 1, tzinfo=UTC)],
            "flag": [False, True],
            "list": [[1], [2]],
        }
    )
    source = Source(tmp_path, "frame", frame=frame, missing=("-999", "9999-12-31", "0", "?"))
    first, second = read_table(source, None, []).columns.to_pylist()
    assert [name for name, cell in first.items() if cell is not None] == ["flag", "list"]
    assert second == frame.to_pylist()[1]
