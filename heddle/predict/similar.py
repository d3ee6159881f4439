"""The nearest nodes of the same type, by the cosine of their embeddings."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from heddle.data.graph import Relation
from heddle.data.placement import HOST
from heddle.dataset.prediction_inputs import read_ids
from heddle.runtime.errors import HeddleError, suggest
from heddle.tasks.base import Embed, PredictionRequest, Task, ids_column
from heddle.tasks.lookup import existing, find_in_types, moment_of
from heddle.tasks.ranking import queries_at_once
from heddle.tasks.shortlist import Shortlist, leave_out_targets
from heddle.tasks.top_k import best_cells, top_k_of


def type_of(task: Task, asked: PredictionRequest) -> str:
    """Unless it is named, the type that has the most of the ids of `similar`. Of several, it is
    the one that the run predicts."""
    dataset, types = task.dataset, task.dataset.graph.node_types
    if (named := asked.node_type) is not None:
        if named not in types:
            raise HeddleError(f"similar: there is no node type {named!r}. {suggest(named, types)}")
        return named
    ids = {name: read_ids(asked.similar, name, dataset.readings, "similar") for name in types}
    found = {name: (dataset.find(name, ids[name]) >= 0).sum() for name in types}
    best = [name for name in types if found[name] == max(found.values())]
    if (predicted := task.stored and task.stored.target.get("node_type")) in best:
        return str(predicted)
    if len(best) > 1:
        doubt = f"these ids could be of {' or '.join(best[:5])}. Name"
        if not found[best[0]]:
            doubt = "the graph has none of these ids. If they are new, name"
        raise HeddleError(
            f"similar: {doubt} their type: with embeddings=TYPE in the command, and otherwise "
            "with node_type."
        )
    return best[0]


class Neighbours:
    """It keeps the vectors of the last whole type that it was asked about."""

    def __init__(self, task: Task, embed: Embed) -> None:
        self.task, self.embed = task, embed
        self._kept: tuple[Any, Tensor, Tensor] | None = None

    def __call__(self, asked: PredictionRequest) -> Iterator[pa.Table]:
        """The nearest to each of `asked.similar`, which is never that node itself."""
        dataset, k = self.task.dataset, top_k_of(PredictionRequest(top_k=asked.top_k))
        name = asked.node_type
        assert name is not None
        sources = find_in_types(dataset, [name], asked.similar, "similar")[name]
        shortlist = Shortlist.of(asked, dataset, [Relation(name, "similar", name)])
        queries = self._vectors(name, sources, asked.at)
        targets, vectors = self._targets(name, shortlist, asked.at)
        for rows in torch.arange(len(sources)).split(queries_at_once(len(targets), HOST)):
            scores, some = (queries[rows] @ vectors.T).clamp_(-1, 1), sources[rows]
            leave_out_targets(scores, torch.arange(len(rows)), some, targets)
            shortlist.leave_out(scores, some, 0, targets)
            row, column, columns = best_cells(scores, k)
            src, dst = ids_column(dataset, some[row]), ids_column(dataset, targets[column])
            yield pa.table({"src": src, "dst": dst} | columns)

    def _targets(self, name: str, shortlist: Shortlist, at: Any) -> tuple[Tensor, Tensor]:
        dataset, is_whole = self.task.dataset, shortlist.candidates is None
        moment = None if at is None else moment_of(dataset, at)
        key = name, None if moment is None else float(moment)
        if is_whole and self._kept and self._kept[0] == key:
            return self._kept[1:]
        targets = existing(dataset, name, shortlist.targets(name), moment)
        if self._kept and self._kept[0] == key:
            return targets, self._kept[2][torch.searchsorted(self._kept[1], targets)]
        vectors = self._vectors(name, targets, at)
        if is_whole:
            self._kept = key, targets, vectors
        return targets, vectors

    def _vectors(self, name: str, nodes: Tensor, at: Any) -> Tensor:
        """At unit length."""
        asked = PredictionRequest(ids_column(self.task.dataset, nodes), at)
        column = pa.concat_tables(self.task.embeddings(name, asked, self.embed))["embedding"]
        values = torch.tensor(column.combine_chunks().flatten().to_numpy())
        return functional.normalize(values.view(len(nodes), column.type.list_size), dim=1)
