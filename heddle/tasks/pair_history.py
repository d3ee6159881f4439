"""The history of each pair of a link forecast, and the head that scores with it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from heddle.data.dataset import Dataset
from heddle.data.overlay import Overlay
from heddle.data.transfer import map_tensors
from heddle.dataset.cold_nodes import cold_nodes
from heddle.features.providers.event_statistics import EventStatistics
from heddle.models.readout import Scaler
from heddle.ops.segments import ranges, segment_ids
from heddle.tasks.base import Head

PAIR_CHANNELS = 64
# For some sources, their scores against all of a date's candidates.
Score = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Past:
    """The cells of a `[sources, candidates]` matrix whose pairs have been linked before."""

    rows: Tensor
    columns: Tensor
    statistics: Tensor  # float32 [pairs, statistics]
    barred: Tensor  # The cells that may not be predicted, as positions in the flat matrix.


@dataclass(frozen=True)
class DateStep:
    """A training step's part for one date. Its seeds are its sources and then its candidates."""

    sources: int
    past: Past
    shift: Tensor  # [candidates], added to the scores of those that stand for others
    answers: Tensor  # Positions in the flat matrix.
    shares: Tensor  # Each source's answers share a weight of one.


def positions_in(ascending: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Where each value is, and whether it is there at all."""
    at = torch.searchsorted(ascending, values.contiguous())
    found = at < len(ascending)
    found[found.clone()] = ascending[at[found]] == values[found]
    return at, found


class PairHead(Head):
    """`score = h_s . h_d / sqrt(width) + w . h_d`, plus for a pair with a past a small network on
    that past and on both ends. The loss is a softmax over each source's candidates."""

    def __init__(self, channels: int, provider: dict[str, Any], repeats: bool) -> None:
        super().__init__()
        self.provider = EventStatistics.restore(provider)
        self.in_channels, self.horizon, self.repeats = channels, self.provider.unit, repeats
        width = len(self.provider.columns)
        self.scaler, self.popularity = Scaler(width), nn.Linear(channels, 1)
        self.source, self.target = (nn.Linear(channels, PAIR_CHANNELS) for _ in range(2))
        self.past = nn.Linear(width, PAIR_CHANNELS)
        self.out = nn.Sequential(
            nn.ReLU(),
            nn.Linear(PAIR_CHANNELS, PAIR_CHANNELS),
            nn.ReLU(),
            nn.Linear(PAIR_CHANNELS, 1),
        )

    def describe(self) -> dict[str, Any]:
        provider = self.provider.describe()
        return {"channels": self.in_channels, "provider": provider, "repeats": self.repeats}

    def _beside(self, inputs: Any) -> Any:
        """On the head's device, which is looked up once: that costs more than a small tensor."""
        device = self.device
        return map_tensors(inputs, lambda part: part.to(device))

    def _of_past(self, src: Tensor, dst: Tensor, past: Past) -> Tensor:
        ends = self.source(src).index_select(0, past.rows)
        if len(past.columns) < len(dst) and not torch.is_grad_enabled():
            # A question about a few sources reads only a few of the candidates.
            ends = ends + self.target(dst.index_select(0, past.columns))
        else:
            ends = ends + self.target(dst).index_select(0, past.columns)
        return self.out(self.past(self.scaler(past.statistics)) + ends)[:, 0]

    def forward(self, src: Tensor, dst: Tensor, past: Past) -> Tensor:
        """`[sources, candidates]`."""
        src, dst, past = self._beside((src, dst, past))
        scores = torch.addmm(self.popularity(dst).T, src, dst.T, alpha=self.in_channels**-0.5)
        flat = scores.flatten().index_add(
            0, past.rows * len(dst) + past.columns, self._of_past(src, dst, past)
        )
        return flat.index_fill(0, past.barred, -torch.inf).view_as(scores)

    def against(self, anchors: Tensor, role: Tensor, columns: Tensor, past: Past) -> Tensor:
        """As `LinkHead.against`."""
        return self(anchors, columns.T, past)

    def of_pairs(self, src: Tensor, dst: Tensor, past: Past) -> Tensor:
        """The diagonal of `forward`, with no pair barred."""
        src, dst, past = self._beside((src, dst, past))
        scores = (src * dst).sum(1) * self.in_channels**-0.5 + self.popularity(dst)[:, 0]
        return scores.index_add(0, past.rows, self._of_past(src, dst, past))

    def date_scores(self, outputs: Tensor, steps: tuple[DateStep, ...]) -> list[Tensor]:
        parts = outputs.split([size for step in steps for size in (step.sources, len(step.shift))])
        return list(map(self, parts[::2], parts[1::2], (step.past for step in steps)))

    def loss(self, outputs: Tensor, *targets: Any) -> Tensor:
        total = outputs.new_zeros(())
        for step, unshifted in zip(targets, self.date_scores(outputs, targets), strict=True):
            # A source may have every candidate barred, and its row must stay finite.
            scores = (unshifted + step.shift).clamp(min=-1e9)
            chosen = scores.log_softmax(1).flatten().index_select(0, step.answers)
            total = total - (chosen * step.shares).sum()
        return total


class PairHistory:
    """The columns of the head's provider, for pairs. Its `relation` is the one through which a
    source is reached by its own targets. It serves all sources, or only the ascending `sources`."""

    def __init__(self, dataset: Dataset, head: PairHead, sources: Tensor | None = None) -> None:
        self.dataset, self.graph, self.head = dataset, dataset.graph, head
        self.relation = head.provider.relation
        sources = self.graph.nodes_of(self.relation.dst) if sources is None else sources
        self.events, self.keys = head.provider.of_pairs(dataset, sources)

    @cached_property
    def targets(self) -> Tensor:
        return self.graph.nodes_of(self.relation.src)

    @cached_property
    def first_linked(self) -> Tensor:
        """The time of each target's first timed edge."""
        graph, first = self.graph, torch.full((len(self.targets),), torch.inf, dtype=torch.float64)
        positions, ptr = ranges(
            graph.edge_ptr[graph.run_ptr[self.targets]], graph.in_degree(self.targets)
        )
        if graph.time is not None:
            time = graph.time[positions].nan_to_num(neginf=torch.inf)
            first.scatter_reduce_(0, segment_ids(ptr, len(positions)), time, "amin")
        return first

    @cached_property
    def _known_from(self) -> Tensor:
        first, born = self.first_linked, self.dataset.time_of(self.relation.src, self.targets)
        return first if born is None else first.minimum(born.nan_to_num(neginf=torch.inf))

    def candidates(self, date: Tensor, among: Tensor | None = None) -> Tensor:
        """The targets that have a time or a timed edge by the date. That any other is in the graph
        at all may be owed to a later link. `among` are some of the targets, which may be cold."""
        if among is None:
            return self.targets[self._known_from <= date]
        known = self._known_from[among - self.graph.start_of(self.relation.src)] <= date
        return among[known | torch.isin(among, cold_nodes(self.dataset))]

    def _pairs_of(self, sources: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        """Each pair that has an event by its source's time, after the position of that source."""
        first, last = (
            torch.searchsorted(self.keys, (sources + i) * self.graph.num_nodes) for i in (0, 1)
        )
        pairs, ptr = ranges(first, last - first)
        rows = segment_ids(ptr, len(pairs))
        begun = torch.from_numpy(self.events.have_begun(pairs.numpy(), time[rows].numpy()))
        return rows[begun], pairs[begun]

    def _statistics(self, pairs: Tensor, time: Tensor) -> Tensor:
        return torch.from_numpy(self.events(pairs.numpy(), time.contiguous().numpy()))

    def fit_scaler(self, sources: Tensor, time: Tensor) -> None:
        rows, pairs = self._pairs_of(sources, time)
        statistics = self._statistics(pairs, time[rows]).numpy()
        self.head.scaler.fit(statistics, self.head.provider.columns)

    def among(self, sources: Tensor, date: Tensor, candidates: Tensor) -> Past:
        rows, pairs = self._pairs_of(sources, date.expand(len(sources)))
        columns, found = positions_in(candidates, self.keys[pairs] % self.graph.num_nodes)
        rows, columns, pairs = rows[found], columns[found], pairs[found]
        itself, is_candidate = positions_in(candidates, sources)
        barred = (torch.arange(len(sources)) * len(candidates) + itself)[is_candidate]
        if not self.head.repeats:
            barred = torch.cat([barred, rows * len(candidates) + columns])
            rows, columns, pairs = rows[:0], columns[:0], pairs[:0]
        return Past(rows, columns, self._statistics(pairs, date.expand(len(pairs))), barred)

    def between(self, src: Tensor, dst: Tensor, time: Tensor) -> Past:
        """For `PairHead.of_pairs`."""
        pairs, found = positions_in(self.keys, src * self.graph.num_nodes + dst)
        rows = (found & self.head.repeats).nonzero().squeeze(1)
        rows = rows[self.events.have_begun(pairs[rows].numpy(), time[rows].numpy())]
        return Past(rows, rows, self._statistics(pairs[rows], time[rows]), rows[:0])

    def baselines(self, date: Tensor) -> tuple[Tensor, dict[str, Score]]:
        """The candidates, and scores that need no model: each target's links in the last window,
        and before that, where repeats count, how often the source has linked to it."""
        candidates, time = self.candidates(date), torch.from_numpy(self.events.time)
        targets = (self.keys % self.graph.num_nodes).repeat_interleave(
            torch.from_numpy(self.events.ptr).diff()
        )
        recent = targets[(time <= date) & (time > date - self.head.horizon)]
        counts = recent.bincount(minlength=self.graph.num_nodes)[candidates]
        popularity = counts / (len(recent) + 1)

        def score(sources: Tensor, repeat_weight: float) -> Tensor:
            past, scores = self.among(sources, date, candidates), popularity.repeat(len(sources), 1)
            scores[past.rows, past.columns] += repeat_weight * past.statistics[:, 0]
            scores.view(-1)[past.barred] = -torch.inf
            return scores

        scores: dict[str, Score] = {"popularity": lambda sources: score(sources, 0)}
        if self.head.repeats:
            scores["own_history"] = lambda sources: score(sources, 1)
        return candidates, scores


class OverlaidPairHistory(PairHistory):
    """On a graph with new rows. It gathers the pairs of only the sources that it is asked about."""

    def __init__(self, old: PairHistory, overlay: Overlay) -> None:
        self.dataset, self.graph, self.relation = overlay, overlay.graph, old.relation
        self.head, self._old, self._new = old.head, old, overlay.runs.new

    @cached_property
    def first_linked(self) -> Tensor:
        first = torch.full((len(self.targets),), torch.inf, dtype=torch.float64)
        first[: len(self._old.targets)] = self._old.first_linked
        at, found = positions_in(self.targets, torch.from_numpy(self._new.dst))
        time = torch.from_numpy(self._new.time).nan_to_num(neginf=torch.inf)
        return first.scatter_reduce_(0, at[found], time[found], "amin")

    def _of(self, sources: Tensor) -> PairHistory:
        return PairHistory(self.dataset, self.head, sources.unique())

    def among(self, sources: Tensor, date: Tensor, candidates: Tensor) -> Past:
        return self._of(sources).among(sources, date, candidates)

    def between(self, src: Tensor, dst: Tensor, time: Tensor) -> Past:
        return self._of(src).between(src, dst, time)
