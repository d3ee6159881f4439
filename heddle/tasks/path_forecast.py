"""Link forecasts with `model=paths`, whose score takes the place of the two embeddings."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from heddle.data.frontier import rows_of
from heddle.data.transfer import map_tensors
from heddle.tasks.base import Request
from heddle.tasks.link_forecast import LinkForecastTask
from heddle.tasks.pair_history import DateStep, PairHead, Past, Score
from heddle.tasks.path_scores import CandidateScores, OnPaths, pair_outputs
from heddle.tasks.ranking import Queries


class PathPairHead(PairHead):
    def __init__(self, channels: int, provider: dict[str, Any], repeats: bool) -> None:
        super().__init__(1, provider, repeats)
        del self.popularity, self.target

    def with_past(self, scores: Tensor, cells: Tensor, past: Past) -> Tensor:
        """`scores` are flat, and `cells` are the pairs with a past."""
        scores, cells, past = map_tensors((scores, cells, past), lambda part: part.to(self.device))
        own = self.source(scores.index_select(0, cells)[:, None])
        added = self.out(self.past(self.scaler(past.statistics)) + own)[:, 0]
        return scores.index_add(0, cells, added).index_fill(0, past.barred, -torch.inf)

    def of_table(self, scores: Tensor, past: Past) -> Tensor:
        cells = past.rows * scores.shape[1] + past.columns
        return self.with_past(scores.flatten(), cells, past).view_as(scores)

    def date_scores(self, outputs: Tensor, steps: tuple[DateStep, ...]) -> list[Tensor]:
        parts = outputs.split([step.sources * len(step.shift) for step in steps])
        return [
            self.of_table(part.view(step.sources, len(step.shift)), step.past)
            for part, step in zip(parts, steps, strict=True)
        ]


class PathForecastTask(OnPaths, LinkForecastTask):
    head: PathPairHead
    Head = PathPairHead

    @property
    def seeds_per_step(self) -> int:
        return min(self.job.batch_size, self.num_items)

    def request(self, items: Tensor, step: int, part: slice = slice(None)) -> Request:
        plain, paths = super().request(items, step, part), self.paths
        assert plain.time is not None
        sizes = [size for own in plain.targets for size in (own.sources, len(own.shift))]
        seeds, until = plain.seeds.split(sizes), torch.cat(plain.time.split(sizes)[::2])
        anchors = torch.cat(seeds[::2])
        each = [own for sources, own in zip(seeds[::2], seeds[1::2], strict=True) for _ in sources]
        query = torch.repeat_interleave(torch.tensor(list(map(len, each))))
        reach = paths.reach(paths.seen(len(anchors), until), anchors)
        targets = rows_of(query, torch.cat(each), len(anchors))
        relation = torch.full_like(anchors, self.number)
        return replace(plain, frontier=paths.frontier(relation, reach, targets))

    def scorer(self, embed: Any, date: Tensor) -> tuple[Tensor, Score]:
        candidates, against = self.pairs.candidates(date), CandidateScores(embed, date)

        @torch.no_grad()
        def score(sources: Tensor) -> Tensor:
            queries = Queries(sources, torch.full_like(sources, 2 * self.number), sources)
            past = self.pairs.among(sources, date, candidates)
            return self.head.of_table(against(queries, candidates), past).cpu()

        return candidates, score

    def score_pairs(self, embed: Any, src: Tensor, dst: Tensor, time: Tensor) -> Tensor:
        edges = torch.stack([src, torch.full_like(src, self.number), dst])
        past = self.pairs.between(src, dst, time)
        return self.head.with_past(pair_outputs(embed, edges, time)[:, 0], past.rows, past)
