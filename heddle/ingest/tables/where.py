"""The rows of a table that a `where` keeps."""

import operator
import re
from dataclasses import replace
from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heddle.ingest.cells import values
from heddle.ingest.cells.dates import dates
from heddle.ingest.cells.numbers import NUMBER, numbers
from heddle.ingest.cells.table import Table, as_mask
from heddle.ingest.spec.spec import Condition
from heddle.runtime.errors import HeddleError, Misleading, suggest

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:.*)?")


def matching(table: Table, where: dict[str, Condition], warnings: list[str]) -> np.ndarray:
    """Which rows meet every condition."""
    kept = np.ones(len(table), bool)
    for column, condition in where.items():
        kept &= _meets(table, column, condition, warnings)
    return kept


def _meets(table: Table, column: str, condition: Condition, warnings: list[str]) -> np.ndarray:
    kept = np.ones(len(table), bool)
    if condition.among:
        kept &= _is_among(table, column, condition.among, warnings)
    for bound, compare in ((condition.above, operator.gt), (condition.below, operator.lt)):
        if bound is None:
            continue
        if re.fullmatch(NUMBER, bound.strip(), re.ASCII) and not _holds_dates(table, column):
            cells, limit = numbers(table, column)[0], float(bound)
            if table.columns[column].type == pa.float32():  # Its 0.1 is not above 0.1.
                cells = cells.astype(np.float32)
            kept &= compare(cells, limit)
        else:
            kept &= compare(dates(table, column)[0], _date(table, column, bound))
    if condition.unlike:
        kept &= ~_meets(table, column, condition.unlike, warnings)
    return kept


def _is_among(
    table: Table, column: str, wanted: tuple[str | None, ...], warnings: list[str]
) -> np.ndarray:
    cells = values.text(table, column)
    spellings = pc.unique(cells).drop_null()
    given = [value for value in wanted if value is not None]
    known, asked = _plain(spellings), _plain(values.tidy(pa.array(given, values.TEXT)))
    hit, used = as_mask(pc.is_in(known, asked)), as_mask(pc.is_in(asked, known))
    kept = np.append(hit, None in wanted)[values.codes(cells, spellings)]
    for at, value in enumerate(given):
        if _ISO_DATE.fullmatch(value) or _holds_dates(table, column):
            same = dates(table, column, True)[0] == _date(table, column, value)
            kept, used[at] = kept | same, used[at] or same.any()
    if len(spellings) and not used.all():
        value = given[used.argmin()]
        hint = suggest(value, sorted(spellings[:1000].to_pylist()))
        never = f"`where`: '{column}' of {table.source.file} is never"
        warnings.append(f"{never} '{value}'. {hint}")
        others = spellings.filter(~hit)
        for value in compress(given, ~used):
            if len(twins := others.filter(pc.equal(pc.utf8_lower(others), value.lower()))):
                problem = f"{never} '{value}', but it is '{twins[0]}'. Letter case must match."
                warnings.append(Misleading(problem))
    return kept


def _plain(cells: pa.Array) -> pa.Array:
    """One spelling for 2, 2.0 and 2,00, and one for true and TRUE. 007 is still not 7."""
    for pattern, replacement in (
        (r"^(-?\d+)[.,](0|00|0{4,})$|^(-?\d+)\.0+$", r"\1\3"),
        (r"^(-?\d+\.\d*[1-9])0+$", r"\1"),
        (r"(?i)^true$", "1"),
        (r"(?i)^false$", "0"),
    ):
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells


def _holds_dates(table: Table, column: str) -> bool:
    kind = table.columns[column].type
    return pa.types.is_date(kind) or pa.types.is_timestamp(kind)


def _date(table: Table, column: str, text: str) -> float:
    """A date that is spelt as ISO, or as the column's are."""
    readings = {column: dict(table.readings.get(column, {}))}
    cell = replace(table, columns=pa.table({column: [text]}), readings=readings)
    try:
        if np.isfinite(date := dates(cell, column, True)[0][0]):
            return float(date)
    except (HeddleError, IndexError):  # Either day or month could come first.
        pass
    raise table.column_error(
        column, f"`where` compares it with '{text}'. Write a number, or a date such as 2024-03-25."
    )
