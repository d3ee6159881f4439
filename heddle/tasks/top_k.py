"""The best new targets for each source."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import torch
from torch import Tensor

from heddle.data.dataset import Dataset
from heddle.data.graph import Relation
from heddle.dataset.assemble import find_relations
from heddle.runtime.errors import HeddleError
from heddle.runtime.options import setting
from heddle.tasks.base import Embed, PredictionRequest, TaskOptions
from heddle.tasks.edges import edge_columns
from heddle.tasks.lookup import existing, find_in_types
from heddle.tasks.pairs import PairTask
from heddle.tasks.ranking import Queries, leave_out_columns, queries_at_once
from heddle.tasks.shortlist import Shortlist, leave_out_targets

DEFAULT_TOP_K = 10


@dataclass
class TopKOptions(TaskOptions):
    k: int = setting(20, "Links: the k of recall@k and ndcg@k.", least=1, most=10**6)


def best_cells(scores: Tensor, k: int) -> tuple[Tensor, Tensor, dict[str, object]]:
    """The row and column of each row's `k` best finite scores, and their `rank` and `score`."""
    values, indices = (part.cpu() for part in scores.topk(min(k, scores.shape[1])))
    row, place = values.isfinite().nonzero().T
    columns: dict[str, object] = {
        "rank": (place + 1).numpy(),
        "score": values[row, place].numpy(),
    }
    return row, indices[row, place], columns


def top_k_of(asked: PredictionRequest) -> int:
    keys = "ids", "at", "top_k", "relation", "candidates", "exclude"
    asked.allow_only(keys, "a link run scores sources or pairs.")
    if asked.top_k is not None and asked.top_k < 0:
        raise HeddleError(f"top_k={asked.top_k}: must be at least 1.")
    return asked.top_k or DEFAULT_TOP_K


def asked_sources(
    task: PairTask, asked: PredictionRequest, moment: Tensor | None
) -> dict[Relation, Tensor]:
    """For each relation that a question is about, its sources. By default all that exist."""
    dataset, chosen = task.dataset, list(task.relations)
    if asked.relation:
        chosen = sorted(find_relations(chosen, [asked.relation], "relation"))
    sources = find_in_types(dataset, sorted({r.src for r in chosen}), asked.ids)
    if asked.ids is None:
        sources = {name: existing(dataset, name, nodes, moment) for name, nodes in sources.items()}
    return {relation: sources[relation.src] for relation in chosen}


def sources_to_rank(
    task: PairTask, asked: PredictionRequest, moment: Tensor | None
) -> dict[Relation, Tensor]:
    """As `asked_sources`. Of several relations, a source is asked only about those that it has."""
    found, dataset = asked_sources(task, asked, moment), task.dataset
    if len(found) > 1:
        found = {r: s[_linked(dataset, r, s, moment)[0].unique()] for r, s in found.items()}
    if asked.ids is None and not any(map(len, found.values())):
        raise HeddleError("This graph has no source node to find targets for.")
    return found


def shortlist_of(task: PairTask, asked: PredictionRequest) -> Shortlist:
    return Shortlist.of(asked, task.dataset, task.relations, task.target["columns"])


def recommend(task: PairTask, asked: PredictionRequest, embed: Embed) -> Iterator[pa.Table]:
    """For each source, the best destinations that exist and are not joined to it yet."""
    k, dataset, graph = top_k_of(asked), task.dataset, task.dataset.graph
    moment = task.moment(asked.at)
    anchors, shortlist = sources_to_rank(task, asked, moment), shortlist_of(task, asked)
    score = task.ranker_at(embed, moment).for_anchors(torch.cat(list(anchors.values())))
    for relation in sorted(anchors, key=lambda relation: relation.dst):
        targets, number = shortlist.targets(relation.dst), graph.relations.index(relation)
        born = None if moment is None else dataset.time_of(relation.dst, targets)
        for anchor in anchors[relation].split(queries_at_once(len(targets), task.head.device)):
            scores = score(Queries.asking(anchor, number), targets)
            leave_out_targets(scores, *_linked(dataset, relation, anchor, moment), targets)
            shortlist.leave_out(scores, anchor, number, targets)
            if born is not None and moment is not None:
                leave_out_columns(scores, born > moment)
            if relation.src == relation.dst:
                leave_out_targets(scores, torch.arange(len(anchor)), anchor, targets)
            row, column, columns = best_cells(scores, k)
            found = torch.stack([anchor[row], torch.full_like(row, number), targets[column]])
            yield pa.table(edge_columns(dataset, found) | columns)


def _linked(
    dataset: Dataset, relation: Relation, sources: Tensor, moment: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The position in `sources` and the destination of each of their edges."""
    graph = dataset.graph
    edges = dataset.edges_into(int(graph.reverses[graph.relations.index(relation)]), sources)
    seen = edges.time <= float(torch.inf if moment is None else moment)
    return torch.from_numpy(edges.row[seen]), torch.from_numpy(edges.source[seen])
