"""The head that scores a pair from its features and from the model's rows for its two ends."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from heddle.data.transfer import map_tensors
from heddle.features.pairs.item_scores import ItemScores
from heddle.features.pairs.provider import PairFeatures
from heddle.tasks.base import Head

WIDTH = 64
MOST_DEVIATIONS = 8


@dataclass(frozen=True)
class PairRows:
    """Some pairs. Their ends are positions among the model's outputs."""

    source: Tensor
    relation: Tensor
    target: Tensor
    columns: Tensor


@dataclass(frozen=True)
class ListStep:
    """What the loss needs: for each query a list of pairs, some of which are its answers."""

    pairs: PairRows
    cells: Tensor  # [2, pairs]: each one's query, and its place in the list
    shape: tuple[int, int]
    shift: Tensor  # The log of how many candidates each stands for.
    shares: Tensor  # A query's answers share a weight of one.
    # For the loss of the embeddings alone: the rows, and the targets, that `LinkHead.loss` takes.
    drawn: tuple[Tensor, Tensor, Tensor] | None


def _holding(items: ItemScores) -> nn.Module:
    module = nn.Module()
    for name, tensor in items._asdict().items():
        module.register_buffer(name, tensor)
    return module


class CandidateHead(Head):
    """A small network on a pair's features and both ends, plus a multiple of the `link` score.

    Its loss is a softmax over each query's candidates. The `link` head also keeps its own loss
    against random nodes, so that the embeddings alone can propose candidates.
    """

    mean: Tensor
    gain: Tensor
    scale: Tensor
    fitted_afresh = tuple(
        f"{of}.{name}" for of in ("items", "later") for name in ItemScores._fields
    )

    def __init__(
        self, link: Any, provider: PairFeatures, relations: int, items: ItemScores
    ) -> None:
        super().__init__()
        self.link, self.provider, self.in_channels = link, provider, link.in_channels
        width = len(provider.columns)
        for name in ("scale", "mean", "gain"):
            self.register_buffer(name, torch.ones(width))
        self.items, self.later, self.since = _holding(items), _holding(ItemScores.empty()), 0.0
        self.features, self.ends = nn.Linear(width, WIDTH), nn.Linear(self.in_channels, 2 * WIDTH)
        nn.init.zeros_(self.ends.weight)  # It begins as a function of the features alone.
        self.relation = nn.Parameter(torch.zeros(relations, WIDTH))
        self.link_weight = nn.Parameter(torch.tensor(0.1))
        self.out = nn.Sequential(
            nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1, bias=False)
        )

    def describe(self) -> dict[str, Any]:
        sizes = {"relations": len(self.relation), "items": len(self.item_scores.keys)}
        sizes |= {"later": len(self.later_scores.keys)}
        parts = {"link": self.link.describe(), "provider": self.provider.describe()}
        return sizes | parts | {"since": self.since}

    @property
    def item_scores(self) -> ItemScores:
        return ItemScores(*(tensor.cpu() for tensor in self.items.buffers()))

    @property
    def later_scores(self) -> ItemScores:
        return ItemScores(*(tensor.cpu() for tensor in self.later.buffers()))

    def add_later_scores(self, since: float, items: ItemScores) -> None:
        """Fitted on the edges up to `since`, for the queries from then on."""
        self.since, self.later = since, _holding(items)

    def fit_scaler(self, rows: np.ndarray) -> None:
        """A column becomes its logarithm from a tenth of its usual size on, and is standardised."""
        sizes = torch.from_numpy(rows).abs()
        self.scale = (
            sizes.masked_fill(sizes < 1e-6, torch.nan).nanmedian(0).values.nan_to_num(1) / 10
        )
        self.scale = self.scale.maximum(sizes.nanmean(0).nan_to_num(0) / 30)
        tamed = self._tamed(torch.from_numpy(rows))
        self.mean = tamed.nanmean(0).nan_to_num(0)
        deviation = (tamed - self.mean).square().nanmean(0).sqrt()
        self.gain = torch.where(deviation > 1e-4, 1 / deviation.clamp(min=0.3), 0)

    def _tamed(self, columns: Tensor) -> Tensor:
        return (columns.abs() / self.scale).log1p_().copysign_(columns)

    def forward(self, outputs: Tensor, pairs: PairRows, as_ends: Tensor | None = None) -> Tensor:
        """`as_ends` is `self.ends(outputs)`, where several calls share that."""
        device = self.device
        outputs, pairs = map_tensors((outputs, pairs), lambda part: part.to(device))
        scaled = self._tamed(pairs.columns).sub_(self.mean).mul_(self.gain).nan_to_num_(0)
        x = self.features(scaled.clamp_(-MOST_DEVIATIONS, MOST_DEVIATIONS))
        as_ends = self.ends(outputs) if as_ends is None else as_ends
        for part, rows in zip(as_ends.chunk(2, 1), (pairs.source, pairs.target), strict=True):
            x = x + part.index_select(0, rows)
        x = x + self.relation.index_select(0, pairs.relation)
        ends = (outputs.index_select(0, rows) for rows in (pairs.source, pairs.target))
        return self.out(x)[:, 0] + self.link_weight * self.link.of_pairs(*ends, pairs.relation)

    def loss(self, outputs: Tensor, *targets: Any) -> Tensor:
        (step,) = targets
        scores = self(outputs, step.pairs) + step.shift
        table = scores.new_full(step.shape, -1e9).index_put(tuple(step.cells), scores)
        total = (table.logsumexp(1).index_select(0, step.cells[0]) - scores) @ step.shares
        if step.drawn:
            total = total + self.link.loss(outputs.index_select(0, step.drawn[0]), *step.drawn[1:])
        return total
