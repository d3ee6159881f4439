"""The predictions that a question asks about, and how each task turns its seeds into a score."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

import pyarrow as pa
import torch
from torch import Tensor

from heddle.data.dataset import Dataset, Features
from heddle.inference.layerwise import Inference
from heddle.runtime.errors import HeddleError
from heddle.tasks import edges as on_pairs
from heddle.tasks.base import Question, Task
from heddle.tasks.edge_values import EdgeValueTask
from heddle.tasks.link import LinkTask
from heddle.tasks.link_forecast import LinkForecastTask
from heddle.tasks.lookup import find_in_types, find_nodes, moment_of
from heddle.tasks.node import NodeTask


@dataclass(frozen=True)
class Case:
    """One prediction."""

    task: Task
    embed: Inference  # On the graph that this prediction sees, without the pair's own edge.
    seeds: Tensor  # A node, or a pair's source and destination.
    time: float | None  # Up to when it sees.
    relation: int | None = None  # Of a pair.
    own: Features | None = None  # The features of the pairs that were asked about with it,
    own_row: int = 0  # and its row of them.

    @property
    def dataset(self) -> Dataset:
        """The one that it sees. Hiding a pair's edge changes degrees and history."""
        return self.embed.pipeline.dataset


def cases_of(task: Task, embed: Inference, question: Question) -> Iterator[Case]:
    """With the times and the graph that `Task.answer` gives the same question."""
    if not isinstance(task, NodeTask | LinkTask | LinkForecastTask | EdgeValueTask):
        raise HeddleError(f"explain: a run of task={task.name} has no prediction to explain.")
    if question.ids is None and question.pairs is None:
        raise HeddleError("explain: name the ids, or the pairs, whose predictions to explain.")
    if isinstance(task, NodeTask):
        found = _nodes(task, embed, question)
    elif question.pairs is not None:
        found = _pairs(task, embed, question)
    elif isinstance(task, EdgeValueTask):
        raise HeddleError(f"A run of {task.name} scores the pairs of a table. Add pairs=FILE")
    else:
        found = _best_targets(task, embed, question)
    for case in found:
        is_timed = case.time is None and embed.pipeline.history
        yield replace(case, time=task.dataset.last_time or 0.0) if is_timed else case


def _nodes(task: NodeTask, embed: Inference, question: Question) -> Iterator[Case]:
    question.allow_only(("ids", "at"), f"a run of {task.name} explains nodes, by their ids.")
    nodes = find_nodes(task.dataset, task.node_type, question.ids)
    time = task.dataset.time_of(task.node_type, nodes)
    if task.timed or question.at is not None:
        time = moment_of(task.dataset, question.at).expand(len(nodes))
    for row, node in enumerate(nodes):
        yield Case(task, embed, node[None], None if time is None else float(time[row]))


def _pairs(task: Task, embed: Inference, question: Question) -> Iterator[Case]:
    """With `ids`, only the pairs of these sources."""
    dataset, asked = task.dataset, replace(question, ids=None)
    pairs = on_pairs.asked_pairs(task, asked, by_relation=isinstance(task, LinkTask))
    edges, time = pairs.edges, pairs.time
    if not isinstance(task, LinkForecastTask):
        hidden, time = on_pairs.hidden_from_themselves(task, pairs, question.at, embed)
        embed = cast(Inference, hidden)
    elif time is None:
        time = moment_of(dataset, question.at).expand(edges.shape[1])
    rows = torch.arange(edges.shape[1])
    if question.ids is not None:
        types = sorted({relation.src for relation in on_pairs.target_relations(task)})
        sources = torch.cat(list(find_in_types(dataset, types, question.ids).values()))
        rows = rows[torch.isin(edges[0], sources)]
        if len(sources) and not len(rows):
            raise HeddleError("explain: none of the pairs has one of these ids as its source.")
    for row in rows.tolist():
        own_time = None if time is None else float(time[row])
        yield Case(task, embed, edges[::2, row], own_time, int(edges[1, row]), pairs.own, row)


def _best_targets(task: Task, embed: Inference, question: Question) -> Iterator[Case]:
    """Of several relations, the one with the best score."""
    dataset, graph, time = task.dataset, task.dataset.graph, None
    if question.at is not None or isinstance(task, LinkForecastTask):
        time = float(moment_of(dataset, question.at))
    relations, best = on_pairs.target_relations(task), {}
    tables = task.answer(replace(question, top_k=1), embed)
    for row in sorted((row for table in tables for row in table.to_pylist()), key=_score):
        for relation in (own for own in relations if own.name == row["relation"]):
            types = relation.src, relation.dst
            ends = [
                int(dataset.find(name, pa.array([row[end]]))[0])
                for name, end in zip(types, ("src", "dst"), strict=True)
            ]
            if min(ends) >= 0:
                seeds = torch.tensor(ends) + torch.tensor(list(map(graph.start_of, types)))
                best[int(seeds[0])] = Case(
                    task, embed, seeds, time, graph.relations.index(relation)
                )
    sources = find_in_types(dataset, sorted({own.src for own in relations}), question.ids)
    return (best[node] for own in sources.values() for node in own.tolist() if node in best)


def _score(row: dict[str, float]) -> float:
    return row["score"]
