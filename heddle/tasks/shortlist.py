"""Which targets a ranking may give: the keys `candidates` and `exclude`."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from heddle.data.dataset import Dataset
from heddle.data.graph import Relation
from heddle.dataset.cold_nodes import cold_nodes
from heddle.dataset.prediction_inputs import UnknownIds, read_ends, read_list
from heddle.ingest.cells.table import Table
from heddle.ops.segments import ranges, segment_ids
from heddle.tasks.base import PredictionRequest
from heddle.tasks.lookup import find_in_types
from heddle.tasks.pair_history import positions_in
from heddle.tasks.ranking import leave_out, leave_out_columns

ANY_RELATION = -1


@dataclass(frozen=True)
class Shortlist:
    """All nodes are ascending global ids."""

    dataset: Dataset
    candidates: Tensor | None  # None for all.
    excluded: Tensor  # For every source.
    pairs: Tensor  # [3, pairs] that are excluded, by source. The relation may be `ANY_RELATION`.

    @staticmethod
    def of(
        asked: PredictionRequest,
        dataset: Dataset,
        relations: Sequence[Relation],
        columns: Sequence[str | None] = (None,) * 4,
    ) -> "Shortlist":
        """`columns` are the names that src, dst, relation and time had in training."""
        types, readings = sorted({r.dst for r in relations}), dataset.readings

        def nodes(key: str, ids: object) -> Tensor:
            return torch.cat(list(find_in_types(dataset, types, ids, key).values())).unique()

        # A cold source must not become a target of the other sources.
        candidates, excluded = None, cold_nodes(dataset).sort().values
        if asked.candidates is not None:
            listed = read_list(asked.candidates, "candidates", columns, readings)
            candidates, excluded = nodes("candidates", listed.ids), excluded[:0]
        pairs = torch.empty(3, 0, dtype=torch.int64)
        if asked.exclude is not None:
            listed = read_list(asked.exclude, "exclude", columns, readings)
            try:
                excluded = torch.cat([excluded, nodes("exclude", listed.ids)]).unique()
                if listed.pairs is not None:
                    pairs = _excluded_pairs(dataset, tuple(relations), listed.pairs, columns)
            except UnknownIds as error:  # What is left of one part goes with all of the other.
                part = "pairs" if isinstance(error.rest, Table) else "ids"
                error.rest = listed._replace(**{part: error.rest})
                raise
        return Shortlist(dataset, candidates, excluded, pairs[:, pairs[0].argsort()])

    def targets(self, node_type: str) -> Tensor:
        """The nodes of a type to score. The excluded are among them, so that what a model has
        worked out for the same nodes serves again."""
        graph = self.dataset.graph
        if self.candidates is None:
            return graph.nodes_of(node_type)
        number = graph.node_types.index(node_type)
        ends = torch.tensor(graph.type_starts[number : number + 2])
        return self.candidates[slice(*torch.searchsorted(self.candidates, ends).tolist())]

    def pairs_of(self, sources: Tensor, relation: int) -> tuple[Tensor, Tensor]:
        """The position in `sources` and the target of each of their excluded pairs."""
        first, last = (torch.searchsorted(self.pairs[0], sources + i) for i in (0, 1))
        pairs, ptr = ranges(first, last - first)
        rows, (relations, targets) = segment_ids(ptr, len(pairs)), self.pairs[1:, pairs]
        applies = (relations == relation) | (relations == ANY_RELATION)
        return rows[applies], targets[applies]

    def most_excluded(self, sources: Tensor, relation: int) -> int:
        """For any one of the sources."""
        rows = self.pairs_of(sources, relation)[0]
        return len(self.excluded) + int(rows.bincount(minlength=1).max())

    def excludes(self, sources: Tensor, relation: int, rows: Tensor, targets: Tensor) -> Tensor:
        """For some pairs, each given as a position in `sources` and a target."""
        nodes, pairs = self.dataset.graph.num_nodes, self.pairs_of(sources, relation)
        is_pair = torch.isin(rows * nodes + targets, pairs[0] * nodes + pairs[1])
        return is_pair | positions_in(self.excluded, targets)[1]

    def leave_out(self, scores: Tensor, sources: Tensor, relation: int, targets: Tensor) -> None:
        """Sets the excluded cells of `[sources, targets]` to minus infinity."""
        if len(self.excluded):
            leave_out_columns(scores, positions_in(self.excluded, targets)[1])
        if self.pairs.shape[1]:
            leave_out_targets(scores, *self.pairs_of(sources, relation), targets)


def leave_out_targets(scores: Tensor, rows: Tensor, nodes: Tensor, targets: Tensor) -> None:
    """As `leave_out`, for those of the `nodes` that are among the ascending `targets`."""
    columns, found = positions_in(targets, nodes.long())
    leave_out(scores, rows[found], columns[found])


def _excluded_pairs(
    dataset: Dataset, relations: tuple[Relation, ...], table: Table, columns: Sequence[str | None]
) -> Tensor:
    found = read_ends(table, relations, columns, dataset.find, dataset.readings)
    number, src, dst = map(torch.from_numpy, found)
    graph, named = dataset.graph, number.clamp(min=0)
    starts = torch.tensor([[graph.start_of(r.src), graph.start_of(r.dst)] for r in relations])
    if len(relations) > 1:
        numbers = torch.tensor([graph.relations.index(r) for r in relations])
        number = torch.where(number < 0, ANY_RELATION, numbers[named])
    return torch.stack([src + starts[named, 0], number, dst + starts[named, 1]])
