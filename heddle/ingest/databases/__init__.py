"""Tables in SQLite, DuckDB and PostgreSQL, which are only ever read."""
