"""The files that this field uses: edge lists, exports, partitions, workbooks and triples."""

import datetime as dt
import gzip
import io
import random
import zipfile
from types import SimpleNamespace
from xml.sax.saxutils import escape

import pyarrow as pa
import pytest
from pyarrow import parquet

from heddle.dataset.assemble import assemble
from heddle.dataset.new_rows import RowReader
from heddle.dataset.prediction_inputs import read_ids
from heddle.dataset.readers.rdf import LabelFiles, RdfReader
from heddle.dataset.readers.triples import TriplesReader
from heddle.ingest.cells import values
from heddle.ingest.cells.dates import dates
from heddle.ingest.cells.origin import SPLIT_COLUMN, Source, same_table
from heddle.ingest.files import dialect, encoding, limits
from heddle.ingest.files.encoding import read_text
from heddle.ingest.files.excel import sheet_names
from heddle.ingest.read_options import ReadOptions
from heddle.ingest.sources import read_table
from heddle.ingest.spec.parse import parse_spec
from heddle.runtime.errors import HeddleError
from tests import specs

ENCODINGS = ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-32"]


def read(folder, content, wanted=None, name="t.txt", **keys):
    """The rows, their numbers, and the notes."""
    if content is not None:
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    notes = []
    table = read_table(Source(folder, name, **keys), wanted, notes)
    rows = list(zip(*table.columns.to_pydict().values(), strict=True))
    return rows, table.row_numbers.tolist(), " ".join(notes)


@pytest.mark.parametrize("name", ENCODINGS)
@pytest.mark.parametrize("text", ["£5\n" * 9, "ÉÈ", "0 1\n", "45\t67\r", "BMI;½\n€;“x”\n", "a\n"])
def test_short_and_awkward_text(tmp_path, text, name):
    for packed in (text.encode(name), gzip.compress(text.encode(name))):
        (tmp_path / "t").write_bytes(packed)
        assert read_text(tmp_path / "t") == text


@pytest.mark.parametrize("name", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late_and_across_two_blocks(tmp_path, name):
    text = "a" * (2 * encoding.BLOCK_BYTES - 1) + "é\n"
    (tmp_path / "t").write_bytes(text.encode(name))
    assert read_text(tmp_path / "t") == text


@pytest.mark.parametrize(
    "damaged", [b"a\n\xe9\n\xc3\xa9\n", b"\xc3\xa9\n\xc3", b"\xef\xbb\xbfa\n\xe9\n", b"a\n\x81\n"]
)
def test_damaged_text_is_refused_at_its_line(tmp_path, damaged):
    (tmp_path / "t").write_bytes(damaged)
    with pytest.raises(HeddleError, match=r"line 2: this is not valid.*`encoding`"):
        read_text(tmp_path / "t")


def test_damage_far_below_valid_utf_8_is_refused_at_its_line(tmp_path):
    (tmp_path / "t").write_bytes("é\n".encode() * encoding.BLOCK_BYTES + b"\xe9\n")
    with pytest.raises(HeddleError, match=f"line {encoding.BLOCK_BYTES + 1}: .* not valid utf-8"):
        read_text(tmp_path / "t")


def test_a_stray_byte_far_above_valid_utf_8_is_refused_unless_the_key_settles_it(tmp_path):
    (tmp_path / "t").write_bytes(b"a\n\xe9\n" + b"b\n" * encoding.BLOCK_BYTES + "é".encode())
    with pytest.raises(HeddleError, match=r"line 2: this is not valid utf-8.*`encoding`"):
        read_text(tmp_path / "t")
    assert read_text(tmp_path / "t", "cp1252").endswith("Ã©")


def test_windows_1252_is_pointed_out(tmp_path):
    assert "was read as Windows-1252" in read(tmp_path, b"id\n\xe9\n")[2]


def test_an_installed_guesser_is_never_asked(tmp_path, monkeypatch):
    guesser = SimpleNamespace(detect=lambda _: pytest.fail("The guesser was asked."))
    monkeypatch.setattr("bs4.dammit.chardet_module", guesser)
    content = "東京、大阪\n".encode("shift_jis")
    with pytest.raises(HeddleError, match=r"line 1.*`encoding`"):
        read(tmp_path, content, ["0"])
    assert read(tmp_path, content, ["0"], encoding="shift_jis")[0] == [("東京、大阪",)]


def test_a_mark_holds_though_a_block_ends_within_a_letter(tmp_path):
    text = "\U0001f600" * (encoding.BLOCK_BYTES // 4 + 1)
    (tmp_path / "t").write_text(text, "utf-16")
    assert read_text(tmp_path / "t") == text


@pytest.mark.parametrize("name", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("row", [("a", "b"), ("é", "b"), ("Ада", "x"), ("東京大阪京都", "名古屋")])
def test_utf_16_without_a_mark_asks_for_its_name(tmp_path, row, name):
    content = f"{','.join(row)}\n".encode(name)
    with pytest.raises(HeddleError, match="`encoding`"):
        read(tmp_path, content, ["0", "1"])
    assert read(tmp_path, content, ["0", "1"], encoding=name)[0] == [row]


def test_a_named_encoding_and_a_limit(tmp_path):
    (tmp_path / "t").write_bytes(gzip.compress("Москва".encode("cp1251") * 2**18))
    assert read_text(tmp_path / "t", "cp1251")[:6] == "Москва"
    with pytest.raises(HeddleError, match="limit of 1 MiB"):
        read_text(tmp_path / "t", limit=2**20)


@pytest.fixture
def little_memory(monkeypatch):
    for module in (encoding, limits):
        monkeypatch.setattr(module, "memory_limit", lambda: 2**20)


@pytest.mark.usefixtures("little_memory")
def test_only_the_columns_in_use_must_fit(tmp_path):
    packed = gzip.compress(b"a,b\n" + (b"1," + b"x" * 500 + b"\n") * 5000)
    assert read(tmp_path, packed, ["a"])[0] == [("1",)] * 5000
    with pytest.raises(HeddleError, match="the columns in use need more than twice"):
        read(tmp_path, packed, ["b"])


@pytest.mark.usefixtures("little_memory")
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("t.csv", "the limit with 1 MB of memory"),
        ("t.jsonl", "unpacks to more than the 1 MB of memory"),
    ],
)
def test_what_cannot_fit_is_refused_before_its_end(tmp_path, name, message):
    rows = gzip.compress((b'{"a": 1}' + b" " * 55 + b"\n") * 2**18) * 20
    with pytest.raises(HeddleError, match=message):
        read(tmp_path, rows + b"the damaged end is never reached", ["0"], name)


def test_an_endless_row_is_refused_before_its_end(tmp_path):
    endless = gzip.compress(b"x" * 2**24) * 17 + b"the damaged end is never reached"
    with pytest.raises(HeddleError, match="limit of 8 MiB"):
        read(tmp_path, endless)


@pytest.mark.parametrize(
    ("text", "keys", "numbers"),
    [
        ("# A network\n# From\tTo\n0\t1\n2\t3\n", {}, [3, 4]),
        ('% sym "unweighted\n% 2 2\n0 1\n% more\n2 3\n%\n', {}, [3, 5]),
        ('#From,To\n0,1\n#8,"9\n2,3\n', {"comment": "#"}, [2, 4]),
        ("0,1\r// a,b\r2,3", {"comment": "//"}, [1, 3]),
        pytest.param("# a licence\n" * 300 + "0,1\n2,3\n", {}, [301, 302], id="long preamble"),
        ("A report,\n,\n0,1\n2,3\n", {}, [3, 4]),
        ("0::1::5\n2::3::4\n", {}, [1, 2]),
        ("0::1::A b, c\n2::3::d|e\n", {}, [1, 2]),
        ('0<|>1<|>"a<|>b"\n"2"<|> "3"<|>c\n', {"delimiter": "<|>"}, [1, 2]),
        ("0§1\n2§3\n", {"delimiter": "§"}, [1, 2]),
        ("0 1\n2  3\n", {}, [1, 2]),
        ("  0   1 \n  2   3 \n", {}, [1, 2]),
        ('0\t 1  "a  b"\n2 3 c\n', {"delimiter": " "}, [1, 2]),
        ("0 1  x\n2 3 y z\n", {}, [1, 2]),
        ("0\t1\n2\t3\tx\n", {"short_rows": "pad"}, [1, 2]),
    ],
)
def test_edge_lists(tmp_path, text, keys, numbers):
    found = read(tmp_path, text, ["0", "1"], header=False, **keys)
    assert found[:2] == ([("0", "1"), ("2", "3")], numbers)


def test_oddities_far_down_a_file(tmp_path):
    rows = read(tmp_path, "1 2 3\n" * 300 + "4   5 6\n7  9\n", header=False)[0]
    assert rows[300:] == [("4", "5", "6"), ("7", "", "9")]
    cell = "x\n# kept" * 100
    text = "# about\na,b\n" + f'1,"{cell}"\n# gone\n' * 3000
    assert read(tmp_path, text, ["b"])[0] == [(cell,)] * 3000


def test_what_only_looks_like_a_comment_or_a_delimiter(tmp_path):
    rows, _, notes = read(tmp_path, "#ai\tx\nml\ty\nnlp\tz\n", ["0", "1"])
    assert rows[0] == ("#ai", "x")
    assert 'set `comment: "#"`' in notes
    assert read(tmp_path, "# of items,name\n# 5,a\n", ["# of items"])[0] == [("# 5",)]
    assert read(tmp_path, "# Net\n# From\tTo\n1\t2\n", ["From", "To"])[0] == [("1", "2")]
    assert read(tmp_path, '"#1",a\n#2,b\n', ["0"], comment="#")[0] == [("#1",)]
    assert read(tmp_path, "Gene::1\nGene::2\n", ["0"])[0] == [("Gene::1",), ("Gene::2",)]
    assert read(tmp_path, "G::1 G::2\n", ["0", "1"])[0] == [("G::1", "G::2")]
    with pytest.raises(HeddleError, match=r'row 3.*`comment: "#"`'):
        read(tmp_path, "a,b\n1,2\n# the end\n")


@pytest.mark.parametrize(
    ("text", "wanted", "expected"),
    [
        # Data that starts like a comment.
        ("% change,5\nrate,3\n% share,4\n", "0", ["% change", "rate", "% share"]),
        ("# Export\n# of items|ann\nsize|bob\n## h|cy\n", "1", ["ann", "bob", "cy"]),
        ("# 0.1\n% 0.2\nthe 0.3\n", "0", ["#", "%", "the"]),
        ("# of items\nrate\n", "0", ["# of items", "rate"]),
        ("# Export\nid,v\n" + "a,1\n" * 300 + "# of items,2\n# end\n", "v", [*"1" * 300, "2"]),
        ('# Export\n# of items|"p\nq"|a\nsize|y|b\n', "2", ["a", "b"]),
        (" #\nx %%\n rate\n", "1", ["#", "%%", "rate"]),
        # Comments as wide as the data.
        ("# a,b\n1,2\n# c,d\n3,4\n", "0", ["1", "3"]),
        ("# Net\n# From\tTo\nann\tbob\n", "0", ["ann"]),
        ("# my graph\n# made on a Monday\nann knows bob\n", "0", ["ann"]),
        # Headers that start like a comment.
        ("% id;v\n8,83;a\n2,69;b\n", "% id", ["8,83", "2,69"]),
        ("# of id\n2020-01-01 10:00\n", "# of id", ["2020-01-01 10:00"]),
        ("% id\na|b\nc\nd|e\n", "% id", ["a|b", "c", "d|e"]),
        ("# Export\nid v\nOslo 7,5\n", "id", ["Oslo"]),
        ("% made by x\n#id\n8,64\n", "#id", ["8,64"]),
        # Titles that look like a header.
        ("#id\nid\n175\n", "id", ["175"]),
        ("#name,v\nid,name\n1,ann\n", "name", ["ann"]),
        ("name:all\nid,name\n1,ann\n", "name", ["ann"]),
        ("person:ID,:LABEL\n1,Person\n", "person", ["1"]),
        # Cells that hold `::`.
        ("std::vec::len\na::b::c\n", "0", ["std::vec::len", "a::b::c"]),
        ("Gene::1\nGene::2\n", "0", ["Gene::1", "Gene::2"]),
        ("id\na::b::c\nd::e::f\n", "id", ["a::b::c", "d::e::f"]),
        ("See a::b\nG::1\tx\nG::2\ty\n", "1", ["x", "y"]),
        ("1::F::25\n2::M::56\n", "0", ["1", "2"]),
        ("7::Up::x\n2::Heat::a|b\n3::Big::c|d\n", "1", ["Up", "Heat", "Big"]),
        ("id::age\nann::25\n", "id", ["ann"]),
        # Spaces.
        ("x  8\ny  9\n", "2", ["8", "9"]),
        ("x  8\ny  9\n", "1", ["8", "9"]),
        ("60\nn1 \nn2 \n", "0", ["n1", "n2"]),
        # Cells of many lines, a delimiter that fits only the first rows, and a row before a gap.
        ('"' + "l,m\n" * 250 + '";a\nk;b\n', "1", ["a", "b"]),
        ("Title\n" + 'a;1,5;"p\nq"\n' * 230, "1", ["1,5"] * 230),
        ("a;1,5\n" * 20 + "b;2\n", "1", ["1,5"] * 20 + ["2"]),
        ("ann,\n\nbob,x\ncy,y\n", "0", ["ann", "bob", "cy"]),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_awkward_files(tmp_path, text, wanted, expected):
    assert read(tmp_path, text, [wanted], "t.dat")[0] == [(cell,) for cell in expected]


@pytest.mark.parametrize(
    ("text", "second"),
    [
        ("a\t0.1,0.2,0.3\n", "0.1,0.2,0.3"),
        ("a,0.1|0.2|0.3\n", "0.1|0.2|0.3"),
        ("a;Oslo;1,5\na;Oslo;2\n", "Oslo"),
        ('"a";"0.1,0.2,0.3"\n', "0.1,0.2,0.3"),
    ],
)
def test_lists_and_decimal_commas_are_no_columns(tmp_path, text, second):
    assert read(tmp_path, text * 5, ["0", "1"])[0] == [("a", second)] * 5 * text.count("\n")


def test_rows_that_a_comma_fits_as_well_are_split_at_it(tmp_path):
    rows, _, notes = read(tmp_path, "a;b;c,5\n" * 5, ["0", "1"])
    assert rows == [("a;b;c", "5")] * 5
    assert "but ';' fits too" in notes
    rows = read(tmp_path, "a;Oslo;1,5\n" * 5, ["0", "1"], delimiter=";")[0]
    assert rows == [("a", "Oslo")] * 5


def likes(folder, text, ends=("0", "1"), **keys):
    (folder / "likes.csv").write_text(text)
    src, dst = ({"type": "node", "column": column} for column in ends)
    return {"edges": {"likes": {"file": str(folder / "likes.csv"), "src": src, "dst": dst} | keys}}


def test_the_delimiter_is_stored_and_then_not_looked_for(tmp_path, monkeypatch):
    spec = likes(tmp_path, "a;b,c\nd;e\n")
    trained = specs.read(spec)
    assert trained.readings["delimiters"] == {"edges.likes": ";"}
    monkeypatch.setattr(dialect, "_sniff", lambda *_: pytest.fail("DuckDB was asked."))
    assert specs.named_edges(specs.read_again(spec, trained)) == specs.named_edges(trained)


@pytest.mark.parametrize(("header", "ends"), [("", ("0", "1")), ("from,to\n", ("from", "to"))])
@pytest.mark.parametrize("delimiter", ";\t|")
def test_a_newer_export_may_have_another_delimiter(tmp_path, header, ends, delimiter):
    text = header + "a,b\nc,d\n"
    trained = specs.read(likes(tmp_path, text, ends))
    newer = specs.read_again(likes(tmp_path, text.replace(",", delimiter), ends), trained)
    assert specs.named_edges(newer) == specs.named_edges(trained)
    assert f"likes.csv was split at {delimiter!r}, and not at ',' as in training." in newer.notes


def test_newer_rows_that_the_stored_delimiter_fits_are_split_at_it(tmp_path):
    trained = specs.read(likes(tmp_path, "a;1\nb;2\n"))
    newer = specs.read_again(likes(tmp_path, "a;1,5\nb;2,5\n"), trained)
    assert specs.named_edges(newer) == [("a", "likes", "1,5"), ("b", "likes", "2,5")]


def test_tables_that_are_read_again_for_new_rows_keep_the_stored_delimiter(tmp_path):
    trained = specs.read(likes(tmp_path, "a;1\nb;2\n"))
    spec = likes(tmp_path, "a;1,5\nb;2,5\n")
    newer = assemble(specs.read_again(spec, trained))
    [table] = RowReader(parse_spec(spec, "the spec", tmp_path), newer, []).tables.values()
    assert table.columns["0"].to_pylist() == ["a", "b"]


def test_a_newer_export_that_seems_to_have_another_but_fits_both_is_refused(tmp_path):
    trained, text = specs.read(likes(tmp_path, "a,1\nb,2\n")), "a;1,5\nb;2,5\n"
    with pytest.raises(HeddleError, match=r"split at ',' or at ';'.*`delimiter`"):
        specs.read_again(likes(tmp_path, text), trained)
    newer = specs.read_again(likes(tmp_path, text, delimiter=";"), trained)
    assert specs.named_edges(newer) == [("a", "likes", "1,5"), ("b", "likes", "2,5")]


def test_a_doubt_in_training_is_noted_and_does_not_stop_the_run_on_its_own_data(tmp_path):
    spec = likes(tmp_path, "12|507,a\n12|508,b\n")
    trained = specs.read(spec)
    assert any("but '|' fits too" in note for note in trained.notes)
    assert specs.named_edges(specs.read_again(spec, trained))[0] == ("12|507", "likes", "a")


def test_a_line_that_may_be_a_comment_is_pointed_out(tmp_path):
    assert 'set `comment: "%"`' in read(tmp_path, "% change,5\nrate,3\n", ["0"])[2]


def test_comments_in_json_lines(tmp_path):
    text = '// made today\r\n{"id": 1}\r\n\r\n{"id": 2}\r\n\x1a'
    with pytest.raises(HeddleError, match=r"row 1.*`comment`"):
        read(tmp_path, text, name="t.jsonl")
    assert read(tmp_path, text, name="t.jsonl", comment="//")[:2] == ([("1",), ("2",)], [2, 4])


def test_short_rows(tmp_path):
    text = 'a,b,c\n1\n\n2,"x,\ny"\n3,4,5\n6\n'
    with pytest.raises(HeddleError, match=r"row 2.*`short_rows: pad`"):
        read(tmp_path, text, ["a", "c"])
    expected = [("1", "", ""), ("2", "x,\ny", ""), ("3", "4", "5"), ("6", "", "")]
    assert read(tmp_path, text, short_rows="pad")[:2] == (expected, [2, 4, 5, 6])
    late = read(tmp_path, "1\ta\n" * 300 + "2\tb\tc\n", ["0", "2"], short_rows="pad")[0]
    assert late[299:] == [("1", ""), ("2", "c")]
    for bad, message in (("1,2,3,4\n", "has 4 cells"), ('"1\n2,3,4\n', "never closed")):
        with pytest.raises(HeddleError, match=f"row 2.*{message}"):
            read(tmp_path, "a,b,c\n" + bad, ["a"], short_rows="pad")


@pytest.mark.parametrize(
    ("header", "wanted"),
    [
        ("user_id:token\titem_id:token", ["user_id", "item_id:token"]),
        (":START_ID(Person)\t:END_ID(Person)", [":START_ID", ":END_ID(Person)"]),
        ("id:ID(Person)\tname:string[]", ["id:ID", "name"]),
        ("a\ta:int", ["a", "a:int"]),
        ("\tage", ["Unnamed: 0", "age"]),
    ],
)
def test_typed_and_unnamed_headers(tmp_path, header, wanted):
    assert read(tmp_path, f"{header}\n1\t2\n", wanted, "t.inter")[0] == [("1", "2")]
    assert read(tmp_path, None, None, "t.inter")[0] == [("1", "2")]


@pytest.mark.parametrize(
    ("last", "kept"),
    [("Total,3,4.0", 2), ("Sum:,,4", 2), ("total,3,2", 2), ("sum,,7", 3), ("sum,3,x", 3)],
)
def test_only_true_totals_are_dropped(tmp_path, last, kept):
    rows, _, notes = read(tmp_path, f"id,n,v\na,1,1.5\nb,2,2.5\n{last}\n", ["id"])
    assert len(rows) == kept
    assert ("skipped row 4" if kept == 2 else "kept row 4") in notes


@pytest.mark.parametrize("file", ["e", "e/*", "e/**", "e/*/*/*.*"])
def test_partitions_are_columns(tmp_path, file):
    for folder in ("e/kind=a%2Fb/year=007", "e/kind=__HIVE_DEFAULT_PARTITION__/year=1"):
        (tmp_path / folder).mkdir(parents=True)
        parquet.write_table(pa.table({"id": ["x"]}), tmp_path / folder / "part-0.parquet")
    (tmp_path / "e/_SUCCESS").touch()
    assert read(tmp_path, None, None, file)[0] == [("x", None, "1"), ("x", "a/b", "007")]
    assert read(tmp_path, None, ["year", "id"], file)[0] == [("1", "x"), ("007", "x")]


def test_a_files_own_column_comes_before_its_partition(tmp_path):
    (tmp_path / "day=1").mkdir()
    (tmp_path / "day=1/a.csv").write_text("id,day\nx,1.5\n")
    assert read(tmp_path, None, ["day"], "*/a.csv")[0] == [("1.5",)]


def test_parts(tmp_path):
    (tmp_path / "b.csv").write_text("id\n1\n")
    (tmp_path / "a.jsonl").write_text('{"id": 2}\n')
    parts = ("b.csv", "train"), ("a.jsonl", "test")
    rows = read(tmp_path, None, [SPLIT_COLUMN, "id"], parts=parts)[0]
    assert rows == [("train", "1"), ("test", "2")]
    assert read(tmp_path, None, parts=(("b.csv", ""), ("a.jsonl", "")))[0] == [("1",), ("2",)]
    with pytest.raises(HeddleError, match=r"b\.csv is in two splits"):
        read(tmp_path, None, parts=(*parts, ("*.csv", "valid")))


def workbook(**sheets):
    """The least that makes an .xlsx file."""

    def cell(place, value):
        if isinstance(value, str):
            return f'<c r="{place}" t="inlineStr"><is><t>{escape(value)}</t></is></c>'
        if isinstance(value, dt.date):
            return f'<c r="{place}" s="1"><v>{(value - dt.date(1899, 12, 30)).days}</v></c>'
        return "" if value is None else f'<c r="{place}"><v>{value}</v></c>'

    def relations(kind, targets):
        kind = f"http://schemas.openxmlformats.org/officeDocument/2006/relationships/{kind}"
        links = (f'<Relationship Id="{i}" Type="{kind}" Target="{t}"/>' for i, t in targets.items())
        return f"<Relationships>{''.join(links)}</Relationships>"

    listed = "".join(f'<sheet name="{name}" r:id="{name}"/>' for name in sheets)
    files = {
        "_rels/.rels": relations("officeDocument", {"book": "xl/workbook.xml"}),
        "xl/workbook.xml": f'<workbook xmlns:r="r"><sheets>{listed}</sheets></workbook>',
        "xl/_rels/workbook.xml.rels": relations(
            "worksheet", {name: f"worksheets/{name}.xml" for name in sheets}
        ),
        "xl/styles.xml": '<styleSheet><cellXfs><xf/><xf numFmtId="14"/></cellXfs></styleSheet>',
    }
    for name, rows in sheets.items():
        body = "".join(
            f'<row r="{n}">{"".join(map(cell, (f"{c}{n}" for c in "ABCDE"), row))}</row>'
            for n, row in enumerate(rows, 1)
        )
        files[f"xl/worksheets/{name}.xml"] = f"<worksheet><sheetData>{body}</sheetData></worksheet>"
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return packed.getvalue()


SALES = [
    [],
    ["Sales of March"],
    ["id", "day", "price", "card"],
    [17850, dt.date(2024, 3, 25), 1.234, 1],
    ["007", None, None, 2.0**60],
    [8, None, 2, None],
    ["Total", None, 3.234],
]


def test_a_workbook(tmp_path):
    (tmp_path / "t.xlsx").write_bytes(workbook(empty=[], sales=SALES))
    table = read_table(Source(tmp_path, "t.xlsx"), None, [])
    assert values.ids(table, "id").to_pylist() == ["17850", "007", "8"]
    assert dates(table, "day")[0][0] == 1711324800
    assert table.columns["price"].to_pylist() == [1.234, None, 2]
    with pytest.raises(HeddleError, match=r"sheet 'sales', row 5.*too large to be exact"):
        values.ids(table, "card")


def test_choosing_a_sheet(tmp_path):
    book = workbook(sales=SALES, empty=[], people=[["id"], ["ann"]])
    with pytest.raises(HeddleError, match=r"sales, people.*`sheet`"):
        read(tmp_path, book, name="t.xlsx")
    assert sheet_names(tmp_path / "t.xlsx") == ["sales", "people"]
    assert read(tmp_path, book, sheet="People")[0] == [("ann",)]
    with pytest.raises(HeddleError, match="Did you mean 'people'"):
        read(tmp_path, book, sheet="peple")
    assert not same_table(*(Source(tmp_path, "t.xlsx", sheet=s) for s in ("sales", "people")))


def triples_of(folder, row, top="", order="auto"):
    rows = [row.format(i=i, h=f"n{i}", r="ab"[i % 2], t=f"n{i + 1}") for i in range(20)]
    (folder / "train.txt").write_text(top + "\n".join(rows))
    raw = TriplesReader(folder, order).read(ReadOptions())
    ids = raw.nodes["entity"].ids.to_pylist()
    found = {
        (ids[src], relation.name, ids[dst])
        for relation, edges in raw.edges.items()
        for src, dst in zip(edges.src, edges.dst, strict=True)
    }
    return found, raw.warnings


@pytest.mark.parametrize(
    ("row", "top", "order"),
    [
        ("{h},{t},{r}", "source,target,type\n", "auto"),
        ("{h},{t},{r},0.5", ":START_ID(A),:END_ID(A),:TYPE,weight\n", "auto"),
        ("{i}\t{h}\t{r}\t{t}", "\thead\trelation\ttail\n", "auto"),
        ("{i}\t{h}\t{r}\t{t}", "\t0\t1\t2\n", "auto"),
        ("{i}\t{h}\t{r}\t{t}", "", "auto"),
        ("{h}  {r} {t}", "# made up\n# h r\n", "auto"),
        ("{h} {t} {r}", "20\n", "htr"),
        ("{r}\t{t}\t{h}", "", "rth"),
    ],
)
def test_triples_in_other_shapes(tmp_path, row, top, order):
    expected = {(f"n{i}", "ab"[i % 2], f"n{i + 1}") for i in range(20)}
    assert triples_of(tmp_path, row, top, order) == (expected, ())


@pytest.mark.parametrize(
    ("test", "options", "expected"),
    [
        ("3 r 1", {}, ["1", "2", "3"]),
        ("1.1 r 2.0", {}, ["1.0", "1.1", "2.0"]),
        (
            "3 r 4",
            {"readings": {"ids": {"entity": {"keeps_point": True}}}},
            ["1.0", "2.0", "3", "4"],
        ),
        ("1.1 r 2.0", {"readings": {"ids": {"entity": {"keeps_point": False}}}}, ["1", "1.1", "2"]),
    ],
)
def test_all_ends_of_triples_read_a_point_alike(tmp_path, test, options, expected):
    (tmp_path / "train.txt").write_text("1.0 7.0 2.0\n")
    (tmp_path / "test.txt").write_text(test)
    raw = TriplesReader(tmp_path).read(ReadOptions(**options))
    assert sorted(raw.nodes["entity"].ids.to_pylist()) == expected
    assert {relation.name for relation in raw.edges} == {"7.0", "r"}
    assert read_ids(["1.0"], "entity", raw.readings).to_pylist() == expected[:1]


def test_rdf_terms_keep_their_point(tmp_path):
    (tmp_path / "g.nt").write_text("<1.0> <p> <2.0> .\n")
    (tmp_path / "train.csv").write_text("id,y\n1.0,a\n2.0,b\n")
    labels = LabelFiles(train="train.csv", id="id", column="y")
    raw = RdfReader(tmp_path / "g.nt", labels, []).read(ReadOptions())
    assert raw.target.split.tolist() == [1, 1]
    assert read_ids(["1.0"], "entity", raw.readings).to_pylist() == ["1.0"]


def test_triples_in_a_doubtful_order(tmp_path):
    assert "data.order=htr" in triples_of(tmp_path, "{h} {t} {r}", "20\n")[1][0]
    assert "data.order=rht" in triples_of(tmp_path, "{r} {h} {t}")[1][0]
    assert triples_of(tmp_path, "{h} {t} {r}", order="hrt")[1] == ()
    with pytest.raises(HeddleError, match="the fourth column is neither"):
        triples_of(tmp_path, "{h} {r} {t} 2020")
    with pytest.raises(HeddleError, match=r"row 2: .* 3 columns. Give a head"):
        triples_of(tmp_path, "{h} {r} {t}", "a r b\na r\n")


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.parquet", "t.xlsx", "train.txt"])
def test_any_bytes_give_a_table_or_a_message(tmp_path, name):
    draw, stored = random.Random(name), io.BytesIO()
    parquet.write_table(pa.table({"id": ["a", "é"], "v": [1.5, None]}), stored)
    sound = {
        "t.csv": 'id,v\n"é,1",1\nb,2\nTotal,3\n'.encode(),
        "t.jsonl": b'{"id": "a", "v": [1]}\n{"id": 2}\n',
        "t.parquet": stored.getvalue(),
        "t.xlsx": workbook(s=[["id", "v"], ["a", 1.5]]),
        "train.txt": b"head\trelation\ttail\na\tr\tb\nb\tr\tc\n",
    }[name]
    noise = [*(bytes([b]) for b in b'\0\t\n\r ",;|#%:\\{[\x1a\x1f\xc3\xff'), b"", b"::", b"\\ud800"]
    keys = [{}, {"header": False}, {"short_rows": "pad"}, {"comment": "#"}, {"quoted": False}]
    keys += [{"delimiter": " "}, {"delimiter": "::"}, {"encoding": "utf-16"}]
    outcomes = set()
    for _ in range(40 if name == "t.jsonl" else 200):
        data = bytearray(sound)
        for _ in range(draw.choice([0, 1, 1, 2, 6])):
            at = draw.randrange(len(data) + 1)
            data[at : at + draw.choice([0, 1, 1, 9])] = draw.choice(noise)
        (tmp_path / name).write_bytes(draw.choice([bytes, bytes, gzip.compress])(data))
        try:
            if name == "train.txt":
                TriplesReader(tmp_path).read(ReadOptions())
            else:
                wanted = draw.choice([None, ["id", "v"], ["0"]])
                rows, numbers, _ = read(tmp_path, None, wanted, name, **draw.choice(keys))
                assert numbers == sorted(set(numbers))
                assert len(rows) == len(numbers)
            outcomes.add("table")
        except HeddleError:
            outcomes.add("message")
    assert outcomes == {"table", "message"}
