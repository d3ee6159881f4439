"""Frames in memory, and Parquet's own types."""

import datetime as dt
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from heddle.ingest.cells.engine import select
from heddle.ingest.cells.origin import Source, same_table
from heddle.ingest.files.frames import typed_part
from heddle.ingest.sources import read_table
from heddle.runtime.errors import HeddleError


def cells(frame, *wanted):
    return typed_part("frame", frame, wanted).columns.to_pydict()


def test_mixed_columns_are_text_and_unused_ones_are_left_alone():
    frame = pd.DataFrame({"code": [1234, "AB1", 7.0, np.nan], 5: range(4), "junk": [object()] * 4})
    assert cells(frame, "code", "5") == {"code": ["1234", "AB1", "7", None], "5": [0, 1, 2, 3]}
    assert cells(pd.DataFrame({"id": [2**70, 1]})) == {"id": [str(2**70), "1"]}


def test_the_index_of_pandas_is_a_column():
    frame = pd.DataFrame({"v": [1, 2]}, index=pd.Index(["a", "b"], name="id"))
    assert cells(frame) == pa.table(frame).to_pydict() == {"v": [1, 2], "id": ["a", "b"]}
    assert cells(frame.rename_axis(None)) == pa.table(frame.rename_axis(None)).to_pydict()
    assert cells(frame.reset_index(drop=True)) == {"v": [1, 2]}


def test_polars():
    pl = pytest.importorskip("polars")
    kinds = pl.Series(["a", None], dtype=pl.Categorical)
    frame = pl.DataFrame({"kind": kinds, "mixed": pl.Series([1, "x"], dtype=pl.Object)})
    assert cells(frame) == {"kind": ["a", None], "mixed": ["1", "x"]}


def test_what_is_no_frame_is_named():
    with pytest.raises(HeddleError, match="frame: expected a path or a data frame"):
        cells(object())


@pytest.mark.parametrize("make", [pd.DataFrame, pa.table])
def test_equal_frames_are_one_table(make):
    a, b, c = (Source(Path(), "f", frame=make({"id": [1, last]})) for last in (2, 2, 3))
    assert same_table(a, b)
    assert not same_table(a, c)
    assert not same_table(a, Source(Path(), "f"))


def test_uuids_are_read_as_they_are_written(tmp_path):
    ids = [uuid.UUID(int=2**127 + 5), uuid.UUID(int=7)]
    stored = pa.array([*(i.bytes for i in ids), None], pa.uuid())
    parquet.write_table(pa.table({"id": stored}), tmp_path / "t.parquet")
    expected = {"id": [*map(str, ids), None]}
    assert read_table(Source(tmp_path, "t.parquet"), ["id"], []).columns.to_pydict() == expected
    assert cells(pd.DataFrame({"id": [*ids, None]})) == expected


def test_sparks_times_do_not_wrap_around(tmp_path):
    times = [dt.datetime(9999, 12, 31), dt.datetime(1, 1, 1), dt.datetime(2024, 3, 1, 1, 2, 3, 4)]
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    parquet.write_table(pa.table({"t": times}), tmp_path / "t.parquet", **options)
    assert read_table(Source(tmp_path, "t.parquet"), ["t"], []).columns["t"].to_pylist() == times


def test_text_gets_offsets_that_can_pass_2_gb(tmp_path):
    parquet.write_table(pa.table({"a": ["x"], "b": [["x"]], "c": [b"x"]}), tmp_path / "t.parquet")
    kinds = read_table(Source(tmp_path, "t.parquet"), None, []).columns.schema.types
    assert kinds == [pa.large_string(), pa.large_list(pa.large_string()), pa.large_binary()]
    # JSON Lines and JSON arrays are parsed by DuckDB, whose own result must not overflow.
    assert select("cell, [cell]", pa.array(["x"])).schema.types == kinds[:2]


@pytest.mark.slow
def test_a_dictionary_column_over_2_gb():
    column = pa.DictionaryArray.from_arrays(np.zeros(2050, np.int32), ["x" * 2**20])
    assert typed_part("frame", pa.table({"v": column}), None).columns["v"].nbytes > 2**31
