"""`heddle-predict` writes a table whole or not at all, and never one that the graph reads."""

import json
import sqlite3
from contextlib import closing

import pyarrow as pa
import pytest
import yaml

import heddle
from heddle.ingest.databases.connect import with_writer
from heddle.ingest.databases.in_use import reader_of
from heddle.ingest.databases.snapshot import identifier
from heddle.ingest.databases.writing import try_out
from heddle.predict.database_output import DatabaseOutput
from heddle.predict.predictor import Predictor
from heddle.runtime.errors import HeddleError
from tests.commands import command, quick
from tests.databases import PASSWORD, Database

SALES = [
    (f"{t * t % 11:03}", f"p{t % 7}", f"2024-{1 + t % 12:02}-{1 + t % 23:02}") for t in range(200)
]
ENDS = {"src": {"type": "user", "column": "u"}, "dst": {"type": "item", "column": "i"}, "time": "t"}
QUESTION = {"node": "user", "forecast": {"of": "bought", "aggregate": "count"}, "horizon": "30d"}


def fill(database, **table):
    """Returns the path of its graph.yaml."""
    database.run(
        "CREATE TABLE sales (u TEXT, i TEXT, t DATE)",
        f"INSERT INTO sales VALUES {', '.join(map(str, SALES))}",
        "CREATE TABLE banned (u TEXT)",
        "CREATE VIEW allowed AS SELECT * FROM sales WHERE u NOT IN (SELECT u FROM banned)",
    )
    edges = {"bought": ENDS | (table or {"table": "sales"})}
    spec = {"database": database.address, "edges": edges, "predict": QUESTION}
    (path := database.folder / "graph.yaml").write_text(yaml.safe_dump(spec))
    return path


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    keys = *quick(fill(Database("sqlite", folder, "shop.db"))), "trainer.evaluate=false"
    command("train", *keys, "model.trees=false", f"run_dir={folder / 'run'}")
    return folder / "run"


@pytest.fixture
def no_slow_work(monkeypatch):
    monkeypatch.setattr(Predictor, "_load", lambda *_, **__: pytest.fail("the graph was loaded"))


def predict(run_dir, database, *keys, status=0):
    keys = f"run_dir={run_dir}", "data.path=graph.yaml", f"output={database.address}", *keys
    return command("predict", *keys, cwd=database.folder, status=status)


def test_a_table_is_created_appended_to_and_replaced(run_dir, database):
    fill(database)
    name = 'x"; DROP TABLE sales; --.y'
    expected = heddle.Run(run_dir).predict(ids=["001", "003"]).to_pydict()
    predict(run_dir, database, f"table={name}", "ids=[001,003]")
    found = database.read(name)
    assert list(found) == list(expected) and found["id"] == ["001", "003"]
    assert found["prediction"] == pytest.approx(expected["prediction"])
    assert list(map(str, found["time"])) == list(map(str, expected["time"]))

    assert "mode=append" in predict(run_dir, database, f"table={name}", status=2).stderr
    predict(run_dir, database, f"table={name.upper()}", "ids=[004]", "mode=append")
    database.run(f"CREATE VIEW board AS SELECT id FROM {identifier(name)}")
    assert database.read("board")["id"] == ["001", "003", "004"]
    predict(run_dir, database, f"table={name}", "ids=[005]", "mode=replace")
    assert database.read("board")["id"] == ["005"] and len(database.read("sales")["u"]) == 200


def test_lists_and_odd_names_arrive(database):
    database.run("CREATE TABLE other (x TEXT)")
    vectors = pa.array([[0.5, 1], [2, 3]], pa.list_(pa.float32(), 2))
    rows = {'a "b"; ?': ["007", "it's"], "v": vectors, "tags": [["x"], []], "none": pa.nulls(2)}
    rows |= {
        "n": [1, None],
        "yes": [True, False],
        "at": pa.array([0, 1], pa.timestamp("us", "UTC")),
    }
    for mode in ("create", "replace", "append"):
        DatabaseOutput(database.location, "out", mode).write(
            [pa.table(rows)[:1], pa.table(rows)[1:]]
        )
    found = database.read("out")
    lists = [json.loads(v) if database.kind == "sqlite" else v for v in found["v"]]
    assert found['a "b"; ?'] == ["007", "007", "it's", "it's"] and list(found) == list(rows)
    assert lists[1:3] == [[0.5, 1], [2, 3]] and str(found["at"][0]).startswith(
        "1970-01-01 00:00:00"
    )


@pytest.mark.parametrize("mode", ["append", "replace"])
def test_a_failure_leaves_the_old_table_whole(database, mode):
    database.run("CREATE TABLE out (id TEXT CHECK (id <> 'bad'))", "INSERT INTO out VALUES ('old')")
    output = DatabaseOutput(database.location, "out", mode)

    def interrupted():
        yield pa.table({"id": ["a"]})
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        output.write(interrupted())
    with pytest.raises(HeddleError, match="Nothing has changed"):
        output.write([pa.table({"id": ["a"] * 70_000 + ["bad"]})])
    with pytest.raises(HeddleError, match="Nothing has changed"):  # It fails after the drop.
        output.write([pa.table({"id": ["a"], "X": [1], "x": [1], "x" * 64: [1]})])
    assert database.read("out") == {"id": ["old"]}


def test_a_table_that_lacks_a_column_is_refused_before_more_rows_are_predicted(database):
    database.run("CREATE TABLE out (id TEXT)")

    def rows():
        yield pa.table({"id": ["a"], "prediction": [0.5]})
        pytest.fail("the rest was predicted")

    with pytest.raises(HeddleError, match="'out' has no column 'prediction'"):
        DatabaseOutput(database.location, "out", "append").write(rows())


def test_no_rows_make_an_empty_table(database):
    database.run("CREATE TABLE out (id TEXT)", "INSERT INTO out VALUES ('old')")
    DatabaseOutput(database.location, "out", "replace").write([pa.table({"id": ["a"]})[:0]])
    assert database.read(query="SELECT count(*) AS n FROM out") == {"n": [0]}


def test_ids_never_become_numbers(database):
    database.run("CREATE TABLE out (id INTEGER)", "INSERT INTO out VALUES (1)")
    rows = [pa.table({"id": ["007"]})]
    with pytest.raises(HeddleError, match=r"has 'id' as (?i:integer), and its values need TEXT"):
        DatabaseOutput(database.location, "out", "append").write(rows)
    DatabaseOutput(database.location, "out", "replace").write(rows)
    assert database.read("out") == {"id": ["007"]}


@pytest.mark.parametrize(
    "source",
    [
        {"table": "allowed"},
        {"query": "WITH scores AS (SELECT * FROM ALLOWED) SELECT *, 1 AS scores FROM scores"},
    ],
)
def test_the_graphs_tables_are_refused(run_dir, database, source, no_slow_work):
    fill(database, **source)
    database.run("CREATE TABLE scores (id TEXT)")
    schema, other = "main", "link.db"
    if database.kind == "postgres":
        schema, other = (
            "public",
            database.address.replace("postgresql", "postgres") + "?user=postgres",
        )
    else:
        (database.folder / other).hardlink_to(database.location)
    for table, output in [("SALES", database.address), (f"{schema}.banned", other)]:
        keys = f"output={output}", f"table={table}", "mode=replace"
        assert "reads this table" in predict(run_dir, database, *keys, status=2).stderr
    assert "is a view" in predict(run_dir, database, "table=allowed", status=2).stderr
    assert "mode=append" in predict(run_dir, database, "table=scores", status=2).stderr
    assert len(database.read("allowed")["u"]) == 200


@pytest.mark.slow
@pytest.mark.parametrize("database", ["postgres"], indirect=True)
def test_postgres_tells_what_lies_behind_its_objects(database, monkeypatch):
    """The graph reads as another user, who may not write."""
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    database.run(
        *(f"CREATE TABLE {name} (x INT)" for name in ("cached", "called", "free")),
        "CREATE MATERIALIZED VIEW cache AS SELECT * FROM cached",
        "CREATE FUNCTION rows() RETURNS SETOF called LANGUAGE plpgsql "
        "AS 'BEGIN RETURN QUERY SELECT * FROM called; END'",
        "CREATE TABLE whole (x INT) PARTITION BY LIST (x)",
        "CREATE TABLE part PARTITION OF whole DEFAULT",
    )
    reader = Database("postgres", database.folder, database.address.replace("postgres@", "reader@"))
    sources = [reader.source("cache"), reader.source(query="SELECT * FROM rows()")]
    sources.append(reader.source("part"))
    for name, expected in zip(("cached", "called", "whole", "free"), [*sources, None], strict=True):
        table = with_writer(database.location, try_out, name, "append")
        assert reader_of(table, database.location, sources) == expected
    with pytest.raises(HeddleError, match="permission denied"):
        with_writer(reader.location, try_out, "scores", "create")


def test_the_database_of_training_is_kept_too(run_dir, tmp_path, no_slow_work):
    fill(database := Database("duckdb", tmp_path, "newer.db"))
    (tmp_path / "link.sqlite").symlink_to(run_dir.parent / "shop.db")
    keys = "output=link.sqlite", "table=sales", "mode=append"
    assert "reads this table" in predict(run_dir, database, *keys, status=2).stderr


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("output=a.sqlite", "table=NAME"),
        ("table=t", "table=t: name its database"),
        ("output=a.csv table=t", "table=t: name its database"),
        ("output=a.csv mode=append", "mode=append: this goes with table"),
        ("output=a.db table=t mode=add", "mode=add: not allowed"),
        ("output=a.db table=", "expected a name"),
        ("output=a.db table=t overwrite=true", "mode=replace"),
        ("output=a.xlsx table=t", "must end in one of .sqlite"),
        ("output=notes.db table=t", "not a SQLite or DuckDB database"),
        ("output=mysql://127.0.0.1/shop table=t", "mysql://"),
        (f"output=postgresql://me:{PASSWORD}@127.0.0.1/shop table=t", "holds a password"),
        (f"output=postgresql://me:{PASSWORD}@127.0.0.1/shop evaluate=true", "holds a password"),
        (f"data.path=postgresql://me:{PASSWORD}@127.0.0.1/shop", "holds a password"),
        ("unknown=drop", "unknown=drop: not allowed"),
    ],
)
def test_a_bad_value_is_refused_at_once(run_dir, tmp_path, keys, message, no_slow_work):
    (tmp_path / "notes.db").write_text("mine")
    errors = command("predict", f"run_dir={run_dir}", *keys.split(), cwd=tmp_path, status=2).stderr
    assert message in errors and "s3cret" not in errors
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(("name", "start"), [("new/a.sqlite", b"SQLite"), ("a.duckdb", b"DUCK")])
def test_a_new_file_goes_by_its_ending(run_dir, tmp_path, name, start):
    keys = f"output={name}", "table=vectors", "embeddings=item"
    command("predict", f"run_dir={run_dir}", *keys, cwd=tmp_path)
    assert start in (tmp_path / name).read_bytes()[:16]
    assert len(Database("", tmp_path, name).read("vectors")["embedding"]) == 7


def test_the_callers_own_connection_keeps_its_log(tmp_path):
    """Had this process closed a descriptor of the file, the helper would delete the log."""
    with closing(sqlite3.connect(path := tmp_path / "a.db", isolation_level=None)) as mine:
        mine.executescript("PRAGMA journal_mode = WAL; CREATE TABLE kept (x)")
        DatabaseOutput(path, "out", "create").write([pa.table({"id": ["a"]})])
        assert (tmp_path / "a.db-wal").exists()
        assert mine.execute("SELECT * FROM out").fetchall() == [("a",)]
