"""Ranking held-out edges against all candidates, filtered and in chunks.

The scores stay on the device that made them. The host says which cells to leave out.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from heddle.data.placement import HOST
from heddle.data.transfer import send
from heddle.ops.cpu.standing import above_and_tied
from heddle.ops.segments import ranges, segment_ids

CHUNK_SCORES = 1 << 22
GPU_CHUNKS = 8  # A GPU takes so many chunks at once, or it would wait for the host's launches.


def queries_at_once(candidates: int, device: torch.device) -> int:
    return CHUNK_SCORES * (1 if device == HOST else GPU_CHUNKS) // max(1, candidates) + 1


def leave_out(scores: Tensor, rows: Tensor, columns: Tensor) -> None:
    """Sets cells of a contiguous matrix, given on the host, to minus infinity."""
    cells = send(rows.long() * scores.shape[1] + columns, scores.device)
    scores.view(-1).index_fill_(0, cells, -torch.inf)


def leave_out_columns(scores: Tensor, flags: Tensor) -> None:
    scores.index_fill_(1, send(flags.nonzero().squeeze(1), scores.device), -torch.inf)


@dataclass(frozen=True)
class Queries:
    """(anchor, role, ?) with its answer. A role is 2 * relation, plus 1 towards the source."""

    anchor: Tensor
    role: Tensor
    answer: Tensor

    @staticmethod
    def of(edges: Tensor, both_directions: bool = True) -> "Queries":
        src, relation, dst = edges
        if not both_directions:
            return Queries(src, 2 * relation, dst)
        return Queries(
            torch.cat([src, dst]),
            torch.cat([2 * relation, 2 * relation + 1]),
            torch.cat([dst, src]),
        )

    @staticmethod
    def asking(sources: Tensor, relation: int) -> "Queries":
        """For the destinations of one relation. Their answers are unknown, and mean nothing."""
        return Queries(sources, torch.full_like(sources, 2 * relation), sources)

    def __len__(self) -> int:
        return len(self.anchor)

    def __getitem__(self, rows: Tensor) -> "Queries":
        return Queries(self.anchor[rows], self.role[rows], self.answer[rows])

    @property
    def keys(self) -> Tensor:
        return self.role << 40 | self.anchor


class Answers:
    """The known answers of each query."""

    def __init__(self, edges: Tensor, reverses: Tensor) -> None:
        src, relation, dst = edges[:, reverses[edges[1]] == edges[1]]  # Symmetric ones.
        queries = Queries.of(torch.cat([edges, torch.stack([dst, relation, src])], dim=1))
        self._keys, order = queries.keys.sort()
        self._answers = queries.answer[order]

    def find(self, queries: Queries) -> tuple[Tensor, Tensor]:
        """Each known answer, with the position of its query."""
        first, last = (torch.searchsorted(self._keys, queries.keys, right=r) for r in (False, True))
        entries, ptr = ranges(first, last - first)
        return segment_ids(ptr, len(entries)), self._answers[entries]

    def among(self, queries: Queries, candidates: Tensor) -> tuple[Tensor, Tensor]:
        """The (row, column) cells of a `[queries, ascending candidates]` matrix that are known."""
        rows, answers = self.find(queries)
        if len(candidates) and candidates[-1] - candidates[0] == len(candidates) - 1:
            columns = answers - candidates[0]
        else:
            columns = torch.searchsorted(candidates, answers)
        found = candidates[columns.clamp(0, len(candidates) - 1)] == answers
        return rows[found], columns[found]


# Scores `[queries, candidates]`, in a fresh, contiguous tensor on any device.
ScoreQueries = Callable[[Queries, Tensor], Tensor]


@dataclass(frozen=True)
class Standing:
    """For each query, how many other candidates score above its answer, and how many tie."""

    above: Tensor
    tied: Tensor

    @property
    def rank(self) -> Tensor:
        return 1 + self.above + self.tied.double() / 2


def standings(
    queries: Queries,
    candidates: Tensor,
    score: ScoreQueries,
    filters: list[Answers],
    complete: bool,
    device: torch.device = HOST,
) -> list[Standing]:
    """The answers' standing after each of the `filters` has removed more known answers.

    `complete` says that the ascending `candidates` include every answer. The chunks suit `device`.
    """
    size, counts = min(1024, queries_at_once(len(candidates), device)), []
    for rows in torch.arange(len(queries)).split(size):
        chunk = queries[rows]
        # A hub has many answers, and many known ones. Its queries share one row of scores.
        _, row, copies = chunk.keys.unique_consecutive(return_inverse=True, return_counts=True)
        distinct = chunk[copies.cumsum(0) - 1]
        # Answers and candidates go through one product, so that equal scores come out equal.
        columns = candidates if complete else torch.cat([candidates, chunk.answer]).unique()
        scores, found = score(distinct, columns), list[Tensor]()
        answer = row * len(columns) + torch.searchsorted(columns, chunk.answer)
        row, answer = send(torch.stack([row, answer]), scores.device)
        level = scores.view(-1).index_select(0, answer)
        if not complete:
            leave_out_columns(scores, ~torch.isin(columns, candidates))
        for known in filters:
            leave_out(scores, *known.among(distinct, columns))
            above, tied = _above_and_tied(scores, row, level)
            found += above, tied - (scores.view(-1).index_select(0, answer) == level).int()
        counts.append(torch.stack(found))
    return [Standing(*pair) for pair in torch.cat(counts, dim=1).cpu().long().split(2)]


def top_standing(scores: Tensor, rows: Tensor, columns: Tensor, k: int) -> Standing:
    """The standing of some cells within their rows, exact as far as place `k`. Where a row has
    many answers, this costs far less than `standings`. A cell of minus infinity has no place."""
    top = scores.topk(min(k, scores.shape[1])).values
    on_the_edge = _above_and_tied(scores, None, top[:, -1])[1].cpu()  # Ties may reach past `k`.
    cells = send(rows * scores.shape[1] + columns, scores.device)
    level, top = scores.flatten().index_select(0, cells).cpu(), top.cpu()
    above, equal = _above_and_tied(top, rows, level).long()
    equal = torch.where(level == top[rows, -1], on_the_edge[rows], equal)
    return Standing(above.masked_fill(level == -torch.inf, k), (equal - 1).clamp(min=0))


def _above_and_tied(scores: Tensor, rows: Tensor | None, levels: Tensor) -> Tensor:
    """Without `rows`, each row has one level."""
    if scores.is_cpu:
        return above_and_tied(scores, torch.arange(len(scores)) if rows is None else rows, levels)
    scores = scores if rows is None else scores.index_select(0, rows)
    counts = [b(scores, levels[:, None]).sum(1, dtype=torch.int32) for b in (torch.gt, torch.eq)]
    return torch.stack(counts)


def rank_values(standing: Standing) -> dict[str, Tensor]:
    """Each query's part of MRR and hits, with ties at their mean rank."""
    rank = standing.rank
    return {"mrr": 1 / rank} | {f"hits@{k}": (rank <= k).double() for k in (1, 3, 10)}


def top_k_values(group: Tensor, standing: Standing, k: int) -> dict[str, Tensor]:
    """Recall@k, NDCG@k and MAP@k of each group of distinct answers, numbered from 0.

    Each is its mean over all orders of tied scores: an answer counts by its chance of each place.
    """
    sizes, places = group.bincount(), torch.arange(1, k + 1, dtype=torch.float64)
    gains, harmonic = (
        pad(part.cumsum(0), (1, 0)) for part in (1 / (places + 1).log2(), 1 / places)
    )
    first, last = standing.above.clamp(max=k), (standing.above + standing.tied + 1).clamp(max=k)

    def total(values: Tensor) -> Tensor:
        return torch.bincount(group, values.double() / (standing.tied + 1), len(sizes))

    # An answer's precision counts itself, the group's answers above its tie, and a share of those
    # within the tie, which grows with each place that it stands further down.
    keys = group * (k + 1) + first
    start, lower, upper = torch.searchsorted(
        keys.sort().values, torch.stack([keys - first, keys, keys + 1])
    )
    inverses = harmonic[last] - harmonic[first]
    within = (upper - lower - 1).double() / standing.tied.clamp(min=1)
    precisions = (lower - start + 1) * inverses + within * (last - first - (first + 1) * inverses)
    return {
        f"recall@{k}": total(last - first) / sizes,
        f"ndcg@{k}": total(gains[last] - gains[first]) / gains[sizes.clamp(max=k)],
        f"map@{k}": total(precisions) / sizes.clamp(max=k),
    }
