"""What a `database` setting names: a file, or the URL of a server."""

import re
from pathlib import Path
from urllib.parse import unquote

from heddle.runtime.errors import HeddleError, suggest

# The kind of a new file. That of an existing one goes by its first bytes.
FILE_ENDINGS = {
    **dict.fromkeys((".sqlite", ".sqlite3", ".db"), "sqlite"),
    **dict.fromkeys((".duckdb", ".ddb"), "duckdb"),
}
_SCHEME = re.compile(r"^[A-Za-z][\w+.:-]*?:[/\\]+")
_SECRET_OPTION = re.compile(r"(?i)(password|passwd|pwd|secret|_key)\s*=")


def is_url(database: str) -> bool:
    return "://" in database


def is_new(file: Path) -> bool:
    """An empty file, as mktemp makes it, holds nothing to lose."""
    return not (file.exists() and file.stat().st_size)


def refuse_password(database: str) -> None:
    """Call this before the text is shown or stored anywhere."""
    if holds_password(database):
        raise HeddleError(
            "The database's URL holds a password, which would end up in logs and run folders. "
            "Remove it, and put it in the environment variable PGPASSWORD or in ~/.pgpass. "
            "If it holds none, write each @ after the host as %40."
        )


def holds_password(database: str) -> bool:
    # A password may hold any character, so any colon before an @ counts, however a URL would parse.
    credentials = _SCHEME.sub("", database.strip()).rpartition("@")[0]
    return ":" in unquote(credentials) or bool(_SECRET_OPTION.search(unquote(database)))


def locate(database: str, folder: Path) -> Path | str:
    """The real path of a file that exists, or a PostgreSQL URL."""
    refuse_password(database)
    if database.startswith(("postgresql://", "postgres://")):
        return database
    if is_url(database):
        raise HeddleError(
            f"A database at {database.partition('://')[0]}:// cannot be read. Give the path of a "
            "SQLite or DuckDB file, or a URL such as postgresql://user@host/name."
        )
    path = folder / (Path(database).expanduser() if database.startswith("~/") else database)
    if not path.is_file():
        beside = sorted(p.name for p in path.parent.iterdir()) if path.parent.is_dir() else []
        raise HeddleError(f"There is no database file {path}. {suggest(path.name, beside)}")
    return path.resolve()
