"""The SQL of `compute`: one expression over one row, which gives the same value wherever it runs.

DuckDB parses it, and its tree may hold only constants, the row's columns, operators and functions
that DuckDB's own catalogue lists as scalar and repeatable. It then runs on a locked connection that
has no tables and no access to files.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import pyarrow as pa

from heddle.runtime.errors import suggest

_PLAIN = ("CONSTANT", "OPERATOR", "COMPARISON", "CONJUNCTION", "CASE", "BETWEEN", "CAST", "TYPE")
_REFUSED = {
    "SUBQUERY": "a query, which could read other tables",
    "WINDOW": "a window, which reads other rows",
}
_CLOCK = ("current_date", "current_time", "current_timestamp", "localtime", "localtimestamp")
# Some release's catalogue calls each of these repeatable, though it reads more than its arguments.
_MISLISTED = ("version", "json_serialize_plan", "current_setting", "getvariable", "getenv")
_MISLISTED_CLOCKS = ("current_localtime", "current_localtimestamp")
_ONE_ROW = "An expression may read only the cells of its own row."


@dataclass(frozen=True)
class Expression:
    columns: tuple[str, ...]  # Those that it reads, as it first spells them.
    as_text: frozenset[str]  # Those that it casts to text wherever it names them.
    tree: str  # Equal for two expressions that differ only in spacing and letter case.


@lru_cache(maxsize=1024)
def parse(sql: str) -> Expression:
    """Raises `ValueError` for anything but one expression over one row."""
    tree, spellings, uncast = _tree(sql), dict[str, str](), set[str]()
    for name, is_text in _columns(tree, frozenset()):
        name = spellings.setdefault(name.lower(), name)
        uncast |= set() if is_text else {name}
    names = tuple(spellings.values())
    return Expression(names, frozenset(names) - uncast, json.dumps(_bare(tree)))


def evaluate(sql: str, columns: dict[str, Any], count: int) -> pa.ChunkedArray:
    """Of an expression that `parse` took. An interval becomes days. Raises `duckdb.Error`."""
    import duckdb

    with _connection().cursor() as cursor:
        rows = cursor.from_arrow(pa.table(columns or {"none": pa.nulls(count, pa.int8())}))
        found = rows.select(duckdb.SQLExpression(sql).alias("cell"))
        if str(found.types[0]) == "INTERVAL":
            found = found.select("epoch(cell) / 86400")
        return found.to_arrow_table()[0]


def reason(error: Exception) -> str:
    """DuckDB's message, without its list of candidates and its picture of the query."""
    return str(error).partition("\n")[0].partition("Error: ")[2].rstrip(". ") + "."


@cache
def _connection() -> Any:
    """With one thread, so that a forked process can go on using it."""
    import duckdb

    off = "enable_external_access", "autoinstall_known_extensions", "autoload_known_extensions"
    config: Any = dict.fromkeys(off, False) | {"threads": 1}
    connection = duckdb.connect(config=config)
    for setting in ("TimeZone = 'UTC'", "Calendar = 'gregorian'", "arrow_large_buffer_size = true"):
        connection.execute(f"SET GLOBAL {setting}").fetchall()
    connection.execute("SET lock_configuration = true").fetchall()
    return connection


def _fetch(query: str, *parameters: str) -> list[Any]:
    with _connection().cursor() as cursor:
        return cursor.execute(query, parameters).fetchall()


def _tree(sql: str) -> dict[str, Any]:
    def statements(text: str) -> list[Any]:
        found = json.loads(_fetch("SELECT json_serialize_sql(?)", f"SELECT {text}")[0][0])
        if found["error"]:
            raise ValueError(f"this is not an SQL expression: {found['error_message']}.")
        return [statement["node"] for statement in found["statements"]]

    given, plain = statements(sql), statements("1")
    selected = [item for node in given for item in node.pop("select_list", ())]
    del plain[0]["select_list"]
    if _bare(given) != _bare(plain) or len(selected) != 1 or selected[0].get("alias"):
        raise ValueError(f"expected one SQL expression, such as `quantity * price`. {_ONE_ROW}")
    return selected[0]


def _bare(node: Any) -> Any:
    if isinstance(node, dict):
        return {
            key: [name.lower() for name in value] if key == "column_names" else _bare(value)
            for key, value in node.items()
            if not key.startswith("query_location")
        }
    return list(map(_bare, node)) if isinstance(node, list) else node


def _columns(node: Any, bound: frozenset[str]) -> Iterator[tuple[str, bool]]:
    """Checks a tree, and gives each use of a column, with whether it is cast to text there.
    `bound` has the parameters of the lambdas around it."""
    if not isinstance(node, dict):
        for item in node if isinstance(node, list) else ():
            yield from _columns(item, bound)
        return
    kind = node.get("class")
    if kind == "COLUMN_REF":
        if (name := node["column_names"][0]).lower() in set(_CLOCK) - bound:
            raise ValueError(f"{name} reads the clock. {_ONE_ROW}")
        yield from [] if name.lower() in bound else [(name, False)]
        return
    if kind == "CAST" and node["child"]["class"] == "COLUMN_REF" and _is_to_text(node):
        yield from ((name, True) for name, _ in _columns(node["child"], bound))
        return
    if kind == "FUNCTION":
        _check_call(node)
    elif kind == "LAMBDA":  # Or else the arrow of JSON, which DuckDB 1.5 marks no differently.
        syntax = node.get("syntax_type")
        if syntax == "LAMBDA_KEYWORD" or (not syntax and node["expr"]["class"] != "CONSTANT"):
            bound |= {name.lower() for name, _ in _columns(node["lhs"], bound)}
    elif kind and kind not in (*_PLAIN, "COLLATE"):
        raise ValueError(f"this has {_REFUSED.get(kind, 'a column without a name')}. {_ONE_ROW}")
    yield from _columns(list(node.values()), bound)


def _is_to_text(cast: dict[str, Any]) -> bool:
    """Releases of DuckDB write the type in two ways."""
    name = (cast.get("type_expr") or {}).get("type_name") or cast.get("cast_type", {}).get("id")
    return str(name).lower() in ("text", "varchar", "string")


def _check_call(call: dict[str, Any]) -> None:
    name, arguments = call["function_name"].lower(), call.get("arguments", call.get("children"))
    if call.get("schema", "") not in ("", "main") or call.get("catalog"):
        raise ValueError(f"write {name}(x), and not x.{name}().")
    if name == "age" and len(arguments or ()) < 2:
        raise ValueError(f"age() of one date reads the clock. {_ONE_ROW}")
    if name not in _functions():
        raise ValueError(f"there is no function {name}(). {suggest(name, list(_functions()))}")
    if not _is_repeatable(name):
        raise ValueError(f"{name}() reads other rows, files, the clock or chance. {_ONE_ROW}")


@cache
def _functions() -> dict[str, list[Any]]:
    found = defaultdict(list)
    for name, *overload in _fetch(
        "SELECT function_name, function_type, stability, macro_definition, parameters "
        "FROM duckdb_functions()"
    ):
        found[name.lower()].append(overload)
    return dict(found)


@cache
def _is_repeatable(name: str) -> bool:
    """One repeatable overload is enough. The others read the time zone, which is fixed."""
    overloads = _functions()[name]
    if macros := [(body, names) for kind, _, body, names in overloads if kind == "macro"]:
        try:
            return not any(
                list(_columns(_tree(body), frozenset(map(str.lower, names))))
                for body, names in macros
            )
        except ValueError:
            return False
    listed = {stability for kind, stability, *_ in overloads if kind == "scalar"}
    is_mislisted = name in (*_MISLISTED, *_MISLISTED_CLOCKS)
    return "CONSISTENT" in listed and "VOLATILE" not in listed and not is_mislisted
