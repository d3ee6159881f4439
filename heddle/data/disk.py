"""`devices.features=disk`: a table whose rows are read from its file as batches need them."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from heddle.data.feature_tables import MemoryTable
from heddle.data.mapped import RowWriter, backing_of, row_blocks
from heddle.ops import cpu, deduplicate
from heddle.ops.cpu.read import read_rows
from heddle.runtime.errors import HeddleError

# Reads in flight. A solid-state disk needs many, and the threads mostly wait.
READERS = 16
ROWS_PER_READER = 512
MOST_BYTES = 1 << 27  # Of rows in memory at once, even for a hub.


class DiskTable(MemoryTable):
    """Unlike a map, it keeps no page in the process, and its waits for the disk overlap."""

    def __init__(self, table: Tensor) -> None:
        if backing_of(table.numpy()) is None:
            writer = RowWriter(len(table), budget=0)
            for block in row_blocks(table.numpy()):
                writer.append(torch.from_numpy(block))
            table = writer.finish()
        # The file stays open for as long as its table lives.
        self.table, self.backing = table, backing_of(table.numpy())
        if self.backing and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.backing.file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)

    def reduce_into(self, out: Tensor, ptr: Tensor, ids: Tensor, reduce: str) -> None:
        """As the kernel of this name, in pieces that may cut a bag."""
        size = max(1, MOST_BYTES // max(1, self.table[:1].nbytes))
        if len(ids) <= size:
            self._reduce(out, ptr, ids, reduce)
            return
        out.zero_()
        how, merge = ("max", torch.maximum) if reduce == "max" else ("sum", torch.add)
        for start in range(0, len(ids), size):
            piece = ids[start : start + size]
            first = int(torch.searchsorted(ptr, start, right=True)) - 1
            last = int(torch.searchsorted(ptr, start + len(piece)))
            so_far, cuts = out[first].clone(), (ptr[first : last + 1] - start).clamp(0, len(piece))
            self._reduce(out[first:last], cuts, piece, how)
            if ptr[first] < start:
                out[first] = merge(out[first], so_far)
        if reduce == "mean":
            out /= ptr.diff().clamp(min=1)[:, None]

    def _reduce(self, out: Tensor, ptr: Tensor, ids: Tensor, reduce: str) -> None:
        rows, index = deduplicate(ids)
        cpu.reduce_into(out, self.read(rows), ptr, index, None, reduce)

    def read(self, rows: Tensor) -> Tensor:
        """`table[rows]`, for rows that are best in ascending order."""
        out = self.table.new_empty(len(rows), self.table.shape[1])
        if self.backing is None or not len(rows):  # A table without a file is empty.
            return out
        place = self.backing.file.fileno(), self.backing.offset
        count = min(READERS, len(rows) // ROWS_PER_READER + 1)
        parts = (np.array_split(a, count) for a in (rows.long().numpy(), out.numpy().view("u1")))
        with ThreadPoolExecutor(count, thread_name_prefix="heddle-disk") as pool:
            if not all(pool.map(lambda *part: read_rows(*place, *part), *parts)):
                raise HeddleError(
                    f"The features in {self.backing.file.name} can no longer be read."
                )
        return out
