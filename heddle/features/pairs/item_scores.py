"""How much a link to one target speaks for a link to another, over the commonest targets.

The first table is EASE's (Steck 2019): a ridge regression of each target on all others. The second
counts how often a source linked to two targets shortly after each other.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from heddle.features.pairs.edge_log import EdgeLog
from heddle.ops.cpu.pairs import ItemTables, group_order

MOST_ITEMS = 2048
ENTRIES = 128  # Of each row, only the largest are kept.
PENALTY = 300
MOST_EDGES = 1 << 20  # The latest ones are read, and of each source the latest `MOST_OF_SOURCE`.
MOST_OF_SOURCE = 512
NEAR = 8  # In edges of one source.


class ItemScores(NamedTuple):
    """These are fitted, and stored with the weights. They know a node by its key."""

    keys: Tensor  # int64 [items]
    columns: Tensor  # int32 [2, items, entries]. Ranks cannot send int16.
    weights: Tensor  # float16 [2, items, entries]

    @staticmethod
    def empty(items: int = 0) -> "ItemScores":
        shape = 2, items, min(items, ENTRIES)
        columns, weights = (torch.zeros(shape, dtype=t) for t in (torch.int32, torch.float16))
        return ItemScores(torch.zeros(items, dtype=torch.int64), columns, weights)

    @staticmethod
    def fit(log: EdgeLog, relations: np.ndarray, until: np.ndarray) -> "ItemScores":
        """On the edges of the flagged relations that are no later than `until` of both ends."""
        from scipy import sparse

        known = log.time <= np.minimum(until[log.source], until[log.target])
        edges = np.flatnonzero(relations[log.relation] & known)[-MOST_EDGES:]
        counts = np.bincount(log.target[edges], minlength=len(log.keys))
        items = np.lexsort((log.keys, -counts))[: min(MOST_ITEMS, np.count_nonzero(counts))]
        if not (size := len(items)):
            return ItemScores.empty()
        number = np.full(len(log.keys), -1)
        number[items] = np.arange(size)
        edges = edges[number[log.target[edges]] >= 0]
        ptr, order = group_order(log.source[edges], len(log.keys))
        edges = edges[order]
        edges = edges[ptr[log.source[edges] + 1] - np.arange(len(edges)) <= MOST_OF_SOURCE]
        source, item = log.source[edges], number[log.target[edges]]
        linked = sparse.csr_array(
            (np.ones(len(item), np.float32), (source, item)), (len(log.keys), size)
        ).sign()
        tables = torch.stack([_ease((linked.T @ linked).toarray()), _nearby(source, item, size)])
        tables.diagonal(dim1=1, dim2=2).zero_()
        columns = tables.abs().topk(min(size, ENTRIES)).indices
        weights = tables.gather(2, columns).half()
        return ItemScores(torch.from_numpy(log.keys[items]), columns.int(), weights)

    def tables(self, keys: np.ndarray, relations: np.ndarray) -> ItemTables:
        """For the graph whose nodes have these keys."""
        own, row, nodes = self.keys.numpy(), np.full(len(keys), -1), np.full(len(self.keys), -1)
        found, order = np.flatnonzero(np.isin(keys, own)), own.argsort()
        row[found] = order[own[order].searchsorted(keys[found])]
        nodes[row[found]] = found
        weights = self.weights.float().numpy()
        return ItemTables(
            relations, row, np.where(weights, nodes[self.columns.numpy()], -1), weights
        )


def _ease(gram: np.ndarray) -> Tensor:
    """Row i holds the weight of item i in the regression of each other item."""
    matrix = torch.from_numpy(gram)
    matrix.diagonal().add_(PENALTY)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(matrix))
    return inverse / -inverse.diagonal()


def _nearby(source: np.ndarray, item: np.ndarray, size: int) -> Tensor:
    """What follows counts twice as much as what came before. The edges are by source and time."""
    table = torch.zeros(size * size)
    for gap in range(1, NEAR + 1):
        first = np.flatnonzero(source[gap:] == source[:-gap])
        cells = torch.from_numpy(item[first] * size + item[first + gap])
        table.index_add_(0, cells, torch.full(cells.shape, gap**-0.5))
    table, counts = table.view(size, size), torch.from_numpy(np.bincount(item, minlength=size)) + 5
    return (table + table.T / 2) / counts[:, None] / counts**0.25
