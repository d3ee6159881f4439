"""Damaged files and cells, of each format that Heddle parses, give a result or a refusal."""

import random
import re
from contextlib import suppress

import pytest

from heddle.dataset.readers.rdf import LabelFiles, RdfReader
from heddle.dataset.readers.tables import TablesReader
from heddle.dataset.readers.triples import TriplesReader
from heddle.ingest.cells import values
from heddle.ingest.cells.clock import Clock
from heddle.ingest.cells.dates import dates, seconds_of_day
from heddle.ingest.cells.months import later
from heddle.ingest.cells.numbers import numbers
from heddle.ingest.read_options import ReadOptions
from heddle.ingest.spec.parse import load_spec
from heddle.runtime.errors import HeddleError
from tests.data.test_cells import column

PIECES = [
    *"\n\t ,;|\"'#-+.:/()[]{}%$\\0\0\r\u00e9\u0663",
    *("9" * 20, "-1", "1e999", "nan", "E+12", "BST", "+25:99", "Europe/", "0000", "mo", "null"),
]
CELLS = [
    "2024-08-27 16:09:09 CEST", "24/08/27", "27.08.2024 4:09 PM +01:00", "45376.5", "20240827",
    "Tue Aug 27 16:09:09 BST 2024", "14:30", " $(1,305.00)", "1.234,5 \u20ac", "5.40002E+12",
    "3 months", "1.5d",
]  # fmt: skip
TABLES = {
    "graph.yaml": """nodes:
  shop: {file: shops.csv, id: [town, number], features: {rent: numeric}}
edges:
  sold:
    file: sold.csv
    src: {type: shop, column: code, to: code}
    dst: {type: item, column: items}
    explode: [items, at]
    time: at
    time_zone: Europe/London
predict: {node: shop, forecast: {of: sold, aggregate: count}, horizon: 1mo}
""",
    "shops.csv": 'Shops\n\ntown,number,code,rent\na,1,x,"$1,000"\na,2,y,$-\n',
    "sold.csv": "code;items;at\nx;p|q;2024-01-05 10:00|2024-02-05 10:00\n"
    "y;p|q|p;2024-01-09 10:00|2024-03-05 10:00|2024-04-30 10:00 BST\n",
}
LAYOUTS = {
    "graph.yaml": """nodes:
  user: {file: users.tsv, id: id}
edges:
  likes: {file: likes.txt, list_from: 1, src: {type: user, column: 0}, dst: {type: item, column: 1}}
predict: {node: user, column: y, split: {train: a, test: b}}
""",
    "users.tsv": "id\ty\ta\tb\n0\t0.5\t1\t0\n1\t1.5\t0\t1\n",
    "likes.txt": "0 5 6 7\n1 5\n",
}
DATED = {"train.txt": "a\tr\tb\t0\t0\nb\tr\tc\t24\t0\n", "test.txt": "c\tr\ta\t48\t0\n"}
MARKED = {"train.csv": "head,relation,tail,label\na,r,b,1\n", "test.csv": "b,r,a,-1\na,r,c,1\n"}
RDF = {"g.nt": '<a:x> <a:p> "1" .\n<a:y> <a:p> <a:x> .\n', "y.tsv": "iri\ty\n<a:x>\tp\na:y\tq\n"}


def damaged(text, draw):
    tokens = re.findall(r"\w+|\W", text)
    for _ in range(draw.choice([1, 1, 2, 3])):
        at = draw.randrange(len(tokens) + 1)
        new = draw.choice([[], [draw.choice(PIECES)], [draw.choice(PIECES)], tokens[at - 1 : at]])
        tokens[at : at + draw.choice([0, 1, 1, 1, 2, 30])] = new
    return "".join(tokens)


def tables(folder):
    return TablesReader(load_spec(folder))


def rdf(folder):
    return RdfReader(folder, LabelFiles(train="y.tsv", id="iri", column="y"), [])


FORMATS = {
    "tables": (TABLES, tables), "layouts": (LAYOUTS, tables), "rdf": (RDF, rdf),
    "dated": (DATED, TriplesReader), "marked": (MARKED, TriplesReader),
}  # fmt: skip


def read_damaged(folder, name, seed):
    """The files as they are for seed 0, and otherwise with one of them damaged."""
    (files, reader), draw = FORMATS[name], random.Random(seed)
    chosen = seed and draw.choice(list(files))
    for file, text in files.items():
        (folder / file).write_bytes((damaged(text, draw) if file == chosen else text).encode())
    return reader(folder).read(ReadOptions())


def read_damaged_cells(seed):
    draw = random.Random(seed)
    cell = draw.choice(CELLS)
    keys = draw.choice([{}, {"time_zone": "America/Santiago"}, {"date_order": "year_first"}])
    cells, read = [damaged(cell, draw), draw.choice([cell, damaged(cell, draw)])], 0
    for parse in (
        dates, numbers, seconds_of_day, values.ids, Clock(horizon="1d").read,
        lambda *_: Clock().moment(cells[0]), lambda *_: later(1e9, Clock().duration(cells[0])),
    ):  # fmt: skip
        with suppress(HeddleError):
            parse(column(*cells, **keys), "v")
            read += 1
    return read


@pytest.mark.parametrize("name", FORMATS)
def test_damaged_files_give_a_graph_or_a_refusal(tmp_path, name):
    assert read_damaged(tmp_path, name, 0).edges
    graphs = []
    for seed in range(1, 25):
        with suppress(HeddleError):
            graphs.append(read_damaged(tmp_path, name, seed))
    assert 0 < len(graphs) < 24


@pytest.mark.slow
def test_damaged_cells_give_values_or_a_refusal():
    assert sum(map(read_damaged_cells, range(12))) > 12
