"""`heddle-init` on made-up folders and databases."""

import logging
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from heddle import console
from heddle.dataset.readers.tables import TablesReader
from heddle.ingest.init.proposal import write_proposal
from heddle.ingest.init.yaml_text import comment, flow
from heddle.ingest.read_options import ReadOptions
from heddle.ingest.spec.parse import load_spec
from heddle.runtime.errors import HeddleError
from tests.data.test_file_formats import workbook
from tests.helpers import python
from tests.shop import shop_frames, write_shop

N = 40
PAIRS = np.array([(i, (i + step) % N) for i in range(N) for step in (1, 3)])


def draw(count, size, start=0):
    """Every one of `count` numbers, in an order that follows nothing else."""
    return np.random.default_rng([count, size, start]).permutation(np.arange(size) % count) + start


def days(offsets):
    return (pd.Timestamp("2023-01-01") + pd.to_timedelta(offsets, "D")).strftime("%Y-%m-%d")


def tagged(prefix, numbers):
    return [f"{prefix}{number}" for number in numbers]


class Proposal:
    """Of a source whose graph loads."""

    def __init__(self, source, output=None):
        self.path = write_proposal(source, output)
        self.text = self.path.read_text()
        self.said = " ".join(re.findall(r"(?m)^# +(.*)", self.text))
        self.yaml = yaml.safe_load(self.text)
        self.nodes, self.edges = self.yaml.get("nodes", {}), self.yaml["edges"]
        self.graph = self.read(self.path)
        self.counts = {name: nodes.count for name, nodes in self.graph.nodes.items()}
        self.sizes = {(r.src, r.dst): len(edges.src) for r, edges in self.graph.edges.items()}

    @staticmethod
    def read(path):
        return TablesReader(load_spec(path)).read(ReadOptions(0, "auto"))

    def forecasts(self):
        """The graph of each commented forecast, uncommented."""
        body = re.sub(r"(?m)^predict:.*", "", self.text)
        for line in re.findall(r"(?m)^# (predict: .*horizon.*)", self.text):
            (path := self.path.with_name("asked.yaml")).write_text(f"{body}\n{line}\n")
            yield yaml.safe_load(line)["predict"], self.read(path)


@pytest.fixture
def propose(tmp_path):
    def write_and_propose(files):
        for name, content in files.items():
            (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, str):
                path.write_text(content)
            elif name.endswith(".parquet"):
                pd.DataFrame(content).to_parquet(path)
            else:
                pd.DataFrame(content).to_csv(path, index=False)
        return Proposal(tmp_path / "data", tmp_path / "out" / "graph.yaml")

    return write_and_propose


def lines(rows, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize("prefix", ["", "n"])
@pytest.mark.parametrize(
    "header",
    [
        "source,target",
        "caller,callee",
        "user_id,friend_id",
        "page_a,page_b",
        "ant,bee",
        "id1,id2",
        "",
    ],
)
def test_ends_that_share_their_values_are_one_type(propose, header, prefix):
    rows = lines([tagged(prefix, pair) for pair in PAIRS])
    found = propose({"links.csv": f"{header}\n{rows}".lstrip()})
    assert list(found.counts.values()) == [N]
    assert list(found.sizes.values()) == [len(PAIRS)]


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("user_id,item_id", PAIRS),
        ("ant,bee", np.stack([draw(N, 80), draw(9, 80)], 1)),
        ("source,target", [(f"a{a}", f"b{b}") for a, b in PAIRS]),
    ],
)
def test_ends_of_two_kinds_stay_two_types(propose, header, rows):
    assert len(propose({"links.csv": f"{header}\n{lines(rows)}"}).counts) == 2


@pytest.mark.parametrize(
    ("own", "key", "ids"),
    [
        ("customer_id", "customer_id", range(N)),
        ("id", "userId", range(N)),
        ("id", "buyer_id", range(N)),
        ("id", "uid", range(N)),
        ("id", "who", tagged("u", range(N))),
        ("id", "holder", range(10**6, 10**6 + 997 * N, 997)),
    ],
)
def test_a_key_joins_the_table_that_holds_its_values(propose, own, key, ids):
    ids = np.array(ids)
    found = propose(
        {
            "users.csv": {own: ids, "age": draw(30, N, 18)},
            "visits.csv": {key: ids[draw(N, 90)], "shop_id": draw(6, 90), "stars": draw(5, 90)},
        }
    )
    assert found.counts == {"user": N, "shop": 6}
    assert found.edges["visits"]["features"] == {"stars": "numeric"}


@pytest.mark.parametrize("prefix", ["", "n"])
def test_a_table_that_lists_only_some_nodes_still_joins_them(propose, prefix):
    ends = {"source": tagged(prefix, PAIRS[:, 0]), "target": tagged(prefix, PAIRS[:, 1])}
    listed = {"id": tagged(prefix, range(0, N, 4)), "age": draw(3, N // 4)}
    assert propose({"nodes.csv": listed, "edges.csv": ends}).counts == {"node": N}


def test_amounts_that_happen_to_be_ids_join_nothing(propose):
    places = [*map(str, draw(20, 89, 1)), "D"]
    found = propose(
        {
            "users.csv": {"id": range(3000), "age": draw(30, 3000, 18)},
            "cars.csv": {
                "id": range(90),
                "user_id": draw(90, 90) * 9,
                "built": draw(9, 90, 1990),
                "place": places,
            },
        }
    )
    assert found.sizes == {("car", "user"): 90}
    assert list(found.nodes["car"]["features"]) == ["built", "place"]


def test_a_second_unique_column_is_the_id_if_other_tables_use_it(propose):
    logins = np.array(tagged("ann", range(N)))
    found = propose(
        {
            "users.csv": {"id": range(N), "login": logins, "age": draw(9, N)},
            "follows.csv": {"who": logins[PAIRS[:, 0]], "whom": logins[PAIRS[:, 1]]},
        }
    )
    assert (found.nodes["user"]["id"], found.counts) == ("login", {"user": N})


@pytest.mark.parametrize("counter", ["", "Unnamed: 0", "index"])
def test_row_counters_are_no_features_but_can_be_ids(propose, counter, tmp_path):
    people = [(i, f"n{i}", 20 + i % 7, "ab"[i % 2], "x") for i in range(N)]
    pairs = [(i, f"n{a}", f"n{b}") for i, (a, b) in enumerate(PAIRS)]
    found = propose(
        {
            "nodes.csv": f"{counter},id,age,label,class\n{lines(people)}",
            "edges.csv": f"{counter},source,target\n{lines(pairs)}",
        }
    )
    assert (found.counts, found.sizes) == ({"node": N}, {("node", "node"): len(PAIRS)})
    assert found.nodes["node"]["features"] == {"age": "numeric"}
    assert not found.edges["edges"]["features"]
    assert found.yaml["predict"] == {"node": "node", "column": "label"}
    found.path.unlink()
    by_position = propose(
        {
            "nodes.csv": f"{counter},age\n{lines((i, 20 + i % 7) for i in range(N))}",
            "edges.csv": f"{counter},source,target\n{lines((i, *p) for i, p in enumerate(PAIRS))}",
        }
    )
    assert (by_position.counts, by_position.sizes) == (found.counts, found.sizes)


def test_neo4j_headers(propose):
    found = propose(
        {
            "people.csv": "id:ID(Person),age:int,:LABEL\n"
            + lines((i, i % 9, "P") for i in range(N)),
            "films.csv": "id:ID(Film),size:int,:LABEL\n" + lines((i, i % 5, "F") for i in range(N)),
            "saw.csv": ":START_ID(Person),:END_ID(Film),:TYPE\n"
            + lines((*p, "SAW") for p in PAIRS),
        }
    )
    assert found.sizes == {("person", "film"): len(PAIRS)}
    assert found.edges["saw"]["relation"] == ":TYPE"
    assert "predict" not in found.yaml


def test_triples_with_a_file_for_each_split(propose):
    triples = [(f"e{a}", ("near", "far")[i % 2], f"e{b}") for i, (a, b) in enumerate(PAIRS)]
    parts = {"train": triples[:60], "valid": triples[60:70], "test": triples[70:]}
    found = propose({f"{split}.txt": lines(rows, "\t") for split, rows in parts.items()})
    assert found.counts == {"entity": N}
    assert [len(edges.src) for edges in found.graph.edges.values()] == [N, N]
    assert found.graph.target.rule.by == "given"


def test_each_file_gets_the_keys_that_it_needs(propose):
    people = [
        (i, "\\N" if i % 5 else i + 0.5, ("NA", "DE")[i % 2], "x")[: 4 - (i == 7)] for i in range(N)
    ]
    found = propose(
        {
            "people.csv": "id,height,country,note\n" + lines(people),
            "knows.txt": "# A network\n# From\tTo\n" + lines(PAIRS, "\t") + "# End\n",
            "rated.dat": lines(((a, b, 1 + a % 5, 10**9 + 9 * a * b) for a, b in PAIRS), "::"),
        }
    )
    person = found.nodes["person"]
    assert (person["missing"], person["short_rows"]) == (["\\N"], "pad")
    assert (found.edges["knows"]["comment"], found.edges["knows"]["header"]) == ("#", False)
    rated = found.edges["rated"]
    assert (rated["time"], rated["features"]) == ("3", {"2": "numeric"})
    assert found.counts == {"person": N}
    assert [len(edges.src) for edges in found.graph.edges.values()] == [len(PAIRS)] * 2


def test_everything_is_read_or_named(propose, caplog):
    visits = {"person_id": draw(N, 60), "shop_id": draw(4, 60)}
    caplog.set_level(logging.INFO, "heddle")
    logging.getLogger("heddle.ingest.init").addHandler(caplog.handler)
    found = propose(
        {
            "people.csv": {"id": range(N), "age": draw(9, N)},
            "visits_2023.csv": visits,
            "visits_2024.csv": visits | {"shop_id": draw(4, 60, 4)},
            "returns/year=2024/part-0.parquet": visits,
            "more/calls.parquet": visits,
            "about.txt": "These tables, which are made up, are for one test of the command only.\n"
            * 3,
            "plan.docx": "",
            "photos/a.png": "",
            "empty.csv": "a,b\n",
            "broken.parquet": "id",
            "rates.csv": {"currency": ["EUR", "USD"], "rate": [1.0, 1.1]},
        }
    )
    logging.getLogger("heddle.ingest.init").removeHandler(caplog.handler)
    sizes = {relation.name: len(edges.src) for relation, edges in found.graph.edges.items()}
    assert sizes == {"visits": 120, "returns": 60, "calls": 60}
    for name in ("about.txt", "plan.docx", "photos/", "empty.csv", "broken.parquet", "rates.csv"):
        assert f"- {name}: " in found.said
        assert f"Left out: {name}: " in caplog.text


def test_a_workbook_gives_a_table_for_each_sheet(tmp_path):
    people = [["id", "age"], *([i, 20 + i % 7] for i in range(N))]
    sheets = {"people": people, "knows": [["src", "dst"], *PAIRS.tolist()], "blank": []}
    (tmp_path / "book.xlsx").write_bytes(workbook(**sheets, notes=[["Made up"], ["by us"]]))
    found = Proposal(tmp_path / "book.xlsx")
    assert found.sizes == {("person", "person"): len(PAIRS)}
    assert "sheet 'blank': " in found.said and "sheet 'notes': " in found.said


def shop():
    customer, day = draw(N, 400), draw(360, 400, 30)
    day = np.minimum(day, 100 + 9 * customer)  # The first customers stop buying.
    return {
        "customers.csv": {
            "id": range(N),
            "signed_up": days(draw(30, N)),
            "born": days(-9000 - draw(N, N)),
            "last_login": days(draw(N, N, 300)),
            "total_spent": draw(17, N) * 1.5,
            "city": tagged("c", draw(4, N)),
        },
        "products.csv": {"id": range(25), "price": draw(9, 25) + 0.5},
        "orders.csv": {
            "id": range(400),
            "customer_id": customer,
            "shipped": days(day + 3),
            "placed": days(day),
            "status": tagged("s", draw(3, 400)),
            "total": draw(50, 400) + 0.25,
        },
        "order_items.csv": {
            "order_id": draw(400, 900),
            "product_id": draw(25, 900),
            "quantity": draw(4, 900, 1),
        },
        "logins.csv": {"customer_id": draw(N, 200), "at": days(draw(200, 200, 30))},
    }


def test_a_shop(propose):
    found = propose(shop())
    assert found.sizes == {
        ("order", "customer"): 400,
        ("product", "order"): 900,
        ("customer", "customer"): 200,
    }
    times = {name: entry.get("time") for name, entry in (found.nodes | found.edges).items()}
    assert times == {
        "customer": "signed_up",
        "product": None,
        "order": "placed",
        "order_customer": None,
        "order_items": {"from": "order"},
        "logins": "at",
    }
    assert found.nodes["customer"]["features"] == {
        "born": "date",
        "city": "category",
        "signed_up": "date",
    }
    assert found.nodes["order"]["features"] == {"total": "numeric"}
    assert found.edges["order_items"]["features"] == {"quantity": "numeric"}
    for column in ("last_login", "total_spent", "shipped", "status"):
        assert re.search(rf"column '{column}': [^:]*probably updated after", found.said)
    asked = list(found.forecasts())
    assert {question["node"] for question, _ in asked} == {"customer", "product"}
    assert all(len(graph.target.time) > 10 for _, graph in asked)


def test_a_count_of_later_rows_is_pointed_out_whatever_it_is_called(propose):
    customer = np.repeat(np.arange(N), draw(9, N, 1))
    found = propose(
        {
            "customers.csv": {"id": range(N), "zeal": np.bincount(customer), "age": draw(13, N)},
            "calls.csv": {"customer_id": customer, "at": days(draw(99, len(customer)))},
        }
    )
    assert found.nodes["customer"]["features"] == {"age": "numeric"}
    assert "'zeal': it follows the number of rows in calls.csv" in found.said


def test_rows_inherit_the_time_of_their_event(propose):
    def rows(name, size, **more):
        keys = {"raceId": draw(30, size, 1), "driverId": draw(N, size, 1)}
        return {name: range(1, size + 1), **keys, "points": draw(7, size), **more}

    results = rows("resultId", 300, statusId=draw(3, 300, 1))
    results["raceId"][:2] = 0
    found = propose(
        {
            "races.csv": {
                "raceId": range(1, 31),
                "year": 2023 + draw(2, 30),
                "date": days(np.arange(30) * 14),
            },
            "drivers.csv": {"driverId": range(1, N + 1), "dob": days(-9000 - draw(N, N))},
            "status.csv": {"statusId": [1, 2, 3], "status": ["Finished", "Engine", "Crash"]},
            "results.csv": results,
            "driver_results.csv": rows("driverResultsId", 200),
        }
    )
    assert found.counts == {"race": 30, "driver": N, "status": 3, "result": 298}
    assert (
        found.nodes["result"]["time"] == found.edges["driver_results"]["time"] == {"from": "race"}
    )
    assert found.nodes["result"]["features"] == {"points": "numeric", "statusId": "category"}
    assert found.edges["driver_results"]["features"] == {"points": "numeric"}
    assert "time" not in found.nodes["driver"]
    assert not found.nodes["race"]["features"]
    assert len(list(found.forecasts())) >= 2


def test_one_table_of_sales_and_a_table_of_labels(propose):
    invoice = draw(300, 900)
    customers = np.where(invoice % 10, 12_000 + invoice * 7 % N, np.nan)
    found = propose(
        {
            "sales.csv": {
                "InvoiceNo": ["C" * int(number == 5) + str(5000 + number) for number in invoice],
                "StockCode": tagged("S", draw(60, 900)),
                "Quantity": draw(12, 900) - 1,
                "InvoiceDate": days(invoice),
                "CustomerID": customers,
            },
            "labels.csv": {
                "CustomerID": np.tile(np.arange(12_000, 12_000 + N), 6),
                "date": days(np.repeat(np.arange(6) * 30 + 90, N)),
                "again": draw(2, 6 * N),
                "split": np.repeat(["train"] * 4 + ["valid", "test"], N),
            },
        }
    )
    assert found.sizes == {("customer", "product"): 810}
    assert found.edges["sales"]["features"] == {"Quantity": "numeric"}
    assert found.yaml["predict"] == {
        "node": "customer",
        "file": "../data/labels.csv",
        "id": "CustomerID",
        "time": "date",
        "horizon": "30d",
        "dangling": "drop",
        "column": "again",
        "split": "split",
    }
    asked = [question for question, _ in found.forecasts()]
    assert asked[0]["forecast"]["where"] == {"Quantity": {"above": 0}}
    assert {"edge": "sales", "horizon": "30d", "repeats": True} in asked


def test_a_label_in_a_timed_table_is_split_by_time(propose):
    payments = {"id": range(200), "card_id": draw(N, 200), "shop_id": draw(9, 200)}
    payments |= {"timestamp": 1_700_000_000 + 3600 * draw(200, 200), "is_fraud": draw(2, 200)}
    found = propose({"payments.csv": payments})
    assert found.yaml["predict"] == {
        "node": "payment",
        "column": "is_fraud",
        "split": {"by": "time"},
    }


def test_a_labelled_node_is_not_cut_off_from_its_rows_by_the_day_it_joined(propose):
    files = shop()
    files["customers.csv"]["churned"] = draw(2, N)
    found = propose(files)
    assert "time" not in found.nodes["customer"]
    assert "'churned': it has no time, so the model sees rows from after" in found.said


def test_rows_without_a_time_are_left_out_aloud(propose):
    files = shop()
    files["orders.csv"]["placed"] = ["", *files["orders.csv"]["placed"][1:]]
    found = propose(files)
    assert found.counts["order"] == 399
    assert "'placed': 1 rows have no time" in found.said


def test_features_and_lists_of_ids(propose):
    found = propose(
        {
            "papers.parquet": {
                "id": tagged("p", range(N)),
                "title": [f"On the number {i}" for i in range(N)],
                "topics": [("a|b", "b")[i % 2] for i in range(N)],
                "embedding": [[i / 2, 1.0] for i in range(N)],
                "cites": [tagged("p", [(i + 1) % N, (i + 2) % N]) for i in range(N)],
                "venue_id": draw(3, N),
                "author_ids": [str([i % 5, 5 + i % 3]) for i in range(N)],
                "year": draw(9, N, 2000),
            }
        }
    )
    paper = found.nodes["paper"]
    assert paper["features"] == {"title": "text", "topics": "tags", "embedding": "vector"}
    assert paper["time"] == "year"
    assert found.sizes == {
        ("paper", "paper"): 2 * N,
        ("paper", "venue"): N,
        ("paper", "author"): 2 * N,
    }


def test_a_database_with_declared_keys(database, tmp_path):
    def insert(table, rows):
        return f"INSERT INTO {table} VALUES " + ", ".join(map(str, rows))

    database.run(
        'CREATE TABLE "Staff" (age INT, badge INT PRIMARY KEY)',
        "CREATE TABLE rooms (size INT, door INT PRIMARY KEY)",
        'CREATE TABLE bookings (a INT REFERENCES "Staff", b INT REFERENCES rooms (door), '
        "hours INT, day DATE, PRIMARY KEY (a, b, day))",
        "CREATE TABLE notes (a INT, b INT, day DATE, FOREIGN KEY (a, b, day) REFERENCES bookings)",
        "CREATE TABLE unused (id INT)",
        "CREATE VIEW long_bookings AS SELECT * FROM bookings",
        insert('"Staff"', [(20 + i % 7, i) for i in range(N)]),
        insert("rooms", [(i % 3, i) for i in range(N)]),
        insert("bookings", [(a, b, a % 4, days([a + b])[0]) for a, b in PAIRS.tolist()]),
        insert("notes", [(0, 1, "2023-01-02")]),
    )
    source = database.address if database.kind == "postgres" else tmp_path / database.address
    found = Proposal(source, tmp_path / "graph.yaml")
    assert found.yaml["database"] == database.address
    assert {name: node["id"] for name, node in found.nodes.items()} == {
        "staff": "badge",
        "room": "door",
        "booking": ["a", "b", "day"],
    }
    assert found.sizes == {
        ("booking", "staff"): len(PAIRS),
        ("booking", "room"): len(PAIRS),
        ("booking", "booking"): 1,
    }
    assert found.nodes["booking"]["time"] == "day"
    assert found.edges["notes"]["src"] == {"type": "booking", "key": ["a", "b", "day"]}
    for said in ("long_bookings: a view", "unused: it has no rows"):
        assert said in found.said


@pytest.mark.parametrize(
    "name",
    ['a: "b" #c', "x\npredict: {edge: all}", "\x1b[2J\u2028\x85", "null", "007", "${oc.env:HOME}",
     "\\N", "it's \\", "- [a, *b]", "caf\u00e9 \U0001f600\U000e0001", "a\u00a0b"],
)  # fmt: skip
def test_names_stay_text(name):
    assert yaml.safe_load(f"{flow(name)}: {flow([name])}  {comment(name)}") == {name: [name]}


def test_odd_names_reach_the_graph_and_no_further(propose):
    odd, skipped = 'a: "b" #c', "x\npredict: {edge: all}\x1b"
    found = propose(
        {
            "people [1]: #.parquet": {
                "id": tagged("n", range(N)),
                odd: draw(7, N),
                skipped: ["k"] * N,
            },
            "knows.csv": {"src": tagged("n", PAIRS[:, 0]), "dst": tagged("n", PAIRS[:, 1])},
            f"{skipped}.doc": "",
        }
    )
    assert [node["features"] for node in found.nodes.values()] == [{odd: "numeric"}]
    assert "predict" not in found.yaml
    assert "\x1b" not in found.text


def test_no_file_is_replaced(propose, tmp_path):
    found = propose({"links.csv": lines(PAIRS)})
    (link := tmp_path / "link.yaml").symlink_to("absent")
    for output in (found.path, tmp_path / "data" / "links.csv", link):
        with pytest.raises(HeddleError, match="exists already"):
            write_proposal(tmp_path / "data", output)
    assert found.path.read_text() == found.text
    assert not (tmp_path / "absent").exists()


def test_the_command_never_repeats_a_password(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["heddle-init", "postgresql://me:hunter2@127.0.0.1:1/shop"])
    monkeypatch.setattr(console, "log", logging.getLogger("unused"))
    with pytest.raises(SystemExit, match="2"):
        console.init()
    said = capsys.readouterr().err
    assert "PGPASSWORD" in said and "hunter2" not in said
    assert not list(Path().iterdir())


def test_init_proposes_the_spec_and_never_overwrites(tmp_path):
    frames = shop_frames()
    odd = 'a: "b" #c'
    frames["customers.csv"] = frames["customers.csv"].rename(
        columns={"segment": "label", "age": odd}
    )
    write_shop(tmp_path, frames).unlink()
    spec = load_spec(write_proposal(tmp_path, None))
    assert {n: {f.column: f.type for f in node.features} for n, node in spec.nodes.items()} == {
        "customer": {odd: "numeric", "country": "category", "joined": "date"},
        "product": {"title": "text", "tags": "tags"},
        "maker": {},
    }
    ends = {(edge.src.type, edge.dst.type) for edge in spec.edges.values()}
    assert ends == {("customer", "product"), ("product", "maker")}
    assert Proposal.read(Path(spec.origin)).target.labels.classes == ("garden", "kitchen", "sport")
    with pytest.raises(HeddleError, match="exists already"):
        write_proposal(tmp_path, None)


@pytest.mark.slow
@pytest.mark.parametrize("database", ["postgres"], indirect=True)
def test_the_command_proposes_for_a_server(database):
    database.run(
        "CREATE SCHEMA net",
        f"CREATE TABLE net.links AS SELECT i AS src, (i + 1) % {N} AS dst "
        f"FROM generate_series(0, {N - 1}) AS i",
    )
    assert (
        python(
            "-c", "from heddle.console import init; init()", database.address, cwd=database.folder
        ).returncode
        == 0
    )
    assert Proposal.read(database.folder / "graph.yaml").nodes["node"].count == N
