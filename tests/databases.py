"""Real databases for tests: SQLite and DuckDB files, and a PostgreSQL server on loopback."""

import os
import shutil
import socket
import sqlite3
import subprocess
import tempfile
import uuid
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import duckdb
import pytest

from heddle.ingest.cells.origin import Source
from heddle.ingest.databases.address import locate
from heddle.ingest.sources import read_table
from tests.helpers import unavailable

PASSWORD = "s3cret/of:the@reader"
KINDS = ["sqlite", "duckdb", pytest.param("postgres", marks=pytest.mark.slow)]


@dataclass
class Database:
    kind: str
    folder: Path
    address: str

    @property
    def location(self):
        return locate(self.address, self.folder)

    def run(self, *statements):
        if self.kind == "postgres":
            from adbc_driver_postgresql import dbapi

            with dbapi.connect(self.address, autocommit=True) as server, server.cursor() as cursor:
                for statement in statements:
                    cursor.execute(statement)
            return
        driver = sqlite3 if self.kind == "sqlite" else duckdb
        with closing(driver.connect(self.folder / self.address)) as connection:
            for statement in statements:
                connection.execute(statement)
            connection.commit()

    def source(self, table=None, query=None, **keys):
        name = table or "query"
        return Source(self.folder, name, database=self.address, table=table, query=query, **keys)

    def read(self, table=None, query=None, columns=None, **keys):
        return read_table(self.source(table, query, **keys), columns, []).columns.to_pydict()


def new_database(kind, folder, request):
    if kind != "postgres":
        return Database(kind, folder, "it's a #1?.db")
    server, name = request.getfixturevalue("postgres_server"), f"d{uuid.uuid4().hex}"
    Database(kind, folder, f"{server}/postgres").run(f"CREATE DATABASE {name}")
    return Database(kind, folder, f"{server}/{name}")


@contextmanager
def running_postgres():
    """Yields its URL. The user `postgres` needs no password, and `reader` needs PASSWORD."""
    found = [*Path("/usr/lib/postgresql").glob("*/bin/initdb"), shutil.which("initdb")]
    if not found[0]:
        unavailable("PostgreSQL is not installed")
    programs = Path(found[0]).parent
    user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [programs / program, "-D", "data", *arguments]
            subprocess.run(command, cwd=folder, user=user, check=True, stdout=subprocess.DEVNULL)

        run("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        Path(folder, "data", "pg_hba.conf").write_text(
            "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
        )
        options = f"-h 127.0.0.1 -p {port} -k '' -F -c timezone=Asia/Tokyo"
        run("pg_ctl", "start", "-w", "-l", "log", "-o", options)
        try:
            url = f"postgresql://postgres@127.0.0.1:{port}"
            Database("postgres", Path(), f"{url}/postgres").run(
                f"CREATE USER reader PASSWORD '{PASSWORD}' IN ROLE pg_read_all_data"
            )
            yield url
        finally:
            run("pg_ctl", "stop", "-m", "immediate")
