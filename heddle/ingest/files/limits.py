"""How large a table may be. A file is judged by its first rows, before the rest is read."""

from heddle.runtime.errors import HeddleError
from heddle.runtime.host import memory_limit, size

MAX_ROWS = 2**31 - 1
BYTES_PER_ROW = 56  # The least memory that building a graph takes.
SPILLED_SHARE = 2  # The columns in use are read from temporary files, up to so many times memory.


def refuse_too_large(name: object, rows: float, column_bytes: float = 0) -> None:
    """`rows` and `column_bytes` may be estimates."""
    memory, fix = memory_limit(), "Use fewer rows or columns, or more memory."
    if column_bytes > SPILLED_SHARE * memory:
        raise HeddleError(
            f"{name}: the columns in use need more than twice the {size(memory)} of memory that "
            f"there is. {fix}"
        )
    if rows > (most := min(MAX_ROWS, memory // BYTES_PER_ROW)):
        raise HeddleError(
            f"{name} has about {rows:,.0f} rows, and the limit with {size(memory)} of memory is "
            f"{most:,}. Export a shorter period or fewer ids, or use more memory."
        )
