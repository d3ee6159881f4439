"""The metrics of ranked candidates. A true link that is no candidate counts as missed."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from heddle.data.graph import Graph
from heddle.features.pairs.provider import Candidates
from heddle.ops.cpu import pairs as columns
from heddle.tasks.blend import Blend
from heddle.tasks.outcomes import Measure, Metrics, Outcomes
from heddle.tasks.ranking import Standing, rank_values, top_k_values
from heddle.tasks.timed_links.scoring import Ranked, padded

MISSED = "missed_by_candidates"
NO_PLACE = 1 << 50
BASELINES = {
    "popularity": "Popularity",
    "own_history": "Recurrence",
    "item_to_item": "Item-to-item",
}


class Places(NamedTuple):
    """Where the answers of some queries stand."""

    among_all: Standing
    filtered: Standing  # Without the query's other answers.

    @staticmethod
    def of(ranked: Ranked, scores: np.ndarray) -> "Places":
        """A score of minus infinity has no place."""
        queries = ranked.queries
        rows, cells = np.nonzero(scores > -np.inf)
        true = queries.are_answers(rows, ranked.target[rows, cells])
        rows, cells = rows[true], cells[true]
        keys = queries.owners << 40 | queries.answers.values
        answers = keys.searchsorted(rows << 40 | ranked.target[rows, cells])
        level, others = scores[rows, cells, None], scores.copy()
        others[rows, cells] = -np.inf
        found = []
        for table, itself in ((scores[rows], 1), (others[rows], 0)):
            above, tied = np.full(len(keys), NO_PLACE), np.zeros(len(keys), np.int64)
            above[answers], tied[answers] = (table > level).sum(1), (table == level).sum(1) - itself
            found.append(Standing(torch.from_numpy(above), torch.from_numpy(tied)))
        return Places(*found)


def baseline_places(
    ranked: Ranked, found: Candidates, is_forecast: bool, repeats: bool
) -> dict[str, Places]:
    """Of scores that need no training. Popularity breaks the ties of the others."""
    values, own = found.columns, columns.CHANNELS
    popular = values[:, columns.TARGET_LATELY if is_forecast else columns.TARGET_OWN].astype(float)
    scores = {"item_to_item": values[:, columns.ITEMS + 1]}
    if repeats:
        decayed = values[:, own + 1 : own + 1 + columns.LIVES].sum(1)
        scores["own_history"] = values[:, own] if is_forecast else decayed
    scores = {"popularity": popular} | {name: s + 1e-12 * popular for name, s in scores.items()}
    return {
        name: Places.of(
            ranked,
            padded(found, len(ranked.queries), np.where(found.is_found, s, -np.inf), -np.inf),
        )
        for name, s in scores.items()
    }


@dataclass(frozen=True)
class RankedSplit:
    """A split's candidates with both members' scores, from which any blend is measured."""

    chunks: list[Ranked]
    baselines: list[dict[str, Places]]
    graph: Graph
    k: int
    names: tuple[str, ...]  # Of the metrics.

    def of_queries(self, name: str) -> np.ndarray:
        return np.concatenate([getattr(chunk.queries, name) for chunk in self.chunks])

    def places(self, blend: Blend | None) -> list[Places]:
        return [Places.of(chunk, chunk.mixed(blend)) for chunk in self.chunks]

    def measure(self, places: Iterable[Places]) -> Measure:
        """Ranks are means over the answers, and the top k over the queries towards a target."""
        sizes, (among_all, filtered) = (
            self.of_queries("sizes"),
            map(_joined, zip(*places, strict=True)),
        )
        query = torch.arange(len(sizes)).repeat_interleave(torch.from_numpy(sizes))
        forward = np.array([not r.reverse for r in self.graph.relations])[
            self.of_queries("relation")
        ]
        by_answer = rank_values(filtered) | {MISSED: (filtered.above == NO_PLACE).double()}
        sums = {name: (query.bincount(v).numpy(), sizes) for name, v in by_answer.items()}
        for name, values in top_k_values(query, among_all, self.k).items():
            sums[name] = values.numpy() * forward, forward
        return lambda rows: {
            name: float(sums[name][0][rows].sum() / max(1, sums[name][1][rows].sum()))
            for name in (*self.names, MISSED)
        }

    def baseline_measures(self) -> dict[str, Measure]:
        return {name: self.measure(of[name] for of in self.baselines) for name in self.baselines[0]}

    def outcomes(self, blend: Blend | None, unit: str) -> Outcomes:
        places, relation = self.places(blend), self.of_queries("relation")
        measure, named = self.measure(places), np.array([r.name for r in self.graph.relations])
        baselines = {BASELINES[name]: of for name, of in self.baseline_measures().items()}

        def shown(of: Measure) -> Measure:
            return lambda rows: {name: value for name, value in of(rows).items() if name != MISSED}

        def by_relation() -> list[tuple[str, int, Metrics]]:
            names = named[relation]
            groups = {str(name): np.flatnonzero(names == name) for name in np.unique(names)}
            return [(name, len(rows), shown(measure)(rows)) for name, rows in groups.items()]

        ranks = _joined([part.filtered for part in places]).rank.numpy()
        return Outcomes(
            unit,
            shown(measure),
            self.graph.in_degree(torch.from_numpy(self.of_queries("source"))).numpy(),
            "Popularity",
            shown(baselines.pop("Popularity")),
            by_relation,
            "relation",
            ranks=ranks[ranks < NO_PLACE] if (ranks < NO_PLACE).any() else None,
            more_baselines={name: shown(of) for name, of in baselines.items()},
        )


def _joined(parts: Iterable[Standing]) -> Standing:
    above, tied = zip(*((part.above, part.tied) for part in parts), strict=True)
    return Standing(torch.cat(above), torch.cat(tied))
