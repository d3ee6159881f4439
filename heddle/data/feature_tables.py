"""Tables of rows, wherever they are kept, behind one way to read them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from heddle.data.dataset import TokenBags
from heddle.data.known_labels import LabelTable
from heddle.data.transfer import send, staging
from heddle.ops.dispatch import kernels_for


class MemoryTable:
    """On the host, mapped or not, or on a GPU. Its subclasses keep their rows elsewhere."""

    def __init__(self, table: Tensor) -> None:
        self.table = table

    def read_bags(self, ptr: Tensor, ids: Tensor, reduce: str, device: torch.device) -> Tensor:
        """`segment_reduce` of the table's rows, made beside the table and sent to `device`.

        `ptr` and `ids` are on the table's device. The result is at least float32.
        """
        out = staging((ptr.shape[0] - 1, self.table.shape[1]), self.table, device)
        if out.numel():
            self.reduce_into(out, ptr, ids, reduce)
        return send(out, device)

    def reduce_into(self, out: Tensor, ptr: Tensor, ids: Tensor, reduce: str) -> None:
        kernels_for(self.table).reduce_into(out, self.table, ptr, ids, None, reduce)


class PinnedTable(MemoryTable):
    """In pinned host memory, which a GPU's `kernels` read across the bus. The host gathers nothing
    for that GPU, and the ids may be on either."""

    def __init__(self, table: Tensor, gpu: torch.device, kernels: Any) -> None:
        self.table, self.gpu, self.kernels = table, gpu, kernels

    def read_bags(self, ptr: Tensor, ids: Tensor, reduce: str, device: torch.device) -> Tensor:
        ptr, ids = send(ptr, device), send(ids, device)
        if device != self.gpu:
            return super().read_bags(ptr, ids, reduce, device)
        out = ptr.new_empty(len(ptr) - 1, self.table.shape[1], dtype=torch.float32)
        return self.kernels.reduce_into(out, self.table, ptr, ids, None, reduce)


@dataclass(frozen=True)
class PlacedFeatures:
    """What the loader reads of `Features`, on `device`."""

    device: torch.device
    fixed: MemoryTable | None = None
    tokens: TokenBags | None = None
    embedding_rows: Tensor | None = None
    labels: LabelTable | None = None  # For a model that reads them. They lie beside the graph.

    @staticmethod
    def of_rows(table: Tensor) -> "PlacedFeatures":
        return PlacedFeatures(table.device, MemoryTable(table))
