"""Vector features, from a list column or a NumPy file. They are used as they are."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from heddle.ingest.cells import values
from heddle.ingest.cells.numbers import NUMBER, is_number
from heddle.ingest.cells.table import Table
from heddle.runtime.errors import HeddleError


def vectors(
    table: Table, column: str, file: Path | None = None, width: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """`[rows, width]` in float32 or a file's float16, and which rows are missing, and so zero."""
    from heddle.data.mapped import first_not_finite  # Late, since it imports torch.

    if file is None:
        matrix, missing = _from_column(table, column, width)
    else:
        matrix, missing = _from_file(table, file), np.zeros(len(table), bool)
    if width is not None and matrix.shape[1] != width:
        raise table.column_error(
            column, f"the vectors have {matrix.shape[1]} values, but the model takes {width}."
        )
    if (row := first_not_finite(matrix)) is not None:
        raise table.error(
            row,
            column,
            f"the vector{f' in {file}' if file else ''} holds a value that is not a "
            "finite 32-bit number. Replace that value.",
        )
    return matrix, missing


def _from_column(table: Table, column: str, width: int | None) -> tuple[np.ndarray, np.ndarray]:
    cells = table.columns[column]
    if values.is_list(cells.type) and is_number(cells.type.value_type):
        lengths, items = values.list_lengths(cells), pc.list_flatten(cells)
    else:
        bare = pc.utf8_trim(values.text(table, column), "[]() ")
        parts = pc.split_pattern_regex(values.tidy(bare), r"\s*[,;|]\s*|\s+")
        lengths, items = values.list_lengths(parts), pc.list_flatten(parts)
        items = pc.if_else(pc.match_substring_regex(items, NUMBER), items, None)
    present = lengths > 0
    size = int(np.bincount(lengths[present]).argmax()) if present.any() else width or 0
    uneven = present & (lengths != size)
    if uneven.any():
        row = int(uneven.argmax())
        raise table.error(
            row, column, f"this vector has {lengths[row]} values, but the others have {size}."
        )
    matrix = np.zeros((len(table), size), np.float32)
    flat = items.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
    matrix[present] = flat.reshape(int(present.sum()), size)
    return matrix, ~present


def _from_file(table: Table, path: Path) -> np.ndarray:
    from heddle.data.mapped import join_columns, map_npy, take_rows

    try:
        matrix = map_npy(path)
    except (OSError, ValueError, EOFError) as error:
        raise HeddleError(f"{path} cannot be read as a .npy file of numbers: {error}") from error
    if not isinstance(matrix, np.ndarray) or matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise HeddleError(f"{path} must hold one two-dimensional array of numbers.")
    if len(matrix) != len(table.row_numbers):
        raise HeddleError(
            f"{path} has {len(matrix):,} rows, but {table.source.file} has "
            f"{len(table.row_numbers):,}. It needs one for each row, in the same order."
        )
    dtype = np.float16 if matrix.dtype == np.float16 else np.float32
    matrix = join_columns([matrix], len(matrix), dtype).numpy()
    return matrix if table.positions is None else take_rows(matrix, table.positions)
