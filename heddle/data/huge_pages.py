"""Huge pages for tables whose rows are read at random.

Under small pages, each scattered row of a large table costs a walk of the page tables. On a virtual
machine that takes about as long as reading the row.
"""

import sys
from typing import Any

from torch import Tensor

from heddle.data.transfer import map_tensors
from heddle.runtime.host import advise_pages, memory_limit

HUGE_PAGE = 1 << 21
_ON_FIRST_USE, _NOW = 14, 25  # Linux's MADV_HUGEPAGE and MADV_COLLAPSE.


def _advise(table: Tensor, advice: int) -> Tensor:
    """A kernel that cannot follow the advice refuses it, which does no harm."""
    if sys.platform == "linux" and table.is_cpu and table.nbytes > 2 * HUGE_PAGE:
        advise_pages(table.data_ptr(), table.nbytes, advice)
    return table


def with_huge_pages(table: Tensor) -> Tensor:
    """For a table that has not been written yet."""
    return _advise(table, _ON_FIRST_USE)


def move_to_huge_pages(*values: Any) -> None:
    """For the filled or mapped tensors in `values`. It reads them whole, so it stops at half of the
    memory. A cached file keeps its huge pages for the next run."""
    room = memory_limit() // 2

    def move(table: Tensor) -> Tensor:
        nonlocal room
        if table.is_cpu and table.is_contiguous() and table.nbytes <= room:
            room -= table.nbytes
            _advise(with_huge_pages(table), _NOW)
        return table

    map_tensors(values, move)
