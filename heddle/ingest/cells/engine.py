"""DuckDB, for the parsing that Arrow lacks."""

from typing import Any

import pyarrow as pa


def select(expressions: str, cells: pa.Array, **parameters: Any) -> pa.Table:
    """Evaluate SQL `expressions` on each `cell`, in order. Users' text goes in as parameters."""
    import duckdb

    offline: Any = {"autoinstall_known_extensions": False, "enable_external_access": False}
    with duckdb.connect(config=offline) as connection:
        connection.execute("SET TimeZone = 'UTC'")
        connection.execute("SET arrow_large_buffer_size = true")  # Text may pass 2 GiB.
        connection.register("cells", pa.table({"cell": cells}))
        query = connection.sql(f"SELECT {expressions} FROM cells", params=parameters or None)
        return query.to_arrow_table()
