"""Predictions for training nodes, from a model that reads training labels."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from heddle.data.mapped import RowWriter
from heddle.tasks.base import Embed, table_spans


class WithoutOwnLabels:
    """An `Embed` under which no node reads its own label, which would come back to it over a
    neighbour. Training nodes are taken one fold at a time, with that fold's labels hidden."""

    def __init__(self, embed: Any) -> None:
        self.embed = embed

    def __call__(
        self, nodes: Tensor, *, hidden: bool = False, time: Tensor | None = None
    ) -> Tensor:
        return torch.cat([rows for _, rows in self.in_spans(nodes, hidden=hidden, time=time)])

    def on_device(self, nodes: Tensor, time: Tensor | None = None) -> Tensor:
        return self(nodes, time=time)

    def in_spans(
        self, nodes: Tensor, *, hidden: bool = False, time: Tensor | None = None
    ) -> Iterator[tuple[slice, Tensor]]:
        embed = self.embed
        folds = embed.pipeline.label_table.folds_of(nodes, time)
        if (folds < 0).all():
            yield from embed.in_spans(nodes, hidden=hidden, time=time)
            return
        out = RowWriter(len(nodes))
        for fold in folds.unique().tolist():
            in_fold = folds == fold
            blind = embed if fold < 0 else embed.without_fold(fold)
            when = None if time is None else time[in_fold]
            for _, rows in blind.in_spans(nodes[in_fold], hidden=hidden, time=when):
                out.append(rows)
        by_fold, places = out.finish(), folds.argsort(stable=True).argsort()
        for span in table_spans(*by_fold.shape):
            yield span, by_fold.index_select(0, places[span])

    def without(self, edges: Tensor) -> Embed:
        return WithoutOwnLabels(self.embed.without(edges))
