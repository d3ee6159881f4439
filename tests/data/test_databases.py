"""SQLite, DuckDB and PostgreSQL as sources of tables."""

import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import UTC, date, datetime
from operator import methodcaller

import duckdb
import pyarrow as pa
import pytest

import heddle
from heddle.ingest.cells.numbers import numbers
from heddle.ingest.databases import connect, rows
from heddle.ingest.databases import source as database_source
from heddle.ingest.databases.connect import with_snapshot
from heddle.ingest.databases.snapshot import ForeignKey, Snapshot
from heddle.ingest.init.proposal import write_proposal
from heddle.ingest.read_options import ReadOptions
from heddle.ingest.sources import fingerprint, read_table, read_tables
from heddle.runtime.errors import HeddleError
from heddle.runtime.files import file_digest, stamps
from heddle.runtime.helper_process import call_in_helper
from tests.databases import KINDS, PASSWORD, Database

SQLITE, DUCKDB, POSTGRES = KINDS
PEOPLE = (
    "CREATE TABLE people (name TEXT, id INTEGER PRIMARY KEY, score DOUBLE PRECISION)",
    "INSERT INTO people VALUES ('Zoë', 2, 0.5), ('NULL', 10, NULL), ('Al', 1, -999)",
)


def only(*kinds):
    return pytest.mark.parametrize("database", kinds, indirect=True)


def test_tables_views_and_queries(database):
    database.run(*PEOPLE, "CREATE VIEW high AS SELECT id FROM people WHERE score > 0")
    everyone = {"name": ["Al", "Zoë", "NULL"], "id": [1, 2, 10], "score": [-999, 0.5, None]}
    assert database.read("people") == everyone
    assert database.read("People", columns=["Name"]) == {"Name": everyone["name"]}
    assert database.read("high") == {"id": [2]}
    query = (
        "-- A note; it's short\nWITH a AS (SELECT id, ';' AS s FROM people) SELECT * FROM a; -- End"
    )
    assert database.read(query=query) == {"id": [1, 2, 10], "s": [";"] * 3}
    assert database.read(query="SELECT id FROM people WHERE id < 0") == {"id": []}
    emptied = database.read("people", missing=("NULL", "-999"))
    assert (emptied["name"], emptied["score"]) == (["Al", "Zoë", None], [None, 0.5, None])


def test_order_depends_on_the_rows_alone_unless_a_query_sets_it(database):
    rows = ["('b', 1)", "('B', 2)", "('a', 4)", "('a', 3)", "(NULL, 5)"]
    for name, values in (("one", rows), ("two", rows[::-1])):
        database.run(
            f"CREATE TABLE {name} (k TEXT, v INT)", f"INSERT INTO {name} VALUES {', '.join(values)}"
        )
        assert database.read(name)["v"] == [2, 3, 4, 1, 5]
    assert database.read(query="SELECT * FROM one ORDER BY v DESC")["v"] == [5, 4, 3, 2, 1]
    windowed = "SELECT k, v, rank() OVER (ORDER BY v DESC) AS r FROM one"
    assert database.read(query=windowed)["v"] == [2, 3, 4, 1, 5]


def test_names_stay_text(database):
    table, column = 'a.b"; DROP TABLE people; --', 'it\'s "x" ? $1 {0} %s'
    quoted = ['"' + name.replace('"', '""') + '"' for name in (table, column)]
    database.run(
        *PEOPLE,
        f'CREATE TABLE {quoted[0]} ({quoted[1]} TEXT PRIMARY KEY, "select" INT)',
        f"INSERT INTO {quoted[0]} VALUES ('v', 1)",
    )
    assert database.read(table) == {column: ["v"], "select": [1]}
    assert len(database.read("people")["id"]) == 3


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM people RETURNING id",
        "SELECT 1; DELETE FROM people",
        "WITH gone AS (DELETE FROM people RETURNING id) SELECT * FROM gone",
        "WITH a AS (SELECT 1) DELETE FROM people",
        "COPY people TO '{folder}/copy.csv'",
        "VACUUM INTO '{folder}/copy.db'",
    ],
)
def test_a_query_cannot_write(database, query):
    database.run(*PEOPLE)
    before = {path: path.read_bytes() for path in database.folder.iterdir()}
    with pytest.raises(HeddleError, match="the query"):
        database.read(query=query.format(folder=database.folder))
    assert len(database.read("people")["id"]) == 3
    assert {path: path.read_bytes() for path in database.folder.iterdir()} == before


def test_the_connection_itself_cannot_write(database):
    database.run(*PEOPLE)
    with pytest.raises(HeddleError, match=r"read-?only"):
        with_snapshot(database.location, methodcaller("fetch", "DELETE FROM people"))


def test_mistakes_are_named(database):
    database.run(*PEOPLE)
    with pytest.raises(HeddleError, match=r"has no table 'peple'\. Did you mean 'people'"):
        database.read("peple")
    with pytest.raises(HeddleError, match=r"table 'people' has no column 'nam'\. Did you mean"):
        database.read("people", columns=["nam"])
    with pytest.raises(HeddleError, match=r"query 'SELECT \* FROM gone', cannot be read: .*gone"):
        database.read(query="SELECT * FROM gone")
    with pytest.raises(HeddleError, match="table 'people', row 1, column 'name': 'Al' is not"):
        numbers(read_table(database.source("people"), None, []), "name")


def test_declared_keys(database):
    database.run(
        *PEOPLE,
        "CREATE TABLE pairs (a INT REFERENCES people, b INT, PRIMARY KEY (b, a))",
        "CREATE TABLE notes (x INT, y INT, FOREIGN KEY (y, x) REFERENCES pairs (b, a))",
    )
    keys = {
        t.title: (*rest,)
        for t, *rest in with_snapshot(database.location, Snapshot.tables_with_keys)
    }
    assert keys == {
        "people": (("id",), []),
        "pairs": (("b", "a"), [ForeignKey(("a",), "people", ("id",))]),
        "notes": ((), [ForeignKey(("y", "x"), "pairs", ("b", "a"))]),
    }


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("gone.db", "There is no database file .*gone.db"),
        ("notes.db", "notes.db cannot be read: it is not a SQLite or DuckDB database"),
        ("cut.db", "cut.db cannot be read: .*malformed"),
        ("mysql://me@127.0.0.1/shop", "A database at mysql:// cannot be read"),
    ],
)
def test_what_is_no_database_is_refused_and_none_is_made(tmp_path, address, message):
    (tmp_path / "notes.db").write_text("id,name\n")
    Database("sqlite", tmp_path, "cut.db").run(*PEOPLE)
    os.truncate(tmp_path / "cut.db", 200)
    with pytest.raises(HeddleError, match=message):
        Database("sqlite", tmp_path, address).read("people")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cut.db", "notes.db"]


@only(SQLITE)
def test_sqlite_columns_take_the_type_that_holds_all_their_values(database):
    database.run(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, late, amount NUMERIC, mixed, big, empty, raw)",
        "WITH RECURSIVE n(i) AS (SELECT 4 UNION ALL SELECT i + 1 FROM n WHERE i < 70000) "
        "INSERT INTO t (id, amount) SELECT -i, 1 FROM n",
        f"INSERT INTO t VALUES (1, 'x', 0.1 + 0.2, 17850.0, {2**53 + 1}, NULL, x'00ff'), "
        "(2, 'y', 3, 'A7', 0.5, NULL, NULL), (3, 'z', NULL, 0.1 + 0.2, 1, NULL, NULL)",
    )
    assert {name: cells[-3:] for name, cells in database.read("t").items()} == {
        "id": [1, 2, 3],
        "late": ["x", "y", "z"],
        "amount": [0.1 + 0.2, 3, None],
        "mixed": ["17850", "A7", repr(0.1 + 0.2)],
        "big": [str(2**53 + 1), "0.5", "1"],
        "empty": [None] * 3,
        "raw": ["00ff", None, None],
    }
    with pytest.raises(HeddleError, match="column 'name': its text is not UTF-8"):
        database.read(query="SELECT CAST(x'e9' AS TEXT) AS name")


@only(DUCKDB, POSTGRES)
def test_rich_types_and_schemas(database):
    key = "123e4567-e89b-12d3-a456-426614174000"
    database.run(
        "CREATE SCHEMA sales",
        "CREATE TYPE mood AS ENUM ('sad', 'glad')",
        "CREATE DOMAIN day AS DATE" if database.kind == "postgres" else "CREATE TYPE day AS DATE",
        "CREATE TABLE sales.t (id UUID, price NUMERIC(30, 2), mood mood, moods mood[], v REAL[], "
        "amounts NUMERIC(5, 1)[], ids UUID[], seen TIMESTAMPTZ, born day, ends TIMESTAMP, "
        "took INTERVAL, opens TIME, doc JSON, raw BYTEA, ok BOOLEAN)",
        f"INSERT INTO sales.t VALUES ('{key}', 12345678901234567890.25, 'glad', "
        f"ARRAY['sad'::mood], ARRAY[0.5, 2], ARRAY[1.5], ARRAY['{key}'::UUID], "
        "'2024-03-01 09:00:00+09', '2000-02-29', 'infinity', '90 minutes', '08:30', '[1]', 'ab', "
        "true)",
        "INSERT INTO sales.t (ok) VALUES (NULL)",
    )
    found = database.read("sales.t")
    assert all(cells[1] is None for cells in found.values())
    assert str(found.pop("price")[0]) == "12345678901234567890.25"
    assert {name: cells[0] for name, cells in found.items()} == {
        "id": key,
        "mood": "glad",
        "moods": ["sad"],
        "v": [0.5, 2],
        "amounts": [1.5],
        "ids": [key],
        "seen": datetime(2024, 3, 1, tzinfo=UTC),
        "born": date(2000, 2, 29),
        "ends": None,
        "took": 5400,
        "opens": "08:30:00",
        "doc": "[1]",
        "raw": "6162",
        "ok": True,
    }
    assert database.read(query="SELECT extract(hour FROM seen)::INT AS h FROM sales.t")["h"][0] == 0


def between_tables(monkeypatch, action):
    """Run `action` once, after the first table has been read."""
    read, pending = rows.read_rows, [action]

    def read_then_act(*arguments):
        frame = read(*arguments)
        if pending:
            pending.pop()()
        return frame

    monkeypatch.setattr(database_source, "read_rows", read_then_act)
    monkeypatch.setattr(connect, "call_in_helper", lambda function, *given: function(*given))


@only(SQLITE, POSTGRES)  # Nobody can write to a DuckDB file that is being read.
def test_tables_come_from_one_snapshot(database, monkeypatch):
    if database.kind == "sqlite":
        database.run("PRAGMA journal_mode = WAL")
    database.run(*PEOPLE, "CREATE TABLE visits (id INT)", "INSERT INTO visits VALUES (1)")
    script = (
        "import sqlite3, sys; c = sqlite3.connect(sys.argv[1]); c.execute(sys.argv[2]); c.commit()"
    )
    insert = "INSERT INTO visits VALUES (99)"

    def write():
        if database.kind == "postgres":
            return database.run(insert)
        path = database.folder / database.address  # File locks hold only between processes.
        subprocess.run([sys.executable, "-c", script, path, insert], check=True)

    between_tables(monkeypatch, write)
    people, visits = database.source("people"), database.source("visits")
    assert read_tables({people: None, visits: None}, [])[visits].columns["id"].to_pylist() == [1]
    assert database.read("visits") == {"id": [1, 99]}


def state(source):
    """What the graph cache and a loaded predictor compare."""
    about, files = fingerprint([source])
    return about, [(path.stat().st_mtime_ns, path.read_bytes()) for path in files]


@only(SQLITE, DUCKDB)
def test_a_change_shows_in_the_fingerprint_and_a_read_does_not(database):
    if database.kind == "sqlite":
        database.run("PRAGMA journal_mode = WAL")
    database.run(*PEOPLE)
    before = state(database.source("people"))
    database.read("people")
    assert state(database.source("people")) == before
    database.run("UPDATE people SET score = 7")
    assert state(database.source("people")) != before


@only(SQLITE, DUCKDB)
def test_commits_that_are_only_in_the_log_are_seen(database, tmp_path_factory):
    driver = sqlite3 if database.kind == "sqlite" else duckdb
    if database.kind == "sqlite":
        database.run("PRAGMA journal_mode = WAL")
    database.run(*PEOPLE)
    copy = replace(database, folder=tmp_path_factory.mktemp("copy"))
    shutil.copy(database.folder / database.address, copy.folder)
    (copy.folder / "link.db").symlink_to(copy.address)
    source = replace(copy.source("people"), database="link.db")
    before = state(source)
    with closing(driver.connect(database.folder / database.address)) as writer:
        writer.execute("UPDATE people SET score = 7")
        writer.commit()
        log = shutil.copy(next(database.folder.glob("*wal*")), copy.folder)
    assert fingerprint([source]) is None  # Someone may be in the middle of a commit.
    os.utime(log, (1e9, 1e9))
    assert state(source) != before
    files = fingerprint([source])[1]
    written = stamps(files)
    assert copy.read("people")["score"] == [7, 7, 7]
    assert stamps(files) == written


@only(SQLITE, DUCKDB)
def test_what_depends_on_the_clock_is_never_stale(database):
    database.run(
        *PEOPLE,
        "CREATE VIEW moment AS SELECT id, CURRENT_TIMESTAMP AS seen FROM people",
        "CREATE VIEW above AS SELECT seen FROM moment",
    )
    if database.kind == "sqlite":
        clocks = ["strftime('%s')", "unixepoch('subsec')", 'datetime("now")', "time(word)"]
    else:
        database.run("CREATE MACRO lately() AS now()", "CREATE TABLE ages (a INT, b AS (now()))")
        database.run("INSERT INTO ages VALUES (1)")
        clocks = ["ago(INTERVAL 1 DAY)", "lately()", "b FROM ages --"]
    queries = [
        f"SELECT {clock} FROM (SELECT 'n' || 'ow' AS word)" for clock in [*clocks, "random()"]
    ]
    sources = [database.source("above"), *(database.source(query=query) for query in queries)]
    before = list(map(state, sources))
    time.sleep(1)
    assert not [source for source, old in zip(sources, before, strict=True) if state(source) == old]


@only(SQLITE, DUCKDB)
def test_other_queries_stay_cached_and_plain_ones_are_not_run_for_it(database):
    database.run(*PEOPLE, "CREATE VIEW steady AS SELECT count(*) AS n FROM people WHERE id IN (1)")
    unknown = database.source(query="SELECT hex(name) AS h, sqrt(id) AS r, score FROM people")
    assert state(unknown) == state(unknown)
    for source in (database.source("steady"), database.source(query="SELECT max(n) FROM steady")):
        (about,), files = fingerprint([source])
        assert about == (files, source.table or "", source.query or "")


def elsewhere(driver, path, statement):
    """What another program says when it runs a statement."""
    script = f"import {driver}; c = {driver}.connect({str(path)!r}); c.execute({statement!r})"
    command = [sys.executable, "-c", f"{script}; c.close()"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stderr


@contextmanager
def locks_kept(database):
    """Holds a reader's lock on a file, and checks in the end that it still keeps writers out."""
    if database.kind == "postgres":
        yield
        return
    path, is_sqlite = database.location, database.kind == "sqlite"
    with closing(sqlite3.connect(path) if is_sqlite else duckdb.connect(path, True)) as caller:
        caller.execute("BEGIN").execute("SELECT * FROM people").fetchall()
        yield
        if is_sqlite:
            assert "is locked" in elsewhere("sqlite3", path, "DROP TABLE people")
        else:
            assert "set lock" in elsewhere("duckdb", path, "DROP TABLE people")


def use_in_every_way(database):
    """Propose a graph.yaml, make the key of the graph's cache, and read."""
    write_proposal(database.folder, database.folder / "graph.yaml")
    reader = heddle.load_graph(database.folder / "graph.yaml")
    assert all(map(file_digest, reader.inputs()[1]))
    assert reader.read(ReadOptions()).edges


LINKS = "CREATE TABLE links AS SELECT a.id AS src, b.id AS dst FROM people a, people b"


@only(SQLITE)
def test_the_caller_loses_no_row_that_it_commits_after_a_read(database):
    database.run("PRAGMA journal_mode = WAL", *PEOPLE, LINKS)
    with closing(sqlite3.connect(database.location, isolation_level=None)) as caller:
        caller.execute("SELECT * FROM people").fetchall()
        use_in_every_way(database)
        # The last connection to close deletes the log. Only its locks show that this is not it.
        assert not elsewhere("sqlite3", database.location, "SELECT * FROM people")
        caller.execute("INSERT INTO people (id) VALUES (77)")
        assert "UNIQUE" in elsewhere(
            "sqlite3", database.location, "INSERT INTO people (id) VALUES (77)"
        )
    assert database.read("people")["id"] == [1, 2, 10, 77]


@only(DUCKDB)
def test_the_caller_keeps_its_lock_on_a_duckdb_file(database):
    database.run(*PEOPLE, LINKS)
    with locks_kept(database):
        use_in_every_way(database)
    with duckdb.connect(database.location):
        with pytest.raises(HeddleError, match="open for writing"):
            database.read("people")
        assert "set lock" in elsewhere("duckdb", database.location, "DELETE FROM people")


def test_a_helper_that_dies_is_explained_and_replaced():
    with pytest.raises(HeddleError, match="was ended"):
        call_in_helper(os._exit, 1)
    assert call_in_helper(os.getppid) == os.getpid()


@pytest.mark.parametrize("name", ["shop", "memory", "main", "temp", "system"])
def test_a_duckdb_file_may_have_any_name(tmp_path, name):
    made = Database("duckdb", tmp_path, "new.duckdb")
    made.run(*PEOPLE, "CREATE SCHEMA shop", "CREATE TABLE shop.t AS SELECT 1 AS a")
    made.location.rename(tmp_path / f"{name}.duckdb")
    database = replace(made, address=f"{name}.duckdb")
    assert database.read("shop.t") == {"a": [1]}
    assert database.read("people")["id"] == database.read(query="FROM people ORDER BY id")["id"]


def test_text_is_sorted_with_offsets_that_reach_past_two_gibibytes(database):
    database.run(*PEOPLE)
    frame = with_snapshot(database.location, rows.read_rows, "", "people", "", ["name"])
    assert frame.schema.types == [pa.large_string()]


@only(POSTGRES)
@pytest.mark.parametrize(
    "refill",
    [
        ["TRUNCATE visits", "INSERT INTO visits VALUES (3)"],
        ["DROP TABLE visits", "CREATE TABLE visits AS SELECT 3 AS id"],
        [
            "INSERT INTO fresh VALUES (3)",
            "ALTER TABLE visits RENAME TO old",
            "ALTER TABLE fresh RENAME TO visits",
        ],
    ],
)
def test_a_table_that_is_refilled_during_a_read_is_never_seen_empty(database, refill):
    from adbc_driver_postgresql import dbapi

    database.run(*PEOPLE, "CREATE TABLE visits AS SELECT 1 AS id", "CREATE TABLE fresh (id INT)")
    sources = database.source("people"), database.source(query="SELECT * FROM visits")
    with (
        ThreadPoolExecutor(1) as pool,
        dbapi.connect(database.address) as writer,
        writer.cursor() as cursor,
    ):
        for statement in (*refill, "INSERT INTO people (id) VALUES (3)"):
            cursor.execute(statement)
        reading = pool.submit(read_tables, dict.fromkeys(sources), [])
        while (
            not reading.done()
            and not database.read(query="SELECT pid FROM pg_locks WHERE NOT granted")["pid"]
        ):
            time.sleep(0.01)
        writer.commit()
    assert [reading.result()[s].columns["id"].to_pylist() for s in sources] == [[1, 2, 3, 10], [3]]


@only(POSTGRES)
def test_a_user_with_few_grants(database, caplog):
    user = database.address.rpartition("/")[2]
    database.run(
        *PEOPLE,
        LINKS,
        "CREATE SCHEMA private",
        "CREATE TABLE private.pay (id INT PRIMARY KEY)",
        f"CREATE USER {user}",
        f"GRANT SELECT (name, score) ON people TO {user}",
        f"GRANT SELECT ON links TO {user}",
    )
    limited = replace(database, address=f"{database.address}?options=-crole%3D{user}")
    assert limited.read("people", columns=["name"]) == {"name": ["Al", "NULL", "Zoë"]}
    assert list(limited.read("people")) == ["name", "score"]
    with pytest.raises(HeddleError, match="permission denied for table people"):
        limited.read("people", columns=["id"])
    with caplog.at_level("INFO"):
        assert (
            "table: links"
            in write_proposal(limited.address, database.folder / "graph.yaml").read_text()
        )
    assert "permission denied for schema private" in caplog.text


@pytest.mark.slow
def test_a_run_follows_its_database_and_keeps_no_password(database, monkeypatch):
    def rows(table, values):
        return f"INSERT INTO {table} VALUES {', '.join(map(str, values))}"

    database.run(
        "CREATE TABLE people (id INT PRIMARY KEY, age INT, label TEXT)",
        "CREATE TABLE knows (a INT, b INT)",
        rows("people", [(i, i % 7, "ab"[i % 2]) for i in range(40)]),
        rows("knows", [(i, (i + 2) % 40) for i in range(40)]),
    )
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    spec = {
        "database": database.address.replace("postgres@", "reader@"),
        "nodes": {"person": {"table": "people", "id": "id", "features": {"age": "numeric"}}},
        "edges": {
            "knows": {
                "query": "SELECT * FROM knows",
                "src": {"type": "person", "column": "a"},
                "dst": {"type": "person", "column": "b"},
            }
        },
        "predict": {"node": "person", "column": "label"},
    }
    (path := database.folder / "graph.yaml").write_text(json.dumps(spec))
    folder = database.folder / "run"
    with locks_kept(database):
        run = heddle.train(heddle.load_graph(path), run_dir=folder, trainer={"epochs": 1})
        assert len(run.predict()) == 40
    database.run(rows("people", [(40, 3, "a")]))
    assert len(run.predict()) == 41
    assert not any(b"s3cret" in file.read_bytes() for file in folder.rglob("*") if file.is_file())


@only(DUCKDB)
def test_duckdb_explains_a_writer_and_other_files(database):
    database.run(*PEOPLE)
    path, other = database.folder / database.address, database.folder / "other.csv"
    other.write_text("id\n1\n")
    with pytest.raises(HeddleError, match="name other files with `file`"):
        database.read(query=f"SELECT * FROM '{other}'")
    with duckdb.connect(path), pytest.raises(HeddleError, match="open for writing"):
        database.read("people")
    with duckdb.connect(path, read_only=True):
        assert database.read("people")["id"] == [1, 2, 10]


@pytest.mark.parametrize(
    "address",
    [
        "postgresql://me:hunter2@127.0.0.1:1/shop",
        "postgresql://me:a/b?c#hunter2@127.0.0.1:1/shop",
        "postgresql://me@corp:hunter2@127.0.0.1:1/shop",
        "postgresql://me@127.0.0.1:1/shop?sslmode=require&password=hunter2",
        "postgresql://127.0.0.1:1/shop?%70assword=hunter2",
        "postgresql://127.0.0.1:1/shop?sslpassword=hunter2",
        "postgresql:/me:hunter2@127.0.0.1:1/shop",
        "mysql+pymysql://me:hunter2@127.0.0.1:1/shop",
        "me:hunter2@127.0.0.1:1/shop",
        "host=127.0.0.1 port=1 password = hunter2",
    ],
)
def test_a_password_in_the_address_is_refused_and_not_repeated(tmp_path, address):
    source = Database("postgres", tmp_path, address).source("people")
    for use in (lambda: fingerprint([source]), lambda: read_table(source, None, [])):
        with pytest.raises(HeddleError, match="PGPASSWORD") as caught:
            use()
        assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@only(POSTGRES)
def test_the_password_comes_from_the_environment_or_the_drivers_file(database, monkeypatch):
    database.run(*PEOPLE)
    reader = replace(database, address=database.address.replace("postgres@", "reader@"))
    passwords = database.folder / "pgpass"
    monkeypatch.setenv("PGPASSFILE", str(passwords))
    monkeypatch.setenv("PGPASSWORD", "hunter2")
    with pytest.raises(HeddleError, match=r"authentication failed.*PGPASSWORD") as caught:
        reader.read("people")
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    assert reader.read("people")["id"] == [1, 2, 10]
    monkeypatch.delenv("PGPASSWORD")
    passwords.touch(0o600)
    passwords.write_text("*:*:*:reader:" + PASSWORD.replace(":", "\\:"))
    assert reader.read("people")["id"] == [1, 2, 10]
    assert fingerprint([reader.source("people")]) is None


@only(POSTGRES)
def test_a_lost_connection_is_explained(database, monkeypatch):
    database.run(*PEOPLE)
    drop = (
        "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
        "WHERE datname = current_database() AND pid <> pg_backend_pid()"
    )
    between_tables(monkeypatch, lambda: database.run(f"CREATE TABLE ended AS {drop}"))
    sources = database.source("people"), database.source(query="SELECT 1 AS one")
    with pytest.raises(HeddleError, match="cannot be read: the connection was lost"):
        read_tables(dict.fromkeys(sources), [])
    midway = (
        "SELECT i, CASE WHEN i = 90000 THEN pg_terminate_backend(pg_backend_pid()) END AS ended "
        "FROM generate_series(1, 100000) AS i"
    )
    with pytest.raises(HeddleError, match="cannot be read: the connection was lost"):
        database.read(query=midway)


def test_a_missing_server_or_driver_is_explained(tmp_path, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        absent = Database("postgres", tmp_path, f"postgres://127.0.0.1:{unused.getsockname()[1]}/a")
        with pytest.raises(HeddleError, match=r"/a cannot be read: connection to server"):
            absent.read("people")
        monkeypatch.setitem(sys.modules, "adbc_driver_postgresql", None)
        with pytest.raises(HeddleError, match=r"pip install '\.\[postgres\]'"):
            absent.read("people")
