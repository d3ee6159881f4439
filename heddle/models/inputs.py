"""Input encoders: from what the loader fetched for a node type to the first layer's source."""

import torch
from torch import nn

from heddle.data.batch import Embedded, OneHot, Reduced, Rows
from heddle.data.dataset import InputShape
from heddle.models.embedding import SparseTable
from heddle.models.messages import Source
from heddle.ops.dropout import dropout
from heddle.ops.segments import concatenate

# Small, so that a row which training never reached adds almost nothing.
INITIAL_STD = 0.01


class InputEncoder(nn.Module):
    """Lays fixed features, the sum of token vectors and a learned embedding side by side."""

    def __init__(self, shape: InputShape, width: int, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.tokens, self.embedding = (
            None if rows is None else SparseTable(rows, width, INITIAL_STD)
            for rows in (shape.vocabulary, shape.embeddings)
        )
        tables = (self.tokens is not None) + (self.embedding is not None)
        self.out_channels = (shape.dense or 0) + tables * width

    def forward(self, fetched: Reduced | Embedded | Rows, key: int, device: torch.device) -> Source:
        if isinstance(fetched, Reduced):
            return fetched
        if isinstance(fetched, Embedded):
            assert self.embedding is not None
            return Reduced.of(self.embedding(fetched.lookup, device), fetched.roots)
        parts = [] if fetched.dense is None else [fetched.dense]
        for table, lookup in ((self.tokens, fetched.tokens), (self.embedding, fetched.embedding)):
            if table is not None:
                parts.append(table(lookup, device))
        return dropout(concatenate(parts, dim=1), self.dropout if self.training else 0.0, key)


class OneHotEncoder(nn.Module):
    """The first layer's tables under one-hot input: a row for each (node, relation) pair.

    With bases, a node has one row, which holds all of its basis vectors.
    """

    def __init__(self, nodes: int, relations: int, width: int, num_bases: int | None) -> None:
        super().__init__()
        shape = (nodes, num_bases * width) if num_bases else (nodes * relations, width)
        self.messages = SparseTable(*shape, INITIAL_STD)
        self.roots = SparseTable(nodes, width, INITIAL_STD)

    def forward(self, fetched: OneHot, key: int, device: torch.device) -> Reduced:
        return Reduced(self.messages(fetched.bags, device), self.roots(fetched.roots, device))
