"""Cells as text, ids and lists."""

import re
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heddle.ingest.cells.engine import select
from heddle.ingest.cells.table import Table, as_mask
from heddle.runtime import pieces

TEXT = pa.large_string()
Cells: TypeAlias = pa.Array | pa.ChunkedArray
# What stands for a missing number or date. As an id or a category, each is itself.
MISSING = ("na", "n/a", "#n/a", "nan", "nat", "null", "none", "\\n", "-", "\u2013", "\u2014", "?")
# A whole number as pandas writes it in a column that has gaps. Longer ones may have been rounded.
_FLOAT_ID = r"^-?(0|[1-9]\d{0,14})\.0$"
# R writes a round number such as 1e+05 or 1.2e+07 in this way too, but without loss.
_SCIENTIFIC = r"^-?\d([.,]\d+E\+\d\d|([.,]\d+)?[eE]\+0?(1[1-9]|[2-9]\d))$"
_FLAGS = ("true", "True", "TRUE", "t", "false", "False", "FALSE", "f")
_FLAG_OR_WHOLE = r"^((?i:true|false)|t|f|-?(0|[1-9]\d{0,14})(\.0)?)$"
FEW_CELLS = 100
_TIDY = re.compile("[!-~]([ -~]*[!-~])?")
_PLAIN_ID = re.compile(r"(?!\d{12})[\w:/@-]+", re.ASCII)  # It has no point, and is not rounded.


def few_spelt(cells: Cells, pattern: re.Pattern[str]) -> bool:
    """Whether this is a short column of text, whose filled cells are all spelt in one plain way.

    The passes that look for other spellings can then be skipped. Each costs as much on the three
    rows of a request as on a thousand.
    """
    if not (0 < len(cells) <= FEW_CELLS and cells.type == TEXT):
        return False
    return all(cell is None or pattern.fullmatch(cell) for cell in cells.to_pylist())


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_nested(kind) and hasattr(kind, "value_type")


def whole(cells: Cells) -> pa.Array:
    return cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells


def floats(cells: Cells) -> np.ndarray:
    """A writable float64 array, with NaN for null."""
    return pieces.rowwise(
        lambda part: np.array(part.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)),
        cells,
    )


def plain_text(cells: Cells) -> Cells:
    """Any plain column as text. A float that is a whole number loses its `.0`."""
    if pa.types.is_floating(cells.type):
        exact = pc.and_(pc.equal(pc.floor(cells), cells), pc.less(pc.abs(cells), 2.0**53))
        integers = pc.if_else(exact, cells, None).cast(pa.int64()).cast(TEXT)
        return pc.coalesce(integers, pc.if_else(pc.is_nan(cells), None, cells).cast(TEXT))
    return cells.cast(TEXT)


def tidy(cells: Cells) -> Cells:
    """Trimmed, composed text, with null for an empty cell."""
    if isinstance(cells, pa.ChunkedArray):
        return pa.chunked_array(map(tidy, cells.chunks), cells.type)
    if not pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
        cells = pc.utf8_normalize(pc.replace_substring_regex(cells, "[\u200b\ufeff]", ""), "NFC")
    trimmed = pc.utf8_trim_whitespace(cells)
    cells = cells if trimmed.equals(cells) else trimmed  # Large tables are mostly tidy already.
    empty = pc.equal(cells, "")
    return pc.if_else(empty, None, cells) if pc.any(empty).as_py() else cells


def text(table: Table, column: str) -> Cells:
    if few_spelt(cells := table.columns[column], _TIDY):
        return cells
    try:
        if pa.types.is_integer(cells.type):
            return pieces.cellwise(plain_text, cells)
        return pieces.cellwise(lambda part: tidy(plain_text(part)), cells)
    except pa.ArrowException as error:
        raise table.column_error(column, f"{cells.type} values cannot be read as text.") from error


def plain_forms(cells: Cells) -> Cells:
    """Full-width characters, ligatures and curly quotes as their plain forms. Not for ids."""
    if pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
        return cells
    cells = pc.replace_substring_regex(pc.utf8_normalize(cells, "NFKC"), "[\u2018\u2019]", "'")
    return pc.replace_substring_regex(cells, "[\u201c\u201d]", '"')


def without_missing_marks(cells: Cells) -> Cells:
    def emptied(part: Cells) -> Cells:
        part = plain_forms(part)
        return pc.if_else(pc.is_in(pc.utf8_lower(part), pa.array(MISSING, TEXT)), None, part)

    return pieces.cellwise(emptied, cells)


def ids(table: Table, column: str) -> Cells:
    """Text, with `17850.0` as `17850`. Refused where it can no longer be the id that was meant."""
    if few_spelt(cells := table.columns[column], _PLAIN_ID):
        table.reading(column).setdefault("keeps_point", False)
        return cells
    return _as_ids(table, column, written_ids(table, column))


def required_ids(table: Table, column: str) -> pa.Array:
    """As `ids`, where every row must have one."""
    found = whole(ids(table, column))
    problem = "this row has no id. Give it one, or remove the row."
    table.refuse(as_mask(found.is_null()), column, problem)
    return found


def settle_ids(columns: Sequence[tuple[Table, str, str | None]]) -> bool:
    """Make all (table, column, separator) that hold one node type's ids read `1.0` alike.

    Alone, a column that happens to hold only the versions 1.0 and 2.0 would read them as 1 and 2.
    Returns whether they keep the `.0`.
    """
    readings = [table.reading(column) for table, column, _ in columns]
    stored = [reading["keeps_point"] for reading in readings if "keeps_point" in reading]
    cells = (
        _less_scale(
            table.columns[column].type,
            _split(table, column, separator)[1]
            if separator or is_list(table.columns[column].type)
            else text(table, column),
        )
        for table, column, separator in columns
        if not pa.types.is_integer(table.columns[column].type)
    )
    keeps = any(stored or map(_point_matters, cells))
    for reading in readings:
        reading["keeps_point"] = keeps
    return keeps


def _as_ids(table: Table, column: str, written: Cells) -> Cells:
    reading, cells = table.reading(column), _less_scale(table.columns[column].type, written)
    if "keeps_point" not in reading:
        reading["keeps_point"] = _point_matters(cells)
    if reading["keeps_point"]:
        return written
    if not pc.any(pc.ends_with(cells, ".0")).as_py():
        return cells
    return pieces.cellwise(
        lambda part: pc.if_else(pc.match_substring_regex(part, _FLOAT_ID), _less_point(part), part),
        cells,
    )


def _less_scale(kind: pa.DataType, cells: Cells) -> Cells:
    """Whole decimals as integers. Arrow spells 1 and 0 of DECIMAL(38,10) 1.0000000000 and 0E-10."""
    if not pa.types.is_decimal(kind.value_type if is_list(kind) else kind):
        return cells
    return pc.replace_substring_regex(cells, r"^(?:(-?\d+)\.0+|(0)E-\d+)$", r"\1\2")


def _point_matters(cells: Cells) -> bool:
    """Whether the ids are like versions, such as 1.0 and 1.1, or hold both 1 and 1.0."""
    dotted = cells.filter(pc.match_substring(cells, "."))
    if len(dotted) == 0:
        return False
    dotted = pc.unique(dotted)
    whole_numbers = pc.match_substring_regex(dotted, _FLOAT_ID)
    versions = pc.and_not(pc.match_substring_regex(dotted, r"^-?\d+\.\d"), whole_numbers)
    twins = pc.is_in(cells, _less_point(dotted.filter(whole_numbers)))
    return pc.any(versions).as_py() or pc.any(twins).as_py()


def _less_point(cells: Cells) -> Cells:
    return pc.utf8_slice_codeunits(cells, 0, -2)


def written_ids(table: Table, column: str) -> Cells:
    """As `ids`, but `17850.0` stays as it is written."""
    _refuse_inexact(table, column, table.columns[column], None)
    cells = text(table, column)
    if may_hold(cells, "\n"):
        table.refuse(
            as_mask(pc.match_substring(cells, "\n")),
            column,
            "this id spans several lines, so a stray quote has probably joined rows. "
            "Remove it, or set `quoted: false`.",
        )
    if is_text(table.columns[column].type):
        _refuse_rounded(table, column, cells, None)
    return cells


def listed_ids(table: Table, column: str, separator: str | None) -> tuple[np.ndarray, pa.Array]:
    """As `lists`, with the refusals of `ids`."""
    rows, items = lists(table, column, separator)
    stored = table.columns[column]
    if is_list(stored.type) and not table.reading(column).get("literal_ids"):
        owners = np.repeat(np.arange(len(stored)), list_lengths(stored))
        _refuse_inexact(table, column, pc.list_flatten(stored), owners)
    if is_text(stored.type.value_type if is_list(stored.type) else stored.type):
        _refuse_rounded(table, column, items, rows)
    return rows, items


def _refuse_inexact(table: Table, column: str, cells: Cells, rows: np.ndarray | None) -> None:
    """`rows` has the row of each of the cells, where they are the items of lists."""
    if not pa.types.is_floating(cells.type):
        return
    exact_below = 2.0 ** (53 if cells.type == pa.float64() else 24)
    if (found := as_mask(pc.greater_equal(pc.abs(cells.cast(pa.float64())), exact_below))).any():
        raise table.error(
            int(found.argmax() if rows is None else rows[found.argmax()]),
            column,
            "this id is stored as a floating-point number too large to be exact. "
            "Export the column as text or integers.",
        )


def _refuse_rounded(table: Table, column: str, cells: Cells, rows: np.ndarray | None) -> None:
    if not table.reading(column).get("literal_ids") and len(rounded := rounded_ids(cells)):
        found = as_mask(pc.is_in(cells, rounded))
        at = int(found.argmax())
        raise table.error(
            at if rows is None else int(rows[at]),
            column,
            f"the id {shown(cells[at])} has lost its last digits, as a long number does in a "
            f"spreadsheet ({found.sum():,} such {'rows' if rows is None else 'items'}), so "
            "different ids have become one. Export the column again as text. If the ids are "
            "meant as written, set `literal_ids: true` beside `file`.",
        )


def may_hold(cells: Cells, character: str) -> bool:
    """A look at the text's bytes as a whole, which is many times quicker than one at each cell."""
    for chunk in cells.chunks if isinstance(cells, pa.ChunkedArray) else [cells]:
        if len(chunk) and (data := chunk.buffers()[2]) is not None:
            bounds = np.frombuffer(chunk.buffers()[1], np.int64)[chunk.offset :]
            if ord(character) in np.frombuffer(data, np.uint8)[bounds[0] : bounds[len(chunk)]]:
                return True
    return False


def rounded_ids(cells: Cells) -> pa.Array:
    """A spreadsheet saves a long number as 5.40002E+12, or with zeros from the 16th digit on.

    Opened and saved again as a number, the first becomes 5400020000000.
    """
    if may_hold(cells, "+"):
        found = pc.unique(cells.filter(pc.match_substring_regex(cells, _SCIENTIFIC)))
        places, power = pc.extract_regex(found, r"(?P<a>\d*)[eE]\+(?P<b>\d+)$").flatten()
        lost = pc.less(pc.utf8_length(places), power.cast(pa.int64()))
        if pc.any(lost).as_py():
            return found.filter(lost)
    first = pc.unique(cells[:1000])
    long = first.filter(pc.match_substring_regex(first, r"^[1-9]\d{11,}$"))
    up_to_six, six = (pc.match_substring_regex(long, p) for p in (r"^\d{6}0+$", r"^\d{5}[1-9]"))
    if len(long) >= 5 and pc.all(up_to_six).as_py() and pc.any(six).as_py():
        return long
    long = first.filter(pc.match_substring_regex(first, r"^[1-9]\d{15,}$"))
    padded = pc.match_substring_regex(long, r"^\d{15}0{1,4}$")
    are_times = pc.all(pc.match_substring_regex(long, r"^1\d{12}(000|000000)$")).as_py()  # Unix's.
    return long if len(long) >= 10 and pc.all(padded).as_py() and not are_times else long[:0]


def lists(table: Table, column: str, separator: str | None) -> tuple[np.ndarray, pa.Array]:
    """The row and text of each item, from a list column, JSON arrays or separated text.

    Items are read as ids are, so `7.0` is `7`.
    """
    rows, items = _split(table, column, separator)
    return rows, _as_ids(table, column, items)


def as_lists(table: Table, column: str, separator: str | None) -> pa.Array:
    """A list for each row. A space as `separator` stands for any run of spaces."""
    if is_list((cells := table.columns[column]).type):
        return whole(cells)
    if holds_json_arrays(cells := text(table, column)):
        return whole(_json_arrays(table, column, cells))
    if separator == " " and pc.any(pc.match_substring(cells, "  ")).as_py():
        cells = pc.replace_substring_regex(cells, " +", " ")
    return whole(pc.split_pattern(cells, separator or "|"))


def _split(table: Table, column: str, separator: str | None) -> tuple[np.ndarray, pa.Array]:
    cells = as_lists(table, column, separator)
    try:
        items = tidy(plain_text(pc.list_flatten(cells)))
    except pa.ArrowException as error:
        raise table.column_error(column, f"{cells.type} is not a list of plain values.") from error
    present = items.is_valid()
    rows = np.repeat(np.arange(len(cells)), list_lengths(cells))
    return rows[as_mask(present)], items.filter(present)


def list_lengths(cells: Cells) -> np.ndarray:
    return pc.list_value_length(cells).fill_null(0).to_numpy()


def holds_json_arrays(cells: Cells) -> bool:
    bracketed = pc.and_(pc.starts_with(cells, "["), pc.ends_with(cells, "]"))
    return bool(pc.all(bracketed).as_py())


def _json_arrays(table: Table, column: str, cells: Cells) -> Cells:
    # The second form is how pandas writes a list to CSV: ['a', 'b'].
    parsed = select(
        "CASE WHEN json_valid(cell) THEN json_extract_string(cell, '$[*]') "
        "ELSE try_cast(cell AS VARCHAR[]) END",
        cells,
    )[0]
    failed = as_mask(pc.and_(cells.is_valid(), parsed.is_null()))
    table.refuse(failed, column, "this list cannot be read as a JSON array.")
    return parsed


def codes(cells: Cells, vocabulary: pa.Array) -> np.ndarray:
    """Each cell's position in `vocabulary`, or -1."""
    return np.array(pc.index_in(cells, value_set=vocabulary).fill_null(-1).to_numpy())


def spelt_as(cells: Cells, known: pa.Array | list[str]) -> Cells:
    """Each flag or whole number that `known` spells in one other way, in that way.

    Exports differ: true may come as `True`, `TRUE` or `1`, and 2 as `2.0`. The `t` and `f` of
    PostgreSQL count only if `known` has nothing but flags.
    """
    found = pc.unique(cells)
    if not len(found := found.filter(pc.match_substring_regex(found, _FLAG_OR_WHOLE))):
        return cells
    names = known if isinstance(known, pa.Array) else pa.array(known, TEXT)
    flags = pa.array([*_FLAGS, "", "0", "1", "0.0", "1.0"], TEXT)
    only_flags = len(names) <= len(flags) and pc.all(pc.is_in(names, flags)).as_py()
    unseen = found.filter(pc.invert(pc.is_in(found, names)))
    wanted = _values_of(unseen, only_flags)
    spellings = pa.concat_arrays(
        [wanted, pc.replace_substring_regex(wanted, "^(.+)$", r"\1.0"), flags]
    )
    names = names.filter(pc.is_in(names, spellings))
    meanings = _values_of(names, only_flags)
    counts = pc.value_counts(meanings)
    is_sole = pc.is_in(meanings, counts.field("values").filter(pc.equal(counts.field("counts"), 1)))
    respelt = names.filter(is_sole).take(pc.index_in(wanted, meanings.filter(is_sole)))
    if respelt.null_count == len(respelt):
        return cells
    return pc.coalesce(pc.take(respelt, pc.index_in(cells, unseen)), cells)


def _values_of(cells: pa.Array, letters_are_flags: bool) -> pa.Array:
    """Flags as 0 and 1, and whole numbers without a point."""
    yes, no = ("^t$|", "^f$|") if letters_are_flags else ("", "")
    for pattern, value in ((yes + "(?i:^true$)", "1"), (no + "(?i:^false$)", "0"), (r"\.0$", "")):
        cells = pc.replace_substring_regex(cells, pattern, value)
    return cells


def distinct(cells: Cells) -> pa.Array:
    """The distinct values, sorted."""
    values = pc.unique(cells).drop_null()
    return values.take(pc.sort_indices(values))


def shown(cell: pa.Scalar) -> str:
    value = str(cell.as_py())
    return repr(value if len(value) <= 60 else value[:57] + "...")
