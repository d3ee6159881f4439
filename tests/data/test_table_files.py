"""Files and cells as people save them."""

import gzip
import json
import random
import weakref

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from heddle.ingest.cells import values
from heddle.ingest.cells.dates import dates
from heddle.ingest.cells.numbers import numbers
from heddle.ingest.cells.origin import Source
from heddle.ingest.files import arrow_csv
from heddle.ingest.sources import read_table
from heddle.runtime.errors import HeddleError

CLEAN = 'id,full_name,price\n007,"Café, €",1.5\nNA,Zoë,1200.25\n'
SAVED = {
    "clean": CLEAN.encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16, big end first": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "no last newline": CLEAN.rstrip().encode(),
    "semicolons": "id;full_name;price\n007;Café, €;1,5\nNA;Zoë;1.200,25\n".encode(),
    "tabs": "id\tfull_name\tprice\n007\tCafé, €\t1.5\nNA\tZoë\t1,200.25\n".encode(),
    "title": ("Export of all prices\n,,\n" + CLEAN).encode(),
    "blank rows": CLEAN.replace("\n", "\n\n,,\n  \n").encode(),
    "spaces": ' id , full_name, price\n007 , "Café, €", 1.5\n NA,Zoë\xa0,1200.25 \n'.encode(),
    "header case": CLEAN.replace("id,full_name", "ID,Full Name").encode(),
    "trailing delimiter": CLEAN.replace("5\n", "5,\n").encode(),
    "repeated header": CLEAN.replace("\nNA", "\nid,full_name,price\nNA").encode(),
    "totals": (CLEAN + "Total,,1201.75\n").encode(),
    "full-width digits": CLEAN.replace("1.5", "\uff11\uff0e\uff15").encode(),
    "decomposed": CLEAN.replace("ë", "e\u0308").encode(),
}


def table_of(folder, content, columns, name="t.csv", **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(Source(folder, name, **options), columns, [])


def column_of(folder, cells, **options):
    return table_of(folder, "k\tv\n" + "".join(f"x\t{c}\n" for c in cells), ["v"], **options)


@pytest.mark.parametrize("form", SAVED)
def test_saved_forms_read_alike(tmp_path, form):
    table = table_of(tmp_path, SAVED[form], ["id", "full_name", "price"])
    assert values.ids(table, "id").to_pylist() == ["007", "NA"]
    assert values.text(table, "full_name").to_pylist() == ["Café, €", "Zoë"]
    assert numbers(table, "price")[0].tolist() == [1.5, 1200.25]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\nid,v\n\n  \na,1\nb,x\n", r"t.csv, row 6, column 'v': 'x' is not a finite"),
        ("id,v\na,inf\n", r"row 2, column 'v': 'inf' is not a finite number.*invalid: missing"),
        ('id,v\na,"1,234"\n', r"row 2.*decimals or thousands.*`decimal"),
        ("id,v\na,1\nb,2,3\nc,4\n", "row 3: this row has 3 cells"),
        ("id,v\na,1,2\nb,2,3\n", "row 2: this row has 3 cells"),
        ('id,v\na,1\nb,"2\nc,3\n', "row 3: a quote is never closed"),
        ('id,v\na,1\n"b,2\nc,3\n', "row 3: a quote is never closed"),
        ('id,v\n"a,1\nb",2\n', "row 2, column 'id': this id spans several lines"),
        ("id,vv\na,1\n", "t.csv has no column 'v'. Did you mean 'vv'"),
        ("id,v,v\na,1,2\n", "2 columns named 'v'"),
        ("", "is empty"),
        ("id,v\na,1\n" + "b" * 1_100_000 + ",2\n", "row 3, column 'id'.*limit of 1 MiB"),
        ("id,v\na,1\n" + "b" * 20_000_000 + ",2\n", "limit of 8 MiB"),
        ("id,v\né,1\n".encode() + b"\xe9,2\n", "line 3: this is not valid utf-8"),
        (gzip.compress(b"id,v\na,1\n", mtime=0)[:-6], "cannot be read"),
        (b"PK\x03\x04....", "Excel"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_faults_name_their_place(tmp_path, content, message):
    with pytest.raises(HeddleError, match=message):
        table = table_of(tmp_path, content, ["id", "v"])
        values.ids(table, "id")
        numbers(table, "v")


def test_headerless_columns_go_by_position(tmp_path):
    assert table_of(tmp_path, "5 6\n7 8\n", ["1"]).columns["1"].to_pylist() == ["6", "8"]
    with pytest.raises(HeddleError, match="header: false"):
        table_of(tmp_path, "0,1\n7,8\n", ["0", "1"])
    assert len(table_of(tmp_path, "0,1\n7,8\n", ["0", "1"], header=False)) == 2


def test_a_glob_joins_formats_and_names_the_right_file(tmp_path):
    parquet.write_table(pa.table({"id": [7, 2**63 - 1], "v": [1.0, 2.0]}), tmp_path / "a.parquet")
    (tmp_path / "b.jsonl").write_text('{"Id": 9876543210987654321}\n\n{"ID": "007", "v": "x"}\n')
    (tmp_path / "c.csv").write_text("v,id\n3,7\n")
    table = read_table(Source(tmp_path, "*.*"), ["v"], [])
    with pytest.raises(HeddleError, match=r"b\.jsonl, row 3"):
        numbers(table, "v")
    ids = values.ids(read_table(Source(tmp_path, "*.*"), ["id"], []), "id")
    assert ids.to_pylist() == ["7", str(2**63 - 1), "9876543210987654321", "007", "7"]


def test_float_ids_join_integers_unless_they_have_been_rounded(tmp_path):
    parquet.write_table(pa.table({"a": [7.0, None], "b": [1.0, 2.0**60]}), tmp_path / "t.parquet")
    table = read_table(Source(tmp_path, "t.parquet"), ["a", "b"], [])
    assert values.ids(table, "a").to_pylist() == ["7", None]
    with pytest.raises(HeddleError, match=r"row 2.*too large to be exact"):
        values.ids(table, "b")


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", ["t.csv", "t.jsonl.gz", "t.parquet"])
def test_any_id_comes_back_as_it_went_in(tmp_path, seed, name):
    draw = random.Random(seed)
    pieces = [
        "0",
        "7",
        "NA",
        "null",
        '"',
        "'",
        ",",
        ";",
        "\\",
        "=",
        "é",
        "漢",
        "e5",
        ".",
        "a b",
        "🙂",
    ]
    ids = ["".join(draw.choices(pieces, k=draw.randint(1, 6))) for _ in range(200)]
    frame = pa.table({"id": ids, "n": range(200)})
    if name == "t.csv":
        frame.to_pandas().to_csv(tmp_path / name, index=False)
    elif name == "t.parquet":
        parquet.write_table(frame, tmp_path / name)
    else:
        lines = "\n".join(map(json.dumps, frame.to_pylist()))
        (tmp_path / name).write_bytes(gzip.compress(lines.encode()))
    assert values.ids(read_table(Source(tmp_path, name), ["id"], []), "id").to_pylist() == ids


def test_number_spellings(tmp_path):
    cells = ["$1,200.50", "(3)", "\u22124", "12%", "1 000 000", "1e3", "TRUE", "n/a", ""]
    expected = [1200.5, -3, -4, 0.12, 1e6, 1000, 1, np.nan, np.nan]
    np.testing.assert_array_equal(numbers(column_of(tmp_path, cells), "v")[0], expected)
    assert numbers(column_of(tmp_path, ["1,234"], decimal=","), "v")[0].tolist() == [1.234]
    assert numbers(column_of(tmp_path, ["1", "x", "-inf"]), "v", invalid_is_missing=True)[1] == 2


@pytest.mark.parametrize(
    "spelling",
    [
        "2024-03-25", "2024/3/25", "2024.03.25", "20240325", "25/03/2024", "3/25/24", "25.03.2024",
        "25 March 2024", "Mar 25, 2024", "25-Mar-24", "Monday, March 25th, 2024", "45376",
        "2024-03-25T02:00:00+02:00", "3/25/2024 12:00 AM", "1711324800", "1711324800000",
    ],
)  # fmt: skip
def test_date_spellings(tmp_path, spelling):
    assert dates(column_of(tmp_path, [spelling]), "v")[0].tolist() == [1711324800]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cells", [["-1e308"], ["-1e308", "1e308"], ["1711324800", "-1e308"]])
def test_a_huge_number_is_no_date(tmp_path, cells):
    with pytest.raises(HeddleError, match="is not a date"):
        dates(column_of(tmp_path, cells * 2), "v")


def test_day_or_month_first(tmp_path):
    with pytest.raises(HeddleError, match=r"row 3.*date_order: day_first"):
        dates(column_of(tmp_path, ["01/01/1970", "01/02/1970"]), "v")
    assert dates(column_of(tmp_path, ["01/02/1970"], date_order="month_first"), "v")[0][0] == 86400
    assert dates(column_of(tmp_path, ["01/02/1970", "13/02/1970"]), "v")[0][0] == 31 * 86400
    with pytest.raises(HeddleError, match="is not a date"):
        dates(column_of(tmp_path, ["13/02/1970", "02/13/1970", "2023-02-30"]), "v")


@pytest.mark.parametrize("bad", ["1\n", f"1,{'x' * (2 << 20)}\n"], ids=["short row", "large cell"])
def test_arrow_holds_nothing_of_python_once_a_long_file_is_refused(tmp_path, monkeypatch, bad):
    """Its thread would abort or hang the process at exit."""
    handlers, options = [], arrow_csv.csv.ParseOptions

    def watched(**given):
        handlers.append(weakref.ref(given["invalid_row_handler"]))
        return options(**given)

    monkeypatch.setattr(arrow_csv.csv, "ParseOptions", watched)
    rows = f"1,{'y' * 100}\n" * 10_000
    with pytest.raises(HeddleError, match="row 10002") as caught:
        table_of(tmp_path, f"a,b\n{rows}{bad}{rows * 30}", ["a", "b"])
    assert caught.tb and [handler() for handler in handlers] == [None]
