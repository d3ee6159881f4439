"""What trees read of labelled examples: each end's history and own columns, and a pair's own."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from heddle.data.batch import SeedHistory
from heddle.data.dataset import Dataset, Features, TokenBags
from heddle.data.overlay import node_features
from heddle.data.stacked import rows_of
from heddle.models.base import ModelShape
from heddle.models.readout import Rates
from heddle.tasks.event_pairs import about_the_pair

MAX_DENSE = 1024  # Of one table's fixed values.
MAX_TOKENS = 256
COMMON_TOKENS = 16  # These are kept in any case, since they may tell only together with others.


class Subjects(NamedTuple):
    """Some nodes or pairs to score."""

    ends: Tensor  # [1 or 2, count], global ids
    time: Tensor | None  # [count], or like `ends`: up to when each may see
    own: Features | None = None  # Pairs' own features,
    rows: Tensor | None = None  # and each pair's row of them.
    # From a data set, `[2, pairs]` and their times to their pair features.
    of_pairs: Callable[[Dataset, Tensor, np.ndarray], np.ndarray] | None = None

    def tree_inputs(self, embed: Any, span: slice = slice(None)) -> "TreeInputs":
        pipeline, nodes, time, history = embed.pipeline, self.ends.numpy()[:, span], None, None
        ends, seeds = torch.from_numpy(nodes), torch.from_numpy(nodes.flatten())
        if self.time is not None:
            (times := np.empty(nodes.shape))[:] = self.time.numpy()[..., span]
            time = torch.from_numpy(times.ravel())
        if (time := pipeline.seed_time(seeds, time)) is not None and pipeline.history:
            history = pipeline.history(seeds, time)
        own = None if self.rows is None else self.own and rows_of(self.own, self.rows[span])
        found = TreeInputs.of(pipeline.dataset, ends, time, history, pipeline.shape, own)
        if self.of_pairs is None or found.time is None:
            return found
        return found.with_pair_features(self.of_pairs(pipeline.dataset, ends, found.time))


@dataclass(frozen=True)
class TreeInputs:
    """Every part has a row for each example."""

    histories: list[np.ndarray]
    tables: list[Features]
    time: np.ndarray | None
    count: int

    @classmethod
    def of(
        cls,
        dataset: Dataset,
        ends: Tensor,
        time: Tensor | None,
        history: SeedHistory | None,
        shape: ModelShape,
        own: Features | None = None,
    ) -> Self:
        """`ends` is `[1 or 2, examples]` of global ids, and `history` that of `ends.flatten()`.
        `own` has the pairs' own features. There must be at least one example."""
        nodes, histories = ends.numpy().astype(np.int64), []
        types = [dataset.graph.type_of(int(end[0])) for end in nodes]
        if history:
            starts = [0, *accumulate(rows.shape[0] for rows in history.by_type)]
            places = zip(types, history.rows.numpy().reshape(nodes.shape), strict=True)
            histories = [history.by_type[t].numpy()[rows - starts[t]] for t, rows in places]
        if (layout := shape.history) and len(histories) == 2:
            histories.append(layout.of_pairs(types[0], types[1], *histories))
        if layout and history and shape.rates:
            for end, node_type in enumerate(types):
                histories[end] = Rates(layout.columns[node_type])(histories[end])
        tables = [node_features(dataset, *end) for end in zip(types, nodes, strict=True)]
        now = None if time is None else time.numpy()[: nodes.shape[1]]
        return cls(histories, [*tables, *filter(None, [own])], now, nodes.shape[1])

    def with_pair_features(self, columns: np.ndarray) -> Self:
        return replace(self, histories=[*self.histories, about_the_pair(columns)])

    def matrix(self, tokens: list[list[int]]) -> np.ndarray:
        """float32 `[examples, columns]`. `tokens` are those of each table that get a column."""
        parts = list(self.histories)
        for table, chosen in zip(self.tables, tokens, strict=True):
            if table.dense is not None:
                parts.append(table.dense.numpy()[:, :MAX_DENSE])
            if table.tokens and chosen:
                parts.append(_flags(table.tokens, np.array(chosen)))
        return np.concatenate(parts or [np.zeros((self.count, 1))], axis=1, dtype=np.float32)

    def telling_tokens(self, targets: Any) -> list[list[int]]:
        """Each table's words, tags and categories that go with the label more than chance would
        make any of them. `targets` is `[examples, outputs]`, and may be sparse."""
        return [_telling(table.tokens, targets) if table.tokens else [] for table in self.tables]


def _flags(bags: TokenBags, chosen: np.ndarray) -> np.ndarray:
    ptr, tokens = bags.ptr.numpy(), bags.tokens.numpy()
    flags = np.zeros((len(ptr) - 1, len(chosen)), np.float32)
    column = chosen.searchsorted(tokens).clip(max=len(chosen) - 1)
    found = np.flatnonzero((chosen[column] == tokens) & (bags.weights.numpy() != 0))
    flags[ptr.searchsorted(found, "right") - 1, column[found]] = 1
    return flags


def _telling(bags: TokenBags, targets: Any) -> list[int]:
    """By the largest squared z-score of any output's mean among the rows that have the token."""
    from scipy import sparse

    parts = np.ones(len(bags.tokens)), bags.tokens.numpy(), bags.ptr.numpy()
    flags = sparse.csr_array(parts, shape=(targets.shape[0], bags.vocabulary_size))
    targets = sparse.csr_array(targets)
    counts, mean = flags.sum(0), targets.mean(0)
    variance = (targets**2).mean(0) - mean**2 + 1e-12
    sums = (flags.T @ targets).tocoo()
    if targets.shape[1] == 1:  # A token that no positive row has is telling too.
        sums = sparse.coo_array(sums.toarray() + 1e-12)
    size, scores = counts[sums.row], np.zeros(len(counts))
    excess = sums.data - size * mean[sums.col]
    np.maximum.at(scores, sums.row, excess**2 / ((size + 5) * variance[sums.col]))
    scores[np.argsort(-counts, kind="stable")[:COMMON_TOKENS]] = np.inf
    best = np.argsort(-scores, kind="stable")[:MAX_TOKENS]
    return sorted(best[scores[best] > 2 * np.log(max(2, len(sums.data)))].tolist())
