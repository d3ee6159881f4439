"""Cells as numbers, in the spellings that spreadsheets give them."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heddle.ingest.cells.table import Table, as_mask
from heddle.ingest.cells.values import Cells, few_spelt, floats, shown, text, without_missing_marks
from heddle.runtime import pieces

NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"  # As programs write one.
_PLAIN = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_CURRENCY = "[$\u20ac\u00a3\u00a5\u20b9]"
_OTHER_CURRENCIES = (
    "(?:(?:US|CA?|AU?|NZ|HK|S|R|MX)\\$|[\u20a9\u20aa\u20ab\u20b1\u20b4\u20ba\u20bd\u0e3f]|z\u0142|K\u010d"
    r"|(?:kr|Rs|Fr)\.?|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|BRL|MXN|ZAR)"
)
# Where these currencies are used, a comma groups thousands.
_COMMA_GROUPS = r"^[-+(\s]*((US|CA?|AU?|NZ|HK|S)?\$|[\x{a3}\x{a5}\x{20b9}]|USD|GBP|JPY|INR)"
_GROUP_SPACE = r"(\d)[ \x{a0}\x{202f}\x{2009}'\x{2019}](\d{3})"


def _spelling(point: str, group: str) -> str:
    integer = rf"(\d+|[1-9]\d{{0,2}}([{group}]\d{{2,3}})*[{group}]\d{{3}})"
    return rf"^[+-]?({integer}([{point}]\d*)?|[{point}]\d+)([eE][+-]?\d+)?$"


def numbers(table: Table, column: str, invalid_is_missing: bool = False) -> tuple[np.ndarray, int]:
    """float64 values with NaN for a missing one, and how many invalid cells became missing."""
    cells = table.columns[column]
    if is_number(cells.type):
        values = floats(cells)
        invalid = np.isinf(values)
    else:
        if not few_spelt(cells, _PLAIN):
            cells = without_missing_marks(_dashes_as_zero(table, column, text(table, column)))
        values = parse_numbers(table, column, cells)
        invalid = ~np.isfinite(values)
        if cells.null_count:
            invalid &= as_mask(cells.is_valid())
    problem = "is not a finite number"
    point = table.reading(column).get("decimal")
    if point and invalid.any() and re.fullmatch(r"[-\d.,]+", str(cells[invalid.argmax()])):
        problem += f" with '{point}' as its decimal mark"
    refusal = problem, "for a feature set `{type: numeric, invalid: missing}`."
    return blank_invalid(table, column, values, invalid, None if invalid_is_missing else refusal)


def _dashes_as_zero(table: Table, column: str, cells: Cells) -> Cells:
    """The accounting format, which puts losses in brackets, writes a dash for every zero."""
    reading = table.reading(column)
    if reading.get("reads_accounting", True) and "dash_is_zero" not in reading:
        if not pc.any(pc.starts_with(cells, "(")).as_py():
            return cells
        if pc.any(pc.match_substring_regex(cells, r"^\([\d.,]+\)$")).as_py():
            reading["dash_is_zero"] = not pc.any(
                pc.match_substring_regex(cells, r"^0([.,]0+)?$")
            ).as_py()
    if not reading.get("dash_is_zero"):
        return cells
    return pc.replace_substring_regex(cells, r"^[-\x{2013}\x{2014}]$", "0")


def blank_invalid(
    table: Table,
    column: str,
    values: np.ndarray,
    invalid: np.ndarray,
    refusal: tuple[str, str] | None,
) -> tuple[np.ndarray, int]:
    """Make invalid cells missing and count them, or with a (problem, fix) refuse the first."""
    if refusal and invalid.any():
        row, (problem, fix) = int(invalid.argmax()), refusal
        cell, count = shown(table.columns[column][row]), invalid.sum()
        raise table.error(
            row, column, f"{cell} {problem} ({count:,} such cells). Correct or empty it, or {fix}"
        )
    values[invalid] = np.nan
    return values, int(invalid.sum())


def is_number(kind: pa.DataType) -> bool:
    checks = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
    return any(check(kind) for check in checks)


def parse_numbers(table: Table, column: str, cells: Cells) -> np.ndarray:
    """Text as float64, with NaN for what is no number."""
    reading = table.reading(column)
    point = reading.get("decimal")
    if point == "." or not (point or table.decimal_comma_likely):
        with suppress(pa.ArrowInvalid):
            values = plain_floats(cells)
            if not point and pc.any(pc.match_substring(cells, ".")).as_py():
                reading["decimal"] = "."
            return values
    percent = as_mask(pc.ends_with(cells, "%"))
    accounting = reading.get("reads_accounting", True)
    bare = pieces.cellwise(lambda part: _undecorated(part, accounting), cells)
    with_point = as_mask(pc.match_substring_regex(bare, _spelling(".", ",")))
    with_comma = as_mask(pc.match_substring_regex(bare, _spelling(",", ".")))
    point = point or _decimal_mark(table, column, cells, bare, with_point, with_comma)

    def read(part: Cells, fits: np.ndarray) -> np.ndarray:
        part = pc.if_else(fits, part, None)
        if pc.any(pc.match_substring_regex(part, "[.,]")).as_py():
            reading["decimal"] = point
        part = pc.replace_substring(part, "," if point == "." else ".", "")
        return floats(pc.replace_substring(part, ",", "."))

    values = pieces.rowwise(read, bare, with_point if point == "." else with_comma)
    values[percent] /= 100
    return values


def plain_floats(cells: Cells) -> np.ndarray:
    """Raises `ArrowInvalid` unless every cell is a number as programs write it."""
    if len(cells) > 100:
        floats(cells[:100])  # Arrow is slow to give up on a long column.
    return floats(cells)


def _undecorated(cells: Cells, accounting: bool) -> Cells:
    if pc.all(pc.match_substring_regex(cells, r"^[+-]?[\d.,]+$")).as_py():
        return cells
    money = f"(?:{_OTHER_CURRENCIES}|{_CURRENCY})"
    # Spreadsheets pad the accounting format, and put the currency outside the brackets.
    padded = (
        (rf"^([-+(]?)\s*{money}\s*|\s*{money}\s*(\)?)$", r"\1\2"),
        (r"^[-\x{2013}\x{2014}]\s*(\?\?)?$", "0"),  # Beside a currency: a lone dash is gone by now.
        (r"^([-(])\s+|\s+(\))$", r"\1\2"),
    )
    for pattern, replacement in (
        *(padded if accounting else ()),
        (r"(?i)^true$", "1"),
        (r"(?i)^false$", "0"),
        (r"^\((.*)\)$", r"-\1"),
        (r"^[\x{2212}\x{2013}]", "-"),
        (r"^([^+-]*\d)-$", r"-\1"),
        (rf"^([+-]?){_CURRENCY}[ \x{{a0}}]?", r"\1"),
        (rf"[ \x{{a0}}\x{{202f}}]?({_CURRENCY}|%)$", ""),
        (_GROUP_SPACE, r"\1\2"),
        (_GROUP_SPACE, r"\1\2"),  # Again, for the groups that the first pass overlapped.
    ):
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells


def _decimal_mark(
    table: Table,
    column: str,
    written: Cells,
    cells: Cells,
    with_point: np.ndarray,
    with_comma: np.ndarray,
) -> str:
    """The mark that the column's own cells prove. 1,234 alone proves neither, but $1,234 does."""
    only_point, only_comma = (with_point & ~with_comma).sum(), (with_comma & ~with_point).sum()
    if only_point or only_comma:
        return "." if only_point >= only_comma else ","
    marks = "[.,]" if table.decimal_comma_likely else ","
    unsure = with_point & as_mask(pc.match_substring_regex(cells, marks))
    if unsure.any():
        if pc.any(pc.match_substring_regex(written, _COMMA_GROUPS + ".*,")).as_py():
            return "."
        row = int(unsure.argmax())
        raise table.error(
            row,
            column,
            f"in {shown(cells[row])} the mark could separate decimals or thousands. "
            'Say which mark is decimal with `decimal: "."` or `decimal: ","` beside `file`.',
        )
    return "."
