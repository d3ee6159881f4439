"""Operators on segments and bags of rows. docs/pyg.md describes them."""

from heddle.ops.dedup import deduplicate
from heddle.ops.grouped import grouped_matmul
from heddle.ops.matmul import segment_matmul
from heddle.ops.padding import padded_indices
from heddle.ops.reduce import segment_reduce
from heddle.ops.softmax import segment_softmax

__all__ = [
    "deduplicate",
    "grouped_matmul",
    "padded_indices",
    "segment_matmul",
    "segment_reduce",
    "segment_softmax",
]
